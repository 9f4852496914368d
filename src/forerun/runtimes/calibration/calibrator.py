"""Timing a runtime's probes in passes, and single ops of a model alone."""

import json
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from typing import Protocol, cast

from forerun.cache import cached
from forerun.costs.calibrated.curves import Kernel
from forerun.costs.calibrated.file import Installed
from forerun.costs.calibrated.fitting import Timings
from forerun.costs.calibrated.model import Alone
from forerun.costs.calibrated.stored import probes_folder
from forerun.errors import InputError
from forerun.formats.runtimes import CPU, plain_provider, runtime_named
from forerun.graph.engine import Engine
from forerun.graph.op import Op
from forerun.graph.workload import Workload
from forerun.hardware.catalogue import Gpu
from forerun.hardware.local import processor_name
from forerun.hardware.resources import cpu_share, memory_bytes
from forerun.runtimes.child import Child, progress
from forerun.runtimes.graph_cache import digest
from forerun.runtimes.installed import TITLES, in_runtime, runtime_version

SHARE_OF_LOADING = 0.35
"""Of the progress, before the first pass."""
ALONE_PASSES = 7
_FEWEST_PASSES = 3
_ALONE_VERSION = 2


class Probing(Protocol):
    """All probes, ready to be timed at some thread counts."""

    def one_pass(self) -> None: ...

    def timings(self) -> dict[int, Timings]:
        """Of all passes, by thread count."""


class Calibrator(ABC):
    """It lives in the user's process, and starts a `Child` for whatever runs a model.

    Only that child imports the runtime's module `probing`, which has a class `Probing` and `time_alone`.
    """

    name: str
    kernels: Callable[[Op], Sequence[Kernel] | None]
    """None if the op has no class; empty if it takes no time. Only probes of one kernel are fitted."""
    guess: Callable[[Op], Sequence[Kernel]]
    """The nearest well-probed classes, for an op that has no curve."""
    provider = CPU
    environment: Mapping[str, str] = {}
    """For the processes that time its ops."""
    most_passes = inf
    share_of_timing = 1.0
    """Of a calibration's duration. Reading the timings and fitting take the rest."""
    bytes_per_thread_count = 0
    """If each thread count needs probes of its own."""

    def on(self, provider: str | None) -> "Calibrator":
        if plain_provider(provider) != CPU:
            raise InputError(
                f"{TITLES[self.name]} can be calibrated only on the CPU; torch can also be calibrated on cuda"
            )
        return self

    def gpu(self) -> Gpu | None:
        """The one that it would time."""
        return None

    def installed(self) -> Installed:
        return Installed(runtime_version(self.name))

    def time_probes(
        self, threads: Sequence[int], seconds: float, on_progress: Callable[[float], object]
    ) -> dict[int, Timings]:
        """Spread passes over about `seconds`, thread counts in turn. Progress goes from 0 to 1.

        Thread counts that do not fit in memory together are timed one after another.
        """
        self.installed()
        together = max(memory_bytes()[1] // max(self.bytes_per_thread_count, 1), 1)
        timings: dict[int, Timings] = {}

        def report(done: float) -> None:
            on_progress((first + done * len(group)) / len(threads))

        for first in range(0, len(threads), together):
            group = threads[first : first + together]
            with Child("calibrating", timeout_s=1800 + seconds, environment=self.environment) as child:
                child.on_progress = report
                timings |= child.call(self._passes, group, seconds * len(group) / len(threads))
        return timings

    def _passes(self, threads: Sequence[int], seconds: float) -> dict[int, Timings]:
        start, probing, passes, done = time.monotonic(), self.probing(threads), 0, 0.0
        shares = []
        while done < 1:
            probing.one_pass()
            shares.append({count: cpu_share(count) for count in threads})
            passes += 1
            spent = (time.monotonic() - start) / (self.share_of_timing * seconds)
            done = min(max(spent, passes / self.most_passes), passes / _FEWEST_PASSES, 1)
            progress(SHARE_OF_LOADING + (1 - SHARE_OF_LOADING) * done)
        usual = {count: median(each[count] for each in shares) for count in threads}
        return {count: replace(timed, cpu_share=usual[count]) for count, timed in probing.timings().items()}

    def probing(self, threads: Sequence[int]) -> Probing:
        """Called in a child process."""
        return cast(Probing, in_runtime(f"{self.name}.probing:Probing", threads))

    def time_alone(self, op: Op, threads: int) -> float | None:
        """For `--probe`, and called in a child process. None for an op that cannot be run alone."""
        return cast(float | None, in_runtime(f"{self.name}.probing:time_alone", op, threads))

    @abstractmethod
    def engine(self, workload: Workload, channel_block: int) -> Engine: ...

    def portable_engine(self, pilot: Workload, channel_block: int) -> Engine | None:
        """One that needs no runtime at any size of this model, if there is one."""
        return None


def calibrator_named(runtime: str, provider: str | None = None) -> Calibrator:
    calibrator: Calibrator = resolve_name(f"forerun.runtimes.{runtime_named(runtime)}.engine:CALIBRATOR")
    return calibrator.on(provider)


def timed_alone(calibrator: Calibrator, ops: Sequence[Op], threads: int) -> dict[Op, Alone]:
    """On this machine, for those of the ops that can be run alone. Each is timed once."""
    conditions = (_ALONE_VERSION, processor_name(), calibrator.installed(), threads)
    path = probes_folder() / f"{calibrator.name}-{digest(conditions)}.json"
    keys = {op: _signature(op) for op in ops}
    known: dict[str, Alone] = {}

    def read(path: Path) -> dict[str, Alone] | None:
        """The file holds the ops of all models, so a miss only adds to what it has."""
        stored = {key: Alone(*each) for key, each in json.loads(path.read_bytes()).items()}
        known.update({key: each for key, each in stored.items() if 0 <= min(each) <= max(each) < 1e15})
        return known if known.keys() >= set(keys.values()) else None

    def make() -> dict[str, Alone]:
        missing = {key: op for op, key in keys.items() if key not in known}
        logging.getLogger("forerun").info("timing %d ops that the calibration does not cover", len(missing))
        times = zip(missing, _times_ns(calibrator, list(missing.values()), threads), strict=True)
        share = cpu_share(threads)
        return known | {key: Alone(time_ns, share) for key, time_ns in times if time_ns is not None}

    kept = cached(path, "the ops' times", read=read, make=make, encode=json.dumps) if ops else {}
    return {op: kept[key] for op, key in keys.items() if key in kept}


def _times_ns(calibrator: Calibrator, ops: Sequence[Op], threads: int) -> list[float | None]:
    times: list[float | None] = []
    while len(times) < len(ops):
        try:
            with Child("timing ops alone", timeout_s=120, environment=calibrator.environment) as child:
                for op in ops[len(times) :]:
                    child.what = f"timing {op.type} alone"
                    times.append(child.call(calibrator.time_alone, op, threads))
        except InputError as error:  # the child may be dead, so the rest get a new one
            logging.getLogger("forerun").warning("%s", error)
            times.append(None)
    return times


def _signature(op: Op) -> str:
    values = sorted((position, value.tolist()) for position, value in op.values.items())
    settings = sorted(op.attributes.items()), values, sorted(op.constant_inputs)
    return digest((op.domain, op.type, op.inputs, op.outputs, settings))
