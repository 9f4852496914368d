// A run's layers as a tree of items. A scope has `children`; an op has a `node`. Nothing here recurses.

function opItem(run, node, label) {
  const { flops, bytes } = run.kindOf(node);
  return { label, node, ops: 1, isTransfer: run.isTransfer(node), time: run.duration[node], flops, bytes, slack: run.slack[node], start: run.start[node] };
}

function scopeItem(label, path, parent) {
  const item = { label, path, parent, children: [], ops: 0, time: 0, flops: 0, bytes: 0, slack: Infinity, start: Infinity };
  parent?.children.push(item);
  return item;
}

/** As in the JSON, only what takes time is counted. */
function addUp(scope, item) {
  if (!item.time || Boolean(item.isTransfer) !== Boolean(scope.isTransfer)) return;
  for (const key of ["ops", "time", "flops", "bytes"]) scope[key] += item[key];
  for (const key of ["slack", "start"]) scope[key] = Math.min(scope[key], item[key]);
}

/** Of the nodes that the search found: { root, items }, where `items` has each node's item. */
function layerTree(run, flat) {
  const root = scopeItem("", "", null);
  const scopes = new Map([["", root]]);
  const scopeAt = (layer) => {
    let scope = root;
    while (scope.path !== layer) {
      const end = layer.indexOf("/", scope.path.length + 1);
      const path = end > 0 ? layer.slice(0, end) : layer;
      scope = scopes.get(path) ?? scopes.set(path, scopeItem(path.slice(scope.path && scope.path.length + 1), path, scope)).get(path);
    }
    return scope;
  };
  let transfers = null;
  // No layer has this path, since names hold only printable characters.
  const transferScope = () => (transfers ??= Object.assign(scopeItem("Transfers", "\n", root), { isTransfer: true }));
  const byLayer = [];
  const items = run.name.map((name, node) => {
    if (run.found && !run.found[node]) return null;
    const parent = run.isTransfer(node) ? transferScope() : flat ? root : (byLayer[run.layer[node]] ??= scopeAt(run.layers[run.layer[node]]));
    const prefix = [`${parent.path}/`, `/${parent.path}/`].find((start) => parent.path && name.startsWith(start));
    const item = opItem(run, node, prefix ? name.slice(prefix.length) : name);
    item.parent = parent;
    parent.children.push(item);
    addUp(parent, item);
    return item;
  });
  // Each scope was made after its parent, so going backwards finishes the children first.
  for (const scope of [...scopes.values()].reverse()) {
    if (scope.parent) addUp(scope.parent, scope);
    scope.children = scope.children.map(withoutLoneScope);
  }
  return { root, items };
}

/** A scope that holds one thing is a row for that thing. */
function withoutLoneScope(item) {
  if (item.children?.length !== 1 || item.isTransfer) return item;
  const [only] = item.children;
  // An op without a scope is its own layer, and its name need not stand twice.
  const label = !only.children && only.label.replace(/^\//, "") === item.label ? only.label : `${item.label}/${only.label.replace(/^\//, "")}`;
  return Object.assign(only, { label, parent: item.parent });
}

/** The items that are in sight, in order, each with its `depth`. Only open scopes are sorted. */
function visibleItems(root, isOpen, order) {
  const rows = [];
  root.depth = -1;
  for (const stack = [root]; stack.length; ) {
    const item = stack.pop();
    if (item !== root) rows.push(item);
    if (!item.children || (item !== root && !isOpen(item))) continue;
    if (item.order !== order) item.children.sort((a, b) => Boolean(a.isTransfer) - Boolean(b.isTransfer) || order(a, b));
    item.order = order;
    for (let index = item.children.length - 1; index >= 0; index--) {
      item.children[index].depth = item.depth + 1;
      stack.push(item.children[index]);
    }
  }
  return rows;
}
