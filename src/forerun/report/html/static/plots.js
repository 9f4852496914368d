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
