"""Networks as they are built: servers, within and between which each device has one port."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import combinations
from typing import NamedTuple

from forerun.errors import InputError
from forerun.hardware.catalogue import entries
from forerun.hardware.cluster import ANY, MAX_ALIKE, MAX_DEVICES, Cluster, Device, Link, Tier

_ALL = 2**31
_SERVER_GPUS = {"gb200": 72, "gb300": 72, "gh200": 4}
_USUAL_SERVER = 8
_UNSWITCHED = "Infinity Fabric"  # AMD's GPUs have a link to each other one
# By the year of a data-centre GPU's architecture: its own InfiniBand port, in Gbit/s.
_INFINIBAND = {2022: 400, 2020: 200, 0: 50}
_SHARED_ETHERNET = 100
_USABLE = 0.92  # of a network's rate, in large all-reduces on the Alps machine
_NETWORK_LATENCY_NS = 16_000


def usual_tiers(device: Device) -> tuple[Tier, ...]:
    """Of a card in the catalogue: a server's own links, and the network that such servers usually have."""
    from forerun.hardware.architectures import architecture_of

    entry = entries()[device.like or ""]
    assert entry.link.bandwidth
    if device.kind != "gpu":
        return (Tier(entry.link_name, _ALL, entry.link.bandwidth, entry.link.latency_ns),)
    size = _SERVER_GPUS.get(device.like or "", _USUAL_SERVER)
    if entry.link_name.startswith("PCIe"):
        name, gigabits = f"{_SHARED_ETHERNET} Gbit/s Ethernet for each server", _SHARED_ETHERNET / size
    else:
        gigabits = next(rate for year, rate in _INFINIBAND.items() if architecture_of(device).year >= year)
        name = f"{gigabits} Gbit/s InfiniBand for each GPU"
    is_switched = entry.link_name != _UNSWITCHED
    own = Tier(entry.link_name, size, entry.link.bandwidth, entry.link.latency_ns, is_switched)
    return own, Tier(name, _ALL, round(gigabits * 1e9 / 8 * _USABLE), _NETWORK_LATENCY_NS)


def tier_between(tiers: Sequence[Tier], one: int, other: int) -> Tier | None:
    return next((tier for tier in tiers if one // tier.size == other // tier.size), None)


def joined(devices: Sequence[Device], tiers: Sequence[Tier], places: Sequence[int] = ()) -> list[Link]:
    """A link for each pair that the tiers join. `places` numbers the devices, if not as they are listed."""
    places = places or range(len(devices))

    @cache
    def link_of(tier: Tier) -> Link:
        return Link((ANY, ANY), tier.bandwidth, tier.latency_ns, True, tier.name, tier.is_switched)

    return [
        _between(link_of(tier), one.name, other.name)
        for (at, one), (to, other) in combinations(zip(places, devices, strict=True), 2)
        if (tier := tier_between(tiers, at, to))
    ]


def _between(link: Link, *ends: str) -> Link:
    """Its figures are not checked again for each of 32,640 pairs."""
    own = object.__new__(Link)
    vars(own).update(vars(link), between=ends)
    return own


def usual_links(devices: Sequence[Device]) -> list[Link]:
    """Of copies of a catalogue's entry; none of other devices."""
    return joined(devices, usual_tiers(devices[0])) if devices[0].like in entries() else []


@dataclass(frozen=True, kw_only=True)
class LargeCluster(Cluster):
    """Too many devices to list. It has one, which stands for all."""

    size: int
    tiers: tuple[Tier, ...]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.size <= MAX_ALIKE:
            raise InputError(
                f'the count of "{self.names[0]}" must be from 1 to {MAX_ALIKE:,}, not {self.size:,}'
            )

    @property
    def refusal(self) -> InputError:
        return InputError(
            f"{self.size:,} devices are more than the {MAX_DEVICES} that can be simulated one by one; "
            "predict them with a layout, such as --mode train --zero 3, or --tp 8"
        )


class Fleet(NamedTuple):
    """Devices that are alike, of which a parallel layout simulates only a few."""

    device: Device
    size: int
    tiers: tuple[Tier, ...]

    @classmethod
    def of(cls, cluster: Cluster) -> "Fleet":
        if isinstance(cluster, LargeCluster):
            return cls(cluster.devices[0], cluster.size, cluster.tiers)
        first, *others = cluster.devices
        if unlike := next((each for each in others if replace(each, name=first.name) != first), None):
            raise InputError(
                f"a parallel layout needs identical devices, but {unlike.name} differs from {first.name}"
            )
        stem = first.name.rpartition(":")[0] if others else first.name
        return cls(replace(first, name=stem or first.name), len(cluster.devices), tiers_of(cluster))

    @property
    def server(self) -> int:
        """How many of the devices one server has."""
        return min(self.tiers[0].size, self.size) if self.tiers else 1

    @property
    def description(self) -> str:
        if self.size == 1 or not self.tiers:
            return ""
        if self.size <= self.server or len(self.tiers) == 1:
            return f"one server, joined by {self.tiers[0].name}"
        between = ", then ".join(tier.name for tier in self.tiers[1:])
        servers = -(-self.size // self.server)
        return f"{servers:,} servers of {self.server} on {self.tiers[0].name}, joined by {between}"

    def one_of_each(self, stages: int, copies: int) -> "Representatives":
        """The first device of each stage, which stands for the `copies` that do the same work."""
        places = range(0, stages * copies, copies)
        names = [f"{self.device.name}:{place}" if self.size > 1 else self.device.name for place in places]
        devices = [replace(self.device, name=name) for name in names]
        return Representatives(devices, joined(devices, self.tiers, places), fleet=self, copies=copies)


@dataclass(frozen=True, kw_only=True)
class Representatives(Cluster):
    fleet: Fleet
    copies: int


def tiers_of(cluster: Cluster) -> tuple[Tier, ...]:
    """As the first device sees them: each run of devices to which it has the same kind of link."""
    tiers: list[Tier] = []
    listed = entries().get(cluster.devices[0].like or "")
    for other in range(1, len(cluster.devices)):
        if not (link := cluster.link(0, other)) or not link.bandwidth:
            break
        is_usual = listed and link.bandwidth == listed.link.bandwidth
        name = link.port or (listed.link_name if listed and is_usual else "the cluster's links")
        is_switched = link.switched and name != _UNSWITCHED
        tier = Tier(name, other + 1, link.bandwidth, link.latency_ns, is_switched)
        tiers[len(tiers) - bool(tiers and tiers[-1]._replace(size=tier.size) == tier) :] = [tier]
    return tuple(tiers)
