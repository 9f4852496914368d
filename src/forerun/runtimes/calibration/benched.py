"""A calibrator whose probes are timed in whole passes, until the time is up."""

import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Protocol

from forerun.runtimes.calibration.calibrator import Calibrator, Timings
from forerun.runtimes.child import Child, progress

_FEWEST_PASSES = 3


class Probing(Protocol):
    def one_pass(self) -> None: ...

    def timings(self) -> dict[int, Timings]:
        """Of all passes, by thread count."""


class BenchedCalibrator(Calibrator):
    @abstractmethod
    def probing(self, threads: Sequence[int]) -> Probing:
        """All probes, ready to be timed. It is called in a child process."""

    def time_probes(
        self, threads: Sequence[int], seconds: float, on_progress: Callable[[float], object]
    ) -> dict[int, Timings]:
        self.installed()
        with Child(
            "calibrating", timeout_s=1800 + seconds, environment=self.environment, on_progress=on_progress
        ) as child:
            return child.call(self._passes, threads, seconds)

    def _passes(self, threads: Sequence[int], seconds: float) -> dict[int, Timings]:
        start, probing, passes = time.monotonic(), self.probing(threads), 0
        while (share := min((time.monotonic() - start) / seconds, passes / _FEWEST_PASSES)) < 1:
            progress(share)
            probing.one_pass()
            passes += 1
        return probing.timings()
