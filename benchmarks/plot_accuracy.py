"""The manual's plot of predicted against measured times. No prediction in it was fitted to its own run.

    python benchmarks/plot_accuracy.py DATA_DIR [--points FOLDER] [--output FILE]

DATA_DIR has a folder for each panel: one-gpu/, serving/ and training/ are as for the scripts of those names,
and zoo/ is as for accuracy.py.
 The fits take many minutes, so each panel's points are kept in --points. Delete a file
there to work its panel out again.
"""

import argparse
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from rows import read_rows

ROOT = Path(__file__).parents[1]
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7")  # these stay apart for colour-blind readers
_BAND = 1.25


class Panel(NamedTuple):
    folder: str
    title: str
    points: Callable[[Path], Iterable[tuple[str, float, float]]]
    """For each run: its group in the legend, and its measured and predicted time in ms."""


def one_gpu_points(folder):
    from one_gpu import left_out, predictions
    from whole_runs.fitting import fit, observe
    from whole_runs.runs import engine_of, read_runs

    timed = predictions([run for run in read_runs(folder) if run["step_ms"]], folder)
    observed = [observe(run, engine_of(run), prediction) for run, prediction in timed if prediction]
    times_ns = left_out(observed, lambda run: run["model"], fit(observed))
    for each, time_ns in zip(observed, times_ns, strict=True):
        yield each.engine, each.measured_ns / 1e6, time_ns / 1e6


def serving_points(folder):
    from served_runs.refitting import fits_of, runs_of

    runs = runs_of(read_rows(folder / "runs.csv"), folder)
    without = fits_of(runs)[2]
    for run in runs:
        if run.row["tpot_ms"]:
            tpot_ns, ttft_ns, _ = run.predicted(without[run.row["series"]])
            yield "time to first token", run.truth[1] / 1e6, ttft_ns / 1e6
            yield "time per token", run.truth[0] / 1e6, tpot_ns / 1e6


def training_points(folder):
    import fit_training
    import training

    rows = read_rows(folder / "runs.csv") + read_rows(folder / "layouts.csv")
    found = {each["id"]: each for each in training.predictions(rows, folder, fit_training.with_terms)}
    yield from points_in_training(rows, fit_training.Fit(rows, found).left_out(fit_training.family, folder))


def points_in_training(rows, found):
    for row in rows:
        group = "one server" if int(row["gpus"]) <= int(row["gpus_per_node"]) else "several servers"
        yield group, 1e3 * float(row["step_s"]), 1e3 * found[row["id"]]["step_s"]


def cpu_points(folder):
    from accuracy import onnx_rows

    for rows in onnx_rows(folder, threads=[1, 2], rounds=8, memory=False):
        for row in rows:
            group = "one thread" if row["threads"] == 1 else "two threads"
            yield group, row["true_ns"] / 1e6, row["true_ns"] * (1 + row["curves"]) / 1e6


PANELS = (
    Panel("one-gpu", "One GPU, each model left out", one_gpu_points),
    Panel("serving", "Serving, each series left out", serving_points),
    Panel("training", "Training step, each model left out", training_points),
    Panel("zoo", "Calibrated CPU, no model in the fit", cpu_points),
)


def points_of(panel, data, kept):
    path = kept / f"{panel.folder}.json"
    if not path.exists():
        points = list(panel.points(data / panel.folder))
        kept.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(points))
    return json.loads(path.read_text())


def draw(axes, title, points):
    groups = defaultdict(list)
    for group, *times_ms in points:
        groups[group].append(times_ms)
    times_ms = np.array([point[1:] for point in points])
    ends = np.array([times_ms.min() / 1.5, times_ms.max() * 1.5])
    axes.fill_between(ends, ends / _BAND, ends * _BAND, color="0.88", linewidth=0)
    axes.plot(ends, ends, color="0.35", linewidth=0.7)
    for colour, (group, own) in zip(_COLOURS, sorted(groups.items(), key=lambda g: -len(g[1])), strict=False):
        size = 6 if len(points) > 300 else 12
        axes.scatter(*np.array(own).T, s=size, color=colour, alpha=0.65, linewidths=0, label=group, zorder=2)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, aspect="equal", title=title)
    axes.set(xlabel="measured (ms)", ylabel="predicted (ms)")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, markerscale=2, loc="upper left", handletextpad=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="DATA_DIR")
    parser.add_argument("--points", type=Path, default=ROOT / "build/accuracy", metavar="FOLDER")
    parser.add_argument("--output", type=Path, default=ROOT / "docs/accuracy.png", metavar="FILE")
    arguments = parser.parse_args()
    logging.getLogger("forerun").setLevel(logging.ERROR)
    columns = 2 if len(PANELS) % 3 else 3
    rows = -(-len(PANELS) // columns)
    figure = plt.figure(figsize=(4 * columns, 4.2 * rows), layout="constrained")
    for number, panel in enumerate(PANELS, 1):
        points = points_of(panel, arguments.folder, arguments.points)
        draw(figure.add_subplot(rows, columns, number), panel.title, points)
    figure.savefig(arguments.output, dpi=110, bbox_inches="tight")


if __name__ == "__main__":
    main()
