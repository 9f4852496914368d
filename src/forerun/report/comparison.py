"""A prediction beside a measurement, on one screen."""

from collections.abc import Sequence

from rich.console import RenderableType
from rich.table import Table

from forerun.report.terminal import literal, shortened, table
from forerun.report.wording import error, note_lines, target
from forerun.results.comparison import Comparison, Miss, peak_bytes
from forerun.results.prediction import Prediction
from forerun.units import format_bytes, format_time

_TOP, _TOP_IN_DETAIL = 5, 20


def comparison_summary(comparison: Comparison, details: bool = False) -> list[RenderableType]:
    predicted, measured = comparison.predicted, comparison.measured
    rows = [("latency", _latency(predicted), _latency(measured), f"{comparison.error:+.1%}")]
    if measured.memory_measured:
        expected, found = peak_bytes(predicted), peak_bytes(measured)
        rows.append(("memory", format_bytes(expected), format_bytes(found), error(expected, found)))
    return [
        literal(f"{measured.model} on {target(measured.devices)}", "bold"),
        table(("", f"predicted ({predicted.cost_model})", "measured", "error"), rows),
        _misses("op", comparison.op_types, details),
        _misses("layer", comparison.layers, details),
        table((), note_lines([*predicted.notes, *measured.notes], details)),
    ]


def _latency(result: Prediction) -> str:
    ends = result.latency_range_ns
    return format_time(result.latency_ns) + (f" ({' to '.join(map(format_time, ends))})" if ends else "")


def _misses(title: str, misses: Sequence[Miss], details: bool) -> Table:
    top = _TOP_IN_DETAIL if details else _TOP
    rows = [
        [
            shortened(miss.name),
            str(miss.nodes),
            format_time(miss.predicted_ns),
            format_time(miss.measured_ns),
            ("+" if miss.miss_ns > 0 else "") + format_time(miss.miss_ns),
            error(miss.predicted_ns, miss.measured_ns),
        ]
        for miss in misses[:top]
    ]
    if more := len(misses[top:]):
        rows.append([f"and {more:,} more"])
    return table((title, "nodes", "predicted", "measured", "difference", "error"), rows)
