"""Earliest and latest starts with unlimited slots and links: what the dependencies alone allow."""

from typing import NamedTuple

import numpy as np

from forerun.compiled import Indices, Int64s, inlined, kernel
from forerun.schedule.machine import MOST_NS, Machine, receive_ns, send_ns
from forerun.schedule.wiring import Wiring


class Slack(NamedTuple):
    earliest_ns: Int64s
    latest_ns: Int64s
    """The latest start that does not lengthen the longest path."""
    blocker: Indices
    """The input's producer that is waited for longest (the first listed, of equals), or -1."""
    makespan_ns: int
    last: int
    """The node that ends the longest path (the last listed, of equals), or -1."""

    @property
    def slack_ns(self) -> Int64s:
        return self.latest_ns - self.earliest_ns

    def critical_path(self) -> list[int]:
        path, blocker, node = [], self.blocker.tolist(), self.last
        while node >= 0:
            path.append(node)
            node = blocker[node]
        return path[::-1]


def find_slack(wiring: Wiring, machine: Machine, placement: Indices, duration_ns: Int64s) -> Slack:
    """O(nodes + edges). An edge between devices is a delay of its transfer's time."""
    earliest_ns, latest_ns = np.empty((2, len(placement)), np.int64)
    blocker = np.empty(len(placement), np.int32)
    makespan_ns, last = _passes(wiring, machine, placement, duration_ns, earliest_ns, latest_ns, blocker)
    return Slack(earliest_ns, latest_ns, blocker, makespan_ns, last)


@inlined
def delay_ns(wiring: Wiring, machine: Machine, tensor: int, source: int, target: int) -> int:
    if source == target or not wiring.tensor_travels[tensor]:
        return 0
    return send_ns(wiring, machine, tensor, source, target) + receive_ns(wiring, machine, tensor)


@kernel
def _passes(
    wiring: Wiring,
    machine: Machine,
    placement: Indices,
    duration_ns: Int64s,
    earliest_ns: Int64s,
    latest_ns: Int64s,
    blocker: Indices,
) -> tuple[int, int]:
    makespan_ns, last = 0, -1
    for node in range(len(placement)):
        earliest_ns[node], blocker[node] = 0, -1
        for edge in range(wiring.input_start[node], wiring.input_start[node + 1]):
            tensor = wiring.input_tensor[edge]
            source = wiring.tensor_node[tensor]
            delay = delay_ns(wiring, machine, tensor, placement[source], placement[node])
            arrival_ns = min(min(earliest_ns[source] + duration_ns[source], MOST_NS) + delay, MOST_NS)
            if blocker[node] < 0 or arrival_ns > earliest_ns[node]:
                earliest_ns[node], blocker[node] = arrival_ns, source
        if earliest_ns[node] + duration_ns[node] >= makespan_ns:
            makespan_ns, last = earliest_ns[node] + duration_ns[node], node
    for node in range(len(placement) - 1, -1, -1):
        due_ns = makespan_ns
        for tensor in range(wiring.output_start[node], wiring.output_start[node + 1]):
            for entry in range(wiring.reader_start[tensor], wiring.reader_start[tensor + 1]):
                reader = wiring.reader_node[entry]
                delay = delay_ns(wiring, machine, tensor, placement[node], placement[reader])
                due_ns = min(due_ns, latest_ns[reader] - delay)
        latest_ns[node] = max(due_ns - duration_ns[node], 0)
    return makespan_ns, last
