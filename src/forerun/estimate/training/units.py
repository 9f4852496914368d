"""One micro-batch's timeline, read as the time and the memory of each layer's forward and backward pass."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.compiled import Flags, Int64s
from forerun.graph.graph import Graph, per_op
from forerun.graph.tensor import is_float
from forerun.graph.walks import owners
from forerun.passes.training.structure import is_block, kind_of
from forerun.results.training import TimeSplit, split_time
from forerun.schedule.timeline import Timeline

FIRST, LAST = "input", "output"


class Task(NamedTuple):
    time: TimeSplit
    rise_bytes: int
    """The most that it needs beyond what is saved, and the gradients that were made, when it starts."""


class Unit(NamedTuple):
    """A layer, or all that comes before the first or after the last."""

    name: str
    forward: Task
    backward: Task
    saved_bytes: int
    sent_bytes: int
    """Of the activation that it hands to the next."""


class Parameter(NamedTuple):
    units: tuple[int, ...]
    """Those that read it."""
    rows: int
    elements: int
    weight_bytes: int
    is_expert: bool
    state_bytes: int = 0
    """The optimizer's. A weight that is frozen has none."""
    update_ns: int = 0
    ready: int = 0
    """The place of its gradient in the order in which the backward pass completes them."""


class MicroBatch(NamedTuple):
    units: Sequence[Unit]
    parameters: Sequence[Parameter]


def joined(units: Sequence[Unit]) -> Unit:
    """Neighbours, as one."""
    saved = np.cumsum([0, *(unit.saved_bytes for unit in units)]).tolist()

    def task(tasks: Sequence[Task], held: Sequence[int]) -> Task:
        time = TimeSplit(*map(sum, zip(*(vars(each.time).values() for each in tasks), strict=True)))
        return Task(time, max(each.rise_bytes + size for each, size in zip(tasks, held, strict=True)))

    return Unit(
        units[0].name if len(units) == 1 else f"{units[0].name} to {units[-1].name}".replace("/", "."),
        task([unit.forward for unit in units], saved[:-1]),
        task([unit.backward for unit in units], [size - saved[-1] for size in saved[1:]]),
        saved[-1],
        units[-1].sent_bytes,
    )


def read_micro_batch(timeline: Timeline) -> MicroBatch:
    """Of a run on one device, in the graph's order."""
    names, unit_of = _units_of(timeline)
    program, count = timeline.program, len(names)
    graph, nodes = program.graph, program.nodes.tolist()
    phases = np.array([graph.phases[node] if graph.phases else "" for node in nodes])
    is_later = np.maximum.accumulate(phases != "")
    is_hold = per_op(graph, lambda op: op.type == "hold")[program.nodes]
    # Tasks are numbered as they run: each unit's forward pass, each backward pass, and then the update.
    task = np.where(is_later, 2 * count - 1 - unit_of, unit_of)
    task = np.maximum.accumulate(np.where(phases == "update", 2 * count, np.where(is_hold, 0, task)))
    main = np.flatnonzero(program.wiring.stream == 0)
    last = main[np.maximum(np.searchsorted(task[main], np.arange(2 * count), "right") - 1, 0)]
    times = split_time(timeline, 0, np.concatenate(([0], timeline.end_ns[last])))

    memory, ends = timeline.memory, timeline.moments.end[last]
    born = np.minimum(np.searchsorted(ends, memory.born), 2 * count - 1)
    is_saved = (born < count) & (memory.dead > ends[count - 1])
    saved = np.bincount(born, memory.bytes * is_saved, count)[:count].astype(np.int64)
    gradients = np.bincount(born, memory.bytes * timeline.buffers_of("gradient"), 2 * count).astype(np.int64)
    held = np.concatenate((saved.cumsum() - saved, saved.cumsum()[::-1])) + gradients.cumsum() - gradients
    live = timeline.live_by_moment()[: ends[-1] + 1]
    rises = np.maximum(np.maximum.reduceat(live, np.concatenate(([0], ends[:-1]))) - held, 0).tolist()

    saved[0] += timeline.input_bytes[0]  # they stay until the micro-batch is over
    tasks, sent = list(map(Task, times, rises)), _handed_on(timeline, task, count)
    units = map(Unit, names, tasks[:count], tasks[: count - 1 : -1], saved.tolist(), sent)
    return MicroBatch(list(units), _parameters(timeline, task, count))


def _units_of(timeline: Timeline) -> tuple[list[str], Int64s]:
    """Their names, and each node's. What lies between two layers goes with the first."""
    graph, nodes = timeline.program.graph, timeline.program.nodes
    groups = [graph.groups[node] if graph.groups else "" for node in nodes.tolist()]
    is_hold = per_op(graph, lambda op: op.type == "hold")[nodes].tolist()
    order = dict.fromkeys(group for group, holds in zip(groups, is_hold, strict=True) if not holds)
    number = {block: index for index, block in enumerate(filter(is_block, order), 1)}
    units = np.array([0 if holds else number.get(g, 0) for g, holds in zip(groups, is_hold, strict=True)])
    later = np.flatnonzero([bool(graph.phases and graph.phases[node]) for node in nodes.tolist()])
    turn = int(later[0]) if len(later) else len(units)
    inside = np.flatnonzero(units)
    ends = [*inside[inside < turn][-1:], turn][0], [*inside[inside >= turn][:1], len(units)][0]
    units[ends[0] + 1 : ends[1]] = len(number) + 1
    # A node in no layer counts with the task that is running, until the last layer is over.
    units[turn:][units[turn:] == 0] = len(number) + 1
    units[[*inside[-1:], turn][0] + 1 if ends[1] < len(units) else len(units) :] = 0
    return [FIRST, *number, LAST], units


def _handed_on(timeline: Timeline, task: Int64s, count: int) -> list[int]:
    """The largest tensor of floats that each forward task makes for the next."""
    program, wiring = timeline.program, timeline.program.wiring
    made, read = task[wiring.tensor_node[wiring.input_tensor]], task[owners(wiring.input_start)]
    crossing = (read == made + 1) & (read < count) & (program.storage.port[wiring.input_tensor] >= 0)
    sizes = [0] * count
    for tensor, unit in zip(wiring.input_tensor[crossing].tolist(), made[crossing].tolist(), strict=True):
        node, port = program.tensor_port(tensor)
        if is_float((spec := program.graph.op_at(node).outputs[port]).dtype):
            sizes[unit] = max(sizes[unit], spec.bytes)
    return sizes


def _parameters(timeline: Timeline, task: Int64s, count: int) -> list[Parameter]:
    program, residents = timeline.program, timeline.program.residents
    graph, duration_ns = program.graph, timeline.run.duration_ns.tolist()
    readers = defaultdict[int, set[int]](set)
    holders = task[residents.holder_node].tolist()
    for node, own in zip(residents.node[owners(residents.holder_start)].tolist(), holders, strict=True):
        if own < 2 * count:
            readers[node].add(min(own, 2 * count - 1 - own))
    updates = {}
    for step in np.flatnonzero(task == 2 * count).tolist():
        if kind_of(graph.op_at(node := int(program.nodes[step]))) == "update":
            weight, gradient, state = (source.node for source in graph.inputs_at(node)[:3])
            updates[weight] = graph.op_at(state).stored_bytes, duration_ns[step], gradient
    completed = _last_readers(graph, per_op(graph, lambda op: op.type == "accumulate"))
    parameters = []
    for node, size in zip(residents.node.tolist(), residents.bytes.tolist(), strict=True):
        op = graph.op_at(node)
        if not (graph.roles and graph.roles[node]) and op.type != "input" and size and op.outputs[0].size:
            spec, (state_bytes, update_ns, gradient) = op.outputs[0], updates.get(node, (0, 0, 0))
            sizes = (*spec.dims, 1)[0], spec.size, size, bool(op.attribute("experts"))
            ready = completed.get(gradient, gradient)
            parameters.append(
                Parameter(tuple(sorted(readers[node] or {0})), *sizes, state_bytes, update_ns, ready)
            )
    return parameters


def _last_readers(graph: Graph, among: Flags) -> dict[int, int]:
    readers = owners(graph.input_start)
    edges = among[readers]
    return dict(zip(graph.input_node[edges].tolist(), readers[edges].tolist(), strict=True))
