// The axes of a sweep: a line runs along one, and each other has a look and a filter of its own.

const DASHES = [[20, 0], [7, 3], [2, 3], [13, 4], [4, 7]];
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "triangle-down", "star", "triangle-left", "triangle-right"];
const GLYPHS = "●■◆▲▼★◀▶";
const THEME_COLOURS = 8;
const GOLDEN_ANGLE = 137.5;

/** `at` gives the look of a value by its rank. */
const LOOKS = {
  /** Past the theme's own, colours are deeper, and each hue is as far as it can be from the earlier ones. */
  colour: { at: (rank) => (rank < THEME_COLOURS ? colour(`op${rank}`) : `hsl(${Math.round(rank * GOLDEN_ANGLE + 340) % 360}, 72%, 44%)`), shownAtFirst: 24 },
  /** Pixels on and off. */
  dash: { at: (rank) => DASHES[rank] ?? [3 * rank + 3, 3], shownAtFirst: DASHES.length },
  symbol: { at: (rank) => SYMBOLS[rank % SYMBOLS.length], shownAtFirst: SYMBOLS.length },
};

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
  // However many choices there are, the page opens with the best of them in sight.
  for (const point of axis.isTask ? [] : DATA.points) if (point.best) axis.shown.add(point.at[axis.index]);
});
if (ALONG) ALONG.shown = new Set(ALONG.values);

const ranksOf = (point, axes) => axes.map((axis) => axis.ranks.get(point.at[axis.index])).join();
const nameOf = (point) => [point.at[0], ...VARYING.filter((axis) => axis.index).map((axis) => `${axis.name} ${point.at[axis.index]}`)].join(", ");
const lookAt = (look, rank) => LOOKS[look].at(rank);

function lookOf(point, look) {
  const axis = ACROSS.find((each) => each.look === look);
  return lookAt(look, axis ? axis.ranks.get(point.at[axis.index]) : 0);
}

function swatch(look, rank) {
  if (look === "colour") return element("i", { style: `background:${rank < THEME_COLOURS ? `var(--op${rank})` : lookAt(look, rank)}` });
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
    return element("label", {}, box, swatch(axis.look, rank), value);
  };
  return element("div", { role: "group", "aria-label": axis.name }, element("span", { class: "faint" }, axis.name), ...axis.values.map(choice));
}

$("filters").replaceChildren(...VARYING.map(filterOf));
