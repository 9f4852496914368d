"""From a workload and a goal to a plan: the user's optimizers, then the search, then the simulator's word."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forerun.costs.model import CostModel
from forerun.estimate.analytical import AnalyticalCostEstimator
from forerun.estimate.cost_models import cost_model
from forerun.estimate.prediction import Prediction
from forerun.graph.graph import Graph
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster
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
_LEAST_SHARE = 0.2  # of the time limit, which the search has however long the reading took
_WORTH_SUGGESTING = 0.99


@dataclass(frozen=True)
class Planned:
    """What `Workload.planned` holds for a plan in memory."""

    cluster: Cluster
    model: CostModel

    def costs(self, workload: Workload, cluster: Cluster) -> CostModel:
        return self.model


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
    driver = Driver(cluster, setting.given, AnalyticalCostEstimator(cluster, costs=model), goal)
    if deadline is not None and time_limit is not None:
        scoring_s = time.time() - started  # the result will take as long
        deadline = max(deadline - scoring_s, time.time() + _LEAST_SHARE * time_limit)
    driver.run(optimizers, deadline and (time.time() + deadline) / 2)
    start, unordered = driver.best, driver.after

    # An order that is as good as a policy is better to hand over, as anything can follow it.
    in_order = AnalyticalCostEstimator(cluster, costs=model, policy="in-order")
    frame = replace(start, policy="in-order", keeps_order=True)
    driver.score_with(in_order, frame, keep_ties=unordered.policy != "in-order")
    driver.run([search], deadline, rounds=1, strict=True)
    proved = search.solution
    if goal != "memory":
        _refit(driver, search, deadline)

    after, changed = driver.after, driver.after is not unordered
    graph = driver.best.graph if changed else _as_simulated(start, after, model)
    own = own_nodes(graph)
    placement = {graph.names[node]: graph.device_names[graph.device_index[node]] for node in own}
    workload = driver.best if changed else start.with_graph(start.graph.with_devices(placement))
    # A bound that the result beats was for another problem: a scope that the start lies outside, say.
    holds = proved is not None and proved.lower_bound <= figure(after, goal)
    return Plan(
        goal,
        driver.before,
        after,
        lower_bound=proved.lower_bound if proved and holds else 0,
        scope=proved.scope if proved and holds else "",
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


def _refit(driver: Driver, search: Search, deadline: float | None) -> None:
    """The runtime's overhead depends on the plan, so while that overflows, leave room and search again."""
    for _ in range(_MOST_REFITS):
        tried = driver.last_scored
        if not tried or tried.fits or driver.interrupted:
            break
        withheld = dict(search.withheld)
        for name, device in tried.devices.items():
            overhead = max(device.overhead_bytes.values(), default=0)
            # The next plan puts less on an overfull device, which then has less overhead too.
            scale = min((device.capacity_bytes or 0) / max(device.peak_bytes + overhead, 1), 1)
            more = withheld.get(name, 0) + shortfalls(tried).get(name, 0)
            withheld[name] = more if name in withheld or not overhead else round(overhead * scale)
        search.withheld = withheld
        try:
            driver.run([search], deadline and max(deadline, time.time() + 0.5), rounds=1, strict=True)
        except NoFitError:
            break
    if not driver.after.fits and not driver.interrupted:
        lacking = shortfalls(driver.last_scored or driver.after) or shortfalls(driver.after)
        parts = (f"{name} is short of {format_bytes(size)}" for name, size in lacking.items())
        raise NoFitError(f"no plan was found that fits with the runtime's overhead: {'; '.join(parts)}")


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
    if goal == "memory" and format_of(workload) == "onnx":
        notes.append(
            "compared with ONNX Runtime's own order, on the graph that it runs"
            if after._outcome.origins
            else "compared with the file's order, on the graph as written; a runtime's own may do better"
        )
    return notes
