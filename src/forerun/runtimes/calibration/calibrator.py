"""What a runtime supplies to be calibrated: probes to time, and the kernel class and terms of each op.

A runtime NAME takes part through a class in `forerun.runtimes.NAME.calibrator`, entered in `_CALIBRATORS`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from math import inf
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import InputError, suggest
from forerun.files import home
from forerun.graph.op import ONNX_DOMAIN, Op
from forerun.graph.workload import Workload

# Runtime: the op domain of its models, and its class.
_CALIBRATORS = {
    "onnxruntime": (ONNX_DOMAIN, "OnnxRuntimeCalibrator"),
    "tensorflow": ("tensorflow", "TensorFlowCalibrator"),
    "torch": ("aten", "TorchCalibrator"),
}
SEGMENT = " from "


class Kernel(NamedTuple):
    """A piece of an op's time: a sum of terms, each at a rate that is fitted for the class `name`.

    Each class also gets a constant. Terms that begin with "weight" are reads of weights, which are cheaper in
    a model that fits in the cache. Those and terms that begin with "bytes" are reported as memory time.
    """

    name: str
    terms: Mapping[str, float]


def segments(name: str, amount: float, knees: Sequence[int], times: float = 1) -> dict[str, float]:
    """Terms for a rate that changes at each knee. One that no probe reaches takes its neighbour's rate."""
    return {
        f"{name}{SEGMENT}{low}": times * max(min(amount, high) - low, 0)
        for low, high in pairwise((0, *knees, inf))
    }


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


class Calibrator(ABC):
    """Its methods are called in the user's process, so they start a `Child` for whatever runs a model."""

    name: str
    title: str
    revision: int
    """Raised whenever classes or terms change their meaning, which makes older calibrations useless."""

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

    def as_run(self, workload: Workload, channel_block: int) -> Workload:
        return workload

    def time_alone(self, ops: Sequence[Op], threads: int) -> list[float | None]:
        """For `--probe`: nanoseconds, or None for an op that cannot be run alone."""
        return [None] * len(ops)

    def overheads(self, persistent_bytes: int, live_bytes: int) -> dict[str, int]:
        """As `CostModel.overheads`."""
        return {}


def default_path(runtime: str) -> Path:
    """Where this machine's calibration is kept."""
    return home() / "calibrations" / f"{runtime}.json"


def _module(runtime: str) -> str:
    return f"forerun.runtimes.{runtime}.calibrator"


@cache
def _runtimes() -> list[str]:
    return [
        name for name in _CALIBRATORS if find_spec(f"forerun.runtimes.{name}") and find_spec(_module(name))
    ]


@cache
def calibrator_named(runtime: str) -> Calibrator:
    name = runtime.strip().lower()
    if name not in _runtimes():
        raise InputError(f'cannot calibrate a runtime "{runtime}"{suggest(name, _runtimes())}')
    calibrator: Calibrator = resolve_name(f"{_module(name)}:{_CALIBRATORS[name][1]}")()
    return calibrator


def runtime_of(workload: Workload) -> str | None:
    """The runtime that runs this model, if it can be calibrated."""
    domains = {op.domain for op in workload.graph.ops}
    found = (name for name, (domain, _) in _CALIBRATORS.items() if domain in domains and name in _runtimes())
    return next(found, None)
