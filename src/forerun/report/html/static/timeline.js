// The timeline's axes, and how the mouse, a finger and the keys zoom and select in it.

// A link from gpu:0 to gpu:1 is labelled "gpu:0 → 1".
const NUMBERED_ENDS = /^(.*:)(\d+) -> \1(\d+)$/;
const LETTER_PX = 6.2;
const RIGHT_PX = 12;
const AXIS_PX = 24;
const REACH_PX = { mouse: 3, touch: 14 };
const ZOOM_STEP = 2;

const PLACE_NAMES = BANDS.map((band) => band.run.places[band.place].replace(NUMBERED_ENDS, "$1$2 -> $3").replace(" -> ", " → "));

const bandLabels = () => shortenedApart(PLACE_NAMES, Math.max(9, Math.min(Math.floor($("tracks").clientWidth / 4 / LETTER_PX), 26)));

/** The memory plot has the same margins, so that its times line up. */
function timeMargins() {
  const longest = Math.max(...bandLabels().map((label) => label.length));
  return { l: Math.round(Math.max(66, 12 + LETTER_PX * longest)), r: RIGHT_PX, t: 0, b: AXIS_PX, autoexpand: false };
}

const TIME_UNIT = unitFor(LONGEST_NS, TIME_UNITS);
const barsWidth = () => Math.max($("tracks").clientWidth - timeMargins().l - RIGHT_PX, 100);
const timeAxis = () =>
  plotAxis({
    range: [view.from / TIME_UNIT.size, view.to / TIME_UNIT.size],
    ticksuffix: ` ${TIME_UNIT.name}`,
    tickangle: 0,
    nticks: Math.round(Math.min(2 + barsWidth() / 110, 9)),
  });
const timeAt = ({ clientX }) =>
  view.from + ((clientX - $("bars").getBoundingClientRect().left) / barsWidth()) * (view.to - view.from);

function zoomBy(factor, fixed) {
  showSpan(fixed - (fixed - view.from) / factor, fixed + (view.to - fixed) / factor);
}

function panBy(share) {
  const shift = share * (view.to - view.from);
  showSpan(view.from + shift, view.to + shift);
}

function zoomAboutSelection(factor) {
  const middle = view.node < 0 ? -1 : view.run.start[view.node] + view.run.duration[view.node] / 2;
  zoomBy(factor, view.chosen && view.from <= middle && middle <= view.to ? middle : (view.from + view.to) / 2);
}

function zoomToSelection() {
  if (view.node < 0) return;
  const margin = 2 * view.run.duration[view.node] || LONGEST_NS / view.run.size;
  showSpan(view.run.start[view.node] - margin, view.run.end(view.node) + margin);
}

/** Lets a plot that has the time axis zoom all of them. A plain wheel is left to scroll the page. */
function followZoom(target) {
  target.on("plotly_relayout", (change) => {
    const ends = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    if (ends.some((end) => end !== undefined)) showSpan(...target.layout.xaxis.range.map((end) => end * TIME_UNIT.size));
  });
  target.on("plotly_doubleclick", () => showSpan(0, LONGEST_NS));
  target.addEventListener("mouseleave", hideTip);
  const onWheel = (event) => {
    if (event.ctrlKey || event.metaKey) zoomBy(Math.exp(-Math.max(-60, Math.min(event.deltaY, 60)) / 120), timeAt(event));
    else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) panBy((event.deltaX || event.deltaY) / barsWidth());
    else return;
    event.preventDefault();
  };
  target.addEventListener("wheel", onWheel, { passive: false });
  let fingerAt = 0;
  target.addEventListener("pointerdown", (event) => (fingerAt = event.clientX));
  // The style sheet leaves vertical swipes to the browser, which then sends no moves.
  target.addEventListener("pointermove", (event) => {
    if (event.pointerType !== "touch" || !event.isPrimary) return;
    panBy((fingerAt - event.clientX) / barsWidth());
    fingerAt = event.clientX;
  });
}

function paintBars() {
  $("bars").style.left = `${timeMargins().l}px`;
  new Painter($("bars"), barsWidth()).paint();
}

function drawTimeAxes() {
  const yaxis = plotAxis({
    range: [bandsHeight, 0],
    fixedrange: true,
    showgrid: false,
    tickvals: BANDS.map((band) => band.top + band.height / 2),
    ticktext: bandLabels().map(plotText),
    tickfont: { color: colour("soft") },
  });
  const xaxis = { ...timeAxis(), showgrid: false, showline: true, ticks: "outside", ticklen: 3, tickcolor: colour("line") };
  const layout = { height: bandsHeight + AXIS_PX, margin: timeMargins(), xaxis, yaxis, hovermode: false };
  return plot($("time-axes"), [], layout, { doubleClick: false });
}

/** [run, node] under the pointer, or null. */
function nodeUnder(event, reachPx = REACH_PX.mouse) {
  const y = event.clientY - $("bars").getBoundingClientRect().top;
  const band = BANDS.find(({ top, height }) => top <= y && y < top + height);
  const nodes = band && lanesOf(band)[Math.floor(((y - band.top) / band.height) * lanesOf(band).length)];
  const time = timeAt(event);
  if (!nodes || time < view.from || time > view.to) return null;
  const node = nearestIn(band.run, nodes, time);
  const reach = (reachPx * (view.to - view.from)) / barsWidth();
  return band.run.start[node] - reach <= time && time <= band.run.end(node) + reach ? [band.run, node] : null;
}

/** Selects a later or earlier node of the lane, or the nearest in a lower or higher one. */
function step(along, across) {
  const { run, node } = view;
  const lanes = BANDS.flatMap((band) => lanesOf(band).map((nodes) => ({ run: band.run, nodes })));
  if (!lanes.length) return;
  const own = node < 0 ? -1 : lanes.findIndex(({ nodes }) => nodes === run.lanes[run.place[node]][Math.max(run.lane[node], 0)]);
  const lane = lanes[own < 0 ? 0 : own + across];
  if (!lane) return;
  const nearest = nearestIn(lane.run, lane.nodes, node < 0 ? view.from : run.start[node] + run.duration[node] / 2);
  select(lane.run, lane.nodes[lane.nodes.indexOf(nearest) + (node < 0 ? 0 : along)] ?? nearest);
}

const TIMELINE_KEYS = {
  ArrowLeft: (event) => (event.shiftKey ? panBy(-0.2) : step(-1, 0)),
  ArrowRight: (event) => (event.shiftKey ? panBy(0.2) : step(1, 0)),
  ArrowUp: () => step(0, -1),
  ArrowDown: () => step(0, 1),
  "+": () => zoomAboutSelection(ZOOM_STEP),
  "=": () => zoomAboutSelection(ZOOM_STEP),
  "-": () => zoomAboutSelection(1 / ZOOM_STEP),
  0: () => showSpan(0, LONGEST_NS),
  Enter: zoomToSelection,
};

function keepSelectionInSight() {
  const { run, node } = view;
  if (node < 0 || (run.end(node) > view.from && run.start[node] < view.to)) return;
  panBy((run.start[node] - view.from) / (view.to - view.from) - 0.4);
}

await drawTimeAxes();
paintBars();
followZoom($("time-axes"));
when("span theme resize", oncePerFrame(drawTimeAxes));
when("span theme resize select colours search", oncePerFrame(paintBars));
when("select", keepSelectionInSight);
handleKeys($("tracks"), TIMELINE_KEYS);
$("only-critical").addEventListener("change", paintBars);
$("zoom-in").addEventListener("click", TIMELINE_KEYS["+"]);
$("zoom-out").addEventListener("click", TIMELINE_KEYS["-"]);
$("zoom-all").addEventListener("click", TIMELINE_KEYS[0]);
if (hiddenPlaces) $("hidden-places").textContent = `The ${formatWhole(hiddenPlaces)} least busy devices and links are not drawn.`;
$("tracks").addEventListener("mousemove", (event) => {
  const [run, node] = nodeUnder(event) ?? [];
  if (!run) return hideTip();
  const line = `${run.kindOf(node).op} · ${formatTime(run.duration[node])}`;
  showTip(event, run.name[node], line + (run.isCritical[node] ? " · on the critical path" : ""));
});
let reachPx = REACH_PX.mouse;
$("tracks").addEventListener("pointerdown", (event) => (reachPx = REACH_PX[event.pointerType] ?? REACH_PX.mouse));
// Plotly sends a click on only if the pointer was not dragged.
$("tracks").addEventListener("click", (event) => {
  const hit = nodeUnder(event, reachPx);
  $("tracks").focus({ preventScroll: true });
  if (hit) select(...hit);
});
