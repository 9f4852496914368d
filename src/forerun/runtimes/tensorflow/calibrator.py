"""TensorFlow's part in a calibration."""

import logging
from collections.abc import Callable, Sequence

from forerun.errors import InputError
from forerun.graph.op import Op
from forerun.graph.workload import Workload
from forerun.runtimes.calibration.calibrator import Calibrator, Installed, Kernel, Timings
from forerun.runtimes.child import Child
from forerun.runtimes.tensorflow import kernels
from forerun.runtimes.tensorflow.as_run import as_run
from forerun.runtimes.tensorflow.installed import PROBING_ENVIRONMENT, runtime_version


class TensorFlowCalibrator(Calibrator):
    name = "tensorflow"
    title = "TensorFlow"
    revision = 1

    def installed(self) -> Installed:
        return Installed(runtime_version())

    def time_probes(
        self, threads: Sequence[int], seconds: float, on_progress: Callable[[float], object]
    ) -> dict[int, Timings]:
        runtime_version()
        with Child(
            "calibrating", timeout_s=1800 + seconds, environment=PROBING_ENVIRONMENT, on_progress=on_progress
        ) as child:
            return child.call(_time_probes, threads, seconds)

    def kernels(self, op: Op) -> Sequence[Kernel] | None:
        return kernels.kernels(op)

    def guess(self, op: Op) -> Sequence[Kernel]:
        return kernels.guess(op)

    def as_run(self, workload: Workload, channel_block: int) -> Workload:
        return as_run(workload)

    def time_alone(self, ops: Sequence[Op], threads: int) -> list[float | None]:
        times: list[float | None] = [None] * len(ops)
        try:
            with Child("timing ops alone", timeout_s=120, environment=PROBING_ENVIRONMENT) as child:
                for index, op in enumerate(ops):
                    times[index] = child.call(_time_alone, op, threads)
        except InputError as error:
            logging.getLogger("forerun").warning("%s", error)
        return times


# Only the child imports the bench, and with it TensorFlow.


def _time_probes(threads: Sequence[int], seconds: float) -> dict[int, Timings]:
    from forerun.runtimes.tensorflow.bench import time_probes

    return time_probes(threads, seconds)


def _time_alone(op: Op, threads: int) -> float | None:
    from forerun.runtimes.tensorflow.bench import time_alone

    return time_alone(op, threads)
