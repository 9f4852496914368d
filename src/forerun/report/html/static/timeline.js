// The timeline's axes, and how the mouse, a finger and the keys zoom and select in it.

// A link from gpu:0 to gpu:1 is labelled "gpu:0 → 1".
const NUMBERED_ENDS = /^(.*:)(\d+) -> \1(\d+)$/;
const LETTER_PX = 6.2;
const REACH_PX = { mouse: 3, touch: 14 };

const PLACE_NAMES = BANDS.map((band) => band.run.places[band.place].replace(NUMBERED_ENDS, "$1$2 -> $3").replace(" -> ", " → "));

const bandLabels = () => shortenedApart(PLACE_NAMES, Math.max(9, Math.min(Math.floor($("tracks").clientWidth / 4 / LETTER_PX), 26)));

const TIME = new Ruler(view, LONGEST_NS, "span", $("tracks"), () =>
  Math.round(Math.max(66, 12 + LETTER_PX * Math.max(...bandLabels().map((label) => label.length)))),
);

function zoomAboutSelection(factor) {
  const middle = view.node < 0 ? -1 : view.run.start[view.node] + view.run.duration[view.node] / 2;
  TIME.zoomBy(factor, view.chosen && view.from <= middle && middle <= view.to ? middle : (view.from + view.to) / 2);
}

function zoomToSelection() {
  if (view.node < 0) return;
  const margin = 2 * view.run.duration[view.node] || LONGEST_NS / view.run.size;
  TIME.show(view.run.start[view.node] - margin, view.run.end(view.node) + margin);
}

function paintBars() {
  $("bars").style.left = `${TIME.margins().l}px`;
  new Painter($("bars"), TIME.width()).paint();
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
  return TIME.drawFrame($("time-axes"), bandsHeight, yaxis);
}

/** [run, node] under the pointer, or null. */
function nodeUnder(event, reachPx = REACH_PX.mouse) {
  const y = event.clientY - $("bars").getBoundingClientRect().top;
  const band = BANDS.find(({ top, height }) => top <= y && y < top + height);
  const nodes = band && lanesOf(band)[Math.floor(((y - band.top) / band.height) * lanesOf(band).length)];
  const time = TIME.timeAt(event);
  if (!nodes || time < view.from || time > view.to) return null;
  const node = nearestIn(band.run, nodes, time);
  const reach = (reachPx * (view.to - view.from)) / TIME.width();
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
  ArrowLeft: (event) => (event.shiftKey ? TIME.panBy(-0.2) : step(-1, 0)),
  ArrowRight: (event) => (event.shiftKey ? TIME.panBy(0.2) : step(1, 0)),
  ArrowUp: () => step(0, -1),
  ArrowDown: () => step(0, 1),
  "+": () => zoomAboutSelection(ZOOM_STEP),
  "=": () => zoomAboutSelection(ZOOM_STEP),
  "-": () => zoomAboutSelection(1 / ZOOM_STEP),
  0: () => TIME.show(0, LONGEST_NS),
  Enter: zoomToSelection,
};

function keepSelectionInSight() {
  const { run, node } = view;
  if (node < 0 || (run.end(node) > view.from && run.start[node] < view.to)) return;
  TIME.panBy((run.start[node] - view.from) / (view.to - view.from) - 0.4);
}

await drawTimeAxes();
paintBars();
TIME.follow($("time-axes"));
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
