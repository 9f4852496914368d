"""The cost model that a GPU's calibration gives."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, hypot, log

import numpy as np

from forerun.costs.model import Costs
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster, Device
from forerun.runtimes.calibration.file import Calibration
from forerun.runtimes.calibration.model import CalibratedCosts
from forerun.runtimes.calibration.stored import how_to_name
from forerun.runtimes.gpus import is_as_listed, short_name

# Both are assumed. No probe runs a model's own Python, or long enough for the GPU to lower its clock.
_HOST_FACTOR = 2.0
_UNCHECKED_FACTOR = 1.25


class GpuCalibratedCosts(CalibratedCosts):
    """The host queues kernels ahead of the GPU, which waits whenever the queue is empty."""

    _waiting = 0.0
    """How much of the time by which the host is slower than an op's kernels is not hidden by others'."""
    _host_ns = 0.0

    def refusal(self, device: Device) -> str | None:
        gpu = self.calibration.gpu or ""
        is_it = device.like == short_name(gpu) and is_as_listed(device)
        if is_it or (device.kind.casefold() == "gpu" and not device.like):
            return None
        return f"is a calibration of {gpu}, and {device.name} is none; {how_to_name(gpu)}"

    def as_run(self, workload: Workload, cluster: Cluster) -> Workload:
        workload = super().as_run(workload, cluster)
        self.caveat += "; such predictions were not checked on a GPU"
        self._follow_queue(workload.cut().graph, cluster.devices[0])
        ignored = any(device.tf32 for device in cluster.devices)
        warnings = ["the calibration is of products without TF32, so --tf32 changes nothing"] * ignored
        return replace(workload, warnings=(*workload.warnings, *warnings))

    def _follow_queue(self, graph: Graph, device: Device) -> None:
        """In all, the GPU waits as long as the host is ever behind it."""
        readings = [self._best_reading(op, self._threads(device)) for op in graph.ops]
        by_op = np.array([(reading.host_ns, reading.time_ns) for reading in readings]).reshape(-1, 2)
        host_ns, own_ns = by_op[graph.op_index].T * graph.repeats
        lag_ns, self._host_ns = host_ns - own_ns, float(host_ns.sum())
        self._waiting = float(lag_ns.cumsum().max(initial=0) / (lag_ns.clip(min=0).sum() or 1))

    def price(self, op: Op, device: Device) -> Costs:
        costs, reading = super().price(op, device), self._best_reading(op, self._threads(device))
        waiting_ns = self._waiting * max(reading.host_ns - reading.time_ns, 0)
        return replace(costs, execution_ns=costs.execution_ns + round(waiting_ns))

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        if not (factors := super().relative_range(times)):
            return None
        total_ns = sum(time_ns for _, _, time_ns in times)
        low, high = (exp(hypot(log(factor), log(_UNCHECKED_FACTOR))) for factor in factors)
        return 1 / low, max(high, _HOST_FACTOR * self._host_ns / total_ns)

    def _runs_hot(self, op: Op) -> bool:
        return False

    def _cannot_probe(self) -> str | None:
        return "the calibration is of a GPU"


def calibrated_costs(
    calibration: Calibration, *, chosen: bool = True, probe: bool = False
) -> CalibratedCosts:
    kind = GpuCalibratedCosts if calibration.gpu else CalibratedCosts
    return kind(calibration, chosen=chosen, probe=probe)
