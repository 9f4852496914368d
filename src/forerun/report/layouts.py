"""The summary of `recommend` for a training step."""

import shlex
from collections.abc import Callable, Iterator

from rich.console import RenderableType

from forerun.graph.recipe import Layout
from forerun.report.language import per_second
from forerun.report.serving import command
from forerun.report.terminal import literal, table
from forerun.report.training import hours, money
from forerun.report.wording import note_lines
from forerun.results.layouts import TrainingChoice, TrainingRecommendation
from forerun.units import format_bytes, format_time

_Columns = dict[str, Callable[[TrainingChoice], object]]

_MOST_COLUMNS = 6
_PROGRAMS = {"--parallelism": "torchtitan's settings", "--": "Megatron's flags", "": "In transformers"}
"""By how a launch begins."""


def _fleet(choice: TrainingChoice) -> str:
    return f"{choice.devices}x{choice.device}" if choice.devices > 1 else choice.device


def _layout(choice: TrainingChoice) -> str:
    return " ".join([choice.engine, *(f"{axis}{size}" for axis, size in choice.layout.items() if size > 1)])


def _turned_on(choice: TrainingChoice) -> str:
    return "; ".join(choice.steps) or "nothing" + " else" * bool(choice.changes_training)


def _recomputed(choice: TrainingChoice) -> str:
    policy = choice.settings.get("recompute", "")
    layers = choice.settings.get("recompute_layers") or ("," in policy and policy.count("full"))
    return f"{layers} layer{'s' * (layers > 1)}" if layers else str(policy)


_COLUMNS: _Columns = {
    "step": lambda each: format_time(each.latency_ns),
    "tokens/s": lambda each: each.tokens_per_second and per_second(each.tokens_per_second),
    "MFU": lambda each: each.mfu and f"{each.mfu:.0%}",
    "memory": lambda each: format_bytes(each.peak_bytes),
    "per hour": lambda each: each.cost is None and each.cost_per_hour and money(each.cost_per_hour),
    "hours": lambda each: each.hours and per_second(each.hours),
    "cost": lambda each: each.cost and money(each.cost),
}
_SETTINGS: _Columns = {
    "micro-batch": lambda each: each.settings.get("micro_batch"),
    "loss": lambda each: each.settings.get("loss"),
    "recompute": _recomputed,
}
_CHANGES: _Columns = {"changes the training": lambda each: "".join(each.changes_training[-1:])}


def _lines(best: TrainingChoice) -> Iterator[tuple[str, str]]:
    if best.devices > 1:
        yield "layout", f"--engine {best.engine} {Layout(**best.layout).flags}"
    if best.changes_training:
        yield "change to", f"{' with '.join(best.changes_training)}, which changes the result of training"
    yield "turn on", _turned_on(best)
    ends = " to ".join(map(format_time, best.latency_range_ns or ()))
    doubt = ", which rests on a guess" * best.inaccurate
    yield "step time", format_time(best.latency_ns) + (f" (likely {ends})" if ends else "") + doubt
    if best.hours is not None:
        yield (
            "whole run",
            hours(best.hours) + ("" if best.cost is None else f", at a cost of {money(best.cost)}"),
        )


def layouts_summary(result: TrainingRecommendation, in_detail: bool = False) -> list[RenderableType]:
    best, choices = result.choices[0], result.choices
    if best.changes_training:
        title = f"{result.model} fits on {_fleet(best)} only if the training is changed"
    else:
        title = f"Train {result.model} on {_fleet(best)}"
    columns = {name: cell for name, cell in _COLUMNS.items() if any(map(cell, choices))}
    if len(set(map(_fleet, choices))) > 1:
        columns = {"devices": _fleet, **columns}
    words: _Columns = {"layout": _layout} if any(each.devices > 1 for each in choices) else {}
    has_room = len(columns) <= _MOST_COLUMNS and not words  # otherwise they go under the table
    words |= _SETTINGS if has_room else {}
    words = words | _CHANGES | ({"settings": lambda each: ", ".join(each.steps)} if in_detail else {})
    columns |= {name: cell for name, cell in words.items() if any(map(cell, choices))}
    rows = [[str(cell(each) or "") for cell in columns.values()] for each in choices]
    left = [at for at, name in enumerate(columns) if name not in _COLUMNS]
    others = () if has_room or in_detail else enumerate(choices[1:], 2)
    lines = [(f"row {row}", _turned_on(each)) for row, each in others if each.steps != best.steps]
    lines += note_lines(result.notes, in_detail)
    if not result.order_is_sure:
        lines.append(("order", "the top choices are within prediction error of each other, so measure them"))
    program = next(name for start, name in _PROGRAMS.items() if best.launch.startswith(start))
    return [
        literal(title, "bold"),
        table((), list(_lines(best))),
        table(list(columns), rows, left=left, whole=True),
        *[table((), lines)] * bool(lines),
        *[command(f"{program}:", best.launch)] * bool(best.launch),
        command("To see the full prediction:", shlex.join(["forerun", *best.arguments])),
    ]
