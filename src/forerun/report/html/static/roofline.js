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
  describeRoofline(byKind.size);
}

function describeRoofline(points) {
  const name = view.run.places[view.device];
  const { bandwidth, roofs } = view.run.devices[view.device];
  const limits = roofs.map(([dtype, rate]) => `${dtype} ${formatCount(rate, "FLOP/s")}`);
  const roofed = points && bandwidth && limits.length;
  const remarks = [
    points ? `A point is the ops of one shape on ${name}, sized by their time.` : `No op on ${name} has a count of FLOPs.`,
    points > MOST_POINTS && `The ${MOST_POINTS} costliest are drawn.`,
    roofed && rooflinePoints.some((point) => point.rate > 1.05 * point.intensity * bandwidth) && "Data in a cache lifts a point above the slope.",
  ];
  $("roofline-hint").textContent = remarks.filter(Boolean).join(" ");
  $("roofs").replaceChildren(roofed ? legendKey("faint", [`memory ${formatCount(bandwidth, "B/s")}`, ...limits].join(" · "), "line") : "");
  $("roofline-plot").hidden = !points;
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
  const fills = palette.map((entry) => colour(entry.name));
  const dots = (points, hoverinfo, marker) => ({
    x: points.map((point) => point.intensity),
    y: points.map((point) => point.rate),
    mode: "markers",
    hoverinfo,
    marker: {
      size: points.map((point) => 7 + 17 * Math.sqrt(point.time / rooflinePoints[0].time)),
      color: points.map((point) => fills[run.colour[point.node]]),
      ...marker,
    },
  });
  const selected = rooflinePoints.filter((point) => view.node >= 0 && point.kind === run.kindOf(view.node));
  const traces = [
    ...lines,
    dots(rooflinePoints, "none", { opacity: 0.75, line: { color: colour("card"), width: 0.75 } }),
    dots(selected, "skip", { opacity: 1, line: { color: colour("ink"), width: 2 } }),
  ];
  const layout = { height: 280, margin: { l: 58, r: 8, t: 8, b: 38 }, xaxis, yaxis, hovermode: "closest" };
  plot($("roofline-plot"), traces, { ...layout, uirevision: `${run.label} ${view.device}` }, { doubleClick: "reset" });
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
