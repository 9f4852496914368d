// The schedule of a training step: a row of passes for each stage, and below it a thin one for its traffic.

const STEP = DATA.schedule;
const STAGES = STEP.stages;
const IS_INTERLEAVED = STEP.chunks.length > STAGES.length;
/** Of the passes, of the traffic, and between stages. */
const [PASS_PX, TRAFFIC_PX, STAGE_GAP_PX] =
  STAGES.length > 16 ? [12, 2, 1] : STAGES.length > 8 ? [24, 5, 3] : STAGES.length > 1 ? [36, 8, 8] : [44, 16, 4];
const STAGE_PX = PASS_PX + 1 + TRAFFIC_PX + STAGE_GAP_PX;
const WORDS_FROM_PX = 110;
const NARROWEST_TEXT = 0.6;
const TASK_NAMES = { update: "the optimizer's update", host: "waiting for the host", copy: "copying weights or gradients" };

/** From the distances between values, as the page stores them. */
function runningTotals(steps) {
  let total = 0;
  return Float64Array.from(steps, (step) => (total += step));
}

/** Bars that are in order and do not overlap. */
class Track {
  constructor({ steps, ...columns }, colourOf) {
    Object.assign(this, columns, { edges: runningTotals(steps), size: steps.length / 2 });
    this.colours = Array.from({ length: this.size }, (_, bar) => colourOf(this, bar));
  }

  start(bar) {
    return this.edges[2 * bar];
  }

  end(bar) {
    return this.edges[2 * bar + 1];
  }

  firstEndingAfter(time) {
    return firstIndex(this.size, (bar) => this.end(bar) > time);
  }

  /** The bar within `reach` of a time, or -1. */
  at(time, reach = 0) {
    const bar = this.firstEndingAfter(time - reach);
    return bar < this.size && this.start(bar) <= time + reach ? bar : -1;
  }
}

function taskColour(track, bar) {
  const [name, bytes] = STEP.kinds[track.kind[bar]];
  return name.startsWith("send") ? "send" : bytes === null ? name : "collective";
}

const directionOf = (passes, bar) => (passes.backward[bar] ? "backward" : "forward");
/** Among those of its stage. */
const chunkOf = (passes, bar) => Math.floor(passes.chunk[bar] / STAGES.length);
const passColour = (passes, bar) => directionOf(passes, bar) + (chunkOf(passes, bar) % 2 ? " dark" : "");

for (const stage of STAGES) {
  stage.passes = new Track(stage.passes, passColour);
  stage.between = new Track(stage.between, taskColour);
  stage.exposed = new Track(stage.exposed, () => "collective");
  stage.traffic = stage.traffic.map((track) => new Track(track, taskColour));
}

const HAS_TRAFFIC = STAGES.some((stage) => stage.traffic.length);
const STEP_TIME = new Ruler({ from: 0, to: STEP.latency }, Math.max(STEP.latency, 1), "schedule", $("stage-rows"), () => 62);
/** The micro-batch that the reader follows, or null. */
let followed = null;

function batchesOf(passes, bar) {
  const first = passes.batch[bar];
  return passes.repeats[bar] ? `${first} to ${first + passes.repeats[bar] - 1}` : `${first}`;
}

class SchedulePainter {
  constructor() {
    this.width = STEP_TIME.width();
    this.pen = penFor($("passes"), this.width, STAGES.length * STAGE_PX);
    this.pen.textAlign = "center";
    this.scale = this.width / (STEP_TIME.span.to - STEP_TIME.span.from);
    this.fills = new Map();
  }

  x(time) {
    return Math.max(0, Math.min((time - STEP_TIME.span.from) * this.scale, this.width));
  }

  box(name, alpha, ...rectangle) {
    if (!this.fills.has(name)) {
      const [base, dark] = name.split(" ");
      this.fills.set(name, dark ? darker(colour(base)) : colour(base) || colour("other"));
    }
    this.pen.fillStyle = this.fills.get(name);
    this.pen.globalAlpha = alpha;
    this.pen.fillRect(...rectangle);
  }

  paint() {
    STAGES.forEach((stage, index) => {
      const top = index * STAGE_PX;
      this.box("track", 1, 0, top, this.width, PASS_PX);
      this.track(stage.passes, top, PASS_PX);
      this.track(stage.between, top, PASS_PX);
      this.track(stage.exposed, top, PASS_PX);
      // A brief send is made visible, unless so many would make the network look busy.
      for (const track of stage.traffic) this.track(track, top + PASS_PX + 1, TRAFFIC_PX, 6 * track.size < this.scale * STEP.latency ? 0.6 : 0);
      this.labels(stage.passes, top);
    });
  }

  /** As in the timeline, bars too thin to see are pooled by pixel. The followed passes come last, on top. */
  track(track, top, height, leastAlpha = 0) {
    const alpha = track.batch && followed !== null ? 0.3 : 1;
    const pooled = new Map();
    let column = -1;
    const stack = () => {
      const covered = [...pooled.values()].reduce((sum, part) => sum + part, 0);
      let y = top;
      for (const name of [...pooled.keys()].sort().reverse()) {
        const part = (height * pooled.get(name)) / covered;
        this.box(name, Math.min(Math.max(covered, leastAlpha), 1) * alpha, column, y, 1, part);
        y += part;
      }
      pooled.clear();
    };
    const own = [];
    for (let bar = track.firstEndingAfter(STEP_TIME.span.from); bar < track.size && track.start(bar) < STEP_TIME.span.to; bar++) {
      const [left, right, name] = [this.x(track.start(bar)), this.x(track.end(bar)), track.colours[bar]];
      if (track.batch && track.batch[bar] === followed) own.push([name, 1, left, top, Math.max(right - left - 1, 1.5), height]);
      else if (right - left >= THINNEST_BAR_PX) {
        const gap = track.batch ? Math.min(1, (right - left) / 6) : 0;
        this.box(name, alpha, left, top, right - left - gap, height);
      } else {
        for (let pixel = Math.floor(left); pixel < right; pixel++) {
          if (pixel !== column) stack();
          column = pixel;
          pooled.set(name, (pooled.get(name) ?? 0) + Math.min(right, pixel + 1) - Math.max(left, pixel));
        }
      }
    }
    stack();
    for (const bar of own) this.box(...bar);
  }

  labels(passes, top) {
    const hasTwoLines = IS_INTERLEAVED && PASS_PX >= 24;
    for (let bar = passes.firstEndingAfter(STEP_TIME.span.from); bar < passes.size && passes.start(bar) < STEP_TIME.span.to; bar++) {
      const [left, right] = [this.x(passes.start(bar)), this.x(passes.end(bar))];
      if (right - left < 6) continue;
      const chunk = chunkOf(passes, bar);
      const batch = batchesOf(passes, bar) + (IS_INTERLEAVED && !hasTwoLines ? `/${chunk}` : "");
      const isWide = right - left > WORDS_FROM_PX;
      const isDimmed = followed !== null && passes.batch[bar] !== followed;
      Object.assign(this.pen, { fillStyle: isDimmed ? colour("faint") : "#0b0e15", globalAlpha: 1 });
      const middle = top + PASS_PX / 2 + 0.5;
      const isWritten = this.write(isWide ? `${directionOf(passes, bar)} ${batch}` : batch, left, right, middle - 5 * hasTwoLines);
      this.pen.globalAlpha = 0.6;
      if (isWritten && hasTwoLines) this.write(isWide ? `chunk ${chunk}` : chunk, left, right, middle + 7);
    }
  }

  /** Narrowed a little if need be. False if it does not fit even so. */
  write(text, left, right, y) {
    const room = right - left - 1.5;
    const fits = NARROWEST_TEXT * this.pen.measureText(text).width <= room;
    if (fits) this.pen.fillText(text, (left + right - 1) / 2, y, room);
    return fits;
  }
}

/** Of a colour that is written as #rrggbb. */
const darker = (hex) => `rgb(${hex.match(/\w\w/g).map((pair) => Math.round(0.8 * parseInt(pair, 16)))})`;

function paintSchedule() {
  $("passes").style.left = `${STEP_TIME.left()}px`;
  new SchedulePainter().paint();
}

function drawScheduleAxes() {
  const every = Math.ceil(14 / STAGE_PX);
  const ticks = STAGES.map((_, index) => [Math.max(index * STAGE_PX + PASS_PX / 2, 7), STAGES.length > 1 ? `stage ${index}` : "device"]).filter((_, index) => index % every === 0);
  if (STAGES.length === 1 && HAS_TRAFFIC) ticks.push([PASS_PX + 1 + TRAFFIC_PX / 2, "network"]);
  const height = STAGES.length * STAGE_PX;
  const yaxis = plotAxis({
    range: [height, 0],
    fixedrange: true,
    showgrid: false,
    tickvals: ticks.map(([y]) => y),
    ticktext: ticks.map(([, text]) => text),
    tickfont: { color: colour("soft") },
  });
  return STEP_TIME.drawFrame($("schedule-axes"), height, yaxis);
}

/** What is under the pointer: { stage, tip, batch }, where only a pass has a batch. */
function scheduledUnder(event) {
  const y = event.clientY - $("passes").getBoundingClientRect().top;
  const [index, time] = [Math.floor(y / STAGE_PX), STEP_TIME.timeAt(event)];
  const { from, to } = STEP_TIME.span;
  const stage = STAGES[index];
  if (!stage || time < from || time > to) return null;
  const timed = (track, bar) => `${formatTime(track.end(bar) - track.start(bar))}, from ${formatTime(track.start(bar))}`;
  const where = STAGES.length > 1 ? ` on stage ${index}` : "";
  const isTraffic = y - index * STAGE_PX > PASS_PX;
  for (const track of isTraffic ? stage.traffic : [stage.between]) {
    const bar = track.at(time, isTraffic ? (REACH_PX.mouse * (to - from)) / STEP_TIME.width() : 0);
    if (bar < 0) continue;
    const [name, bytes] = STEP.kinds[track.kind[bar]];
    return { stage: index, tip: [(TASK_NAMES[name] ?? name) + (bytes === null ? where : `, ${formatBytes(bytes)}`), timed(track, bar)] };
  }
  if (isTraffic) return null;
  const { passes, exposed } = stage;
  const [bar, waiting] = [passes.at(time), exposed.at(time)];
  if (bar < 0) {
    if (waiting >= 0) return { stage: index, tip: [`exposed communication${where}`, timed(exposed, waiting)] };
    return { stage: index, tip: [`pipeline bubble${where}`, "It waits for another stage."] };
  }
  const [chunk, repeats] = [STEP.chunks[passes.chunk[bar]], passes.repeats[bar] ?? 1];
  const tip = [
    `${directionOf(passes, bar)}, micro-batch${repeats > 1 ? "es" : ""} ${batchesOf(passes, bar)}${where}`,
    `${IS_INTERLEAVED ? `chunk ${chunkOf(passes, bar)}, ` : ""}layers: ${chunk.layers}`,
    timed(passes, bar),
    `in its layers: ${chunk.parts[passes.backward[bar]].map(([name, ns]) => `${name} ${formatTime(repeats * ns)}`).join(", ")}`,
  ];
  return { stage: index, tip, batch: passes.batch[bar] };
}

function describeSchedule() {
  const used = new Set(STAGES.flatMap((stage) => [stage.between, stage.exposed, ...stage.traffic].flatMap((track) => [...new Set(track.colours)])));
  const keys = [["update", "update"], ["collective", "collective"], ["send", "send to another stage"], ["copy", "copy"], ["host", "host"]];
  $("schedule-legend").replaceChildren(
    legendKey("forward", "forward"),
    legendKey("backward", "backward"),
    STAGES.length > 1 ? legendKey("track", "bubble") : "",
    ...keys.filter(([name]) => used.has(name)).map((key) => legendKey(...key)),
  );
  const { passes } = STAGES[0];
  const [alike] = Object.keys(passes.repeats);
  const remarks = [
    IS_INTERLEAVED && "Every other chunk of a stage is darker.",
    alike && `Micro-batches ${batchesOf(passes, alike)} are alike, so one long pair of passes stands for them.`,
    HAS_TRAFFIC && STAGES.length > 1 && "The thin row below a stage is its network.",
    STAGES.some((stage) => stage.exposed.size) && "A collective among the passes is exposed.",
  ];
  $("schedule-remarks").textContent = remarks.filter(Boolean).join(" ");
}

const SCHEDULE_KEYS = {
  ArrowLeft: () => STEP_TIME.panBy(-0.2),
  ArrowRight: () => STEP_TIME.panBy(0.2),
  "+": () => STEP_TIME.zoomBy(ZOOM_STEP, STEP_TIME.span.from ? undefined : 0),
  "=": () => SCHEDULE_KEYS["+"](),
  "-": () => STEP_TIME.zoomBy(1 / ZOOM_STEP),
  0: () => STEP_TIME.show(0, STEP.latency),
};

describeSchedule();
await drawScheduleAxes();
paintSchedule();
STEP_TIME.follow($("schedule-axes"));
when("schedule theme resize", oncePerFrame(drawScheduleAxes));
when("schedule theme resize follow", oncePerFrame(paintSchedule));
handleKeys($("stage-rows"), SCHEDULE_KEYS);
$("schedule-in").addEventListener("click", SCHEDULE_KEYS["+"]);
$("schedule-out").addEventListener("click", SCHEDULE_KEYS["-"]);
$("schedule-all").addEventListener("click", SCHEDULE_KEYS[0]);
$("stage-rows").addEventListener("mousemove", (event) => {
  const hit = scheduledUnder(event);
  return hit ? showTip(event, ...hit.tip) : hideTip();
});
$("stage-rows").addEventListener("click", (event) => {
  const hit = scheduledUnder(event);
  $("stage-rows").focus({ preventScroll: true });
  followed = hit?.batch === followed ? null : (hit?.batch ?? null);
  announce("follow");
  if (!hit) return;
  showStage(hit.stage);
  showTip(event, ...hit.tip);
});
