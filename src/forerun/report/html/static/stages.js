// The memory of each stage over the step: one stage by its parts, and the totals of some others.

const STAGE_MEMORY_PX = 220;
const MOST_OTHER_STAGES = 8;
const OTHER_STAGE_BUCKETS = 200;

for (const { memory } of STAGES) {
  memory.times = runningTotals(memory.times);
  // What changes least is stacked lowest.
  const order = ["weight_bytes", "optimizer_bytes", "gradient_bytes", "buffer_bytes", "activation_bytes"];
  memory.parts = order.filter((key) => memory.parts[key]).map((key) => [key, runningTotals(memory.parts[key])]);
  memory.total = memory.times.map((_, index) => memory.parts.reduce((sum, [, sizes]) => sum + sizes[index], 0));
}

const shownStage = () => STAGES[Number($("stage").value)];

function showStage(index) {
  $("stage").value = index;
  announce("stage");
}

function otherStages() {
  const every = Math.ceil(STAGES.length / MOST_OTHER_STAGES);
  return STAGES.filter((stage, index) => stage !== shownStage() && (index % every === 0 || index === STAGES.length - 1));
}

function drawStageMemory() {
  const { memory, peak, room } = shownStage();
  const highest = Math.max(...STAGES.map((stage) => stage.peak), 1);
  // Far below the capacity, a plot that reached up to it would show nothing.
  const showsRoom = room !== null && room < 4 * highest;
  const high = 1.14 * Math.max(highest, showsRoom ? room : 0);
  const unit = unitFor(high, BYTE_UNITS);
  const curve = (steps, sizeAt, name, style) => ({
    x: steps.map(([time]) => time / STEP_TIME.unit.size),
    y: steps.map(([, index]) => sizeAt(index) / unit.size),
    mode: "lines",
    line: { shape: "hv", simplify: false, width: 1, color: colour(name) },
    ...style,
  });
  const steps = STEP_TIME.stepsInSight(memory.times, memory.total, STEP.latency);
  const areas = memory.parts.map(([key], rank) => {
    const stacked = (index) => memory.parts.slice(0, rank + 1).reduce((sum, [, sizes]) => sum + sizes[index], 0);
    return curve(steps, stacked, key, { fill: rank ? "tonexty" : "tozeroy", fillcolor: `${colour(key)}55` });
  });
  const others = otherStages().map(({ memory: { times, total } }) =>
    curve(STEP_TIME.stepsInSight(times, total, STEP.latency, OTHER_STAGE_BUCKETS), (index) => total[index], "faint", { opacity: 0.6 }),
  );
  const levels = [{ bytes: peak, text: "peak", name: "soft", side: 1 }];
  if (showsRoom) levels.push({ bytes: room, text: "usable", name: "bad", side: 0 });
  return plotMemory($("stage-memory"), STEP_TIME, [...areas, ...others], { height: STAGE_MEMORY_PX, low: 0, high, levels });
}

function describeStageMemory() {
  const others = otherStages().length;
  $("stage-legend").replaceChildren(
    ...shownStage().memory.parts.map(([key]) => legendKey(key, STEP.parts[key])),
    others ? legendKey("faint", others === STAGES.length - 1 ? "the total of each other stage" : `the totals of ${others} other stages`, "line") : "",
  );
}

$("stage").value = STEP.fullest;
describeStageMemory();
await drawStageMemory();
STEP_TIME.follow($("stage-memory"));
when("stage", describeStageMemory);
when("stage schedule theme resize", oncePerFrame(drawStageMemory));
$("stage").addEventListener("change", () => announce("stage"));
for (const button of document.querySelectorAll("[data-stage]")) {
  button.addEventListener("click", () => {
    showStage(button.dataset.stage);
    goTo("memory");
  });
}
$("stage-memory").addEventListener("mousemove", (event) => {
  const time = STEP_TIME.timeAt(event);
  if (time < STEP_TIME.span.from || time > STEP_TIME.span.to) return hideTip();
  const { times, total, parts } = shownStage().memory;
  const index = Math.max(firstIndex(times.length, (each) => times[each] > time) - 1, 0);
  showTip(event, `${formatBytes(total[index])} at ${formatTime(time)}`, ...parts.map(([key, sizes]) => `${STEP.parts[key]} ${formatBytes(sizes[index])}`));
});
