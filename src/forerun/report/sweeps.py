"""A sweep as a table: for the terminal, and as CSV."""

import csv
import io
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from forerun.estimate.sweep import Row, Sweep
from forerun.report.terminal import literal, printable, shortened, table
from forerun.units import format_bytes, format_count, format_time

_MOST_ROWS = 100
_MOST_ERRORS = 5
_FORMULA_STARTS = ("=", "+", "-", "@")


def sweep_summary(sweep: Sweep) -> list[RenderableType]:
    rows = sweep.rows
    for key in ("best_on_device", "best"):
        if len(rows) > _MOST_ROWS:
            rows = [row for row in rows if row[key] or row["best"]] or rows
    # Rivals stand together.
    shown = sorted(rows, key=lambda row: [row[axis] for axis in sweep.task_axes])[:_MOST_ROWS]
    remarks = [*_legend(sweep), *_remarks(sweep)]
    if hidden := len(sweep.rows) - len(shown):
        remarks.append(("note", f"{hidden:,} more rows are in -o FILE.csv or --json"))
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
    return [*(shortened(axis, 24) for axis in sweep.axes), "latency", rate_unit(sweep), "memory", "costs"]


def cells(sweep: Sweep, row: Row) -> list[str]:
    place = [shortened(str(row[axis]), 32) for axis in sweep.axes]
    if row["error"]:
        return [*place, "", "", "", ""]
    rate = row["samples_per_second"]
    return [
        *place,
        "~" * row["inaccurate"] + format_time(row["latency_ns"]),
        format_count(rate) if rate else "",
        format_bytes(row["peak_bytes"]),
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
    if "roofline" in models:
        beside = ", so they flatter their devices beside the others" * (len(models) > 1)
        yield f"roofline times assume peak rates, which real kernels miss{beside}"


def _remarks(sweep: Sweep) -> Iterator[tuple[str, str]]:
    yield from (("note", caveat) for caveat in caveats(sweep))
    errors = Counter(row["error"] for row in sweep.rows if row["error"])
    for error, count in errors.most_common(_MOST_ERRORS):
        yield "failed", error + f" ({count:,} points)" * (count > 1)
    if len(errors) > _MOST_ERRORS:
        yield "failed", f"{len(errors) - _MOST_ERRORS:,} more causes are in -o FILE.csv or --json"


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
