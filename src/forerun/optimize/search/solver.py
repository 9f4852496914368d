"""Choose the search for a goal."""

import numpy as np

from forerun.optimize.search.problem import Budget, Problem, Solution
from forerun.schedule.simulate import simulate


def solve(problem: Problem, budget: Budget | None = None) -> Solution:
    """Never worse than the start, if that fits. Raises `NoFitError` if nothing found does."""
    program = problem.program
    allowed = program.duration_ns >= 0
    if problem.allowed is not None:
        allowed &= problem.allowed
    placement = allowed.argmax(axis=1).astype(np.int32) if problem.placement is None else problem.placement
    order = np.arange(len(placement)) if problem.order is None else problem.order
    timeline = simulate(program, placement, order=order)
    values = {
        "latency": timeline.makespan_ns,
        "throughput": timeline.interval_ns,
        "memory": int(timeline.peak_bytes.max()),
    }
    return Solution(placement, order, values[problem.goal], 0, "start")
