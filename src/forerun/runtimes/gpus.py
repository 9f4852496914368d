"""A GPU in this machine, and the entry of the catalogue that it is."""

import re
from dataclasses import replace
from typing import NamedTuple

from forerun.hardware.catalogue import entries
from forerun.hardware.cluster import Device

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
