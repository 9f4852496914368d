// The runs of the report, and what the reader has chosen. A node is a position in its run's lists.

class Run {
  constructor(columns) {
    Object.assign(this, columns);
    this.size = this.name.length;
    this.isCritical = new Uint8Array(this.size);
    for (const node of this.critical) this.isCritical[node] = 1;
    this.transfers = new Set(columns.transfers);
    this.divided = new Set(columns.divided);
    /** The time of all ops, of which every share is taken. Transfers are not ops. */
    this.total = this.duration.reduce((sum, duration, node) => (this.isTransfer(node) ? sum : sum + duration), 0);
    /** Per place and lane: its nodes, which do not overlap, by start. */
    this.lanes = this.places.map(() => []);
    this.busy = this.places.map(() => 0);
    this.lane.forEach((lane, node) => {
      if (lane >= 0) (this.lanes[this.place[node]][lane] ??= []).push(node);
      this.busy[this.place[node]] += this.duration[node];
    });
    for (const nodes of this.lanes.flat()) nodes.sort((a, b) => this.start[a] - this.start[b]);
    /** Per node, whether the search finds it; null without a search. */
    this.found = null;
  }

  kindOf(node) {
    return this.kinds[this.kind[node]];
  }

  end(node) {
    return this.start[node] + this.duration[node];
  }

  isTransfer(node) {
    return this.transfers.has(node);
  }

  costliest() {
    const own = (node) => (this.isTransfer(node) ? 0 : this.duration[node]);
    return this.duration.reduce((best, _, node) => (own(node) > own(best) ? node : best), 0);
  }

  readersOf(node) {
    const readers = [];
    this.inputs.forEach((inputs, reader) => inputs.includes(node) && readers.push(reader));
    return readers;
  }

  /** The node that does the same work as a node of another run, or -1. */
  twinOf(other, node) {
    const twin = this.name.indexOf(other.name[node]);
    const same = twin >= 0 && this.kindOf(twin).op === other.kindOf(node).op;
    return same && String(this.origins[twin]) === String(other.origins[node]) ? twin : -1;
  }

  /** What this run has of another's device: the one of the same name, or else undefined. */
  deviceLike(other, device) {
    const bothHaveOne = this.devices.length === 1 && other.devices.length === 1;
    return this.devices[bothHaveOne ? 0 : this.places.indexOf(other.places[device])];
  }

  /** Finds just the ops that a row of the verdict adds up: those of a type, inside a scope, or of one layer. */
  pick(what, name) {
    const layerOf = (node) => this.layers[this.layer[node]];
    const holds = {
      op: (node) => this.kindOf(node).op === name,
      scope: (node) => `${layerOf(node)}/`.startsWith(`${name}/`),
      layer: (node) => (layerOf(node) || (this.origins[node]?.[0] ?? this.name[node])) === name,
    }[what];
    this.found = this.duration.map((duration, node) => duration > 0 && !this.isTransfer(node) && holds(node));
  }

  /** Each word must be in the node's name, op or layer, or in a name that was fused into it. */
  search(words) {
    this.found = null;
    if (!words.length) return;
    this.text ??= this.name.map((name, node) =>
      `${name}\n${this.kindOf(node).op}\n${this.layers[this.layer[node]]}\n${this.origins[node] ?? ""}`.toLowerCase(),
    );
    this.found = this.text.map((text) => words.every((word) => text.includes(word)));
  }
}

const RUNS = DATA.runs.map((columns) => new Run(columns));
const LONGEST_NS = Math.max(1, ...RUNS.map((run) => run.latency));

const view = {
  run: RUNS.at(-1),
  /** Of that run, or -1. */
  node: RUNS.at(-1).size ? RUNS.at(-1).costliest() : -1,
  /** Whether the reader picked the node. */
  chosen: false,
  /** Of that run. At first it is the one that the verdict names. */
  device: RUNS.at(-1).fullest,
  from: 0,
  to: LONGEST_NS,
};

function select(run, node, chosen = true) {
  const changed = run !== view.run;
  Object.assign(view, { run, node, chosen });
  if (changed) {
    view.device = run.fullest;
    announce("run");
  }
  if (chosen && node >= 0 && run.place[node] < run.devices.length) showDevice(run.place[node]);
  announce("select");
}

function showRun(run) {
  if (run === view.run) return;
  const twin = view.node < 0 || !view.chosen ? -1 : run.twinOf(view.run, view.node);
  select(run, twin >= 0 || !run.size ? twin : run.costliest(), twin >= 0);
}

function showDevice(device) {
  if (device === view.device) return;
  view.device = device;
  announce("device");
}

const nodeLink = (run, node, text = run.name[node]) =>
  element("button", { type: "button", class: "link", title: text, onclick: () => select(run, node) }, breakable(shortened(text, 72)));
