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

    Reading and pricing count against the time limit, but the search always gets 30% of it. Compiling on the
    first use and writing the plan come on top. With `iterations` and no time limit, the result depends only
    on the problem, the `seed` and whether the `exact` extra is installed. `on_progress` gets a record of
    `value` (None while nothing fits), `lower_bound` and `fraction`. `policy` sets how the start runs, since a
    plan brings its own order. `optimizers` get up to half the time, and a device that they give a node is a
    pin.

    Pins, groups and memory limits hold. When nothing fits, the error says which device is short and by how
    much, except that the memory goal returns its best plan. "nothing fits" is proved, whereas after "found no
    plan that fits" a longer search may find one. If only the start fits, it is the plan.

    A plan has no stage or device that gains less than it costs. Predictions leave out the call of a stage, so
    the choice between plans counts it as 50 us, kept between 0.1% and 1% of the figure. `after` can therefore
    stay a little above a bound that more stages would meet.

    For an ONNX model on "local", the memory goal works on the graph that ONNX Runtime runs, with its order
    and its reuse of buffers. On other devices, or with the roofline, it compares with the file's order. In a
    `.pt2` program, an op that writes in place stays behind those that read before it. In an `hf:` model only
    whole layers move: for latency they stay on one device if they fit, and for memory each device is filled
    to the same share.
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
    """Carry out a saved plan on this machine, check its outputs against the original's, and measure it.

    The stages and the original run in turn in a child process, with a thread for each device, and always on
    this machine's CPU. Outputs are compared on three sets of inputs. They match if no element differs by more
    than 1e-4 of the output's largest value, or 1e-2 in 16-bit types, 1e-9 in float64 and nothing in integers.
    An output that differs between two runs of the original is not checked.

    For each device with a memory limit, a fresh process runs that device's stages alone. The growth of its
    resident memory, with the inputs and the device's `reserved` bytes, is held against the limit. That needs
    Linux, the model's real weights and a device that is not a GPU, and TensorFlow's one session cannot tell
    several devices apart.
    """
    return run_plan(plan, read_inputs(inputs), steps, timeout, on_progress or (lambda stage: None))
