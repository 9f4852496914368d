"""Which of many points are worth choosing between."""

from collections.abc import Sequence

import numpy as np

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
