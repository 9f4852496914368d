"""What happened in one run: the times of all steps, and the loads and memory that follow from them."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from forerun.compiled import Flags, Indices, Int64s, kernel
from forerun.graph.graph import ROLES, Port, Role
from forerun.graph.walks import owners
from forerun.graph.workload import Policy
from forerun.schedule.events import Moments
from forerun.schedule.machine import MOST_NS, Machine
from forerun.schedule.memory import (
    Memory,
    moments_in_step_order,
    moments_in_time_order,
    track_memory,
    with_peaks,
)
from forerun.schedule.program import Program
from forerun.schedule.residents import resident_bytes
from forerun.schedule.run import STARTED, TRANSFERS, Run, is_send, queue_of
from forerun.schedule.slack import Slack, find_slack


class Rule(NamedTuple):
    """The arguments of `simulate` that decide what runs next."""

    policy: Policy
    priorities: Int64s | None = None
    order: Int64s | None = None


class Loads(NamedTuple):
    """Sums of durations. The link arrays are indexed by [source, target]."""

    queue_ns: Int64s
    """By [device, stream]."""
    blocked_ns: Int64s
    """Per device, the time in which transfers keep it from working."""
    link_ns: Int64s
    link_bytes: Int64s
    link_transfers: Int64s


@dataclass(frozen=True, eq=False)
class Timeline:
    """Step arrays have the program's nodes first, then the transfers."""

    program: Program
    run: Run
    known_moments: Moments | None = None
    rule: Rule | None = None
    """None if the caller took the steps."""
    known_slack: Slack | None = None

    @property
    def steps(self) -> int:
        return int(self.run.counts[STARTED])

    @property
    def transfers(self) -> int:
        return int(self.run.counts[TRANSFERS])

    @property
    def start_ns(self) -> Int64s:
        return self.run.start_ns[: self.steps]

    @property
    def end_ns(self) -> Int64s:
        return self.run.end_ns[: self.steps]

    @property
    def order(self) -> Indices:
        """Steps in the order in which they were simulated."""
        return self.run.order[: self.steps]

    @cached_property
    def makespan_ns(self) -> int:
        return int(self.end_ns.max(initial=0))

    @cached_property
    def moments(self) -> Moments:
        if self.program.conventions:
            return moments_in_step_order(self.run)
        return self.known_moments or moments_in_time_order(self.run)

    @cached_property
    def moment_ns(self) -> Int64s:
        """The time of each moment, and of the end of the run."""
        times = np.full(2 * self.steps + 1, self.makespan_ns, np.int64)
        times[self.moments.start[: self.steps]] = self.start_ns
        times[self.moments.end[: self.steps]] = self.end_ns
        return times

    @cached_property
    def memory(self) -> Memory:
        program = self.program
        return track_memory(program.wiring, program.storage, program.machine, self.run, self.moments)

    @cached_property
    def _resident_bytes(self) -> tuple[Int64s, Int64s]:
        return resident_bytes(self.program.residents, self.run.placement, len(self.program.machine.slots))

    @property
    def persistent_bytes(self) -> Int64s:
        return self._resident_bytes[0]

    @property
    def input_bytes(self) -> Int64s:
        return self._resident_bytes[1]

    @property
    def peak_bytes(self) -> Int64s:
        """Per device: persistent bytes, the caller's inputs, and the most that is live at once."""
        return self.persistent_bytes + self.input_bytes + self.memory.peak_bytes[: len(self.input_bytes)]

    def peaks_by(self, owner: Indices, owners: int, counted: Flags | bool = True) -> Int64s:
        """The most that each owner has live at once, given an owner for each buffer."""
        memory = self.memory._replace(place=owner, bytes=self.memory.bytes * counted)
        return with_peaks(memory, owners, self.steps).peak_bytes

    @cached_property
    def _roles(self) -> list[tuple[Port, Role]]:
        by_node = enumerate(self.program.graph.roles or ())
        return [
            (Port(node, port), role) for node, roles in by_node for port, role in enumerate(roles) if role
        ]

    def bytes_of(self, role: Role, *, persistent: bool = False, among: Flags | None = None) -> int:
        """Of all tensors with this role, or of those of them that are there for the whole run.

        `among` marks the nodes of the graph whose tensors count.
        """
        graph, residents = self.program.graph, set(self.program.residents.node.tolist())
        ports = (
            port for port, own in self._roles if own == role and (not persistent or port.node in residents)
        )
        return sum(
            graph.op_at(node).outputs[port].bytes for node, port in ports if among is None or among[node]
        )

    def buffers_of(self, *roles: Role) -> Flags:
        """Those that hold a tensor with one of these roles."""
        program, memory = self.program, self.memory
        number = dict(zip(program.nodes.tolist(), range(len(program.nodes)), strict=True))
        made = (port for port, role in self._roles if role in roles and port.node in number)
        chosen = np.zeros(len(memory.bytes), np.bool_)
        chosen[memory.home[[program.wiring.output_start[number[node]] + port for node, port in made]]] = True
        return chosen

    @property
    def activation_bytes(self) -> Int64s:
        """Per device: the caller's inputs, and the most that is live at once in buffers without a role."""
        peaks = self.peaks_by(self.memory.place, len(self.memory.peak_bytes), ~self.buffers_of(*ROLES))
        return self.input_bytes + peaks[: len(self.input_bytes)]

    def stored_by_role(self, device: int) -> Counter[Role]:
        """The bytes that a device holds for the whole run, apart from the caller's inputs."""
        residents, roles = self.program.residents, self.program.graph.roles
        here = np.unique(owners(residents.holder_start)[self.run.placement[residents.holder_node] == device])
        stored = Counter[Role]()
        for resident in here[~residents.is_input[here]].tolist():
            own = roles[residents.node[resident]] if roles else ()
            stored[own[0] if own else ""] += int(residents.bytes[resident])
        return stored

    def peak_by_role(self, device: int) -> tuple[Counter[Role], Counter[Role]]:
        """The bytes that a device holds for the whole run, and those that are live at its peak."""
        stored, live = self.stored_by_role(device), Counter[Role]({"": int(self.input_bytes[device])})
        buffers = self.live_at_peak(device)
        sizes = self.memory.bytes[buffers]
        live.update({role: int(sizes[self.buffers_of(role)[buffers]].sum()) for role in ROLES})
        live[""] += int(sizes[~self.buffers_of(*ROLES)[buffers]].sum())
        return stored, live

    def live_at(self, moment: int) -> Flags:
        """By buffer."""
        return (self.memory.born <= moment) & (moment < self.memory.dead)

    def live_at_starts(self, counted: Flags) -> Int64s:
        """For each node, the bytes of these buffers that are live once it has started."""
        return self.live_by_moment(counted)[self.moments.start[: len(self.program.nodes)]]

    def live_by_moment(self, counted: Flags | slice = slice(None)) -> Int64s:
        memory, change = self.memory, np.zeros(2 * self.steps + 1, np.int64)
        np.add.at(change, memory.born[counted], memory.bytes[counted])
        np.subtract.at(change, memory.dead[counted], memory.bytes[counted])
        return change.cumsum()

    def live_at_peak(self, place: int) -> Int64s:
        return np.flatnonzero(self._buffers_in(place) & self.live_at(self.memory.peak_moment[place]))

    def live_over_time(self, place: int, counted: Flags | None = None) -> tuple[Int64s, Int64s]:
        """The times at which the live bytes of a place change, and those that are counted after each."""
        memory, buffers = self.memory, self._buffers_in(place)
        sizes = memory.bytes[buffers] * (counted is None or counted[buffers])
        moments = np.concatenate((memory.born[buffers], memory.dead[buffers]))
        changes = np.concatenate((sizes, -sizes))
        order = np.argsort(moments, kind="stable")
        return np.maximum.accumulate(self.moment_ns[moments[order]]), np.cumsum(changes[order])

    def _buffers_in(self, place: int) -> Flags:
        buffers: Flags = (self.memory.place == place) & (self.memory.bytes > 0)
        return buffers

    def tensors_in(self, buffers: Int64s) -> Int64s:
        tensors, delivered = buffers.copy(), buffers >= len(self.memory.home)
        tensors[delivered] = self.run.transfer_tensor[buffers[delivered] - len(self.memory.home)]
        return tensors

    @cached_property
    def loads(self) -> Loads:
        machine = self.program.machine
        devices = len(machine.slots)
        queue_ns, blocked_ns = np.zeros((devices, machine.streams), np.int64), np.zeros(devices, np.int64)
        loads = Loads(queue_ns, blocked_ns, *np.zeros((3, devices, devices), np.int64))
        _add_loads(self.program.wiring.tensor_bytes, machine, self.run, loads)
        return loads

    @cached_property
    def busy_ns(self) -> Int64s:
        """Per device, the time of its steps. Streams that overlap count for no more than its slots."""
        busy_ns: Int64s = self.loads.queue_ns.max(axis=1)
        for device in np.flatnonzero(np.count_nonzero(self.loads.queue_ns, axis=1) > 1).tolist():
            nodes = np.flatnonzero(self.run.placement == device)
            times = np.concatenate((self.start_ns[nodes], self.end_ns[nodes]))
            order = np.argsort(times, kind="stable")
            running = np.cumsum(np.where(order < len(nodes), 1, -1))[:-1]
            counted = np.minimum(running, self.program.machine.slots[device])
            busy_ns[device] = min((counted * np.diff(times[order])).sum(dtype=object), MOST_NS)
        return busy_ns

    @property
    def host_ns(self) -> int:
        """What the host takes to queue all nodes."""
        return int(self.run.queued_ns.max(initial=0))

    @property
    def interval_ns(self) -> int:
        return self.interval_with(self.loads.blocked_ns)

    def interval_with(self, blocked_ns: Int64s) -> int:
        """The largest load of a device's queue, of a link or port with contention, or of the host."""
        loads, machine = self.loads, self.program.machine
        device_ns = -(-loads.queue_ns.max(axis=1) // machine.slots) + blocked_ns
        port_ns = np.zeros_like(loads.link_ns)
        np.add.at(
            port_ns, (np.arange(len(port_ns))[:, None], machine.port), loads.link_ns * machine.contention
        )
        return int(max(device_ns.max(), port_ns.max(), self.host_ns))

    @cached_property
    def slack(self) -> Slack:
        program, run = self.program, self.run
        return self.known_slack or find_slack(program.wiring, program.machine, run.placement, run.duration_ns)


@kernel
def _add_loads(tensor_bytes: Int64s, machine: Machine, run: Run, loads: Loads) -> None:
    for step in range(run.counts[STARTED]):
        duration_ns = run.end_ns[step] - run.start_ns[step]
        if not is_send(machine, run, step):
            queue = queue_of(machine, run, step)
            cell = queue // machine.streams, queue % machine.streams
            loads.queue_ns[cell] = min(loads.queue_ns[cell] + duration_ns, MOST_NS)
            continue
        transfer = step - len(run.pending)
        source, target = run.transfer_source[transfer], run.transfer_target[transfer]
        loads.link_ns[source, target] = min(loads.link_ns[source, target] + duration_ns, MOST_NS)
        loads.link_bytes[source, target] += tensor_bytes[run.transfer_tensor[transfer]]
        loads.link_transfers[source, target] += 1
        for end in (source, target):
            if machine.blocking[end]:
                loads.blocked_ns[end] += duration_ns
