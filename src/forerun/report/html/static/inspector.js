// All that is known of the selected op.

const MOST_LISTED = 6;

/** Rows are [label, ...values]. A row without a value is left out, and so is a list without a row. */
function facts(...rows) {
  const filled = rows.filter(([, ...values]) => values.some(Boolean));
  const entries = filled.flatMap(([label, ...values]) => [element("dt", {}, label), element("dd", { "data-fact": label }, ...values)]);
  return entries.length && element("dl", {}, ...entries);
}

const aside = (text) => element("span", { class: "hint" }, text);
const code = (text) => element("code", {}, text);

function firstFew(items = [], show) {
  const rest = items.length - MOST_LISTED;
  return [...items.slice(0, MOST_LISTED).map((item) => show(item)), rest > 0 && aside(`and ${formatWhole(rest)} more`)];
}

function twinRows(run, node) {
  return RUNS.filter((other) => other !== run).map((other) => {
    const twin = other.twinOf(run, node);
    return [other.label, twin >= 0 && nodeLink(other, twin, `${formatTime(other.duration[twin])} on ${other.places[other.place[twin]]}`)];
  });
}

function describeNode(run, node) {
  const kind = run.kindOf(node);
  const duration = run.duration[node];
  const pill = (text, tone = "") => element("span", { class: `pill ${tone}` }, text);
  const withRate = (amount, text, unit) => (amount ? [text, duration && aside(formatCount((1e9 * amount) / duration, unit))] : []);
  const links = (nodes) => firstFew(nodes, (other) => nodeLink(run, other));
  return [
    element("h2", {}, breakable(run.name[node])),
    element(
      "p",
      { class: "pills" },
      pill(kind.op, "accent"),
      kind.bound && pill(`${kind.bound}-bound`),
      kind.folded && pill("worked out before the run"),
      run.isCritical[node] && pill("critical path", "bad"),
    ),
    facts(
      ["time", formatTime(duration), !run.isTransfer(node) && aside(`${formatPercent(duration / (run.total || 1))} of all ops' time`)],
      ...twinRows(run, node),
      ["basis", kind.basis, aside(DATA.bases[kind.basis])],
      ["on", run.places[run.place[node]], run.stream[node] && aside(`stream ${run.stream[node]}`)],
      ["host", run.hostWait[node] && `waited for ${formatTime(run.hostWait[node])}`, run.hostWait[node] && aside("assumed")],
      ["starts", !kind.folded && formatTime(run.start[node]), run.waited[node] && aside(`${formatTime(run.waited[node])} after it is ready`)],
      ["slack", !kind.folded && formatTime(run.slack[node])],
      ["repeats", kind.repeats > 1 && formatWhole(kind.repeats)],
    ),
    facts(
      ["inputs", ...kind.inputs.map(code)],
      ["outputs", ...kind.outputs.map(code)],
      ["formula", code(kind.formula)],
      ["work", ...withRate(kind.flops, formatCount(kind.flops, "FLOP"), "FLOP/s")],
      ["bytes", ...withRate(kind.bytes, formatBytes(kind.bytes), "B/s")],
    ),
    facts(
      ["layer", run.layers[run.layer[node]] && breakable(run.layers[run.layer[node]])],
      ["stands for", ...firstFew(run.origins[node], breakable)],
      ["waits for", ...links(run.inputs[node])],
      ["feeds", ...links(run.readersOf(node))],
    ),
  ];
}

/** What had the focus when the op was picked. */
let opener = null;

function closeInspector() {
  const hadFocus = $("inspector").contains(document.activeElement);
  select(view.run, -1, false);
  if (hadFocus) (opener?.checkVisibility() ? opener : $("tracks")).focus({ preventScroll: true });
}

/** On a narrow screen the panel lies over the page, whose scroll padding keeps what is in use clear of it. */
function keepOpenerClear() {
  const panel = $("inspector");
  const focused = document.activeElement;
  if (!view.chosen || panel.contains(focused)) return;
  opener = focused === document.body ? null : focused;
  if (!panel.querySelector(".close").checkVisibility() || !opener?.closest(".explorer")) return;
  (opener === $("tree") ? opener.querySelector(".current") : opener)?.scrollIntoView({ block: "nearest" });
}

function drawInspector() {
  const { run, node, chosen } = view;
  const panel = $("inspector");
  const hadFocus = panel.contains(document.activeElement);
  const title = (chosen || node < 0 ? "Selected op" : "Costliest op") + (RUNS.length > 1 ? `, ${run.label}` : "");
  const parts = [
    element("button", { type: "button", class: "close", onclick: closeInspector }, "Close"),
    element("p", { class: "eyebrow" }, title),
    ...(node < 0 ? [aside("Pick an op in the timeline, the roofline or the layers.")] : describeNode(run, node)),
  ];
  panel.replaceChildren(element("div", { tabindex: -1 }, ...parts));
  panel.classList.toggle("chosen", chosen);
  panel.scrollTop = 0;
  if (hadFocus) panel.firstChild.focus({ preventScroll: true });
}

drawInspector();
when("select", drawInspector);
when("select row", keepOpenerClear);
