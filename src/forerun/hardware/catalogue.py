"""The devices that forerun knows by name, and which of them a GPU in this machine is."""

import json
import re
import tomllib
from dataclasses import dataclass, replace
from functools import cache
from math import fsum
from pathlib import Path
from typing import Any, NamedTuple

from forerun import units
from forerun.errors import InputError, some_of, suggest
from forerun.hardware.cluster import Device, Link


@dataclass(frozen=True)
class Entry:
    device: Device
    title: str
    link: Link
    """What joins two of them, at the rate that it sustains."""
    link_name: str
    sources: tuple[str, ...]
    remarks: str
    base_frequency: float
    cache_bytes: int
    """These two are 0 where they are not known."""
    memory_kind: str
    family: str
    """The name of its architecture, if it has no compute capability."""
    float16_sums: float
    """FLOP/s of float16 products that also sum in float16. Only on GeForce cards is that a higher rate."""


@cache
def fitted_parameters() -> dict[str, Any]:
    """What benchmarks/fit_gpu.py made of public measurements."""
    data: dict[str, Any] = json.loads(Path(__file__).with_name("fits.json").read_bytes())
    return data


def _sustained_link(name: str, peak: float) -> Link:
    """A link that was not measured takes the mean of those that were."""
    measured = fitted_parameters()["links"]
    chosen = [measured[name]] if name in measured else measured.values()
    share, latency_ns = (fsum(link[key] for link in chosen) / len(chosen) for key in ("share", "latency_ns"))
    return Link(bandwidth=round(peak * share), latency_ns=round(latency_ns))


@cache
def entries() -> dict[str, Entry]:
    data = tomllib.loads(Path(__file__).with_name("catalogue.toml").read_text(encoding="utf-8"))
    assumed, rows = data["assumed"], data["devices"]
    for name, row in rows.items():
        rows[name] = rows.get(row.get("like"), {}) | row
    return {
        name: Entry(
            Device(
                name,
                kind=row["kind"],
                flops=row["flops"],
                bandwidth=units.parse_bandwidth(row["bandwidth"]),
                memory=units.parse_bytes(row["memory"]),
                reserved=units.parse_bytes(assumed["reserved"]),
                launch_ns=units.parse_time_ns(assumed["launch"]),
                cores=row.get("cores"),
                frequency=units.parse_hertz(row["frequency"]) if "frequency" in row else None,
                architecture=row.get("architecture"),
                like=name,
            ),
            row["title"],
            _sustained_link(name, units.parse_bandwidth(row["link"]["bandwidth"])),
            row["link"]["name"],
            tuple(data["sources"][source] for source in row["sources"]),
            row.get("remarks", ""),
            units.parse_hertz(row.get("base_frequency", 0)),
            units.parse_bytes(row.get("cache", 0)),
            row["memory_kind"],
            row.get("family", ""),
            row.get("float16_sums", row["flops"].get("float16", 0)),
        )
        for name, row in rows.items()
    }


def is_as_listed(device: Device) -> bool:
    """Whether it is a device of the catalogue whose rates were left alone."""
    listed = entries()[device.like].device if device.like in entries() else None
    return bool(listed and (device.flops, device.bandwidth) == (listed.flops, listed.bandwidth))


def with_float16_sums(device: Device) -> Device:
    """The device as a runtime sees it that lets float16 products sum in float16, as TensorRT may."""
    if not is_as_listed(device) or "float16" not in device.flops:
        return device
    return replace(device, flops={**device.flops, "float16": entries()[device.like or ""].float16_sums})


def entry(name: str) -> Entry:
    plain = re.sub(r"[\s_]+", "-", name.strip().lower())
    if plain in entries():
        return entries()[plain]
    raise InputError(f'unknown device "{name}"; {_way_on(plain)} (`forerun devices` lists the catalogue)')


def _way_on(name: str) -> str:
    if "," in name:
        return "sweep takes one --on for each target, and a mix of different devices needs a cluster file"
    words = set(name.split("-"))
    # "h100" is two cards whose speeds differ by a third, so choosing one would be a silent guess.
    if variants := [known for known in entries() if words <= set(known.split("-"))]:
        return f"did you mean {' or '.join(variants)}?"
    # Another number is another device, and no slip.
    numbers = re.findall(r"\d+", name)
    alike = [known for known in ("local", *entries()) if re.findall(r"\d+", known)[:1] == numbers[:1]]
    if slip := suggest(name, alike, or_list=False):
        return slip.removeprefix("; ")
    family = re.split(r"[\d-]", name)[0]
    nearest = sorted(
        entries(),
        key=lambda known: (re.split(r"[\d-]", known)[0] != family, -(entries()[known].device.bandwidth or 0)),
    )
    return f"describe it in a cluster file (--on FILE.toml), or choose local, {some_of(nearest, 6)}"


# Where a driver's name differs from the catalogue's. A MIG slice has a longer name, and matches none.
_LISTED = {
    "p100-pcie-16gb": "p100-pcie",
    "p100-sxm2-16gb": "p100-sxm",
    "v100-sxm2-16gb": "v100-sxm-16gb",
    "v100-sxm2-32gb": "v100-sxm-32gb",
    "a100-80gb-pcie": "a100-pcie-80gb",
    "a100-sxm4-40gb": "a100-sxm-40gb",
    "a100-sxm4-80gb": "a100-sxm-80gb",
    "h100-80gb-hbm3": "h100-sxm",
    "h200": "h200-sxm",
    "gh200-120gb": "gh200",
    "gh200-480gb": "gh200",
    "b300-sxm6-ac": "b300",
    "rtx-6000-ada-generation": "rtx-6000-ada",
    "rtx-pro-6000-blackwell-workstation-edition": "rtx-pro-6000",
    "rtx-pro-6000-blackwell-server-edition": "rtx-pro-6000-server",
    "rtx-pro-6000-blackwell-max-q-workstation-edition": "rtx-pro-6000-maxq",
}
_BRANDS = ("nvidia", "tesla", "geforce", "amd", "instinct")


def short_name(reported: str) -> str:
    """The catalogue's name for a GPU that it lists. For any other, a name of the same form."""
    words = "-".join(word for word in re.findall("[a-z0-9]+", reported.lower()) if word not in _BRANDS)
    return _LISTED.get(words, words)


class Gpu(NamedTuple):
    name: str
    """As its driver reports it."""
    memory_bytes: int

    def as_device(self) -> Device:
        """One that the catalogue lacks has no rates."""
        name = short_name(self.name)
        device = entries()[name].device if name in entries() else Device(name, kind="gpu")
        return replace(device, memory=self.memory_bytes)
