"""What the terminal summary and the HTML report both say of a prediction, as plain text."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from rich.text import Text

from forerun.errors import some_of
from forerun.notes import shown_notes
from forerun.report import language, training
from forerun.report.terminal import literal, shortened
from forerun.results.prediction import Prediction
from forerun.results.records import DeviceResult
from forerun.results.stepped import SteppedPrediction
from forerun.results.what_if import WhatIf
from forerun.units import format_bytes, format_count, format_time

BASES = {
    "measured": "timed in a real run",
    "calibrated": "from a calibration of this device",
    "fitted": "fitted to public measurements of this device",
    "borrowed": "scaled from measurements of a similar device",
    "roofline": "from the device's peak rates",
    "grappler": "by Grappler's rules",
    "given": "stated in the input",
    "assumed": "waiting for the host CPU, whose time to launch each op is assumed",
    "guess": "guessed: see the warnings",
}
SHORT_BASES = {
    **{name: name for name in BASES},
    "fitted": "fitted to this device",
    "borrowed": "borrowed from similar devices",
    "roofline": "roofline (peak rates)",
    "grappler": "by Grappler's rules",
    "given": "given in the input",
    "assumed": "assumed host time",
    "guess": "guessed",
}
WORTHWHILE_SAVING = 0.02
_MOST_NOTES = 6
_STYLES = {"": "", "good": "green", "doubtful": "yellow", "bad": "bold red"}


class Verdict(NamedTuple):
    text: str
    tone: Literal["", "good", "doubtful", "bad"]


def styled(verdict: Verdict) -> Text:
    return literal(verdict.text, _STYLES[verdict.tone])


def is_measured(prediction: Prediction) -> bool:
    return hasattr(prediction, "samples_ns")  # `Measurement` is slow to import


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def error(predicted: int, measured: int) -> str:
    return f"{predicted / measured - 1:+.1%}" if measured else "did not run"


def size(prediction: Prediction) -> str:
    parameters = f", {format_count(prediction.parameters)} parameters" if prediction.parameters else ""
    return counted(prediction.ops, "op") + parameters


def target(devices: Iterable[str]) -> str:
    """Devices that are numbered, as gpu:0 and gpu:1, are counted, with those that they stand for."""
    alike = defaultdict[str, list[str]](list)
    for name in devices:
        stem, _, number = name.rpartition(":")
        device = devices[name] if isinstance(devices, Mapping) else None
        alike[stem if stem and number.isdigit() else name] += [name] * getattr(device, "stands_for", 1)
    return some_of((f"{len(names)} x {stem}" if names[1:] else names[0] for stem, names in alike.items()), 3)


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
    return f"{'90% of runs took' if is_measured(prediction) else 'likely'} {low} to {high}"


def pipelined(prediction: Prediction) -> str | None:
    if prediction.training:  # a step needs the weights of the one before
        return None
    if prediction.interval_ns > (1 - WORTHWHILE_SAVING) * prediction.latency_ns or not prediction.latency_ns:
        return None
    return f"with several runs in flight, one finishes every {format_time(prediction.interval_ns)}"


def fullest(prediction: Prediction) -> str:
    """The device that is nearest to full if any is over half, and else the one that holds the most."""
    if prediction.training:  # whose parts of the memory are those of one device
        return prediction.training.memory.device

    def fullness(name: str) -> tuple[bool, float, int]:
        device = prediction.devices[name]
        share = device.peak_bytes / (device.capacity_bytes or float("inf"))
        return not device.fits, max(share, 0.5), device.peak_bytes

    return max(prediction.devices, key=fullness)


def on_device(prediction: Prediction, name: str) -> str:
    """To follow a figure. Empty if there is only one device."""
    if len(prediction.devices) == 1:
        return ""
    if isinstance(prediction, SteppedPrediction):
        return f" on stage {list(prediction.devices).index(name)}"
    return f" on {name}"


def fit(prediction: Prediction, device: DeviceResult) -> Verdict:
    if device.capacity_bytes is None:
        return Verdict("no limit", "")
    if not device.fits:
        return Verdict(f"does not fit ({format_bytes(device.short_bytes)} short)", "bad")
    if prediction.ops_with_unknown_shapes:
        return Verdict("fits, as far as sizes are known", "doubtful")
    return Verdict("fits", "good")


def overall_fit(prediction: Prediction) -> Verdict:
    answer, verdict = prediction.language_model, fit(prediction, prediction.devices[fullest(prediction)])
    if verdict.tone == "good" and answer and answer.prompt_fits is False:
        return Verdict("fits, but the prompt does not fit in one pass", "doubtful")
    return verdict


def against_capacity(device: DeviceResult) -> str:
    capacity = f" of {format_bytes(device.capacity_bytes)}" if device.capacity_bytes else ""
    return format_bytes(device.peak_bytes) + capacity


def memory_remarks(prediction: Prediction, device: DeviceResult, details: bool = True) -> Iterator[str]:
    """What the peak is made of, and what it leaves out."""
    if prediction.training:
        yield training.memory_split(prediction.training)
    elif answer := prediction.language_model:
        devices = prediction.devices.values()
        total = sum(each.peak_bytes * each.stands_for for each in devices)
        yield language.memory_split(answer, total, sum(each.stands_for for each in devices))
    else:
        weights, live = map(
            format_bytes, (device.persistent_bytes, device.peak_bytes - device.persistent_bytes)
        )
        during = f" (the peak is at {shortened(device.peak_node, 36)})" if device.peak_node else ""
        yield f"weights {weights}, activations {live}{during}"
    beside = (
        f"the runtime needs another {format_bytes(device.beside_peak_bytes)}, which counts towards the fit"
    )
    if device.overhead_bytes or device.reserved_bytes:
        yield beside
    if not details:
        return
    if device.overhead_bytes:
        parts = (f"{name} {format_bytes(part)}" for name, part in device.overhead_bytes.items())
        reserved = format_bytes(device.reserved_bytes)
        yield f"that is {reserved} reserved, plus the larger of {' and '.join(parts)}"
    elif device.reserved_bytes:
        yield "kernel workspace and allocator slack are not counted"
    elif prediction.flops:
        yield "the runtime's own memory, kernel workspace and allocator slack are not counted"


def ways_to_fit(prediction: Prediction) -> Iterator[str]:
    """For a model that does not fit. Only the sizes that are named were checked."""
    if answer := prediction.language_model:
        yield from language.sizes_that_fit(answer)
    if prediction.training:
        yield from training.ways_to_fit(prediction)
        return
    if answer:
        yield "a smaller --dtype, such as float8 or int4, or more devices with --on and --tp"
        return
    if prediction.flops:
        device = prediction.devices[fullest(prediction)]
        if device.short_bytes < device.peak_bytes - device.persistent_bytes:
            yield "a smaller batch, or `forerun optimize --goal memory` to reorder the ops"
        yield "a smaller --dtype, or `forerun optimize` to split the model over several devices"
        return
    yield "more devices, or devices with more memory"


def note_lines(notes: Iterable[str], details: bool) -> list[tuple[str, str]]:
    shown = shown_notes(notes, details)
    if not details and (more := len(shown[_MOST_NOTES:])) > 1:
        shown[_MOST_NOTES:] = [f"--details shows {more:,} more notes"]
    return [("note", note) for note in shown]


def details_hint(what: str) -> Text:
    return literal(f"Add --details for {what}.", "dim")


def what_if(row: WhatIf) -> str:
    if row.change in ("op", "transfers"):
        subject = shortened(row.description.removesuffix(" made free"), 32)
        condition = f"if {subject}{' ops' * (row.change == 'op')} took no time"
    else:
        condition = f"with {row.description}"
    share = saving(row).removesuffix(" less")
    return f"{condition}, the latency would fall by {'about ' if row.caveat else ''}{share}"


def saving(row: WhatIf) -> str:
    if abs(row.saving) < 0.005:
        return "no gain" if row.saving <= 0 else "<1% less"
    # Only a latency of nothing is 100% less.
    share = min(row.saving, 0.99) if row.latency_ns else row.saving
    return f"{share:.0%} less" if share > 0 else f"{-share:.0%} more"
