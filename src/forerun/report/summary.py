"""A prediction on one screen."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from forerun.estimate.prediction import Prediction
from forerun.estimate.results import DeviceResult, Share
from forerun.report import language
from forerun.report.terminal import literal, shortened, table
from forerun.units import format_bytes, format_count, format_time

_TOP = 5
_MOST_ROWS = 8

Line = tuple[str, str | Text]


def summary(prediction: Prediction, target: str) -> list[RenderableType]:
    lines = [*_latency(prediction), *_memory(prediction), *_work(prediction), *_basis(prediction)]
    blocks: list[RenderableType] = [literal(f"{prediction.model} on {target}", "bold"), table((), lines)]
    if len(prediction.devices) > 1:
        blocks.append(_devices(prediction))
    total_ns = sum(share.time_ns for share in prediction.op_types)
    if len(prediction.op_types) > 1:
        blocks.append(_shares("top ops", prediction.op_types, total_ns))
    if prediction.layers:
        blocks.append(_shares("top layers", prediction.layers, total_ns))
    return blocks


def _latency(prediction: Prediction) -> Iterator[Line]:
    line = literal(format_time(prediction.latency_ns), "bold")
    if prediction.latency_range_ns:
        low, high = map(format_time, prediction.latency_range_ns)
        ground = "nine runs in ten took" if hasattr(prediction, "samples_ns") else "likely"
        line.append(f" ({ground} {low} to {high})", "not bold")
    if prediction.interval_ns < prediction.latency_ns:
        line.append(f"; {format_time(prediction.interval_ns)} a sample when pipelined", "not bold")
    yield "latency", line
    if prediction.language_model:
        yield from language.speed_lines(prediction.language_model)


def _fullness(device: DeviceResult) -> tuple[bool, float, int]:
    """The device that is nearest to full if any is over half, and else the one that holds the most."""
    share = device.peak_bytes / (device.capacity_bytes or float("inf"))
    return not device.fits, max(share, 0.5), device.peak_bytes


def _verdict(device: DeviceResult, sure: bool = True) -> Text:
    if device.capacity_bytes is None:
        return literal("no limit")
    if device.fits:
        return literal("fits", "green") if sure else literal("fits, as far as sizes are known", "yellow")
    beside = device.reserved_bytes + max(device.overhead_bytes.values(), default=0)
    short = device.peak_bytes + beside - device.capacity_bytes
    return literal(f"does not fit, by {format_bytes(short)}", "bold red")


def _against_capacity(device: DeviceResult) -> str:
    return format_bytes(device.peak_bytes) + (
        f" of {format_bytes(device.capacity_bytes)}" if device.capacity_bytes else ""
    )


def _memory(prediction: Prediction) -> Iterator[Line]:
    name, device = max(prediction.devices.items(), key=lambda item: _fullness(item[1]))
    where = f" on {name}" if len(prediction.devices) > 1 else ""
    verdict = _verdict(device, sure=not prediction.ops_with_unknown_shapes)
    yield "memory", literal(f"{_against_capacity(device)}{where}: ") + verdict
    live = format_bytes(device.peak_bytes - device.persistent_bytes)
    during = f" at {shortened(device.peak_node, 36)}" if device.peak_node else ""
    if answer := prediction.language_model:
        peaks = [result.peak_bytes for result in prediction.devices.values()]
        yield from language.memory_lines(answer, sum(peaks), len(peaks))
    else:
        yield "", f"weights {format_bytes(device.persistent_bytes)} + live tensors {live}{during}"
    if device.overhead_bytes:
        parts = (f"{name} {format_bytes(size)}" for name, size in device.overhead_bytes.items())
        yield "", f"on top of that: {'; '.join(parts)}"
    elif device.reserved_bytes:
        yield (
            "",
            f"leaves out workspace, allocator slack and the runtime's {format_bytes(device.reserved_bytes)}",
        )
    elif prediction.flops:
        yield "", "leaves out the runtime itself, workspace and allocator slack"
    if answer:
        yield from language.room_lines(answer)


def _work(prediction: Prediction) -> Iterator[Line]:
    size = f"{prediction.ops:,} op{'s' * (prediction.ops != 1)}"
    if prediction.parameters:
        size += f", {format_count(prediction.parameters)} parameters"
    yield "model", size
    if prediction.flops:
        flops, matrix = (format_count(count, "FLOP") for count in (prediction.flops, prediction.matrix_flops))
        yield "work", f"{flops}, {matrix} of it in products (a multiply-add is 2 FLOPs)"
    if prediction.share_by_bound:
        yield "bound by", _percentages(prediction.share_by_bound) + " of the time"


def _basis(prediction: Prediction) -> Iterator[Line]:
    known = {basis: share for basis, share in prediction.share_by_basis.items() if basis != "guess"}
    guessed = prediction.share_by_basis.get("guess", 0)
    doubt = f"{_percent(guessed)} guessed" + (", and inaccurate: see the warnings" * prediction.inaccurate)
    yield (
        "basis",
        literal(f"{_percentages(known)}, " if known else "")
        + literal(doubt, "yellow" * prediction.inaccurate),
    )
    for note in prediction.notes[:_MOST_ROWS]:
        yield "note", note
    if len(prediction.notes) > _MOST_ROWS:
        yield "note", f"{len(prediction.notes) - _MOST_ROWS} more are in --json"


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def _percentages(shares: dict[str, float]) -> str:
    return ", ".join(
        f"{name} {_percent(shares[name])}" for name in sorted(shares, key=lambda name: -shares[name])
    )


def _devices(prediction: Prediction) -> Table:
    def busy(busy_ns: int) -> tuple[str, str]:
        return format_time(busy_ns), _percent(busy_ns / (prediction.latency_ns or 1))

    devices = sorted(prediction.devices.items(), key=lambda item: (item[1].fits, -item[1].busy_ns))
    links = sorted(prediction.links.items(), key=lambda item: -item[1].busy_ns)
    rows: list[Sequence[str | Text]] = [
        (shortened(name), *busy(device.busy_ns), _against_capacity(device), _verdict(device))
        for name, device in devices[:_MOST_ROWS]
    ]
    rows += [
        (shortened(name), *busy(link.busy_ns), format_bytes(link.bytes), "sent") for name, link in links[:3]
    ]
    if hidden := len(devices) + len(links) - len(rows):
        rows.append([f"and {hidden} more"])
    return table(("device", "busy", "", "peak", ""), rows, left=(0, 4))


def _shares(title: str, shares: Sequence[Share], total_ns: int) -> Table:
    rows = [
        [
            shortened(share.name),
            str(share.nodes),
            format_time(share.time_ns),
            _percent(share.time_ns / total_ns),
        ]
        + ([format_count(share.flops, "FLOP"), share.bound] if share.bound else [])
        for share in shares[:_TOP]
    ]
    headings = (title, "nodes", "time", "share", "work", "bound by")
    return table(headings[: max(map(len, rows))], rows, left=(0, 5))
