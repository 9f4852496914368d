"""The part of a result that a diff reads: from a `Prediction`, its JSON or a profile."""

import json
import os
from codecs import BOM_UTF8
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from forerun.errors import InputError
from forerun.files import about, read_text
from forerun.hardware import catalogue
from forerun.hardware.cluster import MAX_ALIKE, Device, Link, Tier
from forerun.hardware.targets import named_device
from forerun.results.measurement import Measurement
from forerun.results.prediction import SCHEMA, Prediction
from forerun.validation import check_version, validated

_MOST_BYTES = 1 << 30
_PADDING = BOM_UTF8 + b" \t\r\n"
_PROFILE, _CALIBRATION = "forerun-profile", "forerun-calibration"
_Amount = Annotated[int, Field(ge=0, lt=2**128)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True)


class _Output(_Record):
    bytes: _Amount


class SavedNode(_Record):
    name: str
    op: str
    layer: str
    start_ns: _Amount
    end_ns: _Amount
    flops: _Amount
    bytes: _Amount
    weight_bytes: _Amount
    outputs: list[_Output]


class _Device(_Record):
    peak_bytes: _Amount
    fits: bool
    capacity_bytes: _Amount | None
    reserved_bytes: _Amount
    rates: dict[str, float]
    stands_for: Annotated[int, Field(ge=1, le=MAX_ALIKE)] = 1


class _Cluster(_Record):
    devices: Annotated[list[Device], Field(min_length=1)]
    links: list[Link]
    usual_network: bool = False
    size: int = 0
    tiers: list[Tier] = []
    """These two are of a cluster that is too large to list."""


class _Pricing(_Record):
    costs: str = "auto"
    policy: str | None = None
    probe: bool = False
    runtime_graph: bool = False


class Settings(_Record):
    forerun: str
    bindings: dict[str, Any]
    pricing: _Pricing
    cluster: _Cluster
    are_deduced: bool = False
    """From the figures of a result of 0.1.0, which does not state them."""


class _LanguageModel(_Record):
    mode: str
    engine: str
    dtype: str
    dims: dict[str, int]


class _Result(_Record):
    """What a result of 0.1.0, which has no `settings`, tells of them."""

    model: str
    policy: str
    devices: Annotated[dict[str, _Device], Field(min_length=1)]
    language_model: _LanguageModel | None = None


def _settings_of(result: _Result) -> Settings:
    devices = [_device(name, saved) for name, saved in result.devices.items()]
    return Settings(
        forerun="0.1.0",
        are_deduced=True,
        bindings=dict(result.language_model or {}),
        pricing=_Pricing(policy=result.policy),
        cluster=_Cluster(devices=devices, links=[]),
    )


def _device(name: str, saved: _Device) -> Device:
    """It is taken to be like the catalogue's entry of its name or, failing that, of its rates."""
    flops = dict(saved.rates)
    bandwidth, slots, threads = (flops.pop(key, None) for key in ("bandwidth", "slots", "threads"))
    listed, stem = catalogue.entries(), name.partition(":")[0]
    alike = [
        entry.device
        for entry in listed.values()
        if entry.device.bandwidth == bandwidth and flops.items() <= entry.device.flops.items()
    ]
    if stem in listed or alike:
        base = listed[stem].device if stem in listed else alike[0]
    else:
        base = named_device(stem, round(threads) if threads else None) if stem == "local" else Device(name)
    stated: Any = {"bandwidth": bandwidth, "slots": slots or 1, "threads": threads, "tf32": "tf32" in flops}
    memory, reserved = saved.capacity_bytes, saved.reserved_bytes
    return replace(base, name=name, flops={**base.flops, **flops}, memory=memory, reserved=reserved, **stated)


class Saved(_Record):
    model: str
    cost_model: str
    settings: Settings
    latency_ns: _Amount
    latency_range_ns: tuple[_Amount, _Amount] | None
    input_shapes: dict[str, tuple[int | None, ...] | None]
    ops: _Amount
    flops: _Amount
    parameters: _Amount
    parameter_bytes: _Amount
    inaccurate: bool
    ops_with_unknown_shapes: _Amount
    unknown_ops: list[str]
    warnings: list[str]
    notes: list[str]
    share_by_basis: dict[str, Annotated[float, Field(ge=0, le=2)]]
    devices: Annotated[dict[str, _Device], Field(min_length=1)]
    nodes: list[SavedNode]
    language_model: _LanguageModel | None = None
    # Only a measurement has the rest.
    runtime: str | None = None
    runtime_version: str | None = None
    provider: str | None = None
    processor: str | None = None
    concurrency: int | None = None
    memory_measured: bool = False

    @classmethod
    def of(cls, result: Prediction) -> "Saved":
        return cls.model_validate(result.to_dict() if isinstance(result, Measurement) else result)

    @classmethod
    def from_document(cls, document: Any) -> "Saved":
        if isinstance(document, dict) and document.get("format") == _PROFILE:
            document = document.get("result")
        if not isinstance(document, dict) or not {"schema", "latency_ns", "nodes"} <= document.keys():
            raise InputError("it is not a task graph, a profile, or the --json output of predict or measure")
        check_version(document["schema"], SCHEMA)
        if "settings" not in document:
            document = document | {"settings": _settings_of(validated(_Result, document))}
        return validated(cls, document)

    @property
    def is_architecture(self) -> bool:
        return self.language_model is not None

    @property
    def measured(self) -> bool:
        return self.runtime is not None

    @property
    def peak_bytes(self) -> int:
        return max(device.peak_bytes for device in self.devices.values())

    @property
    def fits(self) -> bool:
        return all(device.fits for device in self.devices.values())


def read_saved(path: Path) -> Saved | None:
    """None if the path is for the readers of models: a task graph, a plan, or no JSON at all."""
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return None
    with about(path):
        with path.open("rb") as file:  # `measure -o` takes any name
            if path.suffix.lower() != ".json" and not file.read(64).lstrip(_PADDING).startswith(b"{"):
                return None
        text = read_text(path, _MOST_BYTES)
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            cause = f"it is not valid JSON ({error})" if text.strip() else "the file is empty"
            raise InputError(cause) from None
        keys = {key.strip().lower() for key in document} if isinstance(document, dict) else set()
        is_a_model = keys & {"format", "tasks"} and document.get("format") not in (_PROFILE, _CALIBRATION)
        return None if is_a_model else Saved.from_document(document)
