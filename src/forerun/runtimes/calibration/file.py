"""A calibration, and the small JSON file that holds it."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from forerun.errors import InputError
from forerun.files import about, read_text, write_atomically
from forerun.validation import check_version, explain

FORMAT = "forerun-calibration"
VERSION = 1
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


class CurveSet(_Record):
    """For one thread count."""

    curves: Annotated[dict[str, Curve], Field(min_length=1)]
    noise: Annotated[float, Field(ge=0, le=10)]
    """How much passes over the same probes differed, as a relative standard deviation."""
    cached_weights: list[tuple[Annotated[int, Field(gt=0, lt=2**62)], _Amount]] = []


class Calibration(_Record):
    """How fast one runtime's kernels are on one processor."""

    format: Literal["forerun-calibration"] = "forerun-calibration"
    version: int = VERSION
    runtime: str
    runtime_version: str
    revision: int
    """Of the runtime's kernel classes and terms."""
    processor: str
    cores: Annotated[int, Field(ge=1)]
    channel_block: Annotated[int, Field(ge=1)]
    created: str
    threads: Annotated[dict[Annotated[int, Field(ge=1, le=65536)], CurveSet], Field(min_length=1)]

    @property
    def noisy(self) -> bool:
        return any(curves.noise > NOISY for curves in self.threads.values())

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def save(self, path: Path | str) -> None:
        write_atomically(Path(path), json.dumps(self.to_dict(), indent=1) + "\n")


def read_calibration(path: Path) -> Calibration:
    with about(path):
        try:
            document = json.loads(read_text(path, _MOST_BYTES))
        except InputError:
            raise
        except (ValueError, RecursionError):
            raise InputError("it is not a calibration, or is truncated: it is not whole JSON") from None
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            raise InputError("it is not a calibration; `forerun calibrate -o FILE` writes one")
        check_version(document.get("version"), VERSION)
        try:
            return Calibration.model_validate(document)
        except ValidationError as error:
            raise explain(error, document, ()) from None
