"""The figures with each series left out of the fit, and the constants that all series give."""

import sys

import numpy as np
from rows import read_rows

from forerun.serve.answer import ranges_of
from served_runs import scoring
from served_runs.fitting import PRIORS, Linearised, Run

_HELD = 87.5  # the percentage of runs that a range is made to hold
_PERCENTILES = (50, 90, 99)


def runs_of(rows, folder):
    runs = []
    for row in rows:
        try:
            runs.append(Run(row, folder))
        except Exception as error:
            print(f"{row['id']}: {error}", file=sys.stderr)
    return runs


def _spreads(linear, predicted):
    """A first token's spread is what it has beyond that of steps."""
    errors = np.abs(np.log(predicted / linear.truth))
    has_tables = np.array([run.deployment.table.is_measured for run in linear.runs])
    steps, borrowed = (np.nanpercentile(errors[own][:, ::2], _HELD) for own in (has_tables, ~has_tables))
    first = max(np.nanpercentile(errors[:, 1], _HELD) - steps, 0)
    return {
        "spread.steps": steps,
        "spread.steps, borrowed": max(steps, borrowed),
        "spread.first token": first,
    }


def fits_of(runs):
    """The linear model, the constants that all series give, and by series the constants without it."""
    linear, everything = Linearised(runs, PRIORS), np.ones(len(runs), bool)
    linear.move_to(linear.fit(everything))
    without = {series: linear.fit(linear.series != series) for series in dict.fromkeys(linear.series)}
    return linear, linear.fit(everything), without


def refit(runs, rows, peers, folder):
    linear, constants, without = fits_of(runs)
    predicted = np.array([run.predicted(without[run.row["series"]]) for run in runs])
    spreads, found = _spreads(linear, predicted), {row["id"]: scoring.figures(row) for row in rows}
    for run, means in zip(runs, predicted, strict=True):
        deployment = run.under(without[run.row["series"]] | spreads)
        ranges = ranges_of(deployment, run.load, deployment.serve(run.load))
        found[run.row["id"]] = scoring.figures(run.row, means, ranges)
    scoring.report("Each series left out", rows, list(found.values()), peers)
    borrowing = [run.row for run in runs if not run.deployment.table.is_measured]
    scoring.report("Of those, GPUs without kernel tables", borrowing, [found[row["id"]] for row in borrowing])
    for run in runs:
        if run.row["load"] == "trace":
            _report_trace(run, without[run.row["series"]], folder)
    return constants | spreads


def _report_trace(run, constants, folder):
    served, requests = run.under(constants).serve(run.load), read_rows(folder / run.row["trace"])
    first, whole, tokens = (
        np.array([float(each[key]) for each in requests]) for key in ("ttft_ms", "e2e_ms", "output_tokens")
    )
    later = (whole - first)[tokens > 1] / (tokens[tokens > 1] - 1)
    print(f"\n{run.row['trace']}, errors at percentiles {_PERCENTILES}")
    for name, ours_ns, truth_ms in (
        ("first token", served.ttft_ns, first),
        ("per token", served.tpot_ns, later),
    ):
        errors = np.percentile(ours_ns, _PERCENTILES) / 1e6 / np.percentile(truth_ms, _PERCENTILES) - 1
        print(f"  {name:12}", *(f"{error:+6.1%}" for error in errors))
