"""What the terminal summary and the HTML report both say of a prediction, as plain text."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from forerun.estimate.prediction import Prediction
from forerun.estimate.results import DeviceResult
from forerun.estimate.what_if import WhatIf
from forerun.report import language
from forerun.report.terminal import shortened
from forerun.units import format_bytes, format_time


class Fit(NamedTuple):
    text: str
    tone: Literal["", "good", "doubtful", "bad"]


def is_measured(prediction: Prediction) -> bool:
    return hasattr(prediction, "samples_ns")


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def more_in_json(count: int) -> str:
    return f"{count:,} more {'is' if count == 1 else 'are'} in --json"


def largest_first(shares: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(shares.items(), key=lambda item: -item[1])


def latency_range(prediction: Prediction) -> str | None:
    if not prediction.latency_range_ns:
        return None
    low, high = map(format_time, prediction.latency_range_ns)
    return f"{'nine runs in ten took' if is_measured(prediction) else 'likely'} {low} to {high}"


def pipelined(prediction: Prediction) -> str | None:
    faster = prediction.interval_ns < prediction.latency_ns
    return f"{format_time(prediction.interval_ns)} a run when pipelined" if faster else None


def fullest(prediction: Prediction) -> str:
    """The device that is nearest to full if any is over half, and else the one that holds the most."""

    def fullness(name: str) -> tuple[bool, float, int]:
        device = prediction.devices[name]
        share = device.peak_bytes / (device.capacity_bytes or float("inf"))
        return not device.fits, max(share, 0.5), device.peak_bytes

    return max(prediction.devices, key=fullness)


def fit(device: DeviceResult, *, sure: bool = True) -> Fit:
    if device.capacity_bytes is None:
        return Fit("no limit", "")
    if device.fits:
        return Fit("fits", "good") if sure else Fit("fits, as far as sizes are known", "doubtful")
    return Fit(f"does not fit, by {format_bytes(device.short_bytes)}", "bad")


def against_capacity(device: DeviceResult) -> str:
    capacity = f" of {format_bytes(device.capacity_bytes)}" if device.capacity_bytes else ""
    return format_bytes(device.peak_bytes) + capacity


def memory_remarks(prediction: Prediction, device: DeviceResult) -> Iterator[str]:
    """What the peak is made of, and what it leaves out."""
    if answer := prediction.language_model:
        peaks = [result.peak_bytes for result in prediction.devices.values()]
        yield from (text for _, text in language.memory_lines(answer, sum(peaks), len(peaks)))
    else:
        live = format_bytes(device.peak_bytes - device.persistent_bytes)
        during = f" at {shortened(device.peak_node, 36)}" if device.peak_node else ""
        yield f"weights {format_bytes(device.persistent_bytes)} + live tensors {live}{during}"
    if device.overhead_bytes:
        parts = (f"{name} {format_bytes(size)}" for name, size in device.overhead_bytes.items())
        yield f"on top of that: {'; '.join(parts)}"
    elif device.reserved_bytes:
        yield f"leaves out workspace, allocator slack and the runtime's {format_bytes(device.reserved_bytes)}"
    elif prediction.flops:
        yield "leaves out the runtime itself, workspace and allocator slack"


def saving(row: WhatIf) -> str:
    if abs(row.saving) < 0.005:
        return "no gain" if row.saving <= 0 else "<1% less"
    # Only a latency of nothing is 100% less.
    share = min(row.saving, 0.99) if row.latency_ns else row.saving
    return f"{share:.0%} less" if share > 0 else f"{-share:.0%} more"
