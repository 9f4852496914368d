"""Devices and links. A field is needed only when something reads it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple, cast

from forerun.checks import check_fields, checked
from forerun.errors import InputError, suggest

MAX_DEVICES = 256
MAX_ALIKE = 2**17
"""Of devices that share a model by a layout, and of which only a few are simulated."""
MAX_SLOTS = 4096
ANY = "*"


_FLOAT_TYPES = ("float64", "float32", "tf32", "float16", "bfloat16", "float8", "float4")
_RATE_TYPES = (*_FLOAT_TYPES, "int8", "int4", "int32", "int2", "int16", "int64", "bool")
_RATE_SPELLINGS = {"double": "float64", "float": "float32", "half": "float16", "bf16": "bfloat16"}


def by_rate_type(rates: Mapping[str, float]) -> dict[str, float]:
    """With each element type in its one spelling."""
    plain: dict[str, float] = {}
    for spelt, rate in rates.items():
        key = spelt.strip().lower()
        dtype = key if key in _RATE_TYPES else _RATE_SPELLINGS.get(key) or re.sub(r"^fp?(?=\d)", "float", key)
        if dtype not in _RATE_TYPES:
            raise InputError(f'unknown element type "{key}"{suggest(key, _RATE_TYPES)}')
        if dtype in plain:
            raise InputError(f'"{dtype}" is given twice')
        plain[dtype] = rate
    return plain


def _check_fields(record: object, owner: str, *amounts: str) -> None:
    """Bytes and nanoseconds are rounded, as in a file."""
    for name in amounts:
        if isinstance(amount := getattr(record, name), float) and math.isfinite(amount):
            object.__setattr__(record, name, round(amount))
    check_fields(record, owner=owner)


def _check_rate(owner: str, name: str, rate: float | None) -> None:
    if rate is not None and not 0 < rate < math.inf:
        raise InputError(f"{owner}: {name} must be above zero, not {rate:g}")


def _check_amount(owner: str, name: str, amount: int) -> None:
    if not 0 <= amount < 2**62:
        raise InputError(f"{owner}: {name} is negative or beyond the range of int64")


@dataclass(frozen=True)
class Device:
    """A processor with its own memory. Its fields are those of a cluster file, in base units."""

    name: str
    kind: str = ""
    flops: Mapping[str, float] = field(default_factory=dict)
    """Peak FLOP/s by element type."""
    bandwidth: float | None = None
    """The memory bandwidth, in bytes per second."""
    memory: int | None = None
    """The capacity in bytes, or None for no limit."""
    reserved: int = 0
    """The bytes of that capacity which the runtime keeps for itself."""
    launch_ns: int = 0
    slots: int = 1
    """The number of ops that it runs at once."""
    transfers: Literal["overlapped", "blocking"] = "overlapped"
    cores: int | None = None
    frequency: float | None = None
    """The clock rate in hertz."""
    architecture: str | None = None
    like: str | None = None
    """The catalogue entry, or "local", that it started from."""
    tf32: bool | None = None
    """Whether float32 matrix multiplies run at the "tf32" rate. By default the engine decides."""
    threads: int | None = None
    """For a CPU, the number of threads that the runtime gives to one op."""
    calibration: Path | None = None
    price: float | None = None
    """The price per hour, in your own currency."""
    doubt: str | None = None
    """A warning about its rates, which every answer that rests on them repeats."""

    def __post_init__(self) -> None:
        owner = f'device "{self.name}"'
        if not isinstance(self.flops, Mapping):
            raise InputError(f'{owner}: flops is given by data type, as in {{"float32": {self.flops!r}}}')
        _check_fields(self, owner, "memory", "reserved", "launch_ns")
        object.__setattr__(self, "kind", self.kind.strip().lower())
        object.__setattr__(self, "flops", by_rate_type(self.flops))
        for dtype, rate in self.flops.items():
            _check_rate(owner, f"flops.{dtype}", rate)
        for name in ("bandwidth", "memory", "slots", "cores", "frequency", "threads", "price"):
            _check_rate(owner, name, getattr(self, name))
        _check_amount(owner, "launch", self.launch_ns)
        _check_amount(owner, "reserved", self.reserved)
        if self.slots > MAX_SLOTS:
            raise InputError(f"{owner}: slots is over the limit of {MAX_SLOTS}")

    @checked
    def copies(self, count: int) -> list["Device"]:
        if not 0 < count <= MAX_DEVICES:
            raise InputError(f'the count of "{self.name}" must be from 1 to {MAX_DEVICES}, not {count}')
        return [replace(self, name=f"{self.name}:{index}") for index in range(count)]

    def excess_bytes(self, peak_bytes: int, overheads: Mapping[str, int] | None = None) -> int:
        return excess_bytes(peak_bytes, overheads or {}, self.reserved, self.memory)


def excess_bytes(peak_bytes: int, overheads: Mapping[str, int], reserved: int, capacity: int | None) -> int:
    """The one test of whether a device fits: it does if this is not above zero.

    A runtime's overheads come at different times, so only the largest counts.
    """
    if not peak_bytes or capacity is None:
        return -(2**62)
    return peak_bytes + max(overheads.values(), default=0) + reserved - capacity


@dataclass(frozen=True)
class Link:
    """A connection between devices. Each end is a device, a set of copies, a kind, or "*" for any. Every pair
    of devices that matches gets a link of its own.
    """

    between: tuple[str, str] = (ANY, ANY)
    bandwidth: float | None = None
    """The bytes per second in each direction."""
    latency_ns: int = 0
    contention: bool = True
    """Whether it carries one transfer at a time in each direction."""
    port: str = ""
    """A device sends one transfer at a time over all its links that name the same port."""
    switched: bool = True
    """Whether the port goes to a switch. If not, it has a wire of this bandwidth to each peer, and all of
    them carry data at once.
    """

    def __post_init__(self) -> None:
        if cast(object, self.between) == ANY:
            object.__setattr__(self, "between", (ANY, ANY))
        _check_fields(self, "Link", "latency_ns")
        owner = f"the link between {' and '.join(self.between)}"
        _check_rate(owner, "bandwidth", self.bandwidth)
        _check_amount(owner, "latency", self.latency_ns)


class Tier(NamedTuple):
    """Joins each run of `size` devices, such as a server or a rack."""

    name: str
    size: int
    bandwidth: float
    """Of one device's port or, without a switch, of its link to each other one."""
    latency_ns: int = 0
    is_switched: bool = True


@dataclass(frozen=True)
class Cluster:
    """Devices, and the links between them."""

    devices: Sequence[Device]
    links: Sequence[Link] = ()
    _by_pair: dict[tuple[int, int], Link] = field(init=False, repr=False, compare=False)
    _by_label: dict[str, list[int]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        check_fields(self)
        object.__setattr__(self, "devices", tuple(self.devices))
        object.__setattr__(self, "links", tuple(self.links))
        if not 0 < len(self.devices) <= MAX_DEVICES:
            raise InputError(f"a cluster needs from 1 to {MAX_DEVICES} devices, not {len(self.devices)}")
        object.__setattr__(self, "_by_label", self._labels())
        object.__setattr__(self, "_by_pair", self._pairs())

    @property
    def names(self) -> list[str]:
        return [device.name for device in self.devices]

    def matching(self, label: str) -> list[int]:
        """The devices that a label means: a name, a set of copies, a kind, or `kind:index`."""
        return self._by_label.get(label.strip().casefold(), [])

    def with_tf32(self, allowed: bool = True) -> "Cluster":
        return replace(self, devices=[replace(device, tf32=allowed) for device in self.devices])

    def link(self, source: int, target: int) -> Link | None:
        return self._by_pair.get((min(source, target), max(source, target)))

    def _labels(self) -> dict[str, list[int]]:
        kinds, copies, names = (dict[str, list[int]]() for _ in range(3))
        for index, device in enumerate(self.devices):
            name = device.name.casefold()
            if name in names:
                raise InputError(f'two devices are named "{device.name}"')
            names[name] = [index]
            stem, _, number = name.rpartition(":")
            if number.isdecimal():
                copies.setdefault(stem, []).append(index)
            kinds.setdefault(device.kind.casefold(), []).append(index)
        kinds.pop("", None)
        numbered = {f"{kind}:{i}": [index] for kind, found in kinds.items() for i, index in enumerate(found)}
        return numbered | kinds | copies | names

    def _pairs(self) -> dict[tuple[int, int], Link]:
        """Of the links that join a pair, the one that joins the fewest pairs holds; "*" comes last."""
        claims: dict[tuple[int, int], tuple[tuple[int, int], Link]] = {}
        for link in self.links:
            first, second = map(self._end, link.between)
            pairs = {(min(a, b), max(a, b)) for a in first for b in second if a != b}
            if not pairs and ANY not in link.between:
                raise InputError(f'a link joins "{link.between[0]}" to itself')
            breadth = (link.between.count(ANY), len(pairs))
            for pair in pairs:
                held = claims.get(pair)
                if held and held[0] == breadth and replace(held[1], between=link.between) != link:
                    raise InputError(f"two links join {self.names[pair[0]]} and {self.names[pair[1]]}")
                if not held or breadth < held[0]:
                    claims[pair] = breadth, link
        return {pair: link for pair, (_, link) in claims.items()}

    def _end(self, label: str) -> Sequence[int]:
        if label == ANY:
            return range(len(self.devices))
        if not (found := self.matching(label)):
            raise InputError(f'a link names an unknown device "{label}"{suggest(label, self.names)}')
        return found

    def unlinked(self) -> list[tuple[int, int]]:
        return [pair for pair in combinations(range(len(self.devices)), 2) if pair not in self._by_pair]
