"""Summing up timings, of which a few are always far too slow."""

from collections.abc import Sequence

import numpy as np

_MAD_TO_SIGMA = 1.4826  # for normally distributed samples
_HUBER_SIGMAS = 1.5
_MOST_ROUNDS = 10
# On an idle machine, runs of one model scatter by about 2% and drift by about as much.
_MOST_SCATTER, _MOST_DRIFT, _FEWEST_TO_JUDGE = 0.10, 0.10, 4
# Stalls, as multiples of the usual time, matter once they are frequent enough to stretch the range.
_STALL, _LONE_STALL, _MOST_STALLED = 3, 10, 0.05


def spread(samples: Sequence[float]) -> float:
    """A standard deviation that outliers do not move: the scaled median absolute deviation."""
    values = np.asarray(samples, np.float64)
    return float(_MAD_TO_SIGMA * np.median(np.abs(values - np.median(values))))


def robust_mean(samples: Sequence[float]) -> float:
    """Huber's estimate: a sample more than 1.5 spreads from the mean counts as if it were just that far."""
    values = np.asarray(samples, np.float64)
    mean, reach = float(np.median(values)), _HUBER_SIGMAS * spread(samples)
    for _ in range(_MOST_ROUNDS if reach else 0):
        above, below = values > mean + reach, values < mean - reach
        near = values[~(above | below)]
        moved = float((near.sum() + reach * (above.sum() - below.sum())) / len(near)) if len(near) else mean
        if moved == mean:
            break
        mean = moved
    return mean


def noise(samples: Sequence[float], *, compare_halves: bool = True) -> str | None:
    """Why samples, in the order in which they were taken, cannot be trusted; None if they can."""
    if len(samples) < _FEWEST_TO_JUDGE:
        return None
    if (scatter := spread(samples) / robust_mean(samples)) > _MOST_SCATTER:
        return f"runs differed by ±{scatter:.0%}"
    early, late = robust_mean(samples[: len(samples) // 2]), robust_mean(samples[len(samples) // 2 :])
    if compare_halves and abs(drift := late / early - 1) > _MOST_DRIFT:
        return f"later runs took {abs(drift):.0%} {'longer' if drift > 0 else 'less'} than earlier ones"
    usual = robust_mean(samples)
    stalls = [sample / usual for sample in samples if sample > _STALL * usual]
    if len(stalls) >= _MOST_STALLED * len(samples) and (len(stalls) > 1 or stalls[0] > _LONE_STALL):
        return f"{len(stalls)} of {len(samples)} runs stalled, for up to {max(stalls):.0f} times as long"
    return None
