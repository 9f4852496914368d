"""A host that queues kernels ahead of its device, which waits whenever the queue is empty."""

from typing import NamedTuple

import numpy as np

from forerun.compiled import Floats, Int64s
from forerun.graph.graph import Graph
from forerun.units import format_time

# No measurement covers a model's own Python, so the host's time may be off by this factor either way.
_DOUBT = 1.7
_FLOOR_STEP_NS = 50


class Queue(NamedTuple):
    """By node, in the order of the run."""

    host_ns: Floats
    alone_ns: Floats
    """The kernel's own time."""

    def run_ns(self, host_factor: float = 1, device_factor: float = 1) -> float:
        """In all, the device waits as long as the host is ever behind it."""
        alone_ns = device_factor * self.alone_ns
        return float(alone_ns.sum() + np.cumsum(host_factor * self.host_ns - alone_ns).max(initial=0))

    def widened(self, low: float, high: float) -> tuple[float, float]:
        """From factors on the kernels' own time to factors on the run's."""
        return self.run_ns(1 / _DOUBT, low) / self.run_ns(), self.run_ns(_DOUBT, high) / self.run_ns()

    def remarks(self) -> list[str]:
        alone_ns = self.alone_ns.sum()
        if self.run_ns(_DOUBT) <= 1.05 * alone_ns:
            return []
        verb = "waits" if self.run_ns() > 1.05 * alone_ns else "may wait"
        host, alone = format_time(round(self.host_ns.sum())), format_time(round(alone_ns))
        return [f"the GPU {verb} for Python, taken to need {host} to queue kernels that run for {alone}"]


def paced(graph: Graph, alone_ns: Int64s, host_ns: Int64s) -> Int64s:
    """The shortest kernels are stretched to a common floor, to hold the waiting. Tables are [op, device]."""
    execution_ns = alone_ns.copy()
    runs = np.bincount(graph.op_index, graph.repeats, len(graph.ops))
    for device in np.flatnonzero(host_ns.any(axis=0)).tolist():
        queued = (host_ns[:, device] > 0) & (alone_ns[:, device] >= 0)
        by_op = np.where(queued, (host_ns[:, device], alone_ns[:, device]), 0).astype(np.float64)
        by_node = by_op[:, graph.op_index] * graph.repeats
        run_ns = Queue(by_node[0], by_node[1]).run_ns()
        floors = np.arange(0, by_op[0].max() + _FLOOR_STEP_NS, _FLOOR_STEP_NS)
        totals_ns = np.maximum(by_op[1, queued], floors[:, None]) @ runs[queued]
        floor = floors[min(int(totals_ns.searchsorted(run_ns)), len(floors) - 1)]
        execution_ns[queued, device] = np.maximum(alone_ns[queued, device], int(floor))
    return execution_ns
