// Quantities, written as forerun.units writes them.

const TIME_UNITS = { step: 1000, names: ["ns", "us", "ms", "s"] };
const BYTE_UNITS = { step: 1024, names: ["B", "KiB", "MiB", "GiB", "TiB"] };
const EVEN_DIGITS = new Intl.NumberFormat("en", { maximumSignificantDigits: 3, roundingMode: "halfEven" });
const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0, roundingMode: "halfEven" });

/** The largest unit of which an amount makes at least one. */
function unitFor(amount, { step, names }) {
  let power = 0;
  while (Math.abs(amount) / step ** power >= step - 0.5 && power < names.length - 1) power++;
  return { size: step ** power, name: names[power] };
}

function formatIn(amount, units) {
  const { size, name } = unitFor(amount, units);
  const scaled = amount / size;
  // Python rounds an exact tie to the even digit; toPrecision would round it up.
  const digits =
    Math.abs(scaled) >= 999.5 ? WHOLE.format(scaled).replaceAll(",", "")
    : Number.isInteger(scaled * 1024) ? EVEN_DIGITS.format(scaled)
    : Number(scaled.toPrecision(3));
  return `${digits} ${name}`.trim();
}

const formatTime = (ns) => formatIn(ns, TIME_UNITS);
const formatBytes = (bytes) => formatIn(bytes, BYTE_UNITS);
const formatCount = (count, unit = "") =>
  formatIn(count, { step: 1000, names: ["", ..."kMGTPE"].map((prefix) => prefix + unit) });
const formatWhole = (count) => WHOLE.format(count);
const formatPercent = (share) => (share > 0 && share < 0.005 ? "<1%" : `${WHOLE.format(100 * share)}%`);
const counted = (count, noun) => `${formatWhole(count)} ${noun}${count === 1 ? "" : "s"}`;

/** The end of a scoped name tells it from its neighbours. It is cut at a slash if one is near. */
function shortened(name, most) {
  if (name.length <= most) return name;
  const end = name.slice(1 - most);
  const slash = end.indexOf("/");
  return `…${slash > 0 && slash < most / 2 ? end.slice(slash) : end}`;
}

/** Each name is cut in one place: the first of these that tells the most names apart. */
function shortenedApart(names, most) {
  const half = most >> 1;
  const cuts = [(name) => shortened(name, most), (name) => `${name.slice(0, half)}…${name.slice(half + 1 - most)}`, (name) => `${name.slice(0, most - 1)}…`];
  const choices = cuts.map((cut) => names.map((name) => (name.length <= most ? name : cut(name))));
  return choices.reduce((best, choice) => (new Set(choice).size > new Set(best).size ? choice : best));
}
