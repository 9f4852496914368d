"""Run optimizers in turn, score what they propose, and keep only gains."""

import logging
import math
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from threading import Thread
from typing import Literal

from forerun.checks import checked
from forerun.errors import InputError, some_of, suggest
from forerun.estimate.estimator import AnalyticalCostEstimator, CostEstimator
from forerun.graph.engine import Pass
from forerun.graph.graph import CONTROL, Graph
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster
from forerun.hardware.placer import Placer
from forerun.hardware.targets import Target, load_cluster
from forerun.optimizers.interface import GraphOptimizer, figure, goal_named
from forerun.optimizers.projection import devices_of
from forerun.optimizers.searching import Search
from forerun.optimizers.stubs import Stubbed
from forerun.passes.cleanups import merge_duplicates, prune, remove_identities
from forerun.passes.driver import run_passes
from forerun.results.prediction import Prediction
from forerun.search import GOALS, Goal


@dataclass
class _CleanUp(GraphOptimizer):
    """A pass that takes nodes out."""

    rewrite: Pass
    name: str = ""

    def optimize(self, cluster: Cluster, workload: Workload) -> Graph | None:
        graph = run_passes(workload, [self.rewrite]).graph
        return graph if len(graph) < len(workload.graph) else None


_CLEAN_UPS = {"prune": prune, "identity": remove_identities, "cse": merge_duplicates}


def optimizer_named(optimizer: GraphOptimizer | str) -> GraphOptimizer:
    """Other packages add names in the entry-point group "forerun.optimizers"."""
    if isinstance(optimizer, GraphOptimizer):
        return optimizer
    if not isinstance(optimizer, str):
        raise InputError(f"expected a name or an instance of GraphOptimizer, not {optimizer!r}")
    name = optimizer.strip().lower()
    if name in (*_CLEAN_UPS, *GOALS):
        return _CleanUp(_CLEAN_UPS[name], name) if name in _CLEAN_UPS else Search(goal_named(name))
    plugins = {plugin.name.lower(): plugin for plugin in entry_points(group="forerun.optimizers")}
    if name not in plugins:
        raise InputError(f'unknown optimizer "{optimizer}"{suggest(name, [*_CLEAN_UPS, *GOALS, *plugins])}')
    try:
        made = plugins[name].load()()
    except Exception as error:
        raise InputError(f'optimizer "{optimizer}" cannot be loaded: {error}') from error
    if not isinstance(made, GraphOptimizer):
        raise InputError(f'"{plugins[name].value}" is not a GraphOptimizer')
    return made


def optimizers_named(listed: Sequence[GraphOptimizer | str]) -> list[GraphOptimizer]:
    return [optimizer_named(each) for each in ([listed] if isinstance(listed, str) else listed)]


Verdict = Literal["kept", "no gain", "nothing to change", "failed", "out of time"]

_WAKE_S = 0.02


@dataclass(frozen=True)
class Attempt:
    """One call of one optimizer."""

    optimizer: str
    verdict: Verdict
    score: int | None = None
    """The goal's figure, if it proposed a graph that can be used."""
    reason: str = ""


@dataclass(frozen=True, eq=False)
class Optimized:
    workload: Workload
    """With the best graph."""
    before: Prediction
    after: Prediction
    attempts: Sequence[Attempt]
    interrupted: bool


@checked
def run_optimizers(
    optimizers: Sequence[GraphOptimizer | str],
    cluster: Target,
    workload: Workload,
    estimator: CostEstimator | None = None,
    *,
    goal: str = "latency",
    rounds: int = 2,
    time_limit: float | None = None,
    strict: bool = False,
) -> Optimized:
    """Let each optimizer propose a graph, score it with `estimator`, and keep only the gains.

    An optimizer is a `GraphOptimizer` or one of these names. Fed and fetched names survive all of them.

    - `prune` drops what no fetch needs.
    - `identity` removes `Identity`, unless it orders nodes, moves data, or reads a variable or a branch.
    - `cse` merges equal ops on equal inputs, but never random or stateful ones, ops without a rule, or
      different weights.
    - `latency`, `throughput` and `memory` are the searches. Score them with `policy="in-order"`, so that
      their order counts.

    The list runs up to `rounds` times, until nobody proposes anything. A graph that fits is best, then the
    goal's figure decides, then fewer nodes, and then fewer devices. The score is infinite for a graph that is
    invalid or, unless the goal is memory, does not fit. A failure or an overrun is logged and listed in
    `attempts`, and is raised only with `strict`. If `feedback` raises, the verdict stands.
    """
    deadline = deadline_after(time_limit)
    chosen, cluster = optimizers_named(optimizers), load_cluster(cluster)
    driver = Driver(cluster, workload, estimator or AnalyticalCostEstimator(cluster), goal_named(goal))
    driver.run(chosen, deadline, rounds=rounds, strict=strict)
    return Optimized(driver.best, driver.before, driver.after, driver.attempts, driver.interrupted)


def deadline_after(time_limit: float | None) -> float | None:
    if time_limit is not None and not 0 < time_limit < math.inf:
        raise InputError(f"the time limit must be above 0 seconds, not {time_limit:g}")
    return None if time_limit is None else time.time() + time_limit


class Driver:
    """Holds the best graph so far, which nothing that an optimizer does can take away."""

    def __init__(self, cluster: Cluster, workload: Workload, estimator: CostEstimator, goal: Goal) -> None:
        self._cluster, self._goal = cluster, goal
        self.score_with(estimator, workload)
        self.best = self._given = workload
        self.before = self.after = estimator.predict_costs(workload.graph)
        self.attempts: list[Attempt] = []
        self.interrupted = False
        self.last_scored: Prediction | None = None

    def score_with(self, estimator: CostEstimator, workload: Workload, *, keep_ties: bool = False) -> None:
        """Later proposals are taken as graphs of this workload."""
        estimator.initialize(workload)
        self._estimator, self._frame, self._keep_ties = estimator, workload, keep_ties

    def run(
        self,
        optimizers: Sequence[GraphOptimizer],
        deadline: float | None,
        *,
        rounds: int = 2,
        strict: bool = False,
        start: Workload | None = None,
    ) -> None:
        """Each optimizer is given `start`, or by default the best so far."""
        for _ in range(rounds):
            proposed = False
            for optimizer in optimizers:
                if self.interrupted:
                    return
                _impose(deadline, optimizer)
                if optimizer.deadline_exceeded():
                    self._record(optimizer, TimeoutError("no time was left for it"), strict)
                    if deadline is not None and time.time() > deadline:
                        return
                    continue
                try:
                    proposed |= self._try(optimizer, start or self.best, strict)
                except KeyboardInterrupt:
                    self.interrupted = True
                except (Exception, SystemExit) as error:
                    self._record(optimizer, error, strict)
                    if isinstance(error, _AbandonedError) and deadline is not None and time.time() > deadline:
                        return
            if not proposed:
                return

    def _record(self, optimizer: GraphOptimizer, error: BaseException, strict: bool) -> None:
        if strict and not self.interrupted:
            error.add_note(f'in optimizer "{optimizer.name}"')
            raise error
        verdict: Verdict = "out of time" if isinstance(error, TimeoutError) else "failed"
        self.attempts.append(Attempt(optimizer.name, verdict, reason=(reason := _reason(error))))
        logging.getLogger("forerun").warning('optimizer "%s" is left out: %s', optimizer.name, reason)

    def _try(self, optimizer: GraphOptimizer, start: Workload, strict: bool) -> bool:
        """Whether it proposed anything."""
        stubbed = None if optimizer.uses_function_library else Stubbed(start)
        seen = stubbed.workload if stubbed else start
        proposal = self._ask(optimizer, seen)
        if proposal is None or proposal is seen.graph:
            self.attempts.append(Attempt(optimizer.name, "nothing to change"))
            return False
        if not isinstance(proposal, Graph):
            raise InputError(f"it returned a {type(proposal).__name__}, not a Graph or None")
        try:
            graph = _checked(proposal, seen)
            graph = stubbed.with_bodies(graph) if stubbed else graph
            self.last_scored = prediction = self._estimator.predict_costs(graph)
        except Exception:
            with suppress(Exception):  # the graph's fault came first
                optimizer.feedback(self._cluster, seen, proposal, math.inf)
            raise
        new, old = self._rank(prediction, graph), self._rank(self.after, self.best.graph)
        kept = new < old or (self._keep_ties and new == old)
        if kept:
            if self._given.graph.is_placed:
                self._tell_of_moved_pins(optimizer, graph)
            self.best, self.after = self._frame.with_graph(graph), prediction
        score = figure(prediction, self._goal) if prediction.fits or self._goal == "memory" else None
        self.attempts.append(Attempt(optimizer.name, "kept" if kept else "no gain", score))
        try:
            optimizer.feedback(self._cluster, seen, proposal, math.inf if score is None else score)
        except (Exception, SystemExit) as error:
            if strict:
                raise
            reason = f"its feedback failed: {_reason(error)}"
            self.attempts[-1] = replace(self.attempts[-1], reason=reason)
            logging.getLogger("forerun").warning('optimizer "%s": %s', optimizer.name, reason)
        return True

    def _tell_of_moved_pins(self, optimizer: GraphOptimizer, graph: Graph) -> None:
        """An optimizer may move any node, but a pin is the user's word and must not go unnoticed."""
        matching, now = Placer(self._cluster).matching, devices_of(graph)
        moved = [
            name
            for name, pin in devices_of(self._given.graph).items()
            if pin
            and now.get(name, pin) != pin
            and matching(pin)
            and set(matching(now[name])) - set(matching(pin))
        ]
        if moved:
            log = logging.getLogger("forerun")
            log.warning('optimizer "%s" moved pinned nodes: %s', optimizer.name, some_of(moved))

    def _rank(self, prediction: Prediction, graph: Graph) -> tuple[bool, int, int, int]:
        """Fitting comes first. To do as well with a smaller graph, or fewer devices, is a gain too."""
        used = sum(bool(device.busy_ns) for device in prediction.devices.values())
        return not prediction.fits, figure(prediction, self._goal), len(graph), used

    def _ask(self, optimizer: GraphOptimizer, workload: Workload) -> object:
        """In a thread of its own, so that one that never returns can be left behind."""
        answer: Future[object] = Future()

        def work() -> None:
            try:
                answer.set_result(optimizer.optimize(self._cluster, workload))
            except BaseException as error:
                answer.set_exception(error)

        deadline, grace_s = optimizer.deadline, optimizer.grace_s
        Thread(target=work, daemon=True).start()
        while not answer.done():
            if deadline is not None and grace_s is not None and time.time() > deadline + grace_s:
                raise _AbandonedError("it did not return by its deadline")
            try:
                wait([answer], _WAKE_S)
            except KeyboardInterrupt:
                if self.interrupted:  # a second Ctrl-C waits for nothing
                    raise
                self.interrupted = True
                _impose(deadline := time.time(), optimizer)
        return answer.result()


class _AbandonedError(TimeoutError):
    pass


def _reason(error: BaseException) -> str:
    return str(error) if isinstance(error, TimeoutError | InputError) else f"{type(error).__name__}: {error}"


class _Imposed(float):
    """A deadline that holds for one run of the driver, in place of the one that the caller set."""

    callers: float | None


def _impose(deadline: float | None, optimizer: GraphOptimizer) -> None:
    """Give it the earlier of this deadline and its own."""
    own = optimizer.deadline.callers if isinstance(optimizer.deadline, _Imposed) else optimizer.deadline
    if deadline is None or (own is not None and own <= deadline):
        optimizer.deadline = own
    else:
        optimizer.deadline = imposed = _Imposed(deadline)
        imposed.callers = own


def _checked(graph: Graph, workload: Workload) -> Graph:
    """In a topological order, and with all that the caller feeds and fetches."""
    graph.lint(in_order=False)
    graph, old = graph.sorted(), workload.graph
    results = workload.fetches or [f"^{old.names[node]}" for node in old.sinks().tolist()]
    for tensor in (*workload.feeds, *results):
        try:
            port = graph.port(tensor).port
        except InputError:
            name = tensor.removeprefix("^")
            raise InputError(f'its graph lacks "{name}", which is fed or fetched') from None
        if CONTROL not in (port, old.port(tensor).port) and graph.spec(tensor) != old.spec(tensor):
            raise InputError(f'in its graph "{tensor}" is {graph.spec(tensor)}, not {old.spec(tensor)}')
    return graph
