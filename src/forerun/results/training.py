"""A training step in its own terms: tokens a second, utilisation, and where time and memory go."""

from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from forerun.compiled import Flags, Int64s
from forerun.errors import InputError
from forerun.graph.graph import per_op
from forerun.graph.work import Collective, Given
from forerun.hardware.constants import training_constants
from forerun.results.outcome import Outcome
from forerun.schedule.timeline import Timeline


@dataclass(frozen=True)
class TimeSplit:
    """Of one device. The parts add up to the time of the step."""

    compute_ns: int = 0
    recomputation_ns: int = 0
    communication_ns: int = 0
    """What no computation hides."""
    bubble_ns: int = 0
    """Waiting for other stages of a pipeline."""
    host_ns: int = 0
    """Waiting for the host to queue kernels, or to get from one step to the next."""

    @property
    def total_ns(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True, slots=True)
class Passes(Given):
    """The forward or the backward pass of some layers, with what its time is made of."""

    split: TimeSplit = field(default_factory=TimeSplit)


@dataclass(frozen=True)
class PeakMemory:
    """Of the fullest device, at its peak. The first five add up to `allocated_bytes`."""

    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int
    buffer_bytes: int
    """For communication: buckets of gradients, and gathered weights."""
    allocated_bytes: int
    reserved_bytes: int
    """What torch's caching allocator would hold: freed blocks that suit no later tensor come on top."""
    device: str


@dataclass(frozen=True)
class TrainingAnswer:
    devices: int
    layout: dict[str, int]
    """The sizes of tensor, context, data, pipeline and expert parallelism."""
    micro_batch: int
    micro_batches: int
    """Of each data-parallel copy, in a step."""
    schedule: str | None
    virtual_stages: int
    zero: int
    recompute: str
    """A policy, or one for each layer."""
    trained_parameters: int
    samples_per_second: float
    tokens_per_step: int | None
    tokens_per_second: float | None
    mfu: float | None
    """The model's matrix FLOPs, without recomputation, over the devices' 16-bit (or float32) peak."""
    time: TimeSplit
    """Of the stage that works longest."""
    memory: PeakMemory
    recomputation_bound_ns: int | None = None
    """With `recompute="auto"`: the least that recomputation must add to a micro-batch for it to fit."""
    tokens: int | None = None
    hours: float | None = None
    """For that many tokens, with no pauses."""
    cost_per_hour: float | None = None
    cost: float | None = None

    def for_run(self, tokens: float | None, price: float | None) -> "TrainingAnswer":
        """`price` is for one device and hour."""
        if tokens and not self.tokens_per_second:
            raise InputError("--tokens is for a model that reads tokens; leave it out")
        hours = tokens / self.tokens_per_second / 3600 if tokens and self.tokens_per_second else None
        hourly = self.cost_per_hour if price is None else price * self.devices
        cost = hours * hourly if hours is not None and hourly is not None else None
        return replace(
            self, tokens=round(tokens) if tokens else None, hours=hours, cost_per_hour=hourly, cost=cost
        )


def _busy_until(timeline: Timeline, steps: Flags, times: Int64s) -> Int64s:
    """For how long, up to each of these times, at least one of these nodes has been running."""
    order = np.flatnonzero(steps)[np.argsort(timeline.start_ns[: len(steps)][steps], kind="stable")]
    ends = np.maximum.accumulate(np.concatenate(([0], timeline.end_ns[order])))
    starts = np.maximum(timeline.start_ns[order], ends[:-1])
    begun = np.searchsorted(starts, times)
    busy: Int64s = np.concatenate(([0], np.cumsum(ends[1:] - starts)))[begun] - np.maximum(
        ends[begun] - times, 0
    )
    return busy


def split_time(timeline: Timeline, device: int, times: Int64s) -> list[TimeSplit]:
    """Between each two of these times. A device that is idle while another works is in a bubble."""
    program = timeline.program
    graph, here = program.graph, timeline.run.placement == device
    sends = per_op(graph, lambda op: isinstance(op.work, Collective))[program.nodes]
    is_host = per_op(graph, lambda op: op.type == "host")[program.nodes]
    is_first = np.array([phase != "recompute" for phase in graph.phases or [""] * len(graph)])[program.nodes]
    working = here & ~sends & ~is_host
    # Each set of nodes includes the one before it.
    sets = working & is_first, working, here & ~is_host, ~is_host
    busy = [np.zeros_like(times), *(_busy_until(timeline, steps, times) for steps in sets), times]
    if len(program.cluster.devices) > 1 and program.host_ns is None:  # transfers are part of the bubble
        busy[-2] = times - _busy_until(timeline, here & is_host, times)
    parts = [np.diff(more - less).tolist() for less, more in pairwise(busy)]
    return [TimeSplit(*each) for each in zip(*parts, strict=True)]


def time_of(outcome: Outcome) -> TimeSplit:
    timeline, graph = outcome.timeline, outcome.graph
    device = int(timeline.loads.queue_ns[:, 0].argmax())
    parts = vars(split_time(timeline, device, np.array([0, timeline.makespan_ns]))[0]).copy()
    runs = np.bincount(graph.op_index, graph.repeats * (outcome.placement == device), len(graph.ops))
    for op, count in zip(graph.ops, runs.astype(np.int64).tolist(), strict=True):
        if isinstance(op.work, Passes):
            parts["compute_ns"] -= count * op.work.split.total_ns
            for name, time_ns in vars(op.work.split).items():
                parts[name] += count * time_ns
    return TimeSplit(**parts)


def memory_of(outcome: Outcome) -> PeakMemory:
    timeline = outcome.timeline
    peaks = timeline.peak_bytes.tolist()
    device = max(range(len(peaks)), key=lambda index: (outcome.excess_bytes[index], peaks[index]))
    stored, live = timeline.peak_by_role(device)
    own = timeline.program.cluster.devices[device]
    needed = peaks[device] + outcome.overhead_bytes[device].get("arena", 0)
    slack = round(training_constants()["slack"] * live.total()) if own.kind == "gpu" else 0
    # The allocator gives back what it does not use once the device is full.
    reserved = max(min(peaks[device] + slack, own.memory - own.reserved if own.memory else 2**63), needed)
    return PeakMemory(
        weight_bytes=stored[""],
        gradient_bytes=stored["gradient"] + live["gradient"],
        optimizer_bytes=stored["optimizer"],
        activation_bytes=live[""],
        buffer_bytes=stored["buffer"] + live["buffer"],
        allocated_bytes=peaks[device],
        reserved_bytes=reserved,
        device=timeline.program.cluster.names[device],
    )
