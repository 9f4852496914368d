// The table of layers. Only the rows in sight exist in the page.

const ROW_PX = 28;
const ROWS_DRAWN = 26;
const MOST_INDENT = 12;
// On a phone, only a label as short as this leaves room for its op.
const SHORT_LABEL = 10;
const NATURAL = new Intl.Collator("en", { numeric: true });
const unlessZero = (format) => (value) => (value ? format(value) : "");
const ifTimed = (value, item) => (item.time ? formatTime(value) : "");

const TREE_COLUMNS = [
  { title: "name", key: "label", rising: true },
  { title: "ops", key: "ops", cell: (ops, item) => (item.children ? formatWhole(ops) : "") },
  { title: "time", key: "time", cell: formatTime },
  { title: "share", key: "time" },
  { title: "work", key: "flops", cell: unlessZero((flops) => formatCount(flops, "FLOP")) },
  { title: "bytes", key: "bytes", cell: unlessZero(formatBytes) },
  { title: "start", key: "start", cell: ifTimed, rising: true },
  { title: "slack", key: "slack", cell: ifTimed, rising: true },
];

const tree = {
  root: null,
  items: [],
  rows: [],
  current: null,
  /** By path: what the reader has opened or closed. */
  opened: new Map(),
  /** [what, name] of the verdict's row whose ops are shown, or null. */
  picked: null,
  column: null,
  rising: false,
  order: null,
};

/** Unless the reader says otherwise, a scope is open if the JSON lists its parts, or it holds something found. */
const isOpen = (item) => tree.opened.get(item.path) ?? (view.run.found !== null || view.run.divided.has(item.path));

function sortBy(column) {
  tree.rising = column === tree.column ? !tree.rising : Boolean(column.rising);
  tree.column = column;
  const { key } = column;
  const sign = tree.rising ? 1 : -1;
  const untimedLast = column.cell === ifTimed;
  tree.order =
    key === "label"
      ? (a, b) => sign * NATURAL.compare(a.label, b.label)
      : (a, b) => (untimedLast && !a.time - !b.time) || sign * (a[key] - b[key]) || 0;
  for (const [index, heading] of [...$("tree-head").children].entries()) {
    if (TREE_COLUMNS[index] === column) heading.setAttribute("aria-sort", tree.rising ? "ascending" : "descending");
    else heading.removeAttribute("aria-sort");
  }
}

function buildTree() {
  const { run } = view;
  Object.assign(tree, layerTree(run, $("flat").checked), { current: null });
  const { ops, time } = tree.root;
  const share = formatPercent(time / (run.total || 1));
  const [what, name] = tree.picked ?? [];
  const which = !what ? "found" : what === "op" ? `of type ${name}` : `in ${name}`;
  const found = ops ? `The ${counted(ops, "op")} ${which} take${ops === 1 ? "s" : ""} ${formatTime(time)}, or ${share} of the time.` : `No op ${which} takes time.`;
  $("matches").textContent = !run.found ? "" : tree.root.children.length ? found : "Nothing matches.";
  $("found").hidden = !run.found;
  $("tree").scrollTop = 0;
  listRows();
}

function listRows() {
  tree.rows = visibleItems(tree.root, isOpen, tree.order);
  $("tree-rows").style.height = `${tree.rows.length * ROW_PX}px`;
  $("tree").setAttribute("aria-rowcount", tree.rows.length + 1);
  drawRows();
}

function drawRows() {
  const first = Math.max(Math.floor($("tree").scrollTop / ROW_PX) - 4, 0);
  $("tree-rows").replaceChildren(...tree.rows.slice(first, first + ROWS_DRAWN).map((item, offset) => rowOf(item, first + offset)));
  $("tree").setAttribute("aria-activedescendant", $("tree-rows").querySelector(".current")?.id ?? "");
}

function rowOf(item, index) {
  const { run } = view;
  const isOp = !item.children;
  const name = isOp ? colourNameOf(run, item.node) : "other";
  const op = isOp && run.kindOf(item.node).op;
  const share = item.time / (run.total || 1);
  const cell = (attributes, ...children) => element("div", { role: "gridcell", ...attributes }, ...children);
  const cells = TREE_COLUMNS.map((column) => {
    if (column.cell) return cell({}, column.cell(item[column.key], item));
    if (column.key === "time") return item.isTransfer ? cell({ class: "share" }) : cell({ class: "share" }, meter(name, share), formatPercent(share));
    return cell(
      { style: `padding-left:${6 + 16 * Math.min(item.depth, MOST_INDENT)}px`, title: isOp ? run.name[item.node] : item.path.trim() },
      element("i", { class: "mark", style: isOp ? `background:var(--${name})` : null }),
      element("span", { class: item.label.length > SHORT_LABEL ? "label long" : "label" }, element("bdi", { dir: "ltr" }, item.label)),
      op && !item.label.endsWith(op) && element("span", { class: "hint" }, shortened(op, 24)),
    );
  });
  const attributes = {
    id: `row-${index}`,
    role: "row",
    class: item === tree.current ? "row current" : "row",
    style: `top:${index * ROW_PX}px`,
    "aria-rowindex": index + 2,
    "aria-level": item.depth + 1,
    "aria-expanded": isOp ? null : isOpen(item),
    "aria-selected": isOp && item.node === view.node,
    onclick: () => activate(item),
  };
  return element("div", attributes, ...cells);
}

function setOpen(item, open) {
  tree.opened.set(item.path, open);
  listRows();
}

function activate(item) {
  if (!item) return;
  $("tree").focus({ preventScroll: true });
  moveTo(item);
  if (item.children) setOpen(item, !isOpen(item));
}

function moveTo(item) {
  if (!item || item === tree.root) return;
  tree.current = item;
  if (!item.children) return select(view.run, item.node);
  scrollToCurrent();
  announce("row");
}

function scrollToCurrent() {
  const top = tree.rows.indexOf(tree.current) * ROW_PX;
  const frame = $("tree");
  frame.scrollTop = Math.min(top, Math.max(frame.scrollTop, top + 2 * ROW_PX - frame.clientHeight));
  drawRows();
}

/** Opens the scopes around the selected op, wherever it was picked. */
function revealSelection() {
  const item = view.chosen && tree.items[view.node];
  if (!item) return drawRows();
  tree.current = item;
  const closed = [];
  for (let scope = item.parent; scope !== tree.root; scope = scope.parent) if (!isOpen(scope)) closed.push(scope);
  for (const scope of closed) tree.opened.set(scope.path, true);
  if (closed.length) listRows();
  scrollToCurrent();
}

function moveBy(rows) {
  const index = tree.current ? tree.rows.indexOf(tree.current) + rows : 0;
  moveTo(tree.rows[Math.max(0, Math.min(index, tree.rows.length - 1))]);
}

const TREE_KEYS = {
  ArrowDown: () => moveBy(1),
  ArrowUp: () => moveBy(-1),
  PageDown: () => moveBy(15),
  PageUp: () => moveBy(-15),
  Home: () => moveTo(tree.rows[0]),
  End: () => moveTo(tree.rows.at(-1)),
  ArrowRight: () => (tree.current?.children && !isOpen(tree.current) ? setOpen(tree.current, true) : moveBy(1)),
  ArrowLeft: () => (tree.current?.children && isOpen(tree.current) ? setOpen(tree.current, false) : moveTo(tree.current?.parent)),
  Enter: () => activate(tree.current),
  " ": () => activate(tree.current),
};

function showFound() {
  tree.opened.clear();
  buildTree();
  announce("search");
}

function search() {
  const words = $("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  for (const run of RUNS) run.search(words);
  tree.picked = null;
  showFound();
}

function pick(what, name) {
  $("search").value = "";
  for (const run of RUNS) run.pick(what, name);
  tree.picked = [what, name];
  showFound();
}

for (const column of TREE_COLUMNS) {
  const onclick = () => {
    sortBy(column);
    $("tree").scrollTop = 0;
    listRows();
  };
  $("tree-head").append(element("div", { role: "columnheader" }, element("button", { type: "button", class: "link", onclick }, column.title)));
}
sortBy(TREE_COLUMNS[2]);
buildTree();
handleKeys($("tree"), TREE_KEYS);
when("run", buildTree);
when("select", revealSelection);
when("colours", drawRows);
$("tree").addEventListener("scroll", drawRows);
$("flat").addEventListener("change", buildTree);
$("search").addEventListener("input", oncePerFrame(search));
$("search").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" && event.key !== "ArrowDown") return;
  event.preventDefault();
  search();
  $("tree").focus();
  moveTo(tree.rows.find((item) => !item.children));
});
$("show-all").addEventListener("click", () => {
  $("search").value = "";
  search();
  $("tree").focus();
});
