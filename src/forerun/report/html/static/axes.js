// The axes of a sweep: a line runs along one, and each other has a look and a filter of its own.

const LOOKS = {
  colour: { values: [0, 1, 2, 3, 4, 5, 6, 7].map((rank) => `op${rank}`), shownAtFirst: 24 },
  /** Pixels on and off. */
  dash: { values: [[20, 0], [7, 3], [2, 3], [13, 4], [4, 7]], shownAtFirst: 5 },
  symbol: { values: ["circle", "square", "diamond", "triangle-up", "triangle-down", "star"], shownAtFirst: 6 },
};
const GLYPHS = "●■◆▲▼★";

const AXES = DATA.axes.map((axis, index) => {
  const values = [...new Set(DATA.points.map((point) => point.at[index]))];
  return { ...axis, index, values, ranks: new Map(values.map((value, rank) => [value, rank])) };
});
const VARYING = AXES.filter((axis) => axis.values.length > 1);
/** The batch, or else the dimension with the most values. Undefined if no dimension varies. */
const ALONG = VARYING.filter((axis) => axis.isSize).sort((a, b) => b.isBatch - a.isBatch || b.values.length - a.values.length)[0];
const ACROSS = VARYING.filter((axis) => axis !== ALONG);

ACROSS.forEach((axis, rank) => {
  axis.look = (ALONG ? ["colour", "dash", "symbol"] : ["colour", "symbol"])[rank];
  axis.shown = new Set(axis.values.slice(0, LOOKS[axis.look]?.shownAtFirst ?? 1));
});

const shownPoints = () => DATA.points.filter((point) => ACROSS.every((axis) => axis.shown.has(point.at[axis.index])));
const lineOf = (point) => ACROSS.map((axis) => axis.ranks.get(point.at[axis.index])).join();
const nameOf = (point) => [point.at[0], ...VARYING.filter((axis) => axis.index).map((axis) => `${axis.name} ${point.at[axis.index]}`)].join(", ");
const lookAt = (look, rank) => LOOKS[look].values[rank % LOOKS[look].values.length];

function lookOf(point, look) {
  const axis = ACROSS.find((each) => each.look === look);
  return lookAt(look, axis ? axis.ranks.get(point.at[axis.index]) : 0);
}

function swatch(look, rank) {
  if (look === "colour") return element("i", { style: `background:var(--${lookAt(look, rank)})` });
  if (look === "symbol") return element("span", { "aria-hidden": true }, GLYPHS[rank % GLYPHS.length]);
  if (look !== "dash") return null;
  const [on, off] = lookAt(look, rank);
  return element("i", { class: "dash", style: `background:repeating-linear-gradient(90deg,currentColor 0 ${on}px,#0000 0 ${on + off}px)` });
}

function filterOf(axis) {
  const choice = (value, rank) => {
    const onchange = ({ target }) => {
      axis.shown[target.checked ? "add" : "delete"](value);
      announce("filter");
    };
    const box = element("input", { type: "checkbox", checked: axis.shown.has(value) ? "" : null, autocomplete: "off", onchange });
    return element("label", { title: value }, box, swatch(axis.look, rank), shortened(value, 32));
  };
  return element("div", { role: "group", "aria-label": axis.name }, element("span", { class: "faint" }, axis.name), ...axis.values.map(choice));
}

$("filters").replaceChildren(...ACROSS.map(filterOf));
