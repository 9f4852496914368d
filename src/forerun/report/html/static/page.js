// What every page has: its data, a theme, a tooltip, and elements whose content is always text.

const $ = (id) => document.getElementById(id);
const DATA = JSON.parse($("data").textContent);

/** Strings among the children become text, never markup. Keys such as `onclick` take a listener. */
function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) made.addEventListener(key.slice(2), value);
    else if (value != null) made.setAttribute(key, value);
  }
  made.append(...children.filter(Boolean));
  return made;
}

/** A long name breaks after a slash rather than inside a word. */
const breakable = (name) => element("span", {}, ...name.split(/(?<=\/)/).flatMap((part) => [part, element("wbr")]));

const announce = (event) => document.dispatchEvent(new Event(`forerun-${event}`));

function when(events, listener) {
  for (const event of events.split(" ")) document.addEventListener(`forerun-${event}`, () => listener());
}

/** However often it is asked for, `draw` runs once before the next frame. */
function oncePerFrame(draw) {
  let due = false;
  return () => {
    if (due) return;
    due = true;
    requestAnimationFrame(() => {
      due = false;
      draw();
    });
  };
}

/** The present value of a colour of the style sheet, such as "ink" or "op0". */
const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();

const legendKey = (name, text, shape) =>
  element("span", {}, element("i", { class: shape, style: `background:var(--${name})` }), text);

const meter = (name, share) =>
  element("div", { class: "meter" }, share > 0 && element("i", { style: `width:${100 * share}%;background:var(--${name})` }));

function showTip({ clientX, clientY }, title, ...lines) {
  const tip = $("tip");
  tip.replaceChildren(element("b", {}, title), ...lines.map((line) => element("div", {}, line)));
  tip.hidden = false;
  tip.style.left = "0";
  const below = clientY + 16 + tip.offsetHeight < innerHeight;
  tip.style.top = `${below ? clientY + 16 : clientY - 10 - tip.offsetHeight}px`;
  tip.style.left = `${Math.max(0, Math.min(clientX + 14, innerWidth - tip.offsetWidth - 20))}px`;
}

function hideTip() {
  $("tip").hidden = true;
}

const SYSTEM_IS_DARK = matchMedia("(prefers-color-scheme: dark)");

/** A theme other than the system's is remembered, and page.html reads it back. */
function setTheme(dark) {
  const theme = dark ? "dark" : "light";
  document.documentElement.dataset.theme = theme;
  try {
    if (dark === SYSTEM_IS_DARK.matches) localStorage.removeItem("forerun-theme");
    else localStorage.setItem("forerun-theme", theme);
  } catch {
    // A notebook's frame has no storage.
  }
  announce("theme");
}

$("theme").addEventListener("click", () => setTheme(document.documentElement.dataset.theme !== "dark"));
SYSTEM_IS_DARK.addEventListener("change", (query) => setTheme(query.matches));
addEventListener("resize", oncePerFrame(() => announce("resize")));
addEventListener("scroll", hideTip);
// A finger never leaves what it has tapped, so its next touch takes the tooltip away.
addEventListener("pointerdown", hideTip);

/** `actions` has a function for each key. Shortcuts of the browser, and keys in a child control, pass. */
function handleKeys(target, actions) {
  target.addEventListener("keydown", (event) => {
    if (event.target !== target || event.ctrlKey || event.metaKey || event.altKey || !actions[event.key]) return;
    event.preventDefault();
    actions[event.key](event);
  });
}
