"""The timeline of a training step, read by stage: its passes, its traffic and its memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from forerun.compiled import Flags, Int64s
from forerun.graph.graph import CONTROL, ROLES, Role
from forerun.graph.work import Collective
from forerun.results.outcome import Outcome
from forerun.results.training import TimeSplit

DIRECTIONS = ("forward", "backward")
"""Also the types of the tasks that run layers."""
SEND = "send"
_MEMORY_SLICES = 16_000
"""Over all stages."""
_MEMORY_PARTS: dict[Role, str] = {
    "gradient": "gradient_bytes",
    "optimizer": "optimizer_bytes",
    "": "activation_bytes",
    "buffer": "buffer_bytes",
}


class Layer(NamedTuple):
    name: str
    forward: TimeSplit
    backward: TimeSplit


Chunk = Mapping[int, Layer]
"""Neighbours that a stage runs in one pass, by their place in the model."""


def pass_label(is_backward: bool, chunk: int, micro_batch: int) -> str:
    """The group of the tasks of one pass."""
    return f"{is_backward:d} {chunk} {micro_batch}"


class Task(NamedTuple):
    name: str
    kind: str
    start_ns: int
    end_ns: int
    sent_bytes: int | None = None
    """Of a collective, or of what goes to another stage."""


class Pass(NamedTuple):
    is_backward: bool
    chunk: int
    micro_batch: int
    repeats: int
    """Micro-batches that are alike are simulated as one, whose tasks take that many times as long."""
    tasks: list[Task]

    @property
    def start_ns(self) -> int:
        return self.tasks[0].start_ns

    @property
    def end_ns(self) -> int:
        return self.tasks[-1].end_ns


@dataclass(frozen=True)
class Stage:
    """Each list is in the order of time, and nothing in it overlaps."""

    passes: list[Pass] = field(default_factory=list)
    between: list[Task] = field(default_factory=list)
    """What else the device itself does, such as the update."""
    traffic: dict[str, list[Task]] = field(default_factory=lambda: defaultdict(list))
    """By stream, and by the stage that is sent to."""


@dataclass(frozen=True, eq=False)
class Stages:
    outcome: Outcome
    chunks: Sequence[Chunk]
    """They are dealt out to the stages in turn."""

    @property
    def units(self) -> int:
        return sum(map(len, self.chunks))

    @cached_property
    def schedule(self) -> list[Stage]:
        outcome, graph = self.outcome, self.outcome.graph
        timeline, nodes = outcome.timeline, outcome.timeline.program.nodes
        stages = [Stage() for _ in timeline.program.cluster.devices]
        # Tasks that may yet turn out to lie inside the last pass.
        loose: list[list[Task]] = [[] for _ in stages]
        labels, groups, streams = [""] * len(stages), graph.groups, graph.streams
        assert groups and streams
        steps = timeline.order[timeline.order < len(nodes)]
        columns = (column[nodes[steps]] for column in (outcome.placement, graph.op_index, graph.repeats))
        times = timeline.start_ns[steps], timeline.end_ns[steps]
        for node, index, op, repeats, start_ns, end_ns in np.stack(
            (nodes[steps], *columns, *times), 1
        ).tolist():
            if end_ns == start_ns and not groups[node]:
                continue
            work, stage = graph.ops[op].work, stages[index]
            size = work.bytes * repeats if isinstance(work, Collective) else None
            task = Task(_own_name(graph.names[node]), graph.ops[op].type, start_ns, end_ns, size)
            if streams[node]:
                stage.traffic[streams[node]].append(task)
            elif not groups[node]:
                loose[index].append(task)
            elif groups[node] == labels[index]:
                stage.passes[-1].tasks.extend([*loose[index], task])
                loose[index] = []
            else:
                is_backward, chunk, batch = map(int, groups[node].split())
                stage.passes.append(Pass(bool(is_backward), chunk, batch, repeats, [task]))
                stage.between.extend(loose[index])
                loose[index], labels[index] = [], groups[node]
        for stage, rest in zip(stages, loose, strict=True):
            stage.between.extend(rest)
        for source, target, task in self._sends():
            stages[source].traffic[f"to stage {target}"].append(task)
        return stages

    def _sends(self) -> Iterator[tuple[int, int, Task]]:
        """Those of tensors. The others only say that a stage has finished."""
        timeline = self.outcome.timeline
        program, run, first = timeline.program, timeline.run, len(timeline.program.nodes)
        sends = timeline.order[timeline.order >= first] - first
        sends = sends[program.storage.port[run.transfer_tensor[sends]] != CONTROL]
        tensors, steps = run.transfer_tensor[sends], first + sends
        columns = (
            *(run.transfer_source[sends], run.transfer_target[sends]),
            program.nodes[program.wiring.tensor_node[tensors]],
            *(timeline.start_ns[steps], timeline.end_ns[steps], program.wiring.tensor_bytes[tensors]),
        )
        for source, target, maker, start_ns, end_ns, size in np.stack(columns, 1).tolist():
            name = _own_name(program.graph.names[maker]).partition("/")[0]
            yield source, target, Task(name, SEND, start_ns, end_ns, size)

    def by_layer(self, run: Pass) -> Iterator[Task]:
        """The tasks of a pass, of which one that runs the whole chunk is parted into its layers."""
        layers = list(self.chunks[run.chunk].values())[:: -1 if run.is_backward else 1]
        is_joined = sum(task.kind in DIRECTIONS for task in run.tasks) < len(layers)
        for task in run.tasks:
            if not (is_joined and task.kind in DIRECTIONS):
                yield task._replace(name=task.name.removeprefix(task.name.partition("/")[0] + "/"))
                continue
            times = ((each.backward if run.is_backward else each.forward).total_ns for each in layers)
            ends = accumulate((run.repeats * time_ns for time_ns in times), initial=task.start_ns)
            for layer, span in zip(layers, pairwise(ends), strict=True):
                yield Task(layer.name, task.kind, *span)

    def memory(self, stage: int) -> tuple[Int64s, dict[str, Int64s]]:
        """Times, and the bytes from then on by the fields of `PeakMemory`.

        Of the changes within each short slice of the step, it keeps the highest and the last.
        """
        timeline = self.outcome.timeline
        stored, (times, total) = timeline.stored_by_role(stage), timeline.live_over_time(stage)
        times, total = np.concatenate(([0], times)), np.concatenate(([0], total))
        slices = _MEMORY_SLICES / len(timeline.program.cluster.devices)
        within = (times / max(timeline.makespan_ns, 1) * slices).astype(np.int64)
        last = np.flatnonzero(np.diff(within, append=-1))
        # Of equal heights the first, where the timeline has its peak.
        highest = np.lexsort((-np.arange(len(total)), total, within))[last]
        kept = np.union1d(highest, last)
        parts = {"weight_bytes": np.full(len(kept), stored[""])}
        for role, key in _MEMORY_PARTS.items():
            live = np.concatenate(([0], timeline.live_over_time(stage, self._buffers[role])[1]))
            parts[key] = live[kept] + (stored[role] if role else timeline.input_bytes[stage])
        return times[kept], parts

    @cached_property
    def _buffers(self) -> dict[Role, Flags]:
        buffers_of = self.outcome.timeline.buffers_of
        return {role: buffers_of(role) if role else ~buffers_of(*ROLES) for role in _MEMORY_PARTS}


def _own_name(name: str) -> str:
    """Without its stage, and the number that tells it from others of that name."""
    return name.partition("/")[2].partition(" #")[0]


def exposed(stage: Stage) -> Iterator[tuple[int, int]]:
    """The spans in which a collective runs and the stage computes nothing."""
    own = [*stage.between, *(task for run in stage.passes for task in run.tasks)]
    beside = [task for tasks in stage.traffic.values() for task in tasks if task.kind != SEND]
    if not (sending := beside + [task for task in own if task.sent_bytes is not None]):
        return
    working = [task for task in own if task.sent_bytes is None and task.kind != "host"]
    times = np.unique([ns for task in sending + working for ns in (task.start_ns, task.end_ns)])

    def runs(tasks: list[Task]) -> Flags:
        starts, ends = np.sort([task.start_ns for task in tasks]), np.sort([task.end_ns for task in tasks])
        return np.searchsorted(starts, times, "right") > np.searchsorted(ends, times, "right")

    turns = times[np.flatnonzero(np.diff(runs(sending) & ~runs(working), prepend=False))].tolist()
    yield from zip(turns[::2], turns[1::2], strict=True)
