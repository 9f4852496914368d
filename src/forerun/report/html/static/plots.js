// Plotly, unpacked from the page and dressed in its theme. Only SVG traces are used, so WebGL is not needed.

{
  const text = atob($("plotly").textContent);
  const packed = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) packed[index] = text.charCodeAt(index);
  const source = new Response(packed).body.pipeThrough(new DecompressionStream("gzip"));
  document.head.append(element("script", {}, await new Response(source).text()));
}

/** Plotly reads tags and entities in any text that it draws, so every name must pass through this. */
const plotText = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function plotAxis(settings) {
  const line = colour("line");
  return { gridcolor: colour("track"), linecolor: line, zeroline: false, ticklabelstandoff: 4, exponentformat: "none", ...settings };
}

// Plotly takes every touch for the start of a zoom. Kept from it, a swipe scrolls and a tap becomes a click.
for (const type of ["touchstart", "touchmove", "touchend"]) {
  addEventListener(type, (event) => event.target.closest?.(".js-plotly-plot") && event.stopPropagation(), { capture: true, passive: true });
}

/** Draws or redraws at the width that the element has now. Call it again on "theme" and "resize". */
function plot(target, traces, layout, config = {}) {
  const theme = {
    width: Math.max(target.clientWidth, 240),
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: colour("faint") },
    showlegend: false,
  };
  return Plotly.react(target, traces, { ...theme, ...layout }, { displayModeBar: false, showTips: false, ...config });
}

const TICK_SERIES = [[1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8], [1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3], [1]];

/** A logarithmic axis over these values, whose ticks are round numbers in units that grow by `step`. */
function logAxis(values, { title, format, mostTicks, step = 1000 }) {
  const [low, high] = [Math.min, Math.max].map((pick) => Math.log10(values.reduce((a, b) => pick(a, b))));
  const margin = Math.max(0.07 * (high - low), 0.08);
  const range = [low - margin, high + margin];
  const powers = [-3, -2, -1, 0, 1, 2, 3, 4, 5, 6].flatMap((power) => [1, 10, 100].map((tens) => tens * step ** power));
  const choices = TICK_SERIES.map((series) =>
    powers.flatMap((power) => series.map((factor) => factor * power)).filter((tick) => range[0] <= Math.log10(tick) && Math.log10(tick) <= range[1]),
  );
  const ticks = choices.find((each) => each.length <= mostTicks) ?? choices.at(-1);
  const tickvals = ticks.filter((_, index) => index % Math.ceil(ticks.length / Math.max(mostTicks, 2)) === 0);
  const ticktext = tickvals.map((tick) => format(tick));
  return plotAxis({ type: "log", range, tickvals, ticktext, tickangle: 0, title: { text: title, standoff: 6 } });
}

const LISTENING = new WeakSet();

/** A plot of points. `tipOf` gives the lines of a tooltip, and it and `onPick` take a point's `customdata`. */
function plotPoints(target, traces, layout, tipOf, onPick = () => {}) {
  plot(target, traces, { ...layout, hovermode: "closest" }, { doubleClick: "reset" });
  if (LISTENING.has(target)) return;
  LISTENING.add(target);
  target.on("plotly_hover", ({ points, event }) => showTip(event, ...tipOf(points[0].customdata)));
  target.on("plotly_unhover", hideTip);
  target.on("plotly_click", ({ points, event }) => {
    showTip(event, ...tipOf(points[0].customdata));
    onPick(points[0].customdata);
  });
}
