"""What `forerun.sweep` answers: a row for each point, with the best trade-offs marked."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from forerun.graph.mesh import AXES
from forerun.results.displayable import Displayable
from forerun.results.prediction import SCHEMA

# Far less than a prediction's own error, so a lead this small is no reason to choose a point.
NEGLIGIBLE = 0.02


def best_trade_offs(costs: Sequence[Sequence[float]]) -> list[int]:
    """A Pareto front of points whose every cost is better lower, thinned so that it does not fill up.

    A point is left out if one that is kept is better in something and worse in nothing, or is clearly better
    in something and at most negligibly worse in the rest. Of two such, the lower first cost stays.
    """
    points = np.array(costs, np.float64)
    front, kept = np.empty_like(points), list[int]()
    for index in sorted(range(len(costs)), key=lambda index: tuple(costs[index])):
        point, others = points[index], front[: len(kept)]
        if not any(
            ((others <= point * slack).all(axis=1) & (others * slack < point).any(axis=1)).any()
            for slack in (1, 1 + NEGLIGIBLE)
        ):
            front[len(kept)] = point
            kept.append(index)
    return sorted(kept)


PREDICTED_KEYS = (
    *("latency_ns", "latency_range_ns", "interval_ns", "fits"),
    *("ops", "flops", "matrix_flops", "parameters", "parameter_bytes"),
    *("model", "cost_model", "policy", "inaccurate", "ops_with_unknown_shapes", "unknown_ops"),
    *("warnings", "notes"),
)
ENGINE_KEYS = ("engine", "tf32")
LANGUAGE_KEYS = (
    *("mode", "engine", "dtype", "time_to_first_token_ns", "prompt_fits"),
    *("tokens_per_second", "prompt_tokens_per_second", "cache_bytes"),
)
_FIGURES = (*PREDICTED_KEYS[:3], "samples_per_second", "peak_bytes", "best", "best_on_device")
_KEYS = (*_FIGURES, *LANGUAGE_KEYS, *PREDICTED_KEYS[3:], "fit_fault", "error", "tf32")
_BATCH = re.compile(r".*batch.*|n|b|bs", re.IGNORECASE)

Row = dict[str, Any]


@dataclass(frozen=True, eq=False, repr=False)
class Sweep(Displayable):
    """What `sweep` answers. A row has these columns:

    - `device`, each dimension, `dtype`, any of `tp`, `pp`, `dp` and `ep`, and `threads` if there are several
      say which point it is. A dimension that is named like another column is `dim NAME`.
    - `latency_ns`, `interval_ns`, `fits`, `flops`, `engine`, `tf32`, `warnings`, `notes` and the like are
      those of `Prediction`. In CSV, the range is `latency_low_ns` and `latency_high_ns`.
    - `samples_per_second` is the batch over `interval_ns`, and `peak_bytes` is the largest peak of any
      device.
    - An `hf:` model adds `mode`, `time_to_first_token_ns`, `prompt_fits`, `tokens_per_second`,
      `prompt_tokens_per_second` and `cache_bytes`.
    - `best` and `best_on_device` say whether the point is a best trade-off, among all devices or on its own.
    - `fit_fault` says why the point is not known to fit, and `error` why it failed.

    Points that fit compete if they share their type and all dimensions but the batch. A point is best unless
    another is better in latency, throughput or memory, and as good in the rest. A lead of under 2% does not
    save a point that is clearly worse in something else. In CSV, text that a spreadsheet would take for a
    formula has an apostrophe in front.
    """

    model: str
    axes: list[str]
    """The columns that say which point a row is: device, dimensions, and any threads, layout or type."""
    batch_axis: str | None
    """The dimension named "batch", or else the first axis of the first input. Without one, a run is one
    sample.
    """
    warnings: list[str]
    """Those of all rows, each once."""
    rows: list[Row]
    """Plain dictionaries with the same keys, as `pandas.DataFrame` takes them."""

    def __repr__(self) -> str:
        return f"<Sweep of {self.model}: {len(self.rows):,} points>"

    @property
    def best(self) -> list[Row]:
        return [row for row in self.rows if row["best"]]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema": SCHEMA, **vars(self)}


def sweep_of(model: str, places: Iterable[tuple[Row, Any]], results: Mapping[int, Row]) -> Sweep:
    """`places` has the columns of each point's site, and its variant."""
    points: list[Any] = [(site, *variant, results[point]) for point, (site, variant) in enumerate(places)]
    site, dims, dtype, layout, _ = points[0]
    taken = ("device", "threads", *layout, *_KEYS)
    column = {name: f"dim {name}" if name in taken else name for name in dims}
    axes = [*site, *layout, *column.values(), *(["dtype"] if dtype else [])]
    is_language_model = any("mode" in result for result in results.values())
    keys = [key for key in _KEYS if key not in axes and (is_language_model or key not in LANGUAGE_KEYS)]
    keys += [] if is_language_model else ["engine"]
    done = [(dims, result["leading"]) for _, dims, _, _, result in points if "error" not in result]
    batch, rows = _batch(list(dims), done), []
    for site, dims, dtype, layout, result in points:
        row: Row = dict(zip(axes, (*site.values(), *layout.values(), *dims.values(), dtype), strict=False))
        row |= {key: result.get(key) for key in keys} | {"best": False, "best_on_device": False}
        if row["interval_ns"] and not is_language_model:
            row["samples_per_second"] = 1e9 * (dims[batch] if batch else 1) / row["interval_ns"]
        rows.append(row)
    warnings = dict.fromkeys(warning for row in rows for warning in row["warnings"] or ())
    sweep = Sweep(model, axes, batch and column[batch], list(warnings), rows)
    _mark(rows, "best", task_axes(sweep))
    _mark(rows, "best_on_device", ["device", *task_axes(sweep)])
    return sweep


def task_axes(sweep: Sweep) -> list[str]:
    """Points that differ in these do different work, so neither is a better choice than the other."""
    layout = AXES if "mode" in sweep.rows[0] else ()  # for other models, these are names of dimensions
    return [axis for axis in sweep.axes if axis not in ("device", "threads", *layout, sweep.batch_axis)]


def fit_faults(sweep: Sweep) -> Iterator[str]:
    """One sentence, if any point is not known to fit."""
    if rows := [row for row in sweep.rows if row["error"] or row["fit_fault"]]:
        place = ", ".join(f"{axis} {rows[0][axis]}" for axis in sweep.axes)
        cause = rows[0]["error"] or rows[0]["fit_fault"]
        yield f"{len(rows):,} of {len(sweep.rows):,} points fail; at {place}, {cause}"


def _batch(names: list[str], done: list[tuple[dict[str, int], int]]) -> str | None:
    """The dimension that is named like a batch, or else the one that sets the first input's first axis."""
    leading = (
        name
        for name in names
        if len({dims[name] for dims, _ in done}) > 1
        and all(dims[name] == first for dims, first in done)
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
