"""A sweep as a table: for the terminal, whose cells and words the page uses too, and as CSV."""

import csv
import io
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from rich.console import RenderableType

from forerun.notes import shown_notes
from forerun.report import language
from forerun.report.terminal import literal, printable, shortened, table
from forerun.report.wording import Verdict, counted, styled
from forerun.results.sweep import Row, Sweep, task_axes
from forerun.units import format_bytes, format_count, format_time

_MOST_ROWS, _MOST_ROWS_IN_DETAIL = 24, 1000
_MOST_ERRORS = 5
_MOST_NOTES = 4
_TIME = re.compile(r"[\d.,]+ [num]?s\b")


class Column(NamedTuple):
    heading: str
    cell: Callable[[Row], str]
    key: str


def sweep_summary(sweep: Sweep, details: bool = False) -> list[RenderableType]:
    rows, shown_columns = sweep.rows, columns(sweep)
    if not details and len({row["cost_model"] for row in rows if not row["error"]}) == 1:
        shown_columns = [column for column in shown_columns if column.heading != "costs"]
    most = _MOST_ROWS_IN_DETAIL if details else _MOST_ROWS
    for key in ("best_on_device", "best"):
        if len(rows) > most:
            rows = [row for row in rows if row[key] or row["best"]] or rows
    shown = rivals_together(sweep, rows)[:most]
    remarks = list(_remarks(sweep, details))
    if hidden := len(sweep.rows) - len(shown):
        remarks.append(("note", _more(hidden, "row", "" if details else "--details, ")))
    lines: Any = ([*(each.cell(row) for each in shown_columns), styled(standing(row))] for row in shown)
    return [
        literal(f"{', '.join(filter(None, (sweep.model, setting(sweep))))}: {counts(sweep)}", "bold"),
        table(
            [*(column.heading for column in shown_columns), ""],
            lines,
            left=(0, len(shown_columns)),
            whole=True,
        ),
        table((), remarks),
    ]


def rivals_together(sweep: Sweep, rows: list[Row]) -> list[Row]:
    tasks = task_axes(sweep)
    return sorted(rows, key=lambda row: [row[axis] for axis in tasks])


def counts(sweep: Sweep) -> str:
    parts = [counted(len(sweep.rows), "point")]
    if unfit := sum(row["fits"] is False for row in sweep.rows):
        parts.append(f"{unfit:,} {'do' if unfit > 1 else 'does'} not fit")
    if failures := sum(row["error"] is not None for row in sweep.rows):
        parts.append(f"{failures:,} failed")
    return ", ".join(parts)


def setting(sweep: Sweep) -> str:
    """How an `hf:` model is run at every point."""
    if not (row := next((row for row in sweep.rows if row.get("mode")), None)):
        return ""
    dtype = "" if "dtype" in sweep.axes else f" in {row['dtype']}"
    return f"{row['mode']}{dtype}, {language.as_run_by(row['engine'])}"


def rate_unit(sweep: Sweep) -> str:
    return "samples/s" if sweep.batch_axis else "runs/s"


def columns(sweep: Sweep) -> list[Column]:
    """Those of the axes, and of the figures that some row has."""
    figures: dict[str, tuple[str, Callable[[float], str]]] = {
        "latency_ns": ("latency", format_time),
        "samples_per_second": (rate_unit(sweep), format_count),
        "peak_bytes": ("memory", format_bytes),
        "time_to_first_token_ns": ("1st token", format_time),
        "prompt_tokens_per_second": ("prompt tokens/s", format_count),
        "tokens_per_second": ("tokens/s", format_count),
        "cache_bytes": ("KV cache", format_bytes),
        "cost_model": ("costs", str),
    }
    return [
        *(Column(shortened(axis, 24), partial(_place, axis), axis) for axis in sweep.axes),
        *(
            Column(heading, partial(_figure, key, write), key)
            for key, (heading, write) in figures.items()
            if key == "latency_ns" or any(row.get(key) for row in sweep.rows)
        ),
    ]


def _place(axis: str, row: Row) -> str:
    return shortened(str(row[axis]), 64)


def _figure(key: str, write: Callable[[float], str], row: Row) -> str:
    if key == "time_to_first_token_ns" and row["prompt_fits"] is False:
        return "no room"
    return "" if row[key] is None else doubt(key, row) + write(row[key])


def doubt(key: str, row: Row) -> str:
    """The mark of a figure that rests on a guess. A rate is as doubtful as the time that it comes from."""
    if key.endswith("_bytes"):
        return "~" if row["ops_with_unknown_shapes"] else ""
    return "~" if key.endswith(("_ns", "_per_second")) and row["inaccurate"] else ""


def standing(row: Row) -> Verdict:
    if row["error"]:
        return Verdict("failed", "bad")
    if not row["fits"]:
        return Verdict("does not fit", "bad")
    if row["best"]:
        return Verdict("best", "good")
    return Verdict("best on device" if row["best_on_device"] else "", "")


def meaning_of_best(sweep: Sweep) -> str:
    alike = f" with the same {' and '.join(tasks)}" if (tasks := task_axes(sweep)) else ""
    return (
        f"no other point{alike} beats it in latency, {rate_unit(sweep)} or memory without being worse in "
        "another"
    )


def notes(sweep: Sweep, details: bool = True) -> Iterator[str]:
    done = [row for row in sweep.rows if not row["error"]]
    if any(row["inaccurate"] for row in done):
        yield "a figure with ~ is inaccurate: see the warnings"
    if any(row["interval_ns"] < row["latency_ns"] and not row.get("mode") for row in done):
        yield f"{rate_unit(sweep)} assumes a full pipeline, with several runs in flight"
    if any(row.get("prompt_tokens_per_second") for row in done):
        yield "tokens/s counts the output tokens of the whole batch, after the prompt"
    if any(row.get("prompt_fits") is False for row in done):
        yield '"no room" means that the prompt does not fit in one pass'
    if {"roofline"} < {row["cost_model"] for row in done}:
        yield "roofline times are optimistic, so those devices look faster than they are"
    alike = defaultdict(list)
    for row in done:
        for note in shown_notes(row["notes"], details):
            alike[_TIME.sub("", note)].append(note)
    for said in sorted(alike.values(), key=len, reverse=True)[: None if details else _MOST_NOTES]:
        points = counted(len(said), "point")
        if len(set(said)) > 1:
            yield f"{said[0]} (the first of {points} with such a note)"
        else:
            yield said[0] if len(said) == len(done) else f"{said[0]} ({points})"


def _remarks(sweep: Sweep, details: bool) -> Iterator[tuple[str, str]]:
    if sweep.best:
        yield "best", meaning_of_best(sweep)
    yield from (("note", note) for note in notes(sweep, details))
    errors = Counter(row["error"] for row in sweep.rows if row["error"])
    for error, count in errors.most_common(_MOST_ERRORS):
        yield "failed", f"{error} ({count:,} points)" if count > 1 else error
    if len(errors) > _MOST_ERRORS:
        yield "failed", _more(len(errors) - _MOST_ERRORS, "cause")


def _more(count: int, noun: str, elsewhere: str = "") -> str:
    verb = "is" if count == 1 else "are"
    return f"{counted(count, f'more {noun}')} {verb} in {elsewhere}-o FILE.csv or --json"


def sweep_csv(sweep: Sweep) -> str:
    """The range is two columns, and a list is joined by semicolons."""
    stream = io.StringIO()
    flat = [dict(_flat(row)) for row in sweep.rows]
    csv.writer(stream).writerows(map(_cell, line) for line in (flat[0], *(row.values() for row in flat)))
    return stream.getvalue()


def _flat(row: Row) -> Iterator[tuple[str, object]]:
    for key, value in row.items():
        if key == "latency_range_ns":
            yield from zip(("latency_low_ns", "latency_high_ns"), value or (None, None), strict=True)
        else:
            yield key, "; ".join(value) if isinstance(value, list) else value


def _cell(value: object) -> object:
    """An apostrophe keeps a spreadsheet from taking a name for a formula."""
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str):
        return value
    return ("'" if value.lstrip().startswith(tuple("=+-@")) else "") + printable(value)
