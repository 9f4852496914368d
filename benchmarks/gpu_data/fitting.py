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
MOST = {"compute_share": 1.1, "memory_share": 1, "cached_gain": 2, "spill_cost": 2, "wave_rounding": 1}


def chip(sample):
    return chip_of(entry(sample.device).device, sample.dtype)


def _robust_fit(errors, start, most=np.inf):
    """Parameters stay positive, and errors count by their size rather than their square."""

    def residuals(steps):
        return np.concatenate((errors(start * np.exp(steps)), PULL * steps))

    steps = least_squares(
        residuals,
        np.zeros(len(start)),
        loss="soft_l1",
        f_scale=0.05,
        ftol=1e-4,
        bounds=(-5, np.minimum(5, np.log(most / start))),
    ).x
    return start * np.exp(steps)


def fit(sample):
    """On a seeded draw in which each part of the data has an equal say."""
    parts = sample.rows.groupby("part")
    sample = sample._replace(rows=parts.sample(ROWS // parts.ngroups, replace=True, random_state=0))
    kernel, on, measured = sample.kernel, chip(sample), sample.rows.ns.to_numpy()
    start = PRODUCT_START if isinstance(kernel, Product) else STREAM_START
    start = start | {"fixed_ns": np.quantile(measured, 0.005)}

    def errors(values):
        return np.log(kernel_ns(kernel, on, dict(zip(start, values, strict=True))) / measured)

    values = _robust_fit(
        errors, np.array(list(start.values())), np.array([MOST.get(name, np.inf) for name in start])
    )
    return {name: float(f"{value:.4g}") for name, value in zip(start, values, strict=True)}


def ratios(sample, fits):
    """Predicted over measured. If `fits` lacks the sample's device, it borrows as forerun does."""
    return (
        blended_ns(sample.kernel, chip(sample), weighted_fits(sample.device, fits))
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
        return weight * np.log((link[0] + size / link[1]) / measured_ns)

    return _robust_fit(errors, np.array([1e4, 200.0]))
