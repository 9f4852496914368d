// The runs of the report, and what the reader has chosen. A node is a position in its run's lists.

/** The first index below `count` at which `reached` holds, given that it goes on holding; else `count`. */
function firstIndex(count, reached) {
  let low = 0;
  for (let high = count; low < high; ) {
    const middle = (low + high) >> 1;
    if (reached(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

class Run {
  constructor(columns) {
    Object.assign(this, columns);
    this.size = this.name.length;
    this.isCritical = new Uint8Array(this.size);
    for (const node of this.critical) this.isCritical[node] = 1;
    this.total = this.duration.reduce((sum, duration) => sum + duration, 0);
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
    return this.place[node] >= this.devices.length;
  }

  costliest() {
    return this.duration.reduce((best, duration, node) => (duration > this.duration[best] ? node : best), 0);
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
  /** Before a plan, the fullest device is the one that shows what the plan did. */
  device: RUNS[0].fullest,
  from: 0,
  to: LONGEST_NS,
};

function select(run, node, chosen = true) {
  const changed = run !== view.run;
  Object.assign(view, { run, node, chosen });
  if (changed) announce("run");
  if (chosen && node >= 0 && !run.isTransfer(node)) showDevice(run.place[node]);
  announce("select");
}

function showRun(run) {
  const twin = view.node < 0 || !view.chosen ? -1 : run.twinOf(view.run, view.node);
  select(run, twin >= 0 || !run.size ? twin : run.costliest(), twin >= 0);
}

function showDevice(device) {
  if (device === view.device) return;
  view.device = device;
  announce("device");
}

/** Keeps the width of the span, and moves it inside the runs. */
function showSpan(from, to) {
  const width = Math.min(Math.max(to - from, 10), LONGEST_NS);
  view.from = Math.max(0, Math.min((from + to - width) / 2, LONGEST_NS - width));
  view.to = view.from + width;
  announce("span");
}

const nodeLink = (run, node, text = run.name[node]) =>
  element("button", { type: "button", class: "link", title: text, onclick: () => select(run, node) }, shortened(text, 28));
