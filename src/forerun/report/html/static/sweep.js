// A sweep: its leading points, throughput and memory against latency, and its rows.

const MOST_ROWS = 2000;
const MOST_LABELS = 400;
const TIE = 0.005;
const PLOT_PX = 420;
const MARGIN = { l: 70, r: 12, t: 12, b: 44 };
const LABEL_PX = { x: 36, y: 14 };

const formatRate = (rate) => `${formatCount(rate)} ${DATA.unit}`;
const LEADERS = [
  { title: "Lowest latency", key: "latency_ns", sign: 1, format: formatTime },
  { title: "Highest throughput", key: "samples_per_second", sign: -1, format: formatRate },
  { title: "Least memory", key: "peak_bytes", sign: 1, format: formatBytes },
];

function showLeaders() {
  const fitting = shownPoints().filter((point) => point.fits && point.samples_per_second);
  $("leaders").hidden = !fitting.length;
  if (!fitting.length) return;
  const figure = ({ title, key, sign, format }) => {
    const best = sign * fitting.reduce((least, point) => Math.min(least, sign * point[key]), Infinity);
    const tied = fitting.filter((point) => Math.abs(point[key] - best) <= TIE * best);
    const leader = tied.find((point) => point.best) ?? tied[0];
    const name = nameOf(leader) + (tied.length > 1 ? `, and ${formatWhole(tied.length - 1)} more` : "");
    return element("section", {}, element("h2", {}, title), element("p", { class: "big" }, format(leader[key])), element("p", { class: "range" }, name));
  };
  $("leaders").replaceChildren(...LEADERS.map(figure));
}

/** The points that get a label: none that would run into an earlier one. `place` gives pixels. */
function labelled(points, place) {
  const kept = new Map();
  for (const point of points.length <= MOST_LABELS && VARYING.length ? points : []) {
    const [x, y] = place(point);
    if ([...kept.values()].every(([otherX, otherY]) => Math.abs(x - otherX) > LABEL_PX.x || Math.abs(y - otherY) > LABEL_PX.y)) kept.set(point, [x, y]);
  }
  return kept;
}

function traceOf(points, key, labels) {
  if (ALONG) points.sort((a, b) => a.at[ALONG.index] - b.at[ALONG.index]);
  const [first] = points;
  const ink = colour(lookOf(first, "colour"));
  return {
    x: points.map((point) => point.latency_ns),
    y: points.map((point) => point[key]),
    customdata: points,
    // Plotly never brings back a label that has once been empty.
    text: points.map((point) => (labels.has(point) ? plotText(shortened(point.at[(ALONG ?? VARYING[0]).index], 16)) : " ")),
    textposition: "top left",
    cliponaxis: false,
    mode: "lines+markers+text",
    hoverinfo: "none",
    line: { color: ink, width: 1.5, dash: lookOf(first, "dash").map((length) => `${length}px`).join() },
    marker: {
      color: ink,
      symbol: points.map((point) => (point.fits ? lookOf(first, "symbol") : "x")),
      size: points.map((point) => (point.best ? 11 : 8)),
      opacity: 1,
      line: { color: colour("ink"), width: points.map((point) => (point.best ? 1.5 : 0)) },
    },
  };
}

function drawPlot(target, key, axis) {
  const points = shownPoints().filter((point) => point.latency_ns && point[key]);
  target.hidden = !points.length;
  if (!points.length) return;
  const [width, height] = [target.clientWidth - MARGIN.l - MARGIN.r, PLOT_PX - MARGIN.t - MARGIN.b];
  const xaxis = logAxis(points.map((point) => point.latency_ns), { title: "latency", format: formatTime, mostTicks: width / 56 });
  const yaxis = logAxis(points.map((point) => point[key]), { ...axis, mostTicks: height / 30 });
  const along = ({ range: [low, high] }, value) => (Math.log10(value) - low) / (high - low);
  const labels = labelled(points, (point) => [width * along(xaxis, point.latency_ns), height * along(yaxis, point[key])]);
  const traces = [...Map.groupBy(points, lineOf).values()].map((line) => traceOf(line, key, labels));
  plotPoints(target, traces, { height: PLOT_PX, margin: MARGIN, xaxis, yaxis }, (point) => [
    nameOf(point),
    `${formatTime(point.latency_ns)}, ${formatRate(point.samples_per_second)}, ${formatBytes(point.peak_bytes)}`,
    point.standing[0],
  ]);
}

function drawPlots() {
  drawPlot($("rate-plot"), "samples_per_second", { title: DATA.unit, format: formatCount });
  drawPlot($("memory-plot"), "peak_bytes", { title: "peak memory", format: formatBytes, step: BYTE_UNITS.step });
}

function listRows() {
  const points = shownPoints().filter((point) => point.best || !$("only-best").checked).slice(0, MOST_ROWS);
  const rows = points.map(({ cells: [device, ...cells], standing: [words, tone], error }) =>
    element(
      "tr", {},
      element("th", { scope: "row" }, device),
      ...cells.map((cell) => element("td", {}, cell)),
      element("td", {}, words && element("span", { class: `pill ${tone}` }, words), error && ` ${error}`),
    ),
  );
  $("rows").replaceChildren(...rows);
  $("row-count").textContent = points.length < DATA.points.length ? `${formatWhole(points.length)} of ${formatWhole(DATA.points.length)}` : "";
}

if (ALONG) $("along").textContent = `A line follows ${ALONG.name}, which is the number at each point.`;
for (const draw of [showLeaders, drawPlots, listRows]) {
  draw();
  when("filter", draw);
}
when("theme resize", drawPlots);
$("only-best").addEventListener("change", listRows);
