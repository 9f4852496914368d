"""The devices that forerun knows by name, read from catalogue.toml."""

import re
import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from forerun import units
from forerun.errors import InputError, suggest
from forerun.hardware.cluster import Device, Link


@dataclass(frozen=True)
class Entry:
    device: Device
    title: str
    link: Link
    """What joins two of them."""
    link_name: str
    sources: tuple[str, ...]
    remarks: str


@cache
def entries() -> dict[str, Entry]:
    data = tomllib.loads(files(__package__).joinpath("catalogue.toml").read_text(encoding="utf-8"))
    assumed = data["assumed"]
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
            Link(
                bandwidth=units.parse_bandwidth(row["link"]["bandwidth"]),
                latency_ns=units.parse_time_ns(assumed["link_latency"]),
            ),
            row["link"]["name"],
            tuple(data["sources"][source] for source in row["sources"]),
            row.get("remarks", ""),
        )
        for name, row in data["devices"].items()
    }


def entry(name: str) -> Entry:
    plain = re.sub(r"[\s_]+", "-", name.strip().lower())
    if plain in entries():
        return entries()[plain]
    # "h100" is two cards whose speeds differ by a third, so choosing one would be a silent guess.
    variants = [known for known in entries() if set(plain.split("-")) <= set(known.split("-"))]
    hint = f"; did you mean {' or '.join(variants)}?" if variants else suggest(plain, ["local", *entries()])
    raise InputError(f'unknown device "{name}"{hint} (`forerun devices` lists them)')
