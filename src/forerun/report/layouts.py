"""The summary of `recommend` for a training step."""

import shlex
from collections.abc import Callable, Iterator

from rich.console import RenderableType

from forerun.graph.recipe import Layout
from forerun.report.language import per_second
from forerun.report.serving import command
from forerun.report.terminal import literal, table
from forerun.report.training import duration, money
from forerun.report.wording import note_lines
from forerun.results.layouts import TrainingChoice, TrainingRecommendation
from forerun.units import format_bytes, format_time

_PROGRAMS = {"megatron": "Megatron's flags", "fsdp": "torchtitan's settings"}


def _fleet(choice: TrainingChoice) -> str:
    return f"{choice.devices}x{choice.device}" if choice.devices > 1 else choice.device


def _settings(choice: TrainingChoice) -> str:
    return ", ".join([*choice.changes_training, *choice.steps]) or "nothing"


def _layout(choice: TrainingChoice) -> str:
    return Layout(**choice.layout).flags if choice.devices > 1 else ""


def _briefly(choice: TrainingChoice) -> str:
    if choice.devices == 1:
        return _settings(choice)
    sizes = " ".join(f"{axis}{size}" for axis, size in choice.layout.items() if size > 1)
    return f"{choice.engine} {sizes}"


_COLUMNS: dict[str, Callable[[TrainingChoice], object]] = {
    "step": lambda each: format_time(each.latency_ns),
    "tokens/s": lambda each: each.tokens_per_second and per_second(each.tokens_per_second),
    "MFU": lambda each: each.mfu and f"{each.mfu:.0%}",
    "memory": lambda each: format_bytes(each.peak_bytes),
    "per hour": lambda each: each.cost is None and each.cost_per_hour and money(each.cost_per_hour),
    "hours": lambda each: each.hours and per_second(each.hours),
    "cost": lambda each: each.cost and money(each.cost),
}


def _lines(best: TrainingChoice) -> Iterator[tuple[str, str]]:
    if best.changes_training:
        yield "changes", f"{' and '.join(best.changes_training)}, so the result of training differs"
    yield "turn on", _settings(best)
    ends = " to ".join(map(format_time, best.latency_range_ns or ()))
    doubt = ", which rests on a guess" * best.inaccurate
    yield "step time", format_time(best.latency_ns) + (f" (likely {ends})" if ends else "") + doubt
    if best.hours is not None:
        yield (
            "whole run",
            duration(best.hours) + ("" if best.cost is None else f", at a cost of {money(best.cost)}"),
        )


def layouts_summary(result: TrainingRecommendation, in_detail: bool = False) -> list[RenderableType]:
    best, choices = result.choices[0], result.choices
    if best.changes_training:
        title = f"{result.model} fits on {_fleet(best)} only if the training is changed"
    else:
        how = f" with --engine {best.engine} {_layout(best)}" if best.devices > 1 else ""
        title = f"Train {result.model} on {_fleet(best)}{how}"
    columns = {name: cell for name, cell in _COLUMNS.items() if any(map(cell, choices))}
    if len(set(map(_fleet, choices))) > 1:
        columns = {"devices": _fleet, **columns}
    if any(each.changes_training for each in choices):
        columns["training"] = lambda each: "changed" if each.changes_training else "as asked"
    columns["settings" if best.devices == 1 else "layout"] = _briefly
    if in_detail and best.devices > 1:
        columns["settings"] = _settings
    rows = [[str(cell(each) or "") for cell in columns.values()] for each in choices]
    left = [at for at, name in enumerate(columns) if name not in _COLUMNS]
    lines = list(note_lines(result.notes, in_detail))
    if not result.order_is_sure:
        lines.insert(
            0, ("order", "the top choices are within prediction error of each other, so measure them")
        )
    is_flags = best.launch.startswith("--")
    program = _PROGRAMS[best.engine.partition("@")[0]] if is_flags else "In transformers"
    return [
        literal(title, "bold"),
        table((), list(_lines(best))),
        table(list(columns), rows, left=left, whole=True),
        *[table((), lines)] * bool(lines),
        *[command(f"{program}:", best.launch)] * bool(best.launch),
        command("To see the full prediction:", shlex.join(["forerun", *best.arguments])),
    ]
