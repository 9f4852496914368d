"""`forerun.optimize` and `forerun.run`."""

from collections.abc import Callable, Sequence
from numbers import Integral
from os import PathLike
from pathlib import Path
from typing import Unpack

from forerun.api.loading import LoadOptions, load, read_once
from forerun.costs.model import CostModel
from forerun.errors import InputError
from forerun.hardware.targets import Target, load_cluster
from forerun.optimizers.driver import deadline_after
from forerun.optimizers.goals import goal_named
from forerun.optimizers.interface import GraphOptimizer
from forerun.optimizers.named import optimizers_named
from forerun.optimizers.plans.making import costs_for, make_plan
from forerun.optimizers.plans.plan import Plan, Setting
from forerun.optimizers.plans.running import PlanRun, run_plan
from forerun.optimizers.search import Progress
from forerun.optimizers.searching import Search
from forerun.runtimes.child import DEFAULT_TIMEOUT_S
from forerun.runtimes.inputs import Given, read_inputs
from forerun.runtimes.shapes import with_real_shapes


def optimize(
    model: object,
    on: Target | None = None,
    *,
    goal: str = "latency",
    time_limit: float | None = None,
    seed: int = 0,
    iterations: int | None = None,
    contiguous: bool = True,
    optimizers: Sequence[GraphOptimizer | str] = (),
    costs: str | CostModel = "auto",
    threads: int | None = None,
    tf32: bool = False,
    static_shapes: bool = True,
    on_progress: Callable[[Progress], object] | None = None,
    **options: Unpack[LoadOptions],
) -> Plan:
    """Find the placement and order with the lowest latency, the highest throughput or the lowest peak memory.

    The search ends after `time_limit` seconds or `iterations` moves, on Ctrl-C, or at a proof; with neither
    limit it has five seconds. `optimizers` rewrite the graph first. The rest is as for `predict`.
    """
    chosen, deadline = goal_named(goal), deadline_after(time_limit)
    for name, count in (("seed", seed), ("iterations", 0 if iterations is None else iterations)):
        if not isinstance(count, Integral) or not 0 <= count < 2**63:
            raise InputError(
                f"{name} must be a whole number that is not negative and within int64, not {count}"
            )
    first = optimizers_named(optimizers)
    cluster = None if on is None else load_cluster(on, threads=threads)
    opened, options = read_once(model, costs, options)
    workload = load(opened, **options)
    if not static_shapes:
        workload = with_real_shapes(workload)
    if cluster is None and (planned := workload.planned):
        cluster = planned.cluster
    cluster = cluster or load_cluster(threads=threads)
    setting = Setting(model, workload, cluster.with_tf32() if tf32 else cluster, costs)
    prices = costs_for(setting, chosen)
    search = Search(
        chosen, costs=prices, contiguous=contiguous, seed=seed, iterations=iterations, on_progress=on_progress
    )
    return make_plan(setting, chosen, prices, first, search, deadline, time_limit)


def run(
    plan: str | PathLike[str],
    *,
    steps: int | None = None,
    inputs: Given = None,
    timeout_s: float | None = DEFAULT_TIMEOUT_S,
    on_progress: Callable[[str], object] | None = None,
) -> PlanRun:
    """Carry out a saved plan on this machine, check its outputs against the original's, and measure it."""
    return run_plan(Path(plan), read_inputs(inputs), steps, timeout_s, on_progress or (lambda stage: None))
