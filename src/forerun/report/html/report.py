"""The report of a prediction, a measurement, a comparison or a plan, and that of a sweep."""

from collections.abc import Sequence
from typing import Any

from forerun.collector import collector_paused
from forerun.errors import InputError
from forerun.graph.tensor import Shape
from forerun.report import language, serving, sweeps, training, wording
from forerun.report.html.columns import run_data
from forerun.report.html.cuts import cut_of
from forerun.report.html.page import render
from forerun.report.html.schedule import schedule_data
from forerun.report.terminal import printable
from forerun.results.comparison import Comparison, peak_bytes
from forerun.results.limits import doubts
from forerun.results.prediction import Prediction, layers_of, outcome_of
from forerun.results.serving import Serving
from forerun.results.stepped import SteppedPrediction, op_by_op
from forerun.results.sweep import NEGLIGIBLE, Row, Sweep, task_axes
from forerun.units import format_time

MOST_NODES = 1_000_000
_COLOURED_OP_TYPES = 8
_PLOTTED = ("latency_ns", "samples_per_second", "peak_bytes")
_SCRIPTS = (
    *("ruler.js", "runs.js", "colours.js", "bars.js", "timeline.js"),
    *("roofline.js", "layers.js", "tree.js", "inspector.js", "report.js"),
)


@collector_paused()
def report(result: Any, breaches: Sequence[str] = ()) -> str:
    runs = _runs(result)
    if (nodes := node_count(result)) > MOST_NODES:
        raise InputError(
            f"a report holds at most {MOST_NODES:,} nodes, not {nodes:,}; cut the graph with --fetch"
        )
    last = list(runs.values())[-1]
    op_types = _costliest_op_types(runs)
    stepped = result if isinstance(result, SteppedPrediction) else None
    return render(
        "report.html",
        title=f"{last.model} on {wording.target(last.devices)}",
        data={
            "runs": [run_data(label, op_by_op(run)) for label, run in runs.items()],
            "schedule": stepped and schedule_data(stepped),
            "opTypes": op_types,
            "bases": wording.BASES,
        },
        scripts=(*_SCRIPTS, *(("schedule.js", "stages.js") if stepped else ("memory.js",))),
        styles=("report.css", "training.css"),
        stepped=stepped,
        scope=" of a micro-batch" if stepped else "",
        training=training,
        breaches=breaches,
        setting=language.setting(last),
        inputs=[] if last.language_model else _inputs(last),
        shared_notes=_shared_notes(result),
        runs=runs,
        op_types=op_types,
        warnings=list(dict.fromkeys(warning for run in runs.values() for warning in run.warnings)),
        comparison=result if isinstance(result, Comparison) else None,
        plan=_plan(result) if "after" in runs else None,
        wording=wording,
        language=language,
        peak_bytes=peak_bytes,
        doubts=doubts,
        cut_of=cut_of,
        lone_nodes=_lone_nodes,
    )


def node_count(result: Any) -> int:
    return max(int(outcome_of(op_by_op(run)).listed.sum()) for run in _runs(result).values())


def _runs(result: Any) -> dict[str, Prediction]:
    """By label. The page opens on the last."""
    if isinstance(result, Prediction):
        return {"measured" if wording.is_measured(result) else "predicted": result}
    if isinstance(result, Comparison):
        return {"predicted": result.predicted, "measured": result.measured}
    return {"before": result.prediction_before, "after": result.prediction_after}


def _inputs(run: Prediction) -> list[tuple[str, str]]:
    def written(shape: Shape | None) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in shape or ())
        return "of unknown shape" if shape is None else f"[{sizes}]"

    return [(name, written(shape)) for name, shape in run.input_shapes.items()]


def _shared_notes(result: Any) -> list[str]:
    """Those of a comparison that hold for both sides, and so say what is compared."""
    if not isinstance(result, Comparison):
        return []
    return [note for note in result.measured.notes if note in result.predicted.notes]


def _lone_nodes(run: Prediction) -> dict[str, int]:
    """For each row of its layers that is one node: the position in `run.nodes`."""
    names = outcome_of(run).graph.names
    rows = {names[node]: row for row, node in layers_of(run).nodes.items()}
    return {rows[node.name]: index for index, node in enumerate(run.nodes) if node.name in rows}


def _costliest_op_types(runs: dict[str, Prediction]) -> list[str]:
    """Those that get a colour, which is the same in all runs."""
    shares = sorted(
        (-share.time_ns / run.latency_ns, share.name) for run in runs.values() for share in run.op_types
    )
    return list(dict.fromkeys(name for _, name in shares))[:_COLOURED_OP_TYPES]


def _plan(plan: Any) -> dict[str, Any]:
    """The terminal's lines, less the notes that the verdict has."""
    from forerun.report.plans import plan_lines

    lines = [(label, str(text)) for label, text in plan_lines(plan)]
    return {
        "goal": plan.goal,
        "lines": [line for line in lines if line[1] not in plan.prediction_after.notes],
    }


def sweep_report(sweep: Sweep, breaches: Sequence[str] = ()) -> str:
    columns, tasks = sweeps.columns(sweep), task_axes(sweep)
    if any(row["latency_range_ns"] for row in sweep.rows):
        columns.insert(len(sweep.axes) + 1, sweeps.Column("likely range", _likely_range, "latency_range_ns"))
    points = [
        {
            "at": [printable(str(row[axis])) for axis in sweep.axes],
            "cells": [printable(column.cell(row)) for column in columns],
            "values": [row[column.key] for column in columns],
            "doubts": {key: mark for key in _PLOTTED if (mark := sweeps.doubt(key, row))},
            "error": printable(row["error"] or ""),
        }
        | {key: row[key] for key in (*_PLOTTED, "fits", "best")}
        for row in sweeps.rivals_together(sweep, sweep.rows)
    ]
    axes = [
        {
            "name": printable(axis),
            "isSize": axis not in ("device", "dtype"),
            "isBatch": axis == sweep.batch_axis,
            "isTask": axis in tasks,
        }
        for axis in sweep.axes
    ]
    return render(
        "sweep.html",
        title=f"Sweep of {sweep.model}",
        data={"axes": axes, "points": points, "unit": sweeps.rate_unit(sweep), "negligible": NEGLIGIBLE},
        scripts=("axes.js", "choosing.js", "labels.js", "sweep.js"),
        styles=("sweep.css",),
        breaches=breaches,
        sweep=sweep,
        columns=columns,
        tasks=tasks,
        words=sweeps,
    )


def _likely_range(row: Row) -> str:
    return " to ".join(map(format_time, row["latency_range_ns"] or ()))


def serving_report(result: Serving, breaches: Sequence[str] = ()) -> str:
    tokens_each = result.output_tokens_per_second / result.requests_per_second
    own = {
        "rate": result.offered_rate or result.requests_per_second,
        "output_tokens_per_second": result.output_tokens_per_second,
        "ttft_p99_ns": result.ttft_ns["p99"],
        "tpot_p99_ns": result.tpot_ns.get("p99", 0),
    }
    if result.offered_rate and not result.overloaded:  # as on the curve, without the time to drain
        own["output_tokens_per_second"] = result.offered_rate * tokens_each
    return render(
        "serving.html",
        title=serving.title(result),
        data={"curve": result.curve, "own": own, "overTime": result.over_time},
        scripts=("serving.js",),
        styles=("serving.css",),
        breaches=list(dict.fromkeys([*result.misses, *breaches])),
        result=result,
        mean_tokens=result._mean_tokens,
        concurrency=result._concurrency,
        words=serving,
    )
