"""A sweep as a table: for the terminal, and as CSV."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from forerun.estimate.sweep import Row, Sweep
from forerun.report.terminal import literal, printable, shortened, table
from forerun.units import format_bytes, format_count, format_time

_MOST_ROWS = 100
_MOST_ERRORS = 5
_FORMULA_STARTS = ("=", "+", "-", "@")
_LANGUAGE_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "time_to_first_token_ns": ("1st token", format_time),
    "tokens_per_second": ("tokens/s", format_count),
    "cache_bytes": ("cache", format_bytes),
}


def sweep_summary(sweep: Sweep) -> list[RenderableType]:
    rows = sweep.rows
    for key in ("best_on_device", "best"):
        if len(rows) > _MOST_ROWS:
            rows = [row for row in rows if row[key] or row["best"]] or rows
    # Rivals stand together.
    shown = sorted(rows, key=lambda row: [row[axis] for axis in sweep.task_axes])[:_MOST_ROWS]
    remarks = [*_legend(sweep), *_remarks(sweep)]
    if hidden := len(sweep.rows) - len(shown):
        remarks.append(("note", _more(hidden, "row")))
    lines = ([*map(literal, cells(sweep, row)), _verdict(row)] for row in shown)
    return [
        literal(f"{sweep.model}: {counts(sweep)}", "bold"),
        table([*headings(sweep), ""], lines, left=(0, len(headings(sweep)))),
        table((), remarks),
    ]


def counts(sweep: Sweep) -> str:
    points = len(sweep.rows)
    unfit = sum(row["fits"] is False for row in sweep.rows)
    failures = sum(row["error"] is not None for row in sweep.rows)
    parts = [f"{points:,} point{'s' * (points > 1)}"]
    parts += [f"{unfit:,} {'do' if unfit > 1 else 'does'} not fit"] * bool(unfit)
    return ", ".join(parts + [f"{failures:,} failed"] * bool(failures))


def rate_unit(sweep: Sweep) -> str:
    return "samples/s" if sweep.batch else "runs/s"


def headings(sweep: Sweep) -> list[str]:
    axes = (shortened(axis, 24) for axis in sweep.axes)
    tokens = (_LANGUAGE_COLUMNS[key][0] for key in _language_keys(sweep))
    return [*axes, "latency", rate_unit(sweep), "memory", *tokens, "costs"]


def _language_keys(sweep: Sweep) -> list[str]:
    return [key for key in _LANGUAGE_COLUMNS if key in sweep._language_keys]


def cells(sweep: Sweep, row: Row) -> list[str]:
    place = [shortened(str(row[axis]), 32) for axis in sweep.axes]
    if row["error"]:
        return place + [""] * (len(headings(sweep)) - len(place))
    rate = row["samples_per_second"]
    return [
        *place,
        "~" * row["inaccurate"] + format_time(row["latency_ns"]),
        format_count(rate) if rate else "",
        format_bytes(row["peak_bytes"]),
        *(_LANGUAGE_COLUMNS[key][1](row[key]) if row[key] else "" for key in _language_keys(sweep)),
        row["cost_model"],
    ]


def standing(row: Row) -> tuple[str, str]:
    """A few words, and their tone."""
    if row["error"]:
        return "failed", "bad"
    if not row["fits"]:
        return "does not fit", "bad"
    return ("best", "good") if row["best"] else ("best on device" * row["best_on_device"], "")


def meaning_of_best(sweep: Sweep) -> str:
    alike = f" with the same {' and '.join(sweep.task_axes)}" if sweep.task_axes else ""
    return (
        f"no point{alike} is better in one of latency, {rate_unit(sweep)} and memory, and as good in the rest"
    )


def _verdict(row: Row) -> Text:
    words, tone = standing(row)
    return literal(words, {"good": "bold green", "bad": "red", "": ""}[tone])


def _legend(sweep: Sweep) -> Iterator[tuple[str, str]]:
    if sweep.best:
        yield "best", meaning_of_best(sweep)
    if any(row["inaccurate"] for row in sweep.rows):
        yield "~", "inaccurate: see the warnings"


def caveats(sweep: Sweep) -> Iterator[str]:
    models = list(dict.fromkeys(row["cost_model"] for row in sweep.rows if not row["error"]))
    if "prompt_tokens_per_second" in sweep._language_keys:
        yield "tokens/s are those generated after the prompt, for the whole batch"
    if "roofline" in models:
        beside = ", so they flatter their devices beside the others" * (len(models) > 1)
        yield f"roofline times assume peak rates, which real kernels miss{beside}"


def _remarks(sweep: Sweep) -> Iterator[tuple[str, str]]:
    yield from (("note", caveat) for caveat in caveats(sweep))
    errors = Counter(row["error"] for row in sweep.rows if row["error"])
    for error, count in errors.most_common(_MOST_ERRORS):
        yield "failed", error + f" ({count:,} points)" * (count > 1)
    if len(errors) > _MOST_ERRORS:
        yield "failed", _more(len(errors) - _MOST_ERRORS, "cause")


def _more(count: int, noun: str) -> str:
    return f"{count:,} more {noun}{' is' if count == 1 else 's are'} in -o FILE.csv or --json"


def sweep_csv(sweep: Sweep) -> str:
    """The range is two columns, and a list is joined by semicolons."""
    stream = io.StringIO()
    flat = [dict(_flat(row)) for row in sweep.rows]
    csv.writer(stream).writerows(map(_cell, line) for line in (flat[0], *(row.values() for row in flat)))
    return stream.getvalue()


def _flat(row: Row) -> Iterator[tuple[str, Any]]:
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
    return "'" * value.lstrip().startswith(_FORMULA_STARTS) + printable(value)
