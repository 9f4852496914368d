// The ops of one device against its peak rates. Ops of the same kind and shapes are one point.

const MOST_POINTS = 400;

let rooflinePoints = [];

function findPoints() {
  const { run } = view;
  const byKind = new Map();
  for (const node of run.lanes[view.device].flat()) {
    const kind = run.kindOf(node);
    if (!kind.flops || !kind.bytes) continue;
    const point = byKind.get(kind) ?? byKind.set(kind, { kind, node, nodes: 0, time: 0 }).get(kind);
    point.nodes++;
    point.time += run.duration[node];
  }
  rooflinePoints = [...byKind.values()].sort((a, b) => b.time - a.time).slice(0, MOST_POINTS);
  for (const point of rooflinePoints) {
    point.intensity = point.kind.flops / point.kind.bytes;
    point.rate = (1e9 * point.kind.flops * point.nodes) / point.time;
  }
  const some = byKind.size > MOST_POINTS ? ` The ${MOST_POINTS} costliest are drawn.` : "";
  $("roofline-hint").textContent = byKind.size
    ? `On ${run.places[view.device]}. A point is the ops of one shape, sized by their time.${some}`
    : `No op on ${run.places[view.device]} has a count of FLOPs.`;
  $("roofline-plot").hidden = !byKind.size;
}

/** A logarithmic axis over these values, with a tick at each power of ten. */
function decades(values, format, title) {
  const range = [Math.log10(Math.min(...values)) - 0.35, Math.log10(Math.max(...values)) + 0.45];
  const tickvals = [];
  for (let power = Math.floor(range[0]); power <= range[1]; power++) tickvals.push(10 ** power);
  return plotAxis({ type: "log", range, tickvals, ticktext: tickvals.map(format), title: { text: title, standoff: 6 } });
}

function drawRoofline() {
  if (!rooflinePoints.length) return;
  const { run } = view;
  const { bandwidth, roofs } = run.devices[view.device];
  const ridges = bandwidth ? roofs.map(([, rate]) => rate / bandwidth) : [];
  const intensities = rooflinePoints.map((point) => point.intensity);
  const rates = rooflinePoints.map((point) => point.rate);
  const xaxis = decades([...intensities, ...ridges], (value) => formatCount(value), "FLOPs per byte");
  const yaxis = decades([...rates, ...roofs.map(([, rate]) => rate)], (value) => formatCount(value), "FLOP/s");
  const [left, right] = xaxis.range.map((power) => 10 ** power);
  const lines = ridges.map((ridge, index) => ({
    x: index ? [ridge, right] : [left, ridge, right],
    y: (index ? [ridge, ridge] : [left, ridge, ridge]).map((intensity) => intensity * bandwidth),
    mode: "lines",
    hoverinfo: "skip",
    line: { color: colour("faint"), width: 1.5, dash: index ? "dot" : "solid" },
  }));
  const annotations = ridges.map((_, index) => ({
    text: plotText(`${roofs[index][0]} ${formatCount(roofs[index][1], "FLOP/s")}`),
    xref: "paper", x: 1, xanchor: "right", y: Math.log10(roofs[index][1]), yanchor: "bottom", yshift: index ? 0 : 6, showarrow: false,
  }));
  if (ridges.length) {
    const text = `memory ${formatCount(bandwidth, "B/s")}`;
    const power = (xaxis.range[0] + Math.log10(ridges[0])) / 2;
    annotations.push({ text, x: power, y: power + Math.log10(bandwidth), xanchor: "right", yanchor: "bottom", showarrow: false });
  }
  const selected = rooflinePoints.map((point) => view.node >= 0 && point.kind === run.kindOf(view.node));
  const marker = {
    size: rooflinePoints.map((point) => 6 + 18 * Math.sqrt(point.time / rooflinePoints[0].time)),
    color: rooflinePoints.map((point) => colourNameOf(run, point.node)).map(colour),
    opacity: selected.map((is) => (is ? 1 : 0.75)),
    line: { color: selected.map((is) => colour(is ? "ink" : "card")), width: selected.map((is) => (is ? 2 : 0.75)) },
  };
  const points = { x: intensities, y: rates, mode: "markers", marker, hoverinfo: "none" };
  const layout = { height: 300, margin: { l: 52, r: 8, t: 8, b: 38 }, xaxis, yaxis, annotations, hovermode: "closest" };
  plot($("roofline-plot"), [...lines, points], { ...layout, uirevision: `${run.label} ${view.device}` }, { doubleClick: "reset" });
  listenToRoofline?.($("roofline-plot"));
  listenToRoofline = null;
}

let listenToRoofline = (target) => {
  target.on("plotly_click", ({ points }) => select(view.run, rooflinePoints[points[0].pointIndex].node));
  target.on("plotly_unhover", hideTip);
  target.on("plotly_hover", ({ points, event }) => {
    const { kind, nodes, time, intensity, rate } = rooflinePoints[points[0].pointIndex];
    const speed = `${formatCount(rate, "FLOP/s")} at ${formatCount(intensity)} FLOPs per byte`;
    showTip(event, `${kind.op} to ${kind.outputs[0] ?? "nothing"}`, `${counted(nodes, "op")}, ${formatTime(time)}`, speed);
  });
};

findPoints();
drawRoofline();
when("run device", findPoints);
when("run device select colours theme resize", oncePerFrame(drawRoofline));
