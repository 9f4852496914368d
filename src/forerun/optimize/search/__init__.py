"""Searches for the placement and order of a `Program` with the lowest latency, interval or peak memory."""

from forerun.optimize.search.problem import GOALS, Budget, Goal, NoFitError, Problem, Progress, Solution
from forerun.optimize.search.solver import solve

__all__ = ["GOALS", "Budget", "Goal", "NoFitError", "Problem", "Progress", "Solution", "solve"]
