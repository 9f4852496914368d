// One device's memory over time, and what is live at its peak.

const MEMORY_PX = 190;
// With less of the capacity in use than this, a plot that reached up to it would show nothing.
const LEAST_SHARE_IN_SIGHT = 0.25;

const liveAt = (device, time) => device.live[Math.max(firstIndex(device.times.length, (index) => device.times[index] > time) - 1, 0)];

/** The top of the curve, which is simulated even where the peak is measured. */
const curvePeak = (device) => (device.curvePeak ??= device.persistent + device.live.reduce((most, bytes) => Math.max(most, bytes), 0));

const liveSteps = (run, { times, live }) => TIME.stepsInSight(times, live, run.latency).map(([time, index]) => [time, live[index]]);

/** [run, device] for each other run that has the device that is shown. */
const otherRuns = () =>
  RUNS.filter((run) => run !== view.run).map((run) => [run, run.deviceLike(view.run, view.device)]).filter(([, device]) => device);

/** What the peak may reach: the capacity, less what the runtime needs. Null without a capacity. */
const roomOn = (device) => (device.capacity === null ? null : Math.max(device.capacity - device.beside, 0));

/** Of the device that is shown, over all runs. */
function memoryExtent() {
  const devices = [view.run.devices[view.device], ...otherRuns().map(([, device]) => device)];
  const peak = Math.max(...devices.flatMap((device) => [device.peak, curvePeak(device)]), 1);
  return { peak, persistent: Math.min(...devices.map((device) => device.persistent), peak - 1), room: roomOn(devices[0]) };
}

function describeRoom(device) {
  if (device.capacity === null) return "This device has no limit on its memory.";
  const needed = device.peak + device.beside;
  const peak = device.beside ? `With the ${formatBytes(device.beside)} that the runtime needs, the peak` : "The peak";
  const share = needed > device.capacity ? `is ${formatBytes(needed - device.capacity)} over` : `takes ${formatPercent(needed / device.capacity)} of`;
  return `${peak} ${share} the capacity of ${formatBytes(device.capacity)}.`;
}

function bytesInSight() {
  const { peak, persistent, room } = memoryExtent();
  const scale = $("memory-scale").value;
  const low = scale === "live tensors" ? Math.max(persistent - 0.12 * (peak - persistent), 0) : 0;
  const high = scale === "capacity" ? Math.max(peak, room) : peak;
  return [low, high + 0.16 * (high - low)];
}

function drawMemory() {
  const device = view.run.devices[view.device];
  const [low, high] = bytesInSight();
  const unit = unitFor(high, BYTE_UNITS);
  const line = (steps, base, style) => ({
    x: steps.map(([time]) => time / TIME.unit.size),
    y: steps.map(([, bytes]) => (base + bytes) / unit.size),
    mode: "lines",
    ...style,
    line: { shape: "hv", simplify: false, width: 1.25, ...style.line },
  });
  const area = (name, fill) => ({ fill, fillcolor: `${colour(name)}55`, line: { color: colour(name) } });
  const steps = liveSteps(view.run, device);
  const traces = [
    line([steps[0], steps.at(-1)].filter(Boolean).map(([time]) => [time, 0]), device.persistent, area("weights", "tozeroy")),
    line(steps, device.persistent, area("live", "tonexty")),
  ];
  for (const [run, other] of otherRuns()) {
    traces.push(line(liveSteps(run, other), other.persistent, { line: { color: colour("faint"), width: 1 } }));
  }
  const levels = [{ bytes: device.peak, text: "peak", name: "soft", side: 1 }];
  const room = roomOn(device);
  if (room !== null && room < high) levels.push({ bytes: room, text: device.beside ? "usable" : "capacity", name: "bad", side: 0 });
  return plotMemory($("memory-plot"), TIME, traces, { height: MEMORY_PX, low, high, levels });
}

function describeMemory() {
  const { run } = view;
  const device = run.devices[view.device];
  const isMeasured = curvePeak(device) !== device.peak;
  const remarks = [describeRoom(device), isMeasured && "The peak is measured, and the curve is simulated."];
  $("memory-legend").replaceChildren(
    legendKey("weights", run.stored),
    legendKey("live", "live tensors"),
    ...otherRuns().map(([other]) => legendKey("faint", other.label, "line")),
    element("span", { class: "faint" }, remarks.filter(Boolean).join(" ")),
  );
  $("device").value = view.device;
  const where = `The peak on ${run.places[view.device]} is ${formatBytes(device.peak)}`;
  const moment = device.peakNode === null ? [] : [", as ", nodeLink(run, device.peakNode), " starts"];
  $("peak-moment").replaceChildren(where, ...moment, isMeasured ? ". The tensors are simulated." : ".");

  const row = (label, bytes, name, spec) =>
    element(
      "tr", {},
      element("th", { scope: "row" }, label, spec && element("code", { class: "hint" }, spec)),
      element("td", { class: "bar" }, meter(name, bytes / device.peak)),
      element("td", {}, formatBytes(bytes)),
    );
  const rest = device.restAtPeak;
  $("at-peak").replaceChildren(
    element(
      "tbody",
      {},
      row(run.stored, device.persistent, "weights"),
      ...device.atPeak.map(([name, bytes, node, spec]) => row(node === null ? breakable(name) : nodeLink(run, node, name), bytes, "live", spec)),
      rest.length && row(`${formatWhole(rest.length)} more`, rest.reduce((sum, bytes) => sum + bytes), "other"),
    ),
  );
}

function listDevices() {
  $("device").replaceChildren(...view.run.devices.map((_, index) => element("option", { value: index }, view.run.places[index])));
  $("device-choice").hidden = view.run.devices.length < 2;
}

{
  const { peak, persistent, room } = memoryExtent();
  if (!view.run.devices.some((device) => device.capacity)) $("memory-scale").options[0].remove();
  const crowded = room !== null && peak >= LEAST_SHARE_IN_SIGHT * room;
  $("memory-scale").value = crowded ? "capacity" : peak > persistent + 1 && persistent > 0.9 * peak ? "live tensors" : "peak";
}
listDevices();
describeMemory();
await drawMemory();
TIME.follow($("memory-plot"));
when("run", listDevices);
when("run device", describeMemory);
when("run device span theme resize", oncePerFrame(drawMemory));
$("device").addEventListener("change", () => showDevice(Number($("device").value)));
$("memory-scale").addEventListener("change", drawMemory);
$("memory-plot").addEventListener("mousemove", (event) => {
  const time = TIME.timeAt(event);
  if (time < view.from || time > Math.min(view.to, view.run.latency)) return hideTip();
  const device = view.run.devices[view.device];
  const live = liveAt(device, time);
  showTip(event, `${formatBytes(device.persistent + live)} at ${formatTime(time)}`, `live tensors ${formatBytes(live)}`);
});
