// A sweep: throughput and memory against latency, for the points that do one task, and their rows.

const COLOURS = 8;
const MOST_ROWS = 2000;
const MOST_LABELS = 60;
const DEVICES = [...new Set(DATA.points.map((point) => point.device))];
const TASKS = [...new Set(DATA.points.map((point) => point.task))];
const RANK = new Map(DEVICES.map((device, rank) => [device, rank]));
const colourName = (device) => `op${RANK.get(device) % COLOURS}`;
const shown = () => DATA.points.filter((point) => point.task === TASKS[$("task").selectedIndex]);

/** A logarithmic axis whose ticks are round numbers in the units that `format` writes. */
function logAxis(values, format, title, unit = 1000) {
  const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  const margin = Math.max(0.06 * Math.log10(high / low), 0.08);
  const range = [Math.log10(low) - margin, Math.log10(high) + margin];
  const span = range[1] - range[0];
  const steps = span > 4 ? [1] : span > 1 ? [1, 2, 5] : [1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8];
  const tickvals = [-2, -1, 0, 1, 2, 3, 4, 5]
    .flatMap((power) => [1, 10, 100].flatMap((tens) => steps.map((step) => step * tens * unit ** power)))
    .filter((tick) => Math.log10(tick) >= range[0] && Math.log10(tick) <= range[1]);
  return plotAxis({ type: "log", range, tickvals, ticktext: tickvals.map((tick) => format(tick)), title: { text: title, standoff: 8 } });
}

function drawPlot(target, key, format, title, unit) {
  const points = shown().filter((point) => point.latency_ns && point[key]);
  target.hidden = !points.length;
  if (!points.length) return;
  const traces = [...Map.groupBy(points, (point) => point.device)].map(([device, own]) => {
    own.sort((a, b) => a.batch - b.batch);
    const ink = colour(colourName(device));
    return {
      x: own.map((point) => point.latency_ns),
      y: own.map((point) => point[key]),
      customdata: own,
      text: own.map((point) => (DATA.batch && points.length <= MOST_LABELS ? String(point.batch) : "")),
      textposition: "top left",
      mode: "lines+markers+text",
      hoverinfo: "none",
      line: { color: ink, width: 1.5 },
      marker: {
        color: ink,
        symbol: own.map((point) => (point.fits ? "circle" : "x")),
        size: own.map((point) => (point.best ? 11 : 8)),
        opacity: 1,
        line: { color: colour("ink"), width: own.map((point) => (point.best ? 2 : 0)) },
      },
    };
  });
  const xaxis = logAxis(points.map((point) => point.latency_ns), formatTime, "latency");
  const yaxis = logAxis(points.map((point) => point[key]), format, title, unit);
  plot(target, traces, { height: 400, margin: { l: 70, r: 12, t: 12, b: 44 }, xaxis, yaxis, hovermode: "closest" }, { doubleClick: "reset" });
  if (target.dataset.listening) return;
  target.dataset.listening = "true";
  target.on("plotly_unhover", hideTip);
  target.on("plotly_hover", ({ points: [{ customdata: point }], event }) => {
    const batch = DATA.batch ? `, ${DATA.batch} ${point.batch}` : "";
    const figures = `${formatTime(point.latency_ns)}, ${formatCount(point.samples_per_second)} ${DATA.unit}, ${formatBytes(point.peak_bytes)}`;
    showTip(event, point.device + batch, figures, point.standing[0]);
  });
}

function drawPlots() {
  drawPlot($("rate-plot"), "samples_per_second", formatCount, DATA.unit);
  drawPlot($("memory-plot"), "peak_bytes", formatBytes, "peak memory", 1024);
}

function listRows() {
  const points = shown().filter((point) => point.best || !$("only-best").checked);
  const rows = points.slice(0, MOST_ROWS).map(({ cells: [device, ...cells], standing: [words, tone], error }) =>
    element(
      "tr", {},
      element("th", { scope: "row" }, device),
      ...cells.map((cell) => element("td", {}, cell)),
      element("td", {}, words && element("span", { class: `pill ${tone}` }, words), error && ` ${error}`),
    ),
  );
  $("rows").replaceChildren(...rows);
  $("more").textContent = points.length > MOST_ROWS ? `The CSV and JSON have all ${formatWhole(points.length)} rows.` : "";
}

for (const task of TASKS) $("task").append(element("option", {}, task));
$("task-label").hidden = !TASKS[0];
$("devices").replaceChildren(...DEVICES.slice(0, 3 * COLOURS).map((device) => legendKey(colourName(device), shortened(device, 32))));
$("task").addEventListener("change", drawPlots);
for (const control of ["task", "only-best"]) $(control).addEventListener("change", listRows);
when("theme resize", drawPlots);
drawPlots();
listRows();
