"""Fits the constants of training runs, for `training.py --fit` and `training.py --leave-out`.

Each row is simulated once. Its time is that of a chain of nodes, each of which starts as the one before ends,
and each node's time is a product of constants. That holds while the chain stays the same, so `--fit` is run
until the constants no longer move.
"""

import json
import math
import re
import zlib
from collections import Counter
from importlib.resources import files
from pathlib import Path

import numpy as np
import training
from scipy.optimize import least_squares

from forerun.hardware.constants import training_constants
from forerun.results.prediction import outcome_of

HELD = 0.9
# Without evidence, a factor is 1. These hosts' times are assumed, since no run waits for them.
PRIORS = {"contention": 0.3, "step_ns": 1e7, "host_ns.eager": 2e4, "host_ns.compiled": 1e4}
PRIORS |= {"host_ns.megatron": 5e4, "host_ns.megatron-lm": 5e4, "host_ns.collective": 1e5, "pass_ns": 3e5}
PULL = 0.02
MOST_EXTRAPOLATED = 0.03
"""A row whose time moves by more than this under other constants is simulated again with them."""


def chain(outcome, of_given):
    """The run's time, by the constants that each part is multiplied by."""
    timeline, model, times = outcome.timeline, outcome.model, Counter()
    starts, device = timeline.start_ns.tolist(), timeline.program.cluster.devices[0]
    ending = {end: step for step, end in enumerate(timeline.end_ns.tolist()) if end > starts[step]}
    now, ops = timeline.makespan_ns, Counter()
    while now in ending:
        step, nodes = ending[now], timeline.program.nodes
        ops[outcome.graph.op_index[nodes[step]] if step < len(nodes) else None] += now - starts[step]
        now = starts[step]
    hosts = outcome.prices.host_ns[:, 0] * np.bincount(
        outcome.graph.op_index, minlength=len(outcome.graph.ops)
    )
    for index in np.flatnonzero(hosts):
        times[(model.host_constant(outcome.graph.ops[index]),)] += now * hosts[index] / hosts.sum()
    for index, time_ns in ops.items():
        op = None if index is None else outcome.graph.ops[index]
        for factors, share in (of_given(op) or {model.factors_of(op, device): 1}).items():
            times[factors] += share * time_ns
    return times


def terms(prediction):
    if not (within := getattr(prediction, "micro_batch", None)):
        return {"terms": chain(outcome_of(prediction), lambda op: None)}
    passes = chain(outcome_of(within), lambda op: None)
    passes = {factors: time_ns / passes.total() for factors, time_ns in passes.items()}

    def of_given(op):
        if op and op.type == "host":
            return {("step_ns" if op.work.time_ns == outcome_of(within).model.step_ns else "pass_ns",): 1}
        return {"forward": passes, "backward": passes}.get(op.type) if op else {(): 1}

    live_gib = prediction.training.memory.activation_bytes / training.GIB
    return {"terms": chain(outcome_of(prediction), of_given), "live_gib": live_gib}


def with_terms(row, folder):
    prediction = training.predict(row, folder)
    return training.figures(row, prediction) | terms(prediction)


def with_own_constants(row, folder):
    training_constants().update(row["constants"])
    return training.plain(row, folder)


def family(row):
    """A model with fewer layers, or at another length, is the same model."""
    return re.sub(r"-[sl]\d+$", "", row["model"])


def is_set_aside(row):
    """A third of the models, which no choice of design was made on."""
    return not zlib.crc32(family(row).encode()) % 3


class Fit:
    def __init__(self, rows, found):
        self.rows, self.found = [row for row in rows if row["step_s"] and found[row["id"]]["step_s"]], found
        self.shipped = {
            name: value for name, value in training_constants().items() if name not in ("spread", "slack")
        }
        kinds = sorted({factors for row in self.rows for factors in found[row["id"]]["terms"]})
        self._powers = np.array([[name in factors for name in self.shipped] for factors in kinds], float)
        self._times = np.array([[found[row["id"]]["terms"][k] / 1e9 for k in kinds] for row in self.rows])
        self._measured = np.array([float(row["step_s"]) for row in self.rows])
        self._start = np.log(list(self.shipped.values()))
        self._priors = np.log([PRIORS.get(name, 1) for name in self.shipped])

    def times(self, logarithms):
        return self._times @ np.exp(self._powers @ (logarithms - self._start))

    def weights(self, used):
        """Sources count alike, but for those of very few rows."""
        counts = Counter(row["source"] for row, is_used in zip(self.rows, used, strict=True) if is_used)
        return used / np.array([max(counts[row["source"]], 5) for row in self.rows])

    def constants(self, used):
        roots = np.sqrt(self.weights(used))

        def residuals(logarithms):
            errors = np.log(self.times(logarithms) / self._measured)
            softened = errors / (1 + (errors / 0.1) ** 2) ** 0.25
            return np.concatenate((roots * softened, 2 * PULL * (logarithms - self._priors)))

        return least_squares(residuals, self._start).x

    def left_out(self, group, folder=None):
        """Each row's figures, from constants that were fitted without its group."""
        groups, found, again = np.array([group(row) for row in self.rows]), dict(self.found), []
        for name in dict.fromkeys(groups):
            times = self.times(logarithms := self.constants(groups != name))
            constants = dict(zip(self.shipped, np.exp(logarithms).tolist(), strict=True))
            for index in np.flatnonzero(groups == name):
                own = found[self.rows[index]["id"]]
                scale = float(times[index]) / own["step_s"]
                found[own["id"]] = own | {key: own[key] * scale for key in ("step_s", "low", "high")}
                if folder and abs(scale - 1) > MOST_EXTRAPOLATED:
                    again.append(self.rows[index] | {"constants": constants})
        return found | {each["id"]: each for each in training.predictions(again, folder, with_own_constants)}

    def spread(self, found):
        """The half-width, as a logarithm, that holds nine in ten of these errors."""
        errors = np.abs(np.log([found[row["id"]]["step_s"] for row in self.rows] / self._measured))
        return float(
            np.quantile(errors, HELD, weights=self.weights(np.ones(len(errors), bool)), method="inverted_cdf")
        )


def slack(rows, found):
    """What the allocator reserves beyond the peak, as a share of the tensors that come and go."""
    rows = [row for row in rows if row["reserved_gib"] and found[row["id"]]["step_s"]]
    live = np.array([found[row["id"]]["live_gib"] for row in rows])
    beyond = np.array([float(row["reserved_gib"]) - float(row["peak_gib"]) for row in rows])
    return live @ beyond / (live @ live)


def main(rows, folder, *, writes, as_json, found=None):
    found = found or {each["id"]: each for each in training.predictions(rows, folder, with_terms)}
    fit = Fit(rows, found)
    by_model = fit.left_out(family, None if writes else folder)
    if writes:
        fitted = dict(zip(fit.shipped, np.exp(fit.constants(np.ones(len(fit.rows), bool))), strict=True))
        moved = max(abs(math.log(value / fit.shipped[name])) for name, value in fitted.items())
        fitted = {
            name: float(f"{value:.4g}")
            for name, value in (
                fitted | {"spread": fit.spread(by_model), "slack": slack(rows, found)}
            ).items()
        }
        Path(files("forerun.hardware") / "training_runs.json").write_text(
            json.dumps(fitted, indent=1, sort_keys=True) + "\n"
        )
        print(f"the constants moved by up to {moved:.1%}")
        return 0
    if as_json:
        for each in by_model.values():
            print(json.dumps({key: value for key, value in each.items() if key != "terms"}))
        return 0
    aside = fit.left_out(is_set_aside, folder)
    training.report("A third of the models, set aside", list(filter(is_set_aside, rows)), aside, folder)
    met = training.report("Each model left out", rows, by_model, folder)
    training.report("Each source left out", rows, fit.left_out(lambda row: row["source"], folder), folder)
    return int(not met)
