"""The page of a sweep: its trade-offs as a plot, and its rows."""

from forerun.estimate.sweep import Sweep
from forerun.report import sweeps
from forerun.report.html.page import framed, render
from forerun.report.terminal import printable

_MOST_WARNINGS = 20


def notebook_sweep(sweep: Sweep) -> str:
    return framed(sweep_report(sweep))


def sweep_report(sweep: Sweep) -> str:
    points = [
        {
            "device": printable(row["device"]),
            "task": printable(", ".join(f"{axis} {row[axis]}" for axis in sweep.task_axes)),
            "batch": row[sweep.batch] if sweep.batch else None,
            "cells": [*map(printable, sweeps.cells(sweep, row))],
            "standing": sweeps.standing(row),
            "error": printable(row["error"] or ""),
        }
        | {key: row[key] for key in ("latency_ns", "samples_per_second", "peak_bytes", "fits", "best")}
        for row in sweep.rows
    ]
    return render(
        "sweep.html",
        title=f"Sweep of {sweep.model}",
        data={"points": points, "batch": sweep.batch, "unit": sweeps.rate_unit(sweep)},
        scripts=("sweep.js",),
        styles=("sweep.css",),
        sweep=sweep,
        words=sweeps,
        warnings=sweep.warnings[:_MOST_WARNINGS],
    )
