"""What a runtime supplies to be calibrated: probes to time, and the kernel class and terms of each op."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import inf
from pkgutil import resolve_name
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import InputError
from forerun.graph.op import Op
from forerun.graph.workload import Workload
from forerun.runtimes.gpus import Gpu
from forerun.runtimes.names import CPU, plain_provider, runtime_named

_CLASSES = {
    "onnxruntime": "OnnxRuntimeCalibrator",
    "tensorflow": "TensorFlowCalibrator",
    "torch": "TorchCalibrator",
}
SEGMENT = " from "


class Kernel(NamedTuple):
    """A piece of an op's time: a sum of terms, each at a rate that is fitted for the class `name`.

    Each class also gets a constant. Terms that begin with "weight" are reads of weights, which are cheaper in
    a model that fits in the cache. Those and terms that begin with "bytes" are reported as memory time.
    Stored calibrations hold these names, so a class or a term that changes its meaning takes a new one.
    """

    name: str
    terms: Mapping[str, float]


def segments(name: str, amount: float, knees: Sequence[int], times: float = 1) -> dict[str, float]:
    """Terms for a rate that changes at each knee. One that no probe reaches takes its neighbour's rate."""
    return {
        f"{name}{SEGMENT}{low}": times * max(min(amount, high) - low, 0)
        for low, high in pairwise((0, *knees, inf))
    }


def ramp(amount: float, knee: float) -> float:
    """From 0 at half the knee to 1 at twice the knee, since caches do not overflow all at once."""
    share = min((amount / knee - 0.5) / 1.5, 1)
    return share if share >= 0.2 else 0  # a rate fitted to slivers would be wild


class Installed(NamedTuple):
    version: str
    channel_block: int = 1
    """The channels that the runtime's convolutions keep together on this processor."""


@dataclass(frozen=True)
class Timings:
    """Probes timed at one thread count."""

    ops: Sequence[Op]
    time_ns: NDArray[np.float64]
    """By [pass, op]: what each adds to an unprofiled run, with its weights out of the cache."""
    cached_weights: Sequence[tuple[int, float]] = ()
    """For models of so many bytes, ascending: the time to read a weight, as a share of that from memory."""
    host_ns: NDArray[np.float64] | None = None
    """On a GPU, by [pass, op]: what the host takes to queue each."""


class Calibrator(ABC):
    """It lives in the user's process, and starts a `Child` for whatever runs a model."""

    name: str
    title: str
    provider = CPU
    environment: Mapping[str, str] = MappingProxyType({})
    """For the processes that time its ops."""

    def on(self, provider: str | None) -> "Calibrator":
        if plain_provider(provider) != CPU:
            raise InputError(f"{self.title} can be calibrated only on the CPU; torch can on cuda too")
        return self

    def gpu(self) -> Gpu | None:
        """The one that it would time."""
        return None

    @abstractmethod
    def installed(self) -> Installed: ...

    @abstractmethod
    def time_probes(
        self, threads: Sequence[int], seconds: float, on_progress: Callable[[float], object]
    ) -> dict[int, Timings]:
        """Spread passes over about `seconds`, thread counts in turn. Progress goes from 0 to 1."""

    @abstractmethod
    def kernels(self, op: Op) -> Sequence[Kernel] | None:
        """None if the op has no class; empty if it takes no time. Only probes of one kernel are fitted."""

    @abstractmethod
    def guess(self, op: Op) -> Sequence[Kernel]:
        """The nearest well-probed classes, for an op that has no curve."""

    @abstractmethod
    def as_run(self, workload: Workload, channel_block: int) -> Workload: ...

    @abstractmethod
    def time_alone(self, op: Op, threads: int) -> float | None:
        """For `--probe`, and called in a child process. None for an op that cannot be run alone."""

    def overheads(self, persistent_bytes: int, live_bytes: int) -> dict[str, int]:
        """As `CostModel.overheads`."""
        return {}


def calibrator_named(runtime: str, provider: str | None = None) -> Calibrator:
    name = runtime_named(runtime)
    calibrator: Calibrator = resolve_name(f"forerun.runtimes.{name}.calibrator:{_CLASSES[name]}")()
    return calibrator.on(provider)
