"""A calibration, and the small JSON file that holds it."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from forerun.checks import checked
from forerun.files import user_path, write_atomically
from forerun.formats.runtimes import CPU
from forerun.hardware.resources import disturbance
from forerun.validation import read_stored

NOISY = 0.12
"""Past this `noise`, most passes were disturbed, and their median is no longer the machine's usual pace."""

_MOST_BYTES = 16 << 20
_Amount = Annotated[float, Field(ge=0, lt=1e15)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Curve(_Record):
    ns_per: dict[str, _Amount]
    """By term."""
    error: Annotated[float, Field(ge=0, le=10)]
    """The typical relative miss on a probe that the fit has not seen."""
    probes: int
    host_ns: _Amount = 0
    """On a GPU: what the host takes to queue one such kernel."""


class CurveSet(_Record):
    """For one thread count."""

    curves: Annotated[dict[str, Curve], Field(min_length=1)]
    noise: Annotated[float, Field(ge=0, le=10)]
    """How much passes over the same probes differed, as a relative standard deviation."""
    cpu_share: Annotated[float, Field(gt=0, le=1)] = 1
    """Of the CPU time that an idle machine would have given."""
    cached_weights: list[tuple[Annotated[int, Field(gt=0, lt=2**62)], _Amount]] = []
    """Pairs of a model's bytes and the relative cost of reading its weights."""

    @property
    def unrest(self) -> str | None:
        """Why its times cannot be trusted."""
        scatter = f"passes differed by {self.noise:.0%}" if self.noise > NOISY else None
        return disturbance(self.cpu_share) or scatter


class Calibration(_Record):
    """How fast one runtime's kernels are on one CPU or GPU.

    Its file is `FORERUN_HOME/calibrations/RUNTIME.json`, or `RUNTIME-GPU.json` for a GPU, and has these keys.
    A later release reads it too, and guesses the classes of kernel that it lacks. The JSON of `calibrate`
    adds `path` and `noisy`.
    """

    format: Literal["forerun-calibration"] = "forerun-calibration"
    version: int = 1
    runtime: str
    runtime_version: str
    provider: str
    gpu: Annotated[str, Field(min_length=1)] | None
    """As its driver names it. `processor` and `cores` are then those of its host."""
    processor: str
    cores: Annotated[int, Field(ge=1)]
    channel_block: Annotated[int, Field(ge=1)]
    created: str
    threads: Annotated[dict[Annotated[int, Field(ge=1, le=65536)], CurveSet], Field(min_length=1)]

    @model_validator(mode="after")
    def _names_its_gpu(self) -> Self:
        if (self.provider == CPU) != (self.gpu is None):
            raise ValueError(f'"gpu" must be null if "provider" is "{CPU}", and a name otherwise')
        return self

    @property
    def noisy(self) -> bool:
        return any(curves.unrest for curves in self.threads.values())

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    @checked
    def save(self, path: Path | str) -> None:
        write_atomically(user_path(path), json.dumps(self.to_dict(), indent=1) + "\n")


def read_calibration(path: Path) -> Calibration:
    writer = "forerun calibrate -o FILE"
    return read_stored(path, Calibration, what="a calibration", writer=writer, most_bytes=_MOST_BYTES)


class Installed(NamedTuple):
    version: str
    channel_block: int = 1
    """The channels that the runtime's convolutions keep together on this processor."""
