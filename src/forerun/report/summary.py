"""A prediction on one screen: first the answer, then what explains it. With `details`, all the rest."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from forerun.report import language, training, wording
from forerun.report.terminal import literal, shortened, table
from forerun.report.wording import against_capacity, fit, percent, styled
from forerun.results.prediction import Prediction, outcome_of
from forerun.results.records import Share
from forerun.results.stepped import SteppedPrediction
from forerun.results.what_if import WhatIf, what_would_help
from forerun.units import format_bytes, format_count, format_time

_TOP, _TOP_IN_DETAIL = 3, 10
_MOST_DEVICES, _MOST_STAGES, _MOST_HELP = 4, 4, 2
_BOUNDS = {"launch": "kernel launches", "host": "waiting for the host", "memory": "memory bandwidth"}

Line = tuple[str, str | Text]


def summary(prediction: Prediction, target: str, details: bool = False) -> list[RenderableType]:
    parts = (_answer, _speeds, _work, _help, _basis)
    lines = [line for part in parts for line in part(prediction, details)]
    lines += wording.note_lines(prediction.notes, details)
    blocks: list[RenderableType] = [literal(f"{prediction.model} on {target}", "bold"), table((), lines)]
    if isinstance(prediction, SteppedPrediction):
        blocks += [_stages(prediction, details)] if len(prediction.devices) > 1 else []
    elif (
        sum(details or bool(device.peak_bytes or device.busy_ns) for device in prediction.devices.values())
        > 1
    ):
        blocks.append(_devices(prediction, details))
    scope = " of a micro-batch" * isinstance(prediction, SteppedPrediction)
    total_ns, top = sum(share.time_ns for share in prediction.op_types), _TOP_IN_DETAIL if details else _TOP
    if has_ops := len(prediction.op_types) > 1:
        blocks.append(_shares(f"top ops{scope}", prediction.op_types[:top], total_ns))
    if (details or not has_ops) and prediction.layers:
        blocks.append(_shares(f"top layers{scope}", prediction.layers[:top], total_ns))
    return blocks if details else [*blocks, wording.details_hint("the slowest layers and every assumption")]


def _answer(prediction: Prediction, details: bool) -> Iterator[Line]:
    line = literal(format_time(prediction.latency_ns), "bold")
    if ends := wording.latency_range(prediction):
        line.append(f" ({ends})", "not bold")
    if prediction.inaccurate:
        line.append(", but inaccurate: see the warnings", "not bold yellow")
    yield "step time" if prediction.training else "latency", line
    if (details or len(prediction.devices) > 1) and (pipelined := wording.pipelined(prediction)):
        yield "", pipelined
    name = wording.fullest(prediction)
    device, where = prediction.devices[name], wording.on_device(prediction, name)
    yield "memory", literal(f"{against_capacity(device)}{where}: ") + styled(wording.overall_fit(prediction))
    yield from (("", remark) for remark in wording.memory_remarks(prediction, device, details))
    if not prediction.fits:
        yield from labelled("try", list(wording.ways_to_fit(prediction)))


def labelled(label: str, lines: Sequence[str]) -> Iterator[Line]:
    return (("" if row else label, line) for row, line in enumerate(lines))


def _speeds(prediction: Prediction, details: bool) -> Iterator[Line]:
    answer = prediction.language_model
    if prediction.training:
        yield from training.lines(prediction.training)
    elif answer:
        yield from ((figure.label, figure.phrase) for figure in language.speeds(answer))
    if answer and prediction.fits:
        yield from labelled("fits up to", [figure.phrase for figure in language.room(answer)])
    if setting := language.setting(prediction):
        yield "setup", setting


def _work(prediction: Prediction, details: bool) -> Iterator[Line]:
    flops, matrix = (format_count(count, "FLOP") for count in (prediction.flops, prediction.matrix_flops))
    yield "model", wording.size(prediction) + (f", {flops}" if prediction.flops else "")
    if details and prediction.flops:
        yield "", f"matrix multiplies and convolutions do {matrix}; a multiply-add counts as 2 FLOPs"
    if shares := _notable(prediction.share_by_bound, details):
        yield "bound by", ", ".join(f"{_BOUNDS.get(name, name)} {percent(share)}" for name, share in shares)


def _notable(shares: dict[str, float], details: bool) -> list[tuple[str, float]]:
    ranked = wording.largest_first(shares)
    return [(name, share) for name, share in ranked if details or share >= 0.005 or name == "guess"]


def _basis(prediction: Prediction, details: bool) -> Iterator[Line]:
    shares = _notable(prediction.share_by_basis, details)
    if details:
        lines = [f"{percent(share)} {name}: {wording.BASES[name]}" for name, share in shares]
        yield from labelled("basis", lines)
    elif shares:
        yield "basis", ", ".join(f"{percent(share)} {wording.SHORT_BASES[name]}" for name, share in shares)


def _help(prediction: Prediction, details: bool) -> Iterator[Line]:
    """The best change of each kind, where it is worth making."""
    best: dict[str, WhatIf] = {}
    if isinstance(prediction, SteppedPrediction):
        return
    outcome = outcome_of(prediction)
    for row in what_would_help(outcome, prediction.policy, prediction.op_types, wording.WORTHWHILE_SAVING):
        best.setdefault(row.change, row)
    gains = [
        wording.what_if(row)
        for row in best.values()
        if row.saving >= wording.WORTHWHILE_SAVING and row.change != "parallel"
    ]
    yield from labelled("speed-ups", gains if details else gains[:_MOST_HELP])


def _devices(prediction: Prediction, details: bool) -> Table:
    def busy(busy_ns: int) -> tuple[str, str]:
        return format_time(busy_ns), percent(busy_ns / (prediction.latency_ns or 1))

    devices = sorted(prediction.devices.items(), key=lambda item: (item[1].fits, -item[1].busy_ns))
    links = sorted(prediction.links.items(), key=lambda item: -item[1].busy_ns)
    rows: list[Sequence[str | Text]] = [
        (shortened(name), *busy(device.busy_ns), against_capacity(device), styled(fit(prediction, device)))
        for name, device in devices[: None if details else _MOST_DEVICES]
    ]
    rows += [
        (shortened(name), *busy(link.busy_ns), format_bytes(link.bytes), "sent")
        for name, link in links[: _TOP_IN_DETAIL if details else max(_MOST_DEVICES - len(rows), 0)]
    ]
    if hidden := len(devices) + len(links) - len(rows):
        rows.append([f"and {hidden} more"])
    return table(("device", "busy", "", "peak memory", ""), rows, left=(0, 4))


def _stages(prediction: SteppedPrediction, details: bool) -> Table:
    """In order. Of a long pipeline: its ends, and the stages that are the fullest and the busiest."""
    devices, layers = list(prediction.devices.values()), training.layers_by_stage(prediction)
    last, fullest = len(devices) - 1, list(prediction.devices).index(wording.fullest(prediction))
    notable = {0, fullest, max(range(last + 1), key=lambda stage: devices[stage].busy_ns), last}
    rows: list[Sequence[str | Text]] = []
    is_whole = details or len(devices) <= _MOST_STAGES
    for is_shown, run in groupby(range(last + 1), lambda stage: is_whole or stage in notable):
        stages = list(run)
        if not is_shown and stages[1:]:
            rows.append(["...", f"{len(stages)} more stages"])
            continue
        for stage in stages:
            device = devices[stage]
            busy, verdict = percent(device.busy_ns / (prediction.latency_ns or 1)), fit(prediction, device)
            rows.append((str(stage), layers[stage], busy, against_capacity(device), styled(verdict)))
    return table(("stage", "layers", "busy", "peak memory", ""), rows, left=(0, 1, 4))


def _shares(title: str, shares: Sequence[Share], total_ns: int) -> Table:
    rows = [
        [shortened(each.name), str(each.nodes), format_time(each.time_ns), percent(each.time_ns / total_ns)]
        + ([format_count(each.flops, "FLOP"), each.bound] if each.bound else [])
        for each in shares
    ]
    headings = (title, "nodes", "time", "share", "work", "bound by")
    return table(headings[: max(map(len, rows))], rows, left=(0, 5))
