"""From a workload and a goal to a plan: the user's optimizers, then the search, then the simulator's word."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from forerun.collector import collector_paused
from forerun.costs.model import CostModel
from forerun.errors import InputError
from forerun.estimate.analytical import AnalyticalCostEstimator
from forerun.estimate.cost_models import cost_model
from forerun.estimate.prediction import Prediction
from forerun.graph.graph import Graph
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.local import LOCAL
from forerun.optimizers.bodies import format_of
from forerun.optimizers.driver import Driver
from forerun.optimizers.goals import figure, shortfalls
from forerun.optimizers.interface import GraphOptimizer
from forerun.optimizers.plans.plan import Plan, Setting, Suggestion
from forerun.optimizers.projection import own_nodes, projected
from forerun.optimizers.runtime_graph import OnRuntimeGraph
from forerun.optimizers.search import Goal, NoFitError
from forerun.optimizers.searching import Search, order_taken
from forerun.units import format_bytes

_MOST_REFITS = 3
_LEAST_SHARE = 0.3  # of the time limit, which the search has however long the reading took
_LEAST_S = 0.2
_FEW = 8
_WORTH_SUGGESTING = 0.99


@dataclass(frozen=True)
class Planned:
    """What `Workload.planned` holds for a plan in memory."""

    cluster: Cluster
    model: CostModel

    def costs(self, workload: Workload, cluster: Cluster) -> CostModel:
        return self.model

    def applied_to(self, workload: Workload) -> Workload:
        raise InputError("a plan in memory is for one size; save it, and load its folder at another")


def costs_for(setting: Setting, goal: Goal) -> CostModel:
    """An order is worth something only against the runtime's own, so memory is planned on its graph."""
    workload, cluster = setting.given, setting.cluster
    model = cost_model(setting.costs, workload, cluster)
    here = all(device.like == LOCAL for device in cluster.devices)
    if goal == "memory" and setting.costs == "auto" and here and format_of(workload) == "onnx":
        return OnRuntimeGraph(model)
    return model


def make_plan(
    setting: Setting,
    goal: Goal,
    model: CostModel,
    optimizers: Sequence[GraphOptimizer],
    search: Search,
    deadline: float | None,
    time_limit: float | None,
) -> Plan:
    cluster, started = setting.cluster, time.time()
    as_given = AnalyticalCostEstimator(cluster, costs=model)
    with collector_paused():
        driver = Driver(cluster, setting.given, as_given, goal)
        search.priced = as_given._priced
        figure(driver.before, "memory")  # part of any scoring, as it says what fits
    scoring_s = time.time() - started  # the result will take as long

    def due(share: float = 1) -> float | None:
        """The deadline for a step that may have this share of the time that is left."""
        if deadline is None or time_limit is None:
            return None
        left_s = max(deadline - scoring_s - time.time(), _LEAST_SHARE * time_limit, _LEAST_S)
        return time.time() + share * left_s

    driver.run(optimizers, due(0.5))
    start, unordered = driver.best, driver.after

    # An order that is as good as a policy is better to hand over, as anything can follow it.
    in_order = AnalyticalCostEstimator(cluster, costs=model, policy="in-order")
    frame = replace(start, policy="in-order", keeps_order=True)
    driver.score_with(in_order, frame, keep_ties=unordered.policy != "in-order")

    @collector_paused()
    def search_once() -> None:
        driver.run([search], due(), rounds=1, strict=True, start=start)

    search_once()
    proved = search.solution
    if goal != "memory":
        _refit(driver, search, search_once, cluster.devices, model)

    after, changed = driver.after, driver.after is not unordered
    graph = driver.best.graph if changed else _as_simulated(start, after, model)
    # To Grappler, inputs and weights are ops with a device and a turn like any other.
    own = range(len(graph)) if model.conventions else own_nodes(graph)
    placement = {graph.names[node]: graph.device_names[graph.device_index[node]] for node in own}
    workload = driver.best if changed else start.with_graph(start.graph.with_devices(placement))
    # A bound that the result beats was for another problem: a scope that the start lies outside, say.
    holds = proved is not None and proved.lower_bound <= figure(after, goal)
    return Plan(
        goal,
        driver.before,
        after,
        lower_bound=proved.lower_bound if proved and holds else 0,
        scope=_scope(proved.scope, setting) if proved and holds else "",
        method=search.solution.method if search.solution and changed else "start",
        interrupted=driver.interrupted,
        attempts=tuple(driver.attempts),
        suggestions=_suggestions(workload, after, cluster, model) if goal == "memory" else (),
        notes=_notes(workload, after, goal),
        placement=placement,
        order=list(placement),
        workload=replace(workload, planned=Planned(cluster, model)),
        _setting=setting,
        _searched=start,
    )


def _scope(of_search: str, setting: Setting) -> str:
    """A plan that is optimised again pins every node, so only its order can change."""
    kept = "the plan's own devices (optimise its model to move nodes)" if setting.given.planned else ""
    return ", and ".join(filter(None, (of_search, kept)))


def _refit(
    driver: Driver, search: Search, again: Callable[[], None], devices: Sequence[Device], model: CostModel
) -> None:
    """The runtime's overhead depends on the plan, so while that overflows, leave room and search again."""
    for _ in range(_MOST_REFITS):
        tried = driver.last_scored
        if not tried or tried.fits or driver.interrupted:
            break
        if search.withheld:
            lacking = shortfalls(tried)
            search.withheld = {name: size + lacking.get(name, 0) for name, size in search.withheld.items()}
        else:
            search.withheld = {device.name: _overhead_when_full(device, tried, model) for device in devices}
        try:
            again()
        except NoFitError:
            break
    if not driver.after.fits and not driver.interrupted:
        lacking = shortfalls(driver.last_scored or driver.after) or shortfalls(driver.after)
        parts = (f"{name} is short of {format_bytes(size)}" for name, size in lacking.items())
        raise NoFitError(f"no plan was found that fits with the runtime's overhead: {'; '.join(parts)}")


def _overhead_when_full(device: Device, tried: Prediction, model: CostModel) -> int:
    """If weights and live tensors are in the same proportion on it as in the plan that was tried."""
    room = max((device.memory or 0) - device.reserved, 0)
    results = tried.devices.values()
    share = sum(each.persistent_bytes for each in results) / max(sum(each.peak_bytes for each in results), 1)

    def needed(peak: int) -> int:
        weights = round(share * peak)
        return peak + max(model.overheads(device, weights, peak - weights).values(), default=0)

    return room - bisect_right(range(1, room + 1), room, key=needed)


def _as_simulated(workload: Workload, prediction: Prediction, model: CostModel) -> Graph:
    outcome = prediction._outcome
    timeline = outcome.timeline
    placer = model.placer(timeline.program.cluster)
    order = order_taken(timeline)
    return projected(workload.graph, timeline.program, outcome.origins, placer, timeline.run.placement, order)


def _suggestions(
    workload: Workload, after: Prediction, cluster: Cluster, model: CostModel
) -> list[Suggestion]:
    if not after._outcome.origins or format_of(workload) != "onnx":
        return []
    estimator = AnalyticalCostEstimator(cluster, costs=OnRuntimeGraph(model, recycling=False))
    estimator.initialize(workload)
    lower = estimator.predict_costs(workload.graph)
    saves = _live_bytes(lower) < _WORTH_SUGGESTING * _live_bytes(after)
    return [Suggestion("enable_mem_reuse=False", figure(lower, "memory"))] if saves else []


def _live_bytes(prediction: Prediction) -> int:
    fullest = max(prediction.devices.values(), key=lambda device: device.peak_bytes)
    return fullest.peak_bytes - fullest.persistent_bytes


def _notes(workload: Workload, after: Prediction, goal: Goal) -> list[str]:
    notes = list(workload.notes if goal == "memory" else after.notes)
    if goal != "memory" and len(after.devices) == 1:
        notes.append("there is one device, so there is nothing to place; name more with --on, as in 2xlocal")
    handovers = sum(link.transfers for link in after.links.values())
    if goal == "latency" and handovers > _FEW and format_of(workload) == "onnx":
        notes.append(
            f"{handovers:,} tensors change device; the cost of a call for each stage is not predicted"
        )
    if goal == "memory" and format_of(workload) == "onnx":
        notes.append(
            "compared with ONNX Runtime's own order, on the graph that it runs"
            if after._outcome.origins
            else "compared with the file's order, on the graph as written; a runtime's own may do better"
        )
    return notes
