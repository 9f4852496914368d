"""The time of a collective: from measured curves within a server, and by a ring between servers."""

import json
from collections.abc import Mapping, Sequence
from functools import cache
from math import ceil, exp, log, log2
from pathlib import Path
from typing import Any

import numpy as np

from forerun.costs.model import CostModel, Costs
from forerun.errors import InputError
from forerun.graph.op import Op
from forerun.graph.work import Collective
from forerun.hardware.catalogue import entries
from forerun.hardware.cluster import Device, Tier

CURVES = Path(__file__).with_name("collectives.json")
NCCL = "nccl"
_ON_PCIE = "rtx-pro-6000-server"
_ON_NVLINK = ("a100-sxm-80gb", "h100-sxm", "b200")
_SPREAD = 1.35
_SLOWEST_ACROSS = 4.5  # nine in ten published runs across servers took at most this many times as long


@cache
def _shipped() -> dict[str, Any]:
    """Under "microseconds", by GPU, library, kind and ranks: the time at each of "bytes"."""
    data: dict[str, Any] = json.loads(CURVES.read_bytes())
    return data


def _passes(kind: str, ranks: int) -> float:
    """How many times the whole buffer leaves each device."""
    return (2 if kind == "all_reduce" else 1) * (ranks - 1) / ranks


def curve_ns(sizes: Sequence[int], microseconds: Sequence[float], size: float) -> float:
    """Straight between the knots on logarithmic scales, and at the last one's rate beyond it."""
    time_us = exp(np.interp(log(max(size, 1)), np.log(sizes), np.log(microseconds)))
    return 1000 * time_us * max(size / sizes[-1], 1)


def _measured_gpu(device: Device, tier: Tier) -> str:
    """The one whose curves serve: itself, or the one whose links are most like its own."""
    listed = entries().get(device.like or "")
    if listed and device.like in _shipped()["microseconds"] and tier.bandwidth == listed.link.bandwidth:
        return device.like or ""
    if tier.bandwidth < 60e9 and tier.is_switched:
        return _ON_PCIE
    return min(_ON_NVLINK, key=lambda gpu: abs(log(_rate(gpu) / tier.bandwidth)))


def _rate(gpu: str) -> float:
    return entries()[gpu].link.bandwidth or 0


def _within_ns(kind: str, size: float, ranks: int, device: Device, tier: Tier, library: str) -> float:
    """The smallest message's time stays, and the rest goes with the links' rate and the number of ranks."""
    gpu, data = _measured_gpu(device, tier), _shipped()
    by_library: Mapping[str, Any] = data["microseconds"][gpu]
    curves = by_library.get(library, {}).get(kind) or by_library[NCCL][kind]
    nearest = min(map(int, curves), key=lambda count: abs(log(count / ranks)))
    least_ns, time_ns = (curve_ns(data["bytes"], curves[str(nearest)], each) for each in (1, size))
    rate = tier.bandwidth * (1 if tier.is_switched else ranks - 1)
    moving_ns = max(time_ns - least_ns, 0) * _rate(gpu) / rate * _passes(kind, ranks) / _passes(kind, nearest)
    is_slow_to_start = tier.latency_ns > 2 * entries()[gpu].link.latency_ns
    return max(least_ns * max(log2(ranks) / log2(nearest), 1), tier.latency_ns * is_slow_to_start) + moving_ns


def collective_ns(work: Collective, device: Device, tiers: Sequence[Tier], library: str = NCCL) -> float:
    """Across servers, each device of a server handles its own part of the buffer through its own port."""
    span = work.ranks * work.stride
    if not (outer := next((tier for tier in tiers if tier.size >= span), None)):
        raise InputError(
            f"{work.ranks} devices exchange data, but no [[link]] or [[tier]] gives the bandwidth between "
            "them"
        )
    local = min(max(tiers[0].size // work.stride, 1), work.ranks)
    is_whole = local == work.ranks
    within_ns = 0.0
    if local > 1:
        within_ns = _within_ns(work.kind, work.bytes, local, device, tiers[0], library if is_whole else NCCL)
    if is_whole:
        return within_ns
    servers = -(-work.ranks // local)
    part = work.bytes if work.kind == "all_to_all" else work.bytes / local
    between_ns = 1e9 * part * _passes(work.kind, servers) / outer.bandwidth
    # The two stages overlap, chunk by chunk.
    return (
        outer.latency_ns * (1 + log2(servers))
        + max(within_ns, between_ns)
        + 0.25 * min(within_ns, between_ns)
    )


class WithCollectives(CostModel):
    """Another model's prices, and those of collectives on this network."""

    def __init__(self, model: CostModel, tiers: Sequence[Tier], library: str, scale: float = 1) -> None:
        self._model, self._tiers, self._library, self._scale = model, tiers, library, scale
        self.name, self.caveat, self.doubts = model.name, model.caveat, model.doubts

    def price(self, op: Op, device: Device) -> Costs:
        if not isinstance(op.work, Collective):
            return self._model.price(op, device)
        time_ns = ceil(self._scale * collective_ns(op.work, device, self._tiers, self._library))
        is_own = self._tiers[0].size >= op.work.ranks and _measured_gpu(device, self._tiers[0]) == device.like
        return Costs(time_ns, 0, time_ns, "fitted" if is_own else "borrowed")

    def host_ns(self, op: Op, device: Device) -> int:
        return self._model.host_ns(op, device)

    def warnings(self, op: Op, device: Device) -> list[str]:
        return self._model.warnings(op, device)

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        own = [entry for entry in times if not isinstance(entry[0].work, Collective)]
        if not own or not (factors := self._model.relative_range(own)):
            return None
        low, high = (factor * sum(entry[2] for entry in own) for factor in factors)
        for op, _, time_ns in times:
            if isinstance(op.work, Collective):
                is_across = op.work.ranks * op.work.stride > self._tiers[0].size
                low += time_ns / _SPREAD
                high += time_ns * (_SLOWEST_ACROSS if is_across else _SPREAD)
        total_ns = sum(entry[2] for entry in times)
        return low / total_ns, high / total_ns
