"""From timed probes to a curve for each kernel class."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import nnls

from forerun.graph.op import Op
from forerun.runtimes.calibration.calibrator import SEGMENT, Kernel, Timings
from forerun.runtimes.calibration.curves import CONSTANT
from forerun.runtimes.calibration.file import Curve, CurveSet

_Floats = NDArray[np.float64]

_ROUNDS = 8
# Misses are weighed against a probe's time plus this, since the shortest probes matter least to a model
# and profilers read them worst.
_FLOOR_NS = 10_000
_OUTLIER = 0.1  # a relative miss past this pulls no harder
_SMOOTHNESS = 0.05  # doubling a rate at a knee must save a miss of this size
_STRETCHES = 8
_MAD_TO_DEVIATION = 1.4826


def fit(timings: Timings, kernels: Callable[[Op], Sequence[Kernel] | None]) -> CurveSet:
    classes: dict[str, list[tuple[Mapping[str, float], float]]] = defaultdict(list)
    for op, time_ns in zip(timings.ops, typical_ns(timings.time_ns).tolist(), strict=True):
        if len(parts := kernels(op) or ()) == 1:
            classes[parts[0].name].append((parts[0].terms, time_ns))
    return CurveSet(
        curves={name: fit_curve(*zip(*classes[name], strict=True)) for name in sorted(classes)},
        noise=round(min(noise(timings.time_ns), 10), 4),
        cached_weights=[(size, round(share, 3)) for size, share in timings.cached_weights],
    )


def _stretches(time_ns: _Floats) -> _Floats:
    """By [pass, stretch]: the time of runs of neighbouring probes, each about as long as a model's run."""
    parts = np.array_split(time_ns, min(_STRETCHES, time_ns.shape[1]), axis=1)
    return np.stack([part.sum(axis=1) for part in parts], axis=1)


def typical_ns(time_ns: _Floats) -> _Floats:
    """Each probe's median, which slow spells leave alone unless they take up half the passes.

    A whole run always meets a few interruptions that no single median shows, so the medians are scaled to
    add up to the median of longer stretches.
    """
    medians: _Floats = np.median(time_ns, axis=0)
    return medians * float(np.median(_stretches(time_ns), axis=0).sum() / medians.sum())


def noise(time_ns: _Floats) -> float:
    stretches = _stretches(time_ns)
    return float(np.median(np.abs(np.log(stretches / np.median(stretches, axis=0))))) * _MAD_TO_DEVIATION


def fit_curve(probes: Sequence[Mapping[str, float]], times_ns: Sequence[float]) -> Curve:
    """Non-negative least squares on relative misses, weighted again each round to disarm outliers."""
    seen = {_family(term) for terms in probes for term, amount in terms.items() if amount}
    names = [CONSTANT, *dict.fromkeys(term for terms in probes for term in terms if _family(term) in seen)]
    amounts = np.array([[1, *(terms.get(name, 0) for name in names[1:])] for terms in probes], np.float64)
    measured = np.maximum(times_ns, 1.0)
    # Weighing by the fitted time, not the measured one, keeps noise from biasing the curve downwards.
    fitted, trust, rates = measured, np.ones(len(probes)), None
    for _ in range(_ROUNDS):
        weights = trust / (fitted + _FLOOR_NS)
        rows = np.vstack((amounts * weights[:, None], _smoothing(names, amounts, measured, rates)))
        scale = np.maximum(np.linalg.norm(rows, axis=0), 1e-300)
        target = np.pad(measured * weights, (0, len(rows) - len(probes)))
        rates = nnls(rows / scale, target, maxiter=100 * len(names))[0] / scale
        fitted = (fitted + amounts @ rates) / 2
        misses = (amounts @ rates - measured) / (fitted + _FLOOR_NS)
        trust = np.sqrt(_OUTLIER / np.maximum(np.abs(misses), _OUTLIER))
    assert rates is not None
    freedom = max(len(probes) - int(np.count_nonzero(rates)), 1) / len(probes)
    error = np.sqrt(np.mean(np.minimum(misses**2, 1)) / freedom)
    ns_per = {name: float(f"{rate:.4g}") for name, rate in zip(names, rates, strict=True)}
    return Curve(ns_per=ns_per, error=round(float(error), 3), probes=len(probes))


def _family(term: str) -> str:
    return term.partition(SEGMENT)[0]


def _smoothing(names: Sequence[str], amounts: _Floats, measured: _Floats, rates: _Floats | None) -> _Floats:
    """A row for each knee, which asks gently for the same rate on both sides."""
    rows = []
    for family in dict.fromkeys(_family(name) for name in names if SEGMENT in name):
        columns = [column for column, name in enumerate(names) if _family(name) == family]
        explained = measured if rates is None else amounts[:, columns] @ rates[columns] + 0.05 * measured
        usual_rate = explained.sum() / amounts[:, columns].sum()
        for lower, upper in pairwise(columns):
            row = np.zeros(len(names))
            row[[lower, upper]] = _SMOOTHNESS / usual_rate, -_SMOOTHNESS / usual_rate
            rows.append(row)
    return np.reshape(rows, (-1, len(names)))
