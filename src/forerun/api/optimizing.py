"""`forerun.optimize` and `forerun.run`."""

from collections.abc import Callable, Sequence
from numbers import Integral
from os import PathLike
from typing import Unpack

from forerun.api.predicting import load_for
from forerun.checks import checked
from forerun.errors import InputError
from forerun.estimate.options import PredictOptions, refuse_layout, split_options
from forerun.hardware.targets import Target
from forerun.optimizers.driver import optimizers_named
from forerun.optimizers.interface import GraphOptimizer, goal_named
from forerun.optimizers.searching import LayerSearch, Search
from forerun.plans.making import TimeLimit, make_plan, settled
from forerun.plans.plan import Plan
from forerun.plans.running import PlanRun, run_plan
from forerun.results.limits import fit_fault, require_fit
from forerun.runtimes.child import DEFAULT_TIMEOUT_S
from forerun.runtimes.inputs import Given, read_inputs
from forerun.search import Progress


@checked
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
    must_fit: bool = False,
    on_progress: Callable[[Progress], object] | None = None,
    **options: Unpack[PredictOptions],
) -> Plan:
    """Find the placement and order with the lowest latency, the highest throughput or the lowest peak memory.

    The search ends after `time_limit` seconds or `iterations` moves, on Ctrl-C, or at a proof; with neither
    limit it has five seconds. `optimizers` rewrite the graph first. The rest is as for `predict`, whose
    answer is the plan's `before`.
    """
    chosen, allowance = goal_named(goal), TimeLimit(time_limit)
    for name, count in (("seed", seed), ("iterations", 0 if iterations is None else iterations)):
        if not isinstance(count, Integral) or not 0 <= count < 2**63:
            raise InputError(
                f"{name} must be a whole number that is not negative and within int64, not {count}"
            )
    if not contiguous and chosen != "throughput":
        raise InputError(f"--unrestricted is for --goal throughput, and changes nothing for {chosen}")
    first = optimizers_named(optimizers)
    workload, cluster, pricing = load_for(model, on, *split_options(options))
    refuse_layout(workload, "optimize places whole layers; to compare parallel layouts, use `forerun sweep`")
    if first and workload.is_architecture:
        raise InputError("--optimizer is not for hf: models, since transformers runs its own code")
    workload, pricing = settled(chosen, workload, cluster, pricing)
    kind = LayerSearch if workload.is_architecture else Search
    search = kind(chosen, pricing.pricing(workload, cluster), contiguous, seed, iterations, on_progress)
    plan = make_plan(model, workload, cluster, pricing, first, search, allowance)
    require_fit([fit_fault(plan.prediction_after)] if must_fit else ())
    return plan


@checked
def run(
    plan: str | PathLike[str],
    *,
    steps: int | None = None,
    inputs: Given = None,
    timeout: float | None = DEFAULT_TIMEOUT_S,
    on_progress: Callable[[str], object] | None = None,
) -> PlanRun:
    """Carry out a saved plan on this machine, check its outputs against the original's, and measure it."""
    return run_plan(plan, read_inputs(inputs), steps, timeout, on_progress or (lambda stage: None))
