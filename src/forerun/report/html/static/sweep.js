// A sweep: its leading points, throughput and memory against latency, and its rows.

const MOST_ROWS = 2000;
const MOST_POINTS_LABELLED = 400;
// With more points than this, only the best get a line from their label, or the lines would hide the plot.
const MOST_POINTS_WITH_LEADS = 48;
const TIE = 0.005;
const PLOT_PX = 420;
const MARGIN = { l: 70, r: 12, t: 12, b: 44 };
const NATURAL = new Intl.Collator("en", { numeric: true });
const HEADINGS = [...document.querySelectorAll(".rows thead th")];

/** `column` is the index of the one that the rows are sorted by. */
const table = { column: null, rising: true, picked: null };

function showLeaders() {
  const fitting = shown.points.filter(isCandidate);
  $("leaders").hidden = !fitting.length;
  if (!fitting.length) return;
  const leaderIn = (figure) => {
    const { title, key, sign } = figure;
    const ranked = fitting.toSorted((a, b) => sign * (a[key] - b[key]) || shown.best.has(b) - shown.best.has(a));
    const [leader] = ranked;
    const ties = ranked.filter((point) => Math.abs(point[key] - leader[key]) <= TIE * leader[key]).length - 1;
    const remarks = [ties && `${counted(ties, "other point")} ${ties > 1 ? "are" : "is"} within ${100 * TIE}% of it.`, leader.doubts[key] && "It rests on a guess."];
    return element(
      "section", {},
      element("h2", {}, title),
      element("p", { class: "big" }, written(leader, figure)),
      element("p", { class: "range" }, nameOf(leader)),
      element("p", {}, remarks.filter(Boolean).join(" ")),
    );
  };
  $("leaders").replaceChildren(...FIGURES.map(leaderIn));
}

function traceOf(points, key) {
  if (ALONG) points.sort((a, b) => a.at[ALONG.index] - b.at[ALONG.index]);
  const [first] = points;
  const ink = lookOf(first, "colour");
  return {
    x: points.map((point) => point.latency_ns),
    y: points.map((point) => point[key]),
    customdata: points.map((point) => point.index),
    cliponaxis: false,
    mode: "lines+markers",
    hoverinfo: "none",
    line: { color: ink, width: 1.5, dash: lookOf(first, "dash").map((length) => `${length}px`).join() },
    marker: {
      color: ink,
      symbol: points.map((point) => (point.fits ? lookOf(first, "symbol") : "x")),
      size: points.map((point) => (shown.best.has(point) ? 11 : 8)),
      opacity: 1,
      line: { color: colour("ink"), width: points.map((point) => (shown.best.has(point) ? 1.5 : 0)) },
    },
  };
}

/** Plotly's annotations for the points, and how many points found no room for theirs. */
function annotate(points, key, { xaxis, yaxis }, width, height) {
  const axis = ALONG ?? VARYING[0];
  if (!axis || points.length > MOST_POINTS_LABELLED) return { annotations: [], missing: axis ? points.length : 0 };
  const texts = shortenedApart(axis.values, 18);
  const along = ({ range: [low, high] }, value) => (Math.log10(value) - low) / (high - low);
  const marks = points.toSorted((a, b) => shown.best.has(b) - shown.best.has(a)).map((point) => ({
    point,
    x: width * along(xaxis, point.latency_ns),
    y: height * (1 - along(yaxis, point[key])),
    text: texts[axis.ranks.get(point.at[axis.index])],
    mayLead: points.length <= MOST_POINTS_WITH_LEADS || shown.best.has(point),
  }));
  const { labels, missing } = placeLabels(marks, width, height);
  const annotations = labels.map(({ mark, x, y, leads }) => ({
    x: Math.log10(mark.point.latency_ns),
    y: Math.log10(mark.point[key]),
    text: plotText(mark.text),
    font: { color: colour("soft") },
    borderpad: 0,
    ...(leads
      ? { ax: x - mark.x, ay: y - mark.y, arrowhead: 0, arrowwidth: 0.75, arrowcolor: colour("faint"), standoff: 5 }
      : { showarrow: false, xanchor: "center", yanchor: "middle", xshift: x - mark.x, yshift: mark.y - y }),
  }));
  return { annotations, missing };
}

const describePoint = (point) => [nameOf(point), FIGURES.map((figure) => written(point, figure)).join(", "), standingOf(point)[0]];

/** Gives the number of points that have no label. */
function drawPlot(target, key, axis) {
  const points = shown.points.filter((point) => point.latency_ns && point[key]);
  target.hidden = !points.length;
  if (!points.length) return 0;
  const [width, height] = [target.clientWidth - MARGIN.l - MARGIN.r, PLOT_PX - MARGIN.t - MARGIN.b];
  const axes = {
    xaxis: logAxis(points.map((point) => point.latency_ns), { title: "latency", format: formatTime, mostTicks: width / 56 }),
    yaxis: logAxis(points.map((point) => point[key]), { ...axis, mostTicks: height / 30 }),
  };
  const { annotations, missing } = annotate(points, key, axes, width, height);
  const traces = [...Map.groupBy(points, (point) => ranksOf(point, ACROSS)).values()].map((line) => traceOf(line, key));
  if (points.includes(table.picked)) {
    const marker = { symbol: "circle-open", size: 21, color: colour("accent"), line: { width: 2 } };
    traces.push({ x: [table.picked.latency_ns], y: [table.picked[key]], mode: "markers", hoverinfo: "skip", cliponaxis: false, marker });
  }
  const layout = { height: PLOT_PX, margin: { ...MARGIN, autoexpand: false }, ...axes, annotations };
  plotPoints(target, traces, layout, (index) => describePoint(DATA.points[index]), (index) => pickPoint(DATA.points[index]));
  return missing;
}

function drawPlots() {
  // Both are shown before either is measured, since one alone is twice as wide.
  $("rate-plot").hidden = $("memory-plot").hidden = false;
  const missing =
    drawPlot($("rate-plot"), "samples_per_second", { title: DATA.unit, format: formatCount }) +
    drawPlot($("memory-plot"), "peak_bytes", { title: "peak memory", format: formatBytes, step: BYTE_UNITS.step });
  $("unlabelled").textContent = missing ? "Some points have no room for a label. Select one to see what it is, or show fewer." : "";
}

function describePicked() {
  if (!shown.points.includes(table.picked)) table.picked = null;
  const [name, figures, standing] = table.picked ? describePoint(table.picked) : [];
  const selected = name ? `The selected point is ${name}: ${figures}${standing && ` (${standing})`}.` : "";
  $("picked").textContent = shown.points.length ? selected : "No point is within these filters and limits.";
}

function pickPoint(point) {
  table.picked = point;
  announce("pick");
}

/** Rows without a value come last, whichever the direction. */
function inOrder(a, b) {
  const [one, other] = [a, b].map((point) => point.values[table.column]).map((value) => (Array.isArray(value) ? value.at(-1) : value));
  if (one === null || other === null) return (one === null) - (other === null);
  return (table.rising ? 1 : -1) * (typeof one === "number" ? one - other : NATURAL.compare(one, other));
}

function sortBy(column) {
  table.rising = column !== table.column || !table.rising;
  table.column = column;
  for (const heading of HEADINGS) heading.removeAttribute("aria-sort");
  HEADINGS[column].setAttribute("aria-sort", table.rising ? "ascending" : "descending");
  listRows();
}

function rowOf(point) {
  const [device, ...cells] = point.cells;
  const [words, tone] = standingOf(point);
  return element(
    "tr", { class: point === table.picked ? "picked" : null, onclick: () => pickPoint(point) },
    element("th", { scope: "row", class: tone, "data-standing": tone && words }, device),
    ...cells.map((cell) => element("td", {}, cell)),
    element("td", { class: point.error && "error" }, words && element("span", { class: `pill ${tone}` }, words), point.error && ` ${point.error}`),
  );
}

function listRows() {
  const wanted = shown.points.filter((point) => shown.best.has(point) || !$("only-best").checked);
  if (table.column !== null) wanted.sort(inOrder);
  const points = wanted.filter((point, index) => index < MOST_ROWS || shown.best.has(point) || point === table.picked);
  $("rows").replaceChildren(...points.map(rowOf));
  $("row-count").textContent = points.length < DATA.points.length ? `${formatWhole(points.length)} of ${formatWhole(DATA.points.length)}` : "";
  $("rows-left-out").textContent =
    points.length < wanted.length ? `After the first ${formatWhole(MOST_ROWS)} rows, only the best are listed. Sort or filter to see others.` : "";
}

DATA.points.forEach((point, index) => (point.index = index));
if (ALONG) $("along").textContent = `Each line follows ${ALONG.name}, which is the number beside each point.`;
for (const draw of [describePicked, showLeaders, drawPlots, listRows]) {
  draw();
  when("filter pick", oncePerFrame(draw));
}
when("theme resize", drawPlots);
$("only-best").addEventListener("change", listRows);
HEADINGS.forEach((heading, column) => heading.firstChild.addEventListener("click", () => sortBy(column)));
