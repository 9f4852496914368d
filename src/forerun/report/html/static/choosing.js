// Which points of a sweep the reader's filters and limits leave, and which of those are the best.

/** `size` is that of the unit in which a limit is typed. With `sign`, lower is better. */
const FIGURES = [
  { key: "latency_ns", title: "Lowest latency", sign: 1, size: 1e6, format: formatTime },
  { key: "samples_per_second", title: "Highest throughput", sign: -1, size: 1, format: (rate) => `${formatCount(rate)} ${DATA.unit}` },
  { key: "peak_bytes", title: "Least memory", sign: 1, size: 2 ** 30, format: formatBytes },
];

const written = (point, { key, format }) => (point.doubts[key] ?? "") + format(point[key]);
const isCandidate = (point) => point.fits && point.samples_per_second;

/** Made anew when a filter or a limit changes. `best` and `bestOnDevice` are sets of the `points`. */
const shown = { points: [], best: new Set(), bestOnDevice: new Set() };

/** The rule of `best_trade_offs` in results/sweep.py, which a test holds this to. */
function bestTradeOffs(points) {
  const costs = points.map((point) => ({ point, own: [point.latency_ns, 1 / point.samples_per_second, point.peak_bytes] }));
  costs.sort((a, b) => a.own[0] - b.own[0] || a.own[1] - b.own[1] || a.own[2] - b.own[2]);
  const beats = (other, own, slack) => other.every((cost, at) => cost <= own[at] * slack) && other.some((cost, at) => cost * slack < own[at]);
  const kept = [];
  for (const each of costs) {
    if (!kept.some(({ own }) => beats(own, each.own, 1) || beats(own, each.own, 1 + DATA.negligible))) kept.push(each);
  }
  return kept.map(({ point }) => point);
}

function bestAmong(points, axes) {
  const rivals = Map.groupBy(points.filter(isCandidate), (point) => ranksOf(point, axes));
  return new Set([...rivals.values()].flatMap(bestTradeOffs));
}

function choosePoints() {
  const limits = FIGURES.map((figure) => [figure, $(`limit-${figure.key}`).valueAsNumber]).filter(([, limit]) => limit >= 0);
  const isWithin = (point) => limits.every(([{ key, sign, size }, limit]) => point[key] !== null && sign * point[key] <= sign * limit * size);
  const isTicked = (point) => VARYING.every((axis) => axis.shown.has(point.at[axis.index]));
  const onlyFitting = $("only-fitting").checked;
  const tasks = AXES.filter((axis) => axis.isTask);
  shown.points = DATA.points.filter((point) => isTicked(point) && isWithin(point) && (point.fits || !onlyFitting));
  shown.best = bestAmong(shown.points, tasks);
  shown.bestOnDevice = bestAmong(shown.points, [AXES[0], ...tasks]);
}

/** [words, tone] */
function standingOf(point) {
  if (point.error) return ["failed", "bad"];
  if (!point.fits) return ["does not fit", "bad"];
  return shown.best.has(point) ? ["best", "good"] : [shown.bestOnDevice.has(point) ? "best on device" : "", ""];
}

choosePoints();
when("filter", choosePoints);
$("limits").addEventListener("input", () => announce("filter"));
