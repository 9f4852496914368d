// An axis of time that several plots share, and how the mouse and a finger zoom and pan along it.

const RIGHT_PX = 12;
const AXIS_PX = 24;
const ZOOM_STEP = 2;
const BUCKETS = 600;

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

class Ruler {
  /** `span` has the `from` and `to` that are in sight. `left` gives the pixels that labels take of `frame`. */
  constructor(span, longest, event, frame, left) {
    Object.assign(this, { span, longest, event, frame, left, unit: unitFor(longest, TIME_UNITS) });
  }

  /** All its plots have the same, so that their times line up. */
  margins() {
    return { l: this.left(), r: RIGHT_PX, t: 0, b: AXIS_PX, autoexpand: false };
  }

  width() {
    return Math.max(this.frame.clientWidth - this.left() - RIGHT_PX, 100);
  }

  axis() {
    return plotAxis({
      range: [this.span.from / this.unit.size, this.span.to / this.unit.size],
      ticksuffix: ` ${this.unit.name}`,
      tickangle: 0,
      nticks: Math.round(Math.min(2 + this.width() / 110, 9)),
    });
  }

  /** The axes around a canvas of bars. */
  drawFrame(target, height, yaxis) {
    const xaxis = { ...this.axis(), showgrid: false, showline: true, ticks: "outside", ticklen: 3, tickcolor: colour("line") };
    return plot(target, [], { height: height + AXIS_PX, margin: this.margins(), xaxis, yaxis, hovermode: false }, { doubleClick: false });
  }

  timeAt({ clientX }) {
    const { from, to } = this.span;
    return from + ((clientX - this.frame.getBoundingClientRect().left - this.left()) / this.width()) * (to - from);
  }

  /** Keeps the width of the span, and moves it inside the whole. */
  show(from, to) {
    const width = Math.min(Math.max(to - from, 10), this.longest);
    this.span.from = Math.max(0, Math.min((from + to - width) / 2, this.longest - width));
    this.span.to = this.span.from + width;
    announce(this.event);
  }

  zoomBy(factor, fixed = (this.span.from + this.span.to) / 2) {
    this.show(fixed - (fixed - this.span.from) / factor, fixed + (this.span.to - fixed) / factor);
  }

  panBy(share) {
    const shift = share * (this.span.to - this.span.from);
    this.show(this.span.from + shift, this.span.to + shift);
  }

  /** [time, index] for the steps of a curve that ends at `end`. Where many fall close together, the highest and the last stand for them. */
  stepsInSight(times, heights, end, buckets = BUCKETS) {
    const { from, to } = this.span;
    if (from >= end) return [];
    const steps = [];
    let index = firstIndex(times.length, (each) => times[each] >= from);
    if (index) steps.push([from, index - 1]);
    while (index < times.length && times[index] <= to) {
      const first = index;
      let highest = index;
      for (; index < times.length && times[index] <= times[first] + (to - from) / buckets; index++) if (heights[index] > heights[highest]) highest = index;
      steps.push([times[first], highest]);
      if (highest !== index - 1) steps.push([times[index - 1], index - 1]);
    }
    return [...steps, [Math.min(to, end), steps.at(-1)[1]]];
  }

  /** Lets a plot that has this axis zoom all of them. A plain wheel is left to scroll the page. */
  follow(target) {
    target.on("plotly_relayout", (change) => {
      const ends = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      if (ends.some((end) => end !== undefined)) this.show(...target.layout.xaxis.range.map((end) => end * this.unit.size));
    });
    target.on("plotly_doubleclick", () => this.show(0, this.longest));
    target.addEventListener("mouseleave", hideTip);
    const onWheel = (event) => {
      if (event.ctrlKey || event.metaKey) this.zoomBy(Math.exp(-Math.max(-60, Math.min(event.deltaY, 60)) / 120), this.timeAt(event));
      else if (event.shiftKey || Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.panBy((event.deltaX || event.deltaY) / this.width());
      else return;
      event.preventDefault();
    };
    target.addEventListener("wheel", onWheel, { passive: false });
    let fingerAt = 0;
    target.addEventListener("pointerdown", (event) => (fingerAt = event.clientX));
    // The style sheet leaves vertical swipes to the browser, which then sends no moves.
    target.addEventListener("pointermove", (event) => {
      if (event.pointerType !== "touch" || !event.isPrimary) return;
      this.panBy((fingerAt - event.clientX) / this.width());
      fingerAt = event.clientX;
    });
  }
}

/** Clears a canvas at this size, and gives its pen. */
function penFor(canvas, width, height) {
  const ratio = Math.min(devicePixelRatio, 2);
  Object.assign(canvas, { width: width * ratio, height: height * ratio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const pen = canvas.getContext("2d");
  pen.scale(ratio, ratio);
  return Object.assign(pen, { font: `500 11px ${getComputedStyle(document.body).fontFamily}`, textBaseline: "middle" });
}

/** Bytes from `low` to `high` over time, in the unit that suits `high`. The `levels` are dashed lines, of which the first is the peak. */
function plotMemory(target, ruler, traces, { height, low, high, levels }) {
  const unit = unitFor(high, BYTE_UNITS);
  return plot(target, traces, {
    height,
    margin: { ...ruler.margins(), t: 6 },
    hovermode: false,
    xaxis: ruler.axis(),
    yaxis: plotAxis({ range: [low / unit.size, high / unit.size], ticksuffix: ` ${unit.name}`, fixedrange: true, nticks: 5 }),
    shapes: levels.map(({ bytes, name }) => ({
      type: "line", xref: "paper", x0: 0, x1: 1, y0: bytes / unit.size, y1: bytes / unit.size,
      line: { color: colour(name), width: 1, dash: "dash" },
    })),
    annotations: levels.map(({ bytes, text, name, side }) => ({
      text: `${text} ${formatBytes(bytes)}`, xref: "paper", x: side, y: bytes / unit.size, yanchor: bytes < levels[0].bytes ? "top" : "bottom",
      showarrow: false, borderpad: 0, bgcolor: colour("card"), font: { color: colour(name) },
    })),
  }, { doubleClick: false });
}
