"""The cost model that a GPU's calibration gives."""

from collections.abc import Sequence
from dataclasses import replace
from math import exp, hypot, log

from forerun.graph.op import Op
from forerun.graph.workload import Workload
from forerun.hardware.catalogue import is_as_listed
from forerun.hardware.cluster import Cluster, Device
from forerun.runtimes.calibration.file import Calibration
from forerun.runtimes.calibration.model import CalibratedCosts
from forerun.runtimes.calibration.stored import how_to_name
from forerun.runtimes.gpus import short_name

_UNCHECKED = log(1.25)  # assumed: no probe runs long enough for the GPU to lower its clock


class GpuCalibratedCosts(CalibratedCosts):
    def refusal(self, device: Device) -> str | None:
        gpu = self.calibration.gpu or ""
        is_it = device.like == short_name(gpu) and is_as_listed(device)
        if is_it or (device.kind.casefold() == "gpu" and not device.like):
            return None
        return f"is a calibration of {gpu}, and {device.name} is none; {how_to_name(gpu)}"

    def as_run(self, workload: Workload, cluster: Cluster) -> Workload:
        workload = super().as_run(workload, cluster)
        self.caveat += "; such predictions were not checked on a GPU"
        ignored = any(device.tf32 for device in cluster.devices)
        warnings = ["the calibration is of products without TF32, so --tf32 changes nothing"] * ignored
        return replace(workload, warnings=(*workload.warnings, *warnings))

    def host_ns(self, op: Op, device: Device) -> int:
        return round(self._best_reading(op, self._threads(device)).host_ns)

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        if not (factors := super().relative_range(times)):
            return None
        low, high = (hypot(log(factor), _UNCHECKED) for factor in factors)
        return exp(-low), exp(high)

    def _runs_hot(self, op: Op) -> bool:
        return False

    def _cannot_probe(self) -> str | None:
        return "the calibration is of a GPU"


def calibrated_costs(
    calibration: Calibration, *, chosen: bool = True, probe: bool = False
) -> CalibratedCosts:
    kind = GpuCalibratedCosts if calibration.gpu else CalibratedCosts
    return kind(calibration, chosen=chosen, probe=probe)
