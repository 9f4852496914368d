"""From a workload and a goal to a plan: the user's optimizers, then the search, then the simulator's word."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from forerun.collector import collector_paused
from forerun.errors import some_of
from forerun.estimate.estimator import estimate, for_cluster
from forerun.estimate.options import Options, PlannedWorkload
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster
from forerun.hardware.local import LOCAL
from forerun.optimizers.driver import Driver, deadline_after
from forerun.optimizers.interface import GraphOptimizer, figure, shortfalls
from forerun.optimizers.projection import devices_of, own_nodes, projected
from forerun.optimizers.searching import Search, order_taken
from forerun.plans.device_map import device_map
from forerun.plans.plan import Plan, Suggestion
from forerun.results.prediction import Prediction, outcome_of
from forerun.runtimes.shapes import with_real_shapes
from forerun.schedule.simulate import policy_named
from forerun.search import Goal, NoFitError
from forerun.units import format_bytes

_MOST_REFITS = 3
_LEAST_SHARE = 0.3  # of the time limit, which the search has however long the reading took
_LEAST_S = 0.2
_NO_OTHER = "the search found no plan that fits, so this is the unchanged model"
_ONLY_IN_LINE = "; it tried only contiguous stages, and --unrestricted tries other splits too"
_OWN_DEVICES = "the plan's own devices (optimise its model to move nodes)"
_FEW = 8
_NEARLY_FULL = 0.95
_WORTH_SUGGESTING = 0.99


def settled(goal: Goal, workload: Workload, cluster: Cluster, options: Options) -> tuple[Workload, Options]:
    """An order is worth something only against the runtime's own, so memory is planned on its graph."""
    workload = for_cluster(workload, cluster)
    if not options.static_shapes:
        workload = with_real_shapes(workload)
    is_local = all(device.like == LOCAL for device in cluster.devices)
    if (
        (goal, workload.format, options.costs) == ("memory", "onnx", "auto")
        and is_local
        and not options.of_plan
    ):
        options = replace(options, runtime_graph=True)
    return workload, replace(options, chosen=options.pricing(workload, cluster))


class TimeLimit:
    """Shares out a time limit, which runs from when this is made."""

    def __init__(self, time_limit: float | None) -> None:
        self._limit_s, self._deadline = time_limit or 0, deadline_after(time_limit)

    def keep_back(self, seconds: float) -> None:
        if self._deadline is not None:
            self._deadline -= seconds

    def due(self, share: float = 1) -> float | None:
        """The deadline for a step that may have this share of the time that is left."""
        if self._deadline is None:
            return None
        return time.time() + share * max(self._deadline - time.time(), _LEAST_SHARE * self._limit_s, _LEAST_S)


def make_plan(
    source: object,
    given: Workload,
    cluster: Cluster,
    options: Options,
    optimizers: Sequence[GraphOptimizer],
    search: Search,
    allowance: TimeLimit,
) -> Plan:
    goal, started = search.goal, time.time()
    with collector_paused():
        driver = Driver(cluster, given, search.estimator(cluster, options.policy), goal)
        figure(driver.before, "memory")  # part of any scoring, as it says what fits
    allowance.keep_back(time.time() - started)  # scoring the result will take as long

    driver.run(optimizers, allowance.due(0.5))
    start, unordered = driver.best, driver.after

    # An order that is as good as a policy is better to hand over, as anything can follow it.
    frame = replace(start, policy="in-order", keeps_order=search.reorders)
    driver.score_with(search.estimator(cluster, "in-order"), frame, keep_ties=unordered.policy != "in-order")

    @collector_paused()
    def search_once() -> None:
        driver.run([search], allowance.due(), rounds=1, strict=True, start=start)

    remarks = []
    try:
        search_once()
    except NoFitError:
        if not driver.after.fits:
            raise
        remarks = [_NO_OTHER + (_ONLY_IN_LINE if goal == "throughput" and search.contiguous else "")]
    proved = search.solution
    if goal != "memory":
        _refit(driver, search, search_once)

    after, changed = driver.after, driver.after is not unordered
    graph, outcome = driver.best.graph, outcome_of(after)
    if not changed:
        graph = projected(start.graph, outcome, outcome.timeline.run.placement, order_taken(outcome.timeline))
    # To Grappler, inputs and weights are ops with a device and a turn like any other.
    placement = devices_of(graph, None if outcome.model.conventions else own_nodes(graph))
    workload = PlannedWorkload.of(
        driver.best if changed else start.with_graph(start.graph.with_devices(placement)),
        policy=policy_named(after.policy),
        cluster=cluster,
        options=options,
        arrange=None,
    )
    # A start that lies outside the search's scope may beat its bound. Without a scope, that bound is void.
    if proved and proved.lower_bound > figure(after, goal) and not proved.scope:
        proved = None
    # A plan that is optimised again pins every node, so only its order can change.
    kept = _OWN_DEVICES if isinstance(given, PlannedWorkload) else ""
    return Plan(
        goal,
        driver.before,
        after,
        lower_bound=min(proved.lower_bound, figure(after, goal)) if proved else 0,
        scope=", and ".join(filter(None, (proved.scope, kept))) if proved else "",
        method=search.solution.method if search.solution and changed else "start",
        interrupted=driver.interrupted,
        attempts=tuple(driver.attempts),
        suggestions=_suggestions(workload, after) if goal == "memory" else (),
        notes=[*remarks, *_notes(workload, after, goal)],
        placement=placement,
        order=list(placement),
        workload=workload,
        _source=source,
        _given=given,
        _searched=start,
    )


def _refit(driver: Driver, search: Search, again: Callable[[], None]) -> None:
    """How a runtime reuses buffers depends on the order. If that overflows, leave room and try again."""
    for _ in range(_MOST_REFITS):
        tried = driver.last_scored
        if not tried or tried.fits or driver.interrupted:
            break
        search.withheld = Counter(search.withheld) + Counter(shortfalls(tried))
        try:
            again()
        except NoFitError:
            break
    if not driver.after.fits and not driver.interrupted:
        lacking = shortfalls(driver.last_scored or driver.after) or shortfalls(driver.after)
        parts = (f"{name} is short of {format_bytes(size)}" for name, size in lacking.items())
        raise NoFitError(f"no plan was found that fits with the runtime's overhead: {'; '.join(parts)}")


def _suggestions(workload: PlannedWorkload, after: Prediction) -> list[Suggestion]:
    if not outcome_of(after).is_runtimes_own or workload.format != "onnx":
        return []
    pricing = workload.options.pricing(workload, workload.cluster)._replace(recycling=False)
    lower = estimate(workload, workload.cluster, Options(chosen=pricing, runtime_graph=True))
    saves = _live_bytes(lower) < _WORTH_SUGGESTING * _live_bytes(after)
    return [Suggestion("enable_mem_reuse=False", figure(lower, "memory"))] if saves else []


def _live_bytes(prediction: Prediction) -> int:
    fullest = max(prediction.devices.values(), key=lambda device: device.peak_bytes)
    return fullest.peak_bytes - fullest.persistent_bytes


def _notes(workload: PlannedWorkload, after: Prediction, goal: Goal) -> list[str]:
    said, model_format = list(workload.notes if goal == "memory" else after.notes), workload.format
    if len(after.devices) == 1 and (goal != "memory" or model_format == "hf"):
        said.append("there is one device, so there is nothing to place; name more with --on, as in 2xlocal")
    handovers = sum(link.transfers for link in after.links.values())
    if goal == "latency" and handovers > _FEW and model_format == "onnx":
        said.append(
            f"{handovers:,} tensors move between devices, and the overhead of calling each stage is not "
            "predicted"
        )
    # A search fills a device for any gain, and leaves no room for what the prediction misses.
    crowded = [
        name
        for name, each in after.devices.items()
        if each.capacity_bytes
        and each.peak_bytes + each.beside_peak_bytes > _NEARLY_FULL * each.capacity_bytes
    ]
    if goal != "memory" and crowded:
        said.append(
            f"little memory is left on {some_of(crowded, 4)}; to keep more free, set `reserved` in a "
            "cluster file"
        )
    if goal == "memory" and model_format == "onnx":
        said.append(
            "the saving is measured against ONNX Runtime's own order, on the graph that it runs"
            if outcome_of(after).is_runtimes_own
            else "the saving is measured against the order in the file; a runtime's own order may do better"
        )
    if model_format == "torch" and workload.keeps_order:
        said.append(
            "PyTorch runs a program in the order written, so put its nodes in the plan's order to get this "
            "result"
        )
    if model_format == "torch" and handovers:
        said.append("one thread is assumed to launch the ops of all devices, without waiting for any of them")
    if model_format == "hf":
        devices, tied = device_map(workload.graph, workload.cluster)
        if len({device == "cpu" for device in devices.values()}) > 1:
            said.append(
                "the plan computes on the CPU, but transformers only stores weights there when device_map "
                'says "cpu"'
            )
        said += [
            f"transformers keeps tied weights together, so device_map has {reader} beside {owner}; "
            "the figures are for a copy of that weight on each device"
            for reader, owner in tied.items()
        ]
    return said
