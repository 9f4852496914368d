// A run's layers as a tree of items. A scope has `children`; an op has a `node`. Nothing here recurses.

function opItem(run, node, label) {
  const { flops, bytes } = run.kindOf(node);
  return { label, node, ops: 1, time: run.duration[node], flops, bytes, slack: run.slack[node], start: run.start[node] };
}

function scopeItem(label, path, parent) {
  const item = { label, path, parent, children: [], ops: 0, time: 0, flops: 0, bytes: 0, slack: Infinity, start: Infinity };
  parent?.children.push(item);
  return item;
}

function addUp(scope, item) {
  for (const key of ["ops", "time", "flops", "bytes"]) scope[key] += item[key];
  if (item.time) for (const key of ["slack", "start"]) scope[key] = Math.min(scope[key], item[key]);
}

/** Of the nodes that the search found: { root, items }, where `items` has each node's item. */
function layerTree(run, flat) {
  const root = scopeItem("", "", null);
  const scopes = new Map([["", root]]);
  const scopeAt = (layer) => {
    let scope = root;
    for (const part of layer.split("/").filter(Boolean)) {
      const path = scope.path ? `${scope.path}/${part}` : part;
      scope = scopes.get(path) ?? scopes.set(path, scopeItem(part, path, scope)).get(path);
    }
    return scope;
  };
  const byLayer = [];
  const items = run.name.map((name, node) => {
    if (run.found && !run.found[node]) return null;
    const parent = flat ? root : (byLayer[run.layer[node]] ??= scopeAt(run.layers[run.layer[node]]));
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
  if (item.children?.length !== 1) return item;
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
    if (item.order !== order) item.children.sort(order);
    item.order = order;
    for (let index = item.children.length - 1; index >= 0; index--) {
      item.children[index].depth = item.depth + 1;
      stack.push(item.children[index]);
    }
  }
  return rows;
}
