"""Fitting one kernel class on one device, and predicting from fits."""

import numpy as np
from scipy.optimize import least_squares
from sklearn.ensemble import GradientBoostingRegressor

from forerun.costs.gpu import corrections
from forerun.costs.gpu.corrections import DEPTH
from forerun.costs.gpu.formulas import PRODUCT_START, STREAM_START, Product, kernel_ns
from forerun.costs.gpu.kernels import NARROW
from forerun.costs.gpu.relatives import blended_ns, chip_of, weighted_fits
from forerun.hardware.catalogue import entry

ROWS = 2400
# A parameter that the rows say little about stays near its starting value.
PULL = 0.1
# What makes physical sense. Beyond it, parameters cancel in the data and go astray outside it.
BOUNDS = {
    "compute_share": (0.1, 1.1),
    "memory_share": (0.7, 1),  # every GPU here streams at over 70% of its bandwidth
    "cached_gain": (0.001, 2),
    "spill_cost": (0.001, 2),
    "wave_rounding": (0.001, 1),
}


def chip(sample):
    return chip_of(entry(sample.device).device, sample.dtype)


def _robust_fit(errors, start):
    """Parameters, by name, that stay positive and in bounds; errors count by size, not by their square."""
    origin = np.array(list(start.values()))
    least, most = np.array([BOUNDS.get(name, (value / 150, value * 150)) for name, value in start.items()]).T

    def named(steps):
        return dict(zip(start, (origin * np.exp(steps)).tolist(), strict=True))

    def residuals(steps):
        return np.concatenate((errors(named(steps)), PULL * steps))

    bounds = np.log(least / origin), np.log(most / origin)
    return named(
        least_squares(
            residuals, np.zeros(len(start)), loss="soft_l1", f_scale=0.05, ftol=1e-4, bounds=bounds
        ).x
    )


def fit(sample):
    """On a seeded draw in which each part of the data has an equal say."""
    parts = sample.rows.groupby("part")
    sample = sample._replace(rows=parts.sample(ROWS // parts.ngroups, replace=True, random_state=0))
    kernel, on, measured = sample.kernel, chip(sample), sample.rows.ns.to_numpy()
    start = PRODUCT_START if isinstance(kernel, Product) else STREAM_START
    start = start | {"fixed_ns": np.quantile(measured, 0.005)}

    fitted = _robust_fit(lambda values: np.log(kernel_ns(kernel, on, values) / measured), start)
    return {name: float(f"{value:.4g}") for name, value in fitted.items()}


def ratios(sample, fits):
    """Predicted over measured. If `fits` lacks the sample's device, it borrows as forerun does."""
    return (
        blended_ns(sample.kernel, chip(sample), weighted_fits(sample.device, fits, sample.dtype))
        / sample.rows.ns.to_numpy()
    )


def fit_forest(sample, fitted):
    """Trees on what `fitted` gets wrong, laid out as `corrections.factor` reads them."""
    misses = -np.log(ratios(sample, {sample.device: fitted}))
    boosted = GradientBoostingRegressor(
        n_estimators=80,
        max_depth=DEPTH,
        learning_rate=0.2,
        min_samples_leaf=40,
        max_features=0.4,
        init="zero",
        random_state=0,
    ).fit(corrections.features(sample.kernel, chip(sample).cores), misses)
    forest = {"feature": [], "threshold": [], "leaf": []}
    for (estimator,) in boosted.estimators_:
        tree, nodes = estimator.tree_, [0]
        for index in range(2**DEPTH - 1):  # a leaf that comes early stands for both its children
            node = nodes[index]
            nodes += [
                node if child[node] < 0 else child[node]
                for child in (tree.children_left, tree.children_right)
            ]
        inner, leaves = nodes[: 2**DEPTH - 1], nodes[2**DEPTH - 1 :]
        forest["feature"].append(np.maximum(tree.feature[inner], 0))
        forest["threshold"].append([float(f"{value:.5g}") for value in tree.threshold[inner]])
        forest["leaf"].append((boosted.learning_rate * tree.value[leaves, 0, 0]).round(4))
    return {key: np.array(rows) for key, rows in forest.items()}


def own_ratios(scored, known):
    """Predicted over measured on a device whose other rows are `known`."""
    fitted = fit(known)
    found = ratios(scored, {known.device: fitted})
    if known.kernel_class == NARROW:
        found *= corrections.factor(fit_forest(known, fitted), scored.kernel, chip(known).cores)
    return found


def left_out_ratios(sample, parts):
    """Each of `parts` in turn is predicted from the rest."""
    held = [sample.rows.part == part for part in parts]
    return np.concatenate([own_ratios(sample.where(rows), sample.where(~rows)) for rows in held])


def without(fits, device):
    return {name: fitted for name, fitted in fits.items() if name != device}


def fit_link(size, measured_ns):
    """Latency in ns and bytes per ns. Long sends count for more, as they do in a run."""
    weight = np.sqrt(measured_ns / measured_ns.mean())

    def errors(link):
        return weight * np.log((link["latency_ns"] + size / link["rate"]) / measured_ns)

    return _robust_fit(errors, {"latency_ns": 1e4, "rate": 200.0}).values()
