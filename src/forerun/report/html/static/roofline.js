// The ops of one device against its peak rates. Ops of the same kind and shapes are one point.

const MOST_POINTS = 400;
const ROOFLINE_PX = 320;
// Ops on a few numbers would stretch the plot over ten powers of ten.
const LEAST_RATE_SHARE = 1e-5;
const LEAST_TIME_SHARE = 0.01;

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
  const points = [...byKind.values()].sort((a, b) => b.time - a.time);
  for (const point of points) {
    point.intensity = point.kind.flops / point.kind.bytes;
    point.rate = (1e9 * point.kind.flops * point.nodes) / point.time;
  }
  const fastest = points.reduce((most, point) => Math.max(most, point.rate), 0);
  const matters = (point) => point.rate >= LEAST_RATE_SHARE * fastest || point.time >= LEAST_TIME_SHARE * run.busy[view.device];
  rooflinePoints = points.filter(matters).slice(0, MOST_POINTS);
  describeRoofline(points.length);
}

function describeRoofline(points) {
  const name = view.run.places[view.device];
  const { bandwidth, roofs } = view.run.devices[view.device];
  const limits = roofs.map(([dtype, rate]) => `${dtype} ${formatCount(rate, "FLOP/s")}`);
  const roofed = points && bandwidth && limits.length;
  const remarks = [
    points ? `Each point stands for the ops of one shape on ${name}, and is sized by their time.` : `No op on ${name} has a count of FLOPs.`,
    points > rooflinePoints.length && `The plot leaves out ${counted(points - rooflinePoints.length, "point")} with little time or work.`,
    roofed && rooflinePoints.some((point) => point.rate > 1.05 * point.intensity * bandwidth) && "Data in a cache lifts a point above the slope.",
  ];
  $("roofline-hint").textContent = remarks.filter(Boolean).join(" ");
  const keys = roofed ? [`memory ${formatCount(bandwidth, "B/s")}`, ...limits] : [];
  $("roofs").replaceChildren(...keys.map((text) => legendKey("faint", text, "line")));
  $("roofline-plot").hidden = !points;
}

function drawRoofline() {
  if (!rooflinePoints.length) return;
  const { run } = view;
  const { bandwidth, roofs } = run.devices[view.device];
  const ridges = bandwidth ? roofs.map(([, rate]) => rate / bandwidth) : [];
  const intensities = rooflinePoints.map((point) => point.intensity);
  const rates = rooflinePoints.map((point) => point.rate);
  const xaxis = logAxis([...intensities, ...ridges.map((ridge) => 2 * ridge)], { title: "FLOPs per byte", format: formatCount, mostTicks: 6 });
  const yaxis = logAxis([...rates, ...roofs.map(([, rate]) => rate)], { title: "FLOP/s", format: formatCount, mostTicks: 7 });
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
    customdata: points.map((point) => rooflinePoints.indexOf(point)),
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
  const layout = { height: ROOFLINE_PX, margin: { l: 58, r: 8, t: 8, b: 38 }, xaxis, yaxis, uirevision: `${run.label} ${view.device}` };
  plotPoints($("roofline-plot"), traces, layout, rooflineTip, (index) => {
    $("roofline-plot").focus({ preventScroll: true });
    select(view.run, rooflinePoints[index].node);
  });
}

function rooflineTip(index) {
  const { kind, nodes, time, intensity, rate } = rooflinePoints[index];
  return [
    `${kind.op} to ${kind.outputs[0] ?? "nothing"}`,
    `${counted(nodes, "op")}, ${formatTime(time)}`,
    `${formatCount(rate, "FLOP/s")} at ${formatCount(intensity)} FLOPs per byte`,
  ];
}

findPoints();
drawRoofline();
when("run device", findPoints);
when("run device select colours theme resize", oncePerFrame(drawRoofline));
