"""The two rates that Grappler reads from a device."""

import re
from typing import NamedTuple

from forerun.errors import InputError
from forerun.hardware.cluster import Device

# (compute capability below which it applies, lanes in a multiprocessor)
_LANES = ((3, 32), (4, 192), (6, 128))
_LANES_SINCE = 64


class Rates(NamedTuple):
    operations_per_ns: float
    bytes_per_ns: float
    missing: str = ""
    """What the device lacks, if a default stands in for a rate."""


def rates_of(device: Device) -> Rates:
    """The arithmetic goes through MHz and kB/s in Grappler's order, so that it rounds alike."""
    kind = device.kind.casefold()
    if kind not in ("cpu", "gpu"):
        return Rates(1, 12, 'kind "cpu" or "gpu"')
    if kind == "gpu" and not device.architecture:
        return Rates(100, 12, "architecture")
    missing = " or ".join(name for name in ("cores", "frequency", "bandwidth") if not getattr(device, name))
    cycles_per_ns = (device.cores or 0) * ((device.frequency or 0) / 1e6) * 1e-3
    bytes_per_ns = (device.bandwidth or 0) / 1e3 / 1e6
    if kind == "cpu":
        return Rates(cycles_per_ns or 1, bytes_per_ns or 32, missing)
    if not cycles_per_ns:
        raise InputError(
            f'device "{device.name}" has an architecture, so Grappler\'s rules need its cores and frequency'
        )
    return Rates(cycles_per_ns * _lanes(device.architecture or "") * 2, bytes_per_ns or 100, missing)


def _lanes(architecture: str) -> int:
    major = re.match(r"\s*(\d{1,9})", architecture)
    return next((lanes for below, lanes in _LANES if major and int(major[1]) < below), _LANES_SINCE)
