"""Calibrated costs for another machine: they carry what this machine's runtime makes of the model."""

from dataclasses import dataclass
from typing import Any

from forerun.errors import InputError
from forerun.formats.onnx.model import OnnxModel, read
from forerun.formats.onnx.write import Writer
from forerun.graph.workload import Workload
from forerun.runtimes.calibration.calibrator import Installed
from forerun.runtimes.onnxruntime.as_run import as_run
from forerun.runtimes.onnxruntime.calibrator import OnnxRuntimeCalibrator
from forerun.runtimes.onnxruntime.optimized import optimized


@dataclass(eq=False)
class _Carried(OnnxRuntimeCalibrator):
    runtime: Installed
    rewritten: OnnxModel

    def installed(self) -> Installed:
        return self.runtime

    def as_run(self, workload: Workload, channel_block: int) -> Workload:
        return as_run(workload, model=self.rewritten)


def carried_state(costs: Any, pilot: Workload) -> dict[str, Any] | None:
    """The fields of such a copy of a `CalibratedCosts`, if one rewriting holds at every size.

    It does for ONNX Runtime, unless the graph is cut at a fed tensor, whose size is then written into it.
    """
    state: dict[str, Any] = vars(costs)
    calibrator = state["calibrator"]
    if type(calibrator) is not OnnxRuntimeCalibrator or state["probe"] or pilot.bindings.feeds:
        return None
    try:
        rewritten = read(optimized(pilot, Writer(pilot), None, costs.calibration.channel_block > 1))
    except InputError:
        return None
    return state | {"calibrator": _Carried(calibrator.installed(), rewritten)}
