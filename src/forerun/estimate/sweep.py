"""What `forerun.sweep` answers: a row for each point, with the best trade-offs marked."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf
from typing import Any, NamedTuple

from forerun.estimate.front import best_trade_offs
from forerun.estimate.prediction import SCHEMA

PREDICTED_KEYS = (
    *("latency_ns", "latency_range_ns", "interval_ns", "fits"),
    *("ops", "flops", "matrix_flops", "parameters", "parameter_bytes"),
    *("model", "cost_model", "policy", "inaccurate", "ops_with_unknown_shapes", "unknown_ops", "warnings"),
)
_FIGURES = (*PREDICTED_KEYS[:3], "samples_per_second", "peak_bytes", "best", "best_on_device")
LANGUAGE_KEYS = ("time_to_first_token_ns", "tokens_per_second", "prompt_tokens_per_second", "cache_bytes")
_KEYS = (*_FIGURES, *LANGUAGE_KEYS, *PREDICTED_KEYS[3:], "error")
_BATCH = re.compile(r".*batch.*|n|b|bs", re.IGNORECASE)

Row = dict[str, Any]


class Point(NamedTuple):
    device: str
    dims: Mapping[str, int]
    dtype: str | None
    result: Mapping[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    model: str
    axes: list[str]
    """The columns that say which point a row is: the device, the dimensions and, if given, the type."""
    batch: str | None
    """The axis that counts samples. Without one, a run is one sample."""
    rows: list[Row]
    """Plain dictionaries with the same keys, as `pandas.DataFrame` takes them."""

    @classmethod
    def of(cls, model: str, points: Sequence[Point]) -> "Sweep":
        column = {d: f"dim {d}" if d in ("device", "dtype", *_KEYS) else d for d in points[0].dims}
        batch, rows = _batch(points), []
        has_tokens = any(LANGUAGE_KEYS[0] in point.result for point in points)
        keys = [key for key in _KEYS if has_tokens or key not in LANGUAGE_KEYS]
        for device, dims, dtype, result in _without_undefined(points):
            row: Row = {"device": device, **{column[name]: size for name, size in dims.items()}}
            row |= ({"dtype": dtype} if dtype else {}) | {key: result.get(key) for key in keys}
            row["best"] = row["best_on_device"] = False
            if row["interval_ns"]:
                row["samples_per_second"] = 1e9 * (dims[batch] if batch else 1) / row["interval_ns"]
            rows.append(row)
        sweep = cls(model, [key for key in rows[0] if key not in _KEYS], batch and column[batch], rows)
        _mark(rows, "best", sweep.task_axes)
        _mark(rows, "best_on_device", ["device", *sweep.task_axes])
        return sweep

    def __repr__(self) -> str:
        return f"<Sweep of {self.model}: {len(self.rows):,} points>"

    @property
    def task_axes(self) -> list[str]:
        """Points that differ in these do different work, so neither is a better choice than the other."""
        return [axis for axis in self.axes[1:] if axis != self.batch]

    @cached_property
    def _language_keys(self) -> list[str]:
        """Those of which some row has a figure."""
        return [key for key in LANGUAGE_KEYS if any(row.get(key) for row in self.rows)]

    @property
    def best(self) -> list[Row]:
        return [row for row in self.rows if row["best"]]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for row in self.rows for warning in row["warnings"] or ()))

    def to_html(self) -> str:
        """The plot and the rows: one page that works offline. Save it as UTF-8."""
        from forerun.report.html.sweep import sweep_report

        return sweep_report(self)

    def _repr_html_(self) -> str:
        from forerun.report.html.sweep import notebook_sweep

        return notebook_sweep(self)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "schema": SCHEMA,
            "model": self.model,
            "axes": self.axes,
            "batch": self.batch,
            "rows": self.rows,
        }


def _without_undefined(points: Sequence[Point]) -> Iterator[Point]:
    """A point fails if sizes are unknown only because it is empty: its warnings would blame the model."""
    unknown = [point.result.get("ops_with_unknown_shapes") for point in points]
    usual = [
        n for point, n in zip(points, unknown, strict=True) if n is not None and all(point.dims.values())
    ]
    most = max(usual, default=inf)
    for point, count in zip(points, unknown, strict=True):
        if count and count > most:
            empty = " and ".join(name for name, size in point.dims.items() if not size)
            yield point._replace(result={"error": f"some sizes in this model are undefined with {empty} 0"})
        else:
            yield point


def _batch(points: Sequence[Point]) -> str | None:
    """The dimension that is named like a batch, or else the one that sets the first input's first axis."""
    names, done = list(points[0].dims), [point for point in points if "error" not in point.result]
    leading = (
        name
        for name in names
        if len({point.dims[name] for point in done}) > 1
        and all(point.dims[name] == point.result["leading"] for point in done)
        and not re.search("seq|len|time|token|frame", name, re.IGNORECASE)
    )
    return next(filter(_BATCH.fullmatch, names), None) or next(leading, None)


def _mark(rows: Sequence[Row], key: str, axes: Sequence[str]) -> None:
    rivals = defaultdict(list)
    for row in rows:
        if row["fits"] and row["samples_per_second"]:
            rivals[tuple(row[axis] for axis in axes)].append(row)
    for group in rivals.values():
        costs = [(row["latency_ns"], 1 / row["samples_per_second"], row["peak_bytes"]) for row in group]
        for index in best_trade_offs(costs):
            group[index][key] = True
