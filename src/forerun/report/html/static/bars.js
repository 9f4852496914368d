// The timeline's bars, painted on a canvas under Plotly's axes: SVG cannot keep up with 100,000 of them.

const MOST_PLACES = 64;
const CAPTION_PX = 22;
const GAP_PX = 12;
const THINNEST_BAR_PX = 2;

/** One for each device and link of each run: { run, place, top, height }. The rest are counted. */
const BANDS = [];
const CAPTIONS = [];
let hiddenPlaces = 0;
let bandsHeight = 4;

for (const run of RUNS) {
  const busiest = [...run.places.keys()].sort((a, b) => run.busy[b] - run.busy[a]).slice(0, MOST_PLACES);
  const lanePx = busiest.length > 12 ? 14 : busiest.length * RUNS.length > 2 ? 26 : 44;
  hiddenPlaces += run.places.length - busiest.length;
  if (RUNS.length > 1) {
    CAPTIONS.push({ run, top: bandsHeight });
    bandsHeight += CAPTION_PX;
  }
  for (const place of busiest.sort((a, b) => a - b)) {
    const rows = Math.min(Math.max(run.lanes[place].length, 1), 4);
    const height = place < run.devices.length ? rows * lanePx : Math.min(lanePx, 14) * rows;
    BANDS.push({ run, place, top: bandsHeight, height });
    bandsHeight += height + GAP_PX;
  }
}

const bandOf = (run, node) => BANDS.find((band) => band.run === run && band.place === run.place[node]);
const lanesOf = (band) => band.run.lanes[band.place];
const firstEndingAfter = (run, nodes, time) => firstIndex(nodes.length, (index) => run.end(nodes[index]) > time);

/** The node of a lane that runs at a time, or else the nearest. */
function nearestIn(run, nodes, time) {
  const next = firstEndingAfter(run, nodes, time);
  const [before, after] = [nodes[next - 1], nodes[next]];
  if (before === undefined || after === undefined) return before ?? after;
  return run.start[after] - time <= time - run.end(before) ? after : before;
}

class Painter {
  constructor(canvas, width) {
    this.pen = penFor(canvas, width, bandsHeight);
    this.width = width;
    this.scale = width / (view.to - view.from);
    this.fills = palette.map((entry) => colour(entry.name));
    this.criticalFill = colour("critical");
    this.waitingFill = colour("assumed");
    this.onlyCritical = $("only-critical").checked;
  }

  x(time) {
    return Math.max(-4, Math.min((time - view.from) * this.scale, this.width + 4));
  }

  box(fill, alpha, ...rectangle) {
    this.pen.fillStyle = fill;
    this.pen.globalAlpha = alpha;
    this.pen.fillRect(...rectangle);
  }

  isDimmed(run, node) {
    return (this.onlyCritical && !run.isCritical[node]) || (run.found !== null && !run.found[node]);
  }

  paint() {
    for (const { run, top } of CAPTIONS) {
      this.pen.fillStyle = colour(run === view.run ? "accent" : "faint");
      this.pen.fillText(`${run.label.toUpperCase()}  ·  ${formatTime(run.latency)}`, 0, top + CAPTION_PX / 2);
    }
    const track = colour("track");
    for (const band of BANDS) {
      const lanes = lanesOf(band);
      const height = band.height / lanes.length;
      this.box(track, 0.6, 0, band.top, this.width, band.height);
      lanes.forEach((nodes, lane) => this.lane(band, nodes, band.top + lane * height, height > 6 ? height - 1 : height));
    }
    this.selection();
  }

  /** Nodes too thin to see are pooled by pixel, and their colours stacked by their share of its time. */
  lane(band, nodes, top, height) {
    const { run } = band;
    const pooled = new Float64Array(2 * palette.length);
    let column = -1;
    let marked = null;
    for (let index = firstEndingAfter(run, nodes, view.from); index < nodes.length; index++) {
      const node = nodes[index];
      if (run.hostWait[node]) this.waiting(run, node, top, height);
      if (run.start[node] >= view.to) break;
      const left = this.x(run.start[node]);
      const right = this.x(run.end(node));
      if (run.isCritical[node]) {
        if (marked && left > marked[1] + 0.5) marked = this.underline(band, marked);
        marked = [marked?.[0] ?? left, right];
      }
      if (right - left >= THINNEST_BAR_PX) {
        this.bar(run, node, left, top, right - left, height);
        continue;
      }
      for (let pixel = Math.floor(left); pixel < right; pixel++) {
        if (pixel !== column) this.stack(pooled, column, top, height);
        column = pixel;
        pooled[run.colour[node] + palette.length * this.isDimmed(run, node)] += Math.min(right, pixel + 1) - Math.max(left, pixel);
      }
    }
    this.stack(pooled, column, top, height);
    if (marked) this.underline(band, marked);
  }

  /** A line through the gap in which the lane waits for the host. */
  waiting(run, node, top, height) {
    const left = this.x(run.start[node] - run.hostWait[node]);
    this.box(this.waitingFill, 1, left, top + height / 2 - 1, this.x(run.start[node]) - left, 2);
  }

  stack(pooled, column, top, height) {
    const covered = pooled.reduce((sum, part) => sum + part, 0);
    for (let index = 0; index < pooled.length; index++) {
      if (!pooled[index]) continue;
      const part = (height * pooled[index]) / covered;
      const alpha = (index < palette.length ? 1 : 0.16) * Math.max(covered, 0.55);
      this.box(this.fills[index % palette.length], Math.min(alpha, 1), column, top, 1, part);
      top += part;
    }
    pooled.fill(0);
  }

  bar(run, node, left, top, width, height) {
    const dimmed = this.isDimmed(run, node);
    this.box(this.fills[run.colour[node]], dimmed ? 0.16 : 1, left, top, width - Math.min(1, width / 6), height);
    if (dimmed || width < 30 || height < 20) return;
    const room = width - Math.max(0, -left) - 8;
    const { op } = run.kindOf(node);
    const labels = [`${op}  ${run.name[node]}`, `${op}  ${shortened(run.name[node], 24)}`, op];
    const label = labels.find((text) => this.pen.measureText(text).width <= room);
    this.pen.fillStyle = "#0b0e15";
    if (label) this.pen.fillText(label, Math.max(left, 0) + 4, top + height / 2);
  }

  underline(band, [left, right]) {
    this.box(this.criticalFill, 1, left, band.top + band.height + 2, Math.max(right - left, 1), 3);
    return null;
  }

  selection() {
    const { run, node } = view;
    const band = node >= 0 && bandOf(run, node);
    if (!band) return;
    const timed = run.lane[node] >= 0;
    const height = timed ? band.height / lanesOf(band).length : band.height;
    const left = this.x(run.start[node]);
    Object.assign(this.pen, { globalAlpha: 1, strokeStyle: colour("ink"), lineWidth: 2 });
    this.pen.strokeRect(left, band.top + (timed ? run.lane[node] * height : 0) - 1, this.x(run.end(node)) - left, height + 1);
  }
}
