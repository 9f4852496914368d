"""TensorFlow's part in a calibration."""

from collections.abc import Sequence

from forerun.graph.op import Op
from forerun.graph.workload import Workload
from forerun.runtimes.calibration.benched import BenchedCalibrator
from forerun.runtimes.calibration.calibrator import Installed, Kernel
from forerun.runtimes.tensorflow import kernels
from forerun.runtimes.tensorflow.as_run import as_run
from forerun.runtimes.tensorflow.installed import PROBING_ENVIRONMENT, runtime_version


class TensorFlowCalibrator(BenchedCalibrator):
    name = "tensorflow"
    title = "TensorFlow"
    revision = 1
    bench = "forerun.runtimes.tensorflow.bench"
    environment = PROBING_ENVIRONMENT

    def installed(self) -> Installed:
        return Installed(runtime_version())

    def kernels(self, op: Op) -> Sequence[Kernel] | None:
        return kernels.kernels(op)

    def guess(self, op: Op) -> Sequence[Kernel]:
        return kernels.guess(op)

    def as_run(self, workload: Workload, channel_block: int) -> Workload:
        return as_run(workload)
