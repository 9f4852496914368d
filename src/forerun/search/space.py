"""A problem checked and put in the form that every search reads."""

from functools import cached_property

import numpy as np

from forerun.compiled import Flags, Floats, Indices, Int64s, inlined
from forerun.errors import InputError
from forerun.graph.walks import first, owners
from forerun.schedule.program import Program
from forerun.schedule.simulate import simulate
from forerun.schedule.timeline import Timeline
from forerun.search.arrays import (
    Edges,
    Integers,
    Lists,
    edges_of,
    inverse,
    links_between,
    lists_of,
    totals,
)
from forerun.search.problem import Problem

NO_LIMIT = 2**62


class Space:
    """A unit is a group, or a node that is in none: the least that can move to another device."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.goal, self.rules = problem, problem.goal, problem.rules
        self.program = program = problem.program
        self.wiring = wiring = program.wiring
        machine = program.machine
        self.machine = machine._replace(slots=machine.slots * machine.streams, streams=1)
        """With the slots of all streams pooled, which allows every run that the simulator does, and more."""
        self.simplified = machine.streams > 1 or program.host_ns is not None
        """Whether the simulator knows of streams or a host, which the quicker models leave out."""
        self.nodes, self.devices = len(program.nodes), len(program.cluster.devices)
        self.contiguous = problem.contiguous and problem.goal == "throughput"
        self.unit = _units(problem.groups, self.nodes)
        self.units = int(self.unit.max(initial=-1)) + 1
        self.members = lists_of(self.units, self.unit, np.arange(self.nodes))
        read = wiring.input_tensor
        self.edges = edges_of(self.nodes, wiring.tensor_node[read], owners(wiring.input_start), read)
        self.most_ns = 2**59 // (self.nodes + 2 * len(read) + 1)
        """Times are cut off here, so that no sum of them overflows. It also prices what is impossible."""
        rooms = (NO_LIMIT if d.memory is None else d.memory - d.reserved for d in program.cluster.devices)
        self.capacity = np.array([min(max(room, 0), NO_LIMIT) for room in rooms])
        overheads = [each or (0, 0, 0) for each in problem.overheads or [None] * self.devices]
        self.overheads = np.array(overheads, np.float64)
        """By [device, field of `Overheads`]."""
        self.allowed = self._allowed()
        if self.tight and self.goal != "memory":
            fitting = self.allowed & (self.unit_bytes[self.unit, None] <= self.capacity)
            self.allowed = np.where(fitting.any(axis=1, keepdims=True), fitting, self.allowed)
        self.placement = self._start()
        self.order = np.arange(self.nodes) if problem.order is None else np.array(problem.order, np.int64)
        if self.goal == "memory":
            self.allowed = self.placement[:, None] == np.arange(self.devices)

    def _allowed(self) -> Flags:
        able: Flags = self.program.duration_ns >= 0
        if self.problem.allowed is not None:
            able &= self.problem.allowed
        if self.units < self.nodes:
            able = np.logical_and.reduceat(able[self.members.item], self.members.start[:-1])[self.unit]
        if (node := first(~able.any(axis=1))) is not None:
            raise InputError(
                f'no device suits both "{self.program.names[node]}" and the nodes that must be placed with it'
            )
        return able

    def _start(self) -> Indices:
        default: Indices = self.allowed.argmax(axis=1).astype(np.int32)
        given = self.problem.placement
        if given is None:
            return default
        led = given[self.leaders[self.unit]]
        return np.where(self.allowed[np.arange(self.nodes), led], led, default).astype(np.int32)

    def simulated(self, placement: Indices, order: Int64s) -> Timeline:
        return simulate(self.program, placement, order=order)

    def needed_bytes(self, timeline: Timeline) -> Int64s:
        """Per device, with its runtime's overhead."""
        if self.rules.weights_only:
            return timeline.persistent_bytes + timeline.input_bytes
        sizes = enumerate(zip(timeline.persistent_bytes.tolist(), timeline.peak_bytes.tolist(), strict=True))
        return np.array([with_overhead(self.overheads, device, *held) for device, held in sizes])

    def room_beside(self, live_bytes: Int64s | int) -> Int64s:
        """Per device, the most weights that fit beside so much in live tensors."""
        session, per_live_byte, per_weight_byte = self.overheads.T
        room = self.capacity - session.astype(np.int64)
        to_load = np.where(per_weight_byte > 0, ((room + 0.5) / (1 + per_weight_byte)).astype(np.int64), room)
        to_run: Int64s = room - live_bytes - (per_live_byte * live_bytes).astype(np.int64)
        return to_run.clip(max=to_load)

    @property
    def leaders(self) -> Indices:
        """The first node of each unit."""
        return self.members.item[self.members.start[:-1]]

    @cached_property
    def has_choice(self) -> bool:
        return bool(np.count_nonzero(self.allowed) > self.nodes)

    @cached_property
    def duration_ns(self) -> Int64s:
        """By [node, device]; `most_ns` where the node is not allowed."""
        cut_off = np.minimum(self.program.duration_ns, self.most_ns)
        return np.where(self.allowed, cut_off, self.most_ns).astype(np.int64, copy=False)

    @cached_property
    def least_host_ns(self) -> Int64s:
        """Per node, what the host takes to queue it on the device where that is quickest."""
        if self.program.host_ns is None:
            return np.zeros(self.nodes, np.int64)
        return np.asarray(self.program.host_ns.min(axis=1, where=self.allowed, initial=self.most_ns))

    @cached_property
    def tight(self) -> bool:
        """Whether any plan could run out of memory."""
        residents = self.program.residents
        weights, most = int(residents.bytes[~residents.is_input].sum()), int(residents.bytes.sum())
        if not self.rules.weights_only:
            most += int(self.wiring.tensor_bytes.sum())
        rooms = enumerate(self.capacity.tolist())
        return any(with_overhead(self.overheads, device, weights, most) > room for device, room in rooms)

    @cached_property
    def precedence(self) -> Edges:
        """What contiguous stages must not reverse."""
        pairs = self.rules.precedence
        return self.edges if pairs is None else edges_of(self.nodes, pairs[:, 0], pairs[:, 1])

    def flow_between(self, part: Indices, parts: int) -> Edges:
        return links_between(parts, part[self.precedence.source], part[self.precedence.target])

    @cached_property
    def position(self) -> Indices:
        return inverse(self.order)

    def holdings(self, block: Indices, blocks: int) -> Lists:
        """The residents of each block of nodes. Nodes of block -1 are left out."""
        residents = self.program.residents
        holder = block[residents.holder_node]
        return lists_of(blocks, holder[holder >= 0], owners(residents.holder_start)[holder >= 0])

    @cached_property
    def step_bytes(self) -> Int64s:
        """The least that is live while each node runs, wherever it is: what it reads and writes."""
        return np.zeros(self.nodes, np.int64) if self.rules.weights_only else _step_bytes(self.program)

    @cached_property
    def unit_weight_bytes(self) -> Int64s:
        held = self.holdings(self.unit, self.units)
        return totals(owners(held.start), self.program.residents.bytes[held.item], self.units)

    @cached_property
    def unit_bytes(self) -> Int64s:
        """The least memory of a device that runs the unit."""
        return self.unit_weight_bytes + largest(self.unit, self.step_bytes, self.units)

    @cached_property
    def device_kinds(self) -> list[list[int]]:
        """Devices that run and hold the same, whatever their links."""
        kinds: dict[object, list[int]] = {}
        for device in range(self.devices):
            runs = self.duration_ns[:, device].tobytes(), self.allowed[:, device].tobytes()
            limits = self.capacity[device], self.machine.slots[device], self.machine.blocking[device]
            host = None if self.program.host_ns is None else self.program.host_ns[:, device].tobytes()
            kinds.setdefault((runs, limits, host, *self.overheads[device]), []).append(device)
        return list(kinds.values())

    @cached_property
    def linked(self) -> Flags:
        joined: Flags = (self.machine.bandwidth > 0) & ~np.eye(self.devices, dtype=np.bool_)
        return joined

    def least_send_ns(self, device: int | None = None) -> Int64s:
        """Per tensor, a time that no send beats: on the links of one device, or on any."""
        wiring, machine = self.wiring, self.machine
        ends = slice(None) if device is None else slice(device, device + 1)
        linked = self.linked[ends]
        time_ns = np.full(len(wiring.tensor_node), float(self.most_ns))
        if linked.any():
            moving = np.ceil(wiring.tensor_bytes * 1e9 / machine.bandwidth[ends][linked].max())
            time_ns = (machine.latency_ns[ends][linked].min() + moving) * wiring.repeats[wiring.tensor_node]
        if (linked.sum(axis=1) < self.devices - 1).any():  # an empty tensor needs no link
            time_ns[wiring.tensor_bytes == 0] = 0
        return np.array(np.minimum(time_ns * wiring.tensor_travels, self.most_ns), np.int64)


@inlined
def with_overhead(overheads: Floats, device: int, persistent_bytes: int, peak_bytes: int) -> int:
    """The peak and the larger of `Engine.overhead_bytes`, in a form that kernels can call."""
    live_bytes = peak_bytes - persistent_bytes
    arena, loading = overheads[device, 1] * live_bytes, overheads[device, 2] * persistent_bytes
    overhead = int(overheads[device, 0]) + max(int(np.rint(arena)), int(np.rint(loading)) - live_bytes)
    return peak_bytes + overhead if peak_bytes else 0


def largest(index: Integers, values: Int64s, count: int) -> Int64s:
    """The largest of the values that share an index, or 0."""
    most = np.zeros(count, np.int64)
    np.maximum.at(most, index, values)
    return most


def _units(groups: Indices | None, nodes: int) -> Indices:
    if groups is None or (groups < 0).all():
        return np.arange(nodes, dtype=np.int32)
    keys = np.where(groups < 0, -1 - np.arange(nodes), groups)
    _, leader, which = np.unique(keys, return_index=True, return_inverse=True)
    return inverse(np.argsort(leader))[which]


def _step_bytes(program: Program) -> Int64s:
    wiring, storage = program.wiring, program.storage
    least = wiring.tensor_bytes * (storage.held & wiring.tensor_travels)
    # Tensors that may share a buffer count once, and a view holds no more than what it views.
    family = np.arange(len(least))
    for sharer in np.flatnonzero((storage.alias >= 0) | (storage.reuse >= 0)).tolist():
        viewed = storage.alias[sharer]
        family[sharer] = family[viewed if viewed >= 0 else storage.reuse[sharer]]
        if viewed >= 0:
            least[sharer] = min(wiring.tensor_bytes[sharer], least[viewed])
    node = np.concatenate((owners(wiring.input_start), wiring.tensor_node))
    tensor: Int64s = np.concatenate((wiring.input_tensor, np.arange(len(least))))
    pairs, pair = np.unique(node.astype(np.int64) << 32 | family[tensor], return_inverse=True)
    return totals(pairs >> 32, largest(pair, least[tensor], len(pairs)), len(program.nodes))
