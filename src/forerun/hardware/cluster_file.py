"""Cluster files (TOML)."""

import re
import tomllib
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from forerun import units
from forerun.errors import InputError
from forerun.files import about, read_text, user_path
from forerun.hardware.catalogue import entries
from forerun.hardware.cluster import ANY, MAX_ALIKE, MAX_DEVICES, Cluster, Device, Link, Tier, by_rate_type
from forerun.hardware.network import LargeCluster, joined, usual_tiers
from forerun.hardware.targets import named_device, with_catalogue_links
from forerun.validation import check_version, fold_keys, validated

_VERSION = 1
_MOST_BYTES = 16 << 20


def _rates(value: Any) -> dict[str, float]:
    rates = value if isinstance(value, dict) else {"float32": value}
    return by_rate_type({key: units.parse_flops(rate) for key, rate in rates.items()})


def _ends(value: Any) -> tuple[str, str]:
    ends = [str(end).strip() for end in (value if isinstance(value, list) else [value])]
    if ends == [ANY]:
        return ANY, ANY
    if len(ends) != 2:
        raise InputError('expected two devices, as in ["gpu:0", "gpu:1"], or "*"')
    return ends[0], ends[1]


_Word = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
_Count = Annotated[int, Field(lt=2**63)]
_Bandwidth = Annotated[float, BeforeValidator(units.parse_bandwidth)]
_Bytes = Annotated[int, BeforeValidator(units.parse_bytes)]
_Nanoseconds = Annotated[int, BeforeValidator(units.parse_time_ns)]
# [device] for [[device]] is a common slip, and can mean only one thing.
_OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, dict) else value)


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _fold(cls, table: Any) -> Any:
        return fold_keys(table)


class _DeviceTable(_Table):
    name: str | None = Field(None, min_length=1)
    like: str | None = None
    count: _Count | None = None
    kind: Annotated[str, _Word] | None = None
    flops: Annotated[dict[str, float], BeforeValidator(_rates)] = {}
    bandwidth: _Bandwidth | None = None
    memory: _Bytes | None = None
    reserved: _Bytes | None = None
    launch_ns: _Nanoseconds | None = Field(None, alias="launch")
    slots: _Count | None = None
    transfers: Annotated[Literal["overlapped", "blocking"], _Word] | None = None
    cores: _Count | None = None
    frequency: Annotated[float, BeforeValidator(units.parse_hertz)] | None = None
    architecture: str | None = None
    tf32: bool | None = None
    calibration: Path | None = None
    price: float | None = None
    threads: _Count | None = Field(None, ge=1)

    def devices(self, folder: Path, threads: int | None) -> list[Device]:
        if self.like:
            base = named_device(self.like, self.threads or threads, self.count or 1)
        elif self.name:
            base = Device(self.name)
        else:
            raise InputError('a device needs a "name", or a catalogue entry that it is "like"')
        given = {key: value for key, value in self if value is not None and key not in ("like", "count")}
        if self.calibration:
            given["calibration"] = folder / user_path(self.calibration)
        given["flops"] = {**base.flops, **self.flops}
        device = replace(base, **given)
        return [device] if self.count is None else device.copies(self.count)


class _LinkTable(_Table):
    between: Annotated[tuple[str, str], BeforeValidator(_ends)]
    bandwidth: _Bandwidth | None = None
    latency_ns: _Nanoseconds = Field(0, alias="latency")
    contention: bool = True
    port: str = ""
    switched: bool = True


class _TierTable(_Table):
    name: str = ""
    size: _Count = Field(MAX_ALIKE, ge=2)
    bandwidth: _Bandwidth
    latency_ns: _Nanoseconds = Field(0, alias="latency")
    switched: bool = True

    def tier(self, number: int) -> Tier:
        return Tier(self.name or f"tier {number}", self.size, self.bandwidth, self.latency_ns, self.switched)


class _File(_Table):
    version: Any = _VERSION
    device: Annotated[list[_DeviceTable], _OneOrMore]
    link: Annotated[list[_LinkTable], _OneOrMore] = []
    tier: Annotated[list[_TierTable], _OneOrMore] = []


_KEYS = [
    field.alias or key
    for table in (_File, _DeviceTable, _LinkTable, _TierTable)
    for key, field in table.model_fields.items()
]


def _syntax_error(error: tomllib.TOMLDecodeError, text: str) -> InputError:
    number = re.search(r"line (\d+)", str(error))
    line = text.split("\n")[int(number[1]) - 1].strip() if number else ""
    hint = ""
    if "\\" in line:
        hint = "; write a path with forward slashes, or in single quotes"
    elif "=" in line and '"' not in line:
        hint = '; text and units need straight quotes, as in "8 GB"'
    return InputError(f"not valid TOML: {error}{f': {line[:60]}' if line else ''}{hint}")


def read_cluster(path: Path, threads: int | None = None) -> Cluster:
    with about(path):
        try:
            text = read_text(path, _MOST_BYTES).replace("\N{NO-BREAK SPACE}", " ")
            document = tomllib.loads(text)
            check_version(fold_keys(document).get("version", _VERSION), _VERSION)
            file = validated(_File, document, _KEYS)
        except tomllib.TOMLDecodeError as error:
            raise _syntax_error(error, text) from None
        except RecursionError:
            raise InputError("the file is nested too deeply") from None
        except InputError:
            raise
        except (ValueError, OverflowError):  # Python refuses to convert thousands of digits
            raise InputError("a number in it has too many digits") from None
        tiers = [table.tier(number) for number, table in enumerate(file.tier, 1)]
        if len(file.device) == 1 and (count := file.device[0].count or 0) > MAX_DEVICES and not file.link:
            (device,) = file.device[0].model_copy(update={"count": None}).devices(path.parent, threads)
            tiers = tiers or (list(usual_tiers(device)) if device.like in entries() else [])
            return LargeCluster([device], size=count, tiers=tuple(_nested(tiers, count)))
        devices = [device for table in file.device for device in table.devices(path.parent, threads)]
        cluster = Cluster(devices, [Link(**dict(table)) for table in file.link])
        return _with_tiers(cluster, tiers) if tiers else with_catalogue_links(cluster)


def _nested(tiers: list[Tier], devices: int) -> list[Tier]:
    """From the innermost."""
    tiers = sorted(tiers, key=lambda tier: tier.size)
    if len({tier.name for tier in tiers}) < len(tiers):
        raise InputError("two tiers have the same name")
    for inner, outer in pairwise(tiers):
        if inner.size == outer.size:
            raise InputError("two tiers have the same size; give each the number of devices that it joins")
        if outer.size < devices and outer.size % inner.size:
            raise InputError(f"a tier of {outer.size} devices cannot be made of tiers of {inner.size}")
    return tiers


def _with_tiers(cluster: Cluster, tiers: list[Tier]) -> Cluster:
    """No catalogue link is added, since it would join two servers as if they were one."""
    tiers, names = _nested(tiers, len(cluster.devices)), cluster.names
    unlinked = {(names[one], names[other]) for one, other in cluster.unlinked()}
    by_tiers = [link for link in joined(cluster.devices, tiers) if link.between in unlinked]
    return Cluster(cluster.devices, [*cluster.links, *by_tiers])
