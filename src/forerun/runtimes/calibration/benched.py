"""A calibrator whose probes are timed by a module that only a child process may import."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module

from forerun.errors import InputError
from forerun.graph.op import Op
from forerun.runtimes.calibration.calibrator import Calibrator, Timings
from forerun.runtimes.child import Child, progress

_FEWEST_PASSES = 3


class BenchedCalibrator(Calibrator):
    """The module `bench` has `time_alone(op, threads)`, and `Probing(threads)` with `one_pass`, `timings`."""

    bench: str
    environment: Mapping[str, str]

    def time_probes(
        self, threads: Sequence[int], seconds: float, on_progress: Callable[[float], object]
    ) -> dict[int, Timings]:
        self.installed()
        with Child(
            "calibrating", timeout_s=1800 + seconds, environment=self.environment, on_progress=on_progress
        ) as child:
            return child.call(_time_probes, self.bench, threads, seconds)

    def time_alone(self, ops: Sequence[Op], threads: int) -> list[float | None]:
        times: list[float | None] = [None] * len(ops)
        try:
            with Child("timing ops alone", timeout_s=120, environment=self.environment) as child:
                for index, op in enumerate(ops):
                    times[index] = child.call(_time_alone, self.bench, op, threads)
        except InputError as error:
            logging.getLogger("forerun").warning("%s", error)
        return times


def _time_probes(bench: str, threads: Sequence[int], seconds: float) -> dict[int, Timings]:
    start, probing, passes = time.monotonic(), import_module(bench).Probing(threads), 0
    while (share := min((time.monotonic() - start) / seconds, passes / _FEWEST_PASSES)) < 1:
        progress(share)
        probing.one_pass()
        passes += 1
    timings: dict[int, Timings] = probing.timings()
    return timings


def _time_alone(bench: str, op: Op, threads: int) -> float | None:
    time_ns: float | None = import_module(bench).time_alone(op, threads)
    return time_ns
