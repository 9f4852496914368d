"""PyTorch's part in a calibration."""

from collections.abc import Sequence

from forerun.graph.op import Op
from forerun.graph.workload import Workload
from forerun.runtimes.calibration.benched import BenchedCalibrator
from forerun.runtimes.calibration.calibrator import Installed, Kernel
from forerun.runtimes.heap import KEEPING_ENVIRONMENT
from forerun.runtimes.torch import kernels
from forerun.runtimes.torch.as_run import as_run
from forerun.runtimes.torch.installed import runtime_version

# The probes have more convolutions than a model, and none may have to be compiled twice.
_ROOMY_CACHES = {"LRU_CACHE_CAPACITY": "16384", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "16384"}


class TorchCalibrator(BenchedCalibrator):
    name = "torch"
    title = "PyTorch"
    revision = 1
    bench = "forerun.runtimes.torch.bench"
    environment = KEEPING_ENVIRONMENT | _ROOMY_CACHES

    def installed(self) -> Installed:
        return Installed(runtime_version())

    def kernels(self, op: Op) -> Sequence[Kernel] | None:
        return kernels.kernels(op)

    def guess(self, op: Op) -> Sequence[Kernel]:
        return kernels.guess(op)

    def as_run(self, workload: Workload, channel_block: int) -> Workload:
        return as_run(workload)
