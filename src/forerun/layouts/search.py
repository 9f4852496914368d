"""Finds the fastest ways to run a step that fit, on one fleet and with one engine.

Each candidate waits in a queue under the least time that it can take. The one in front gets a tighter bound,
then a simulation of its step, and at last the same prediction that `predict` makes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

import numpy as np

from forerun.errors import InputError
from forerun.estimate.pricing import Pricing
from forerun.estimate.training.planning import plan_of
from forerun.estimate.training.predicting import Rank, simulate_step, with_host
from forerun.estimate.training.step import Plan
from forerun.graph.workload import Workload
from forerun.hardware.network import Fleet
from forerun.layouts import bounds
from forerun.layouts.bounds import Needs, Share
from forerun.layouts.space import Candidate, Settings, Space
from forerun.passes.driver import bind
from forerun.passes.training.driver import accumulates
from forerun.passes.training.recomputing import policies_of
from forerun.results.prediction import Prediction, outcome_of

_AS_GIVEN = "as given"


class Found(NamedTuple):
    space: Space
    settings: Settings
    plan: Plan
    prediction: Prediction


class _Trial(NamedTuple):
    candidate: Candidate
    levels: Sequence[Settings] = ({},)
    """What it recomputes, and then what it will if that does not fit."""
    is_simulated: bool = False
    prediction: Prediction | None = None

    @property
    def settings(self) -> Settings:
        return self.candidate.settings | self.levels[0]


class Search:
    def __init__(
        self, workload: Workload, fleet: Fleet, pricing: Pricing, predict: Callable[[Settings], Prediction]
    ) -> None:
        self.workload, self.fleet, self._pricing, self._predict = workload, fleet, pricing, predict
        self.space = Space(workload, fleet)
        self.refusals: list[InputError] = []
        self.has_overflowed = False
        """Whether any candidate could be run but for its memory."""
        self._candidates = list(self.space.candidates())
        self._largest = max((each.plan.recipe.micro_batch for each in self._candidates), default=1)
        self._ranks: dict[Share, Rank | None] = {}
        self._known: dict[Share, Needs] = {}
        self._least: dict[Share, Needs] = {}
        self._resident: dict[tuple[object, ...], int] = {}
        self._traffic_ns: dict[object, int] = {}
        """How long the network is busy with each micro-batch's weights and gradients."""
        self._queue: list[tuple[float, int, _Trial]] = []
        self._order = count()

    def fastest(self) -> Iterator[tuple[float, Found | None]]:
        """Best first, with one for each layout and kind of loss. Between them come bounds on the next."""
        done = set[tuple[object, ...]]()
        for candidate in self._candidates:
            self._push(0, _Trial(candidate))
        while self._queue:
            time_ns, order, trial = heappop(self._queue)
            plan = trial.candidate.plan
            if (kind := (plan.layout, plan.recipe.loss)) in done:
                continue
            if trial.prediction:
                done.add(kind)
                plan = plan._replace(recipe=plan.recipe._replace(**trial.levels[0]))
                yield time_ns, Found(self.space, trial.settings, plan, trial.prediction)
                continue
            yield time_ns, None
            try:
                self._advance(time_ns, order, trial)
            except InputError as error:
                self.refusals.append(error)

    def refusal(self) -> InputError:
        """Why there is no candidate."""
        try:
            self._predict({})
        except InputError as error:
            return error
        return InputError(
            f"{self.workload.bindings.engine} cannot run {self.workload.name} with these sizes on "
            f"{self.fleet.size:,} devices; leave out some of the flags that fix its layout"
        )

    def _push(self, time_ns: float, trial: _Trial, order: int | None = None) -> None:
        heappush(self._queue, (time_ns, next(self._order) if order is None else order, trial))

    def _advance(self, time_ns: float, order: int, trial: _Trial) -> None:
        if trial.is_simulated:
            prediction = self._predict(trial.settings)
            if max(outcome_of(prediction).excess_bytes) <= 0:
                return self._push(prediction.latency_ns, trial._replace(prediction=prediction), order)
            return self._recompute_more(time_ns, trial)
        shares = self._shares(trial)
        if any(self._ranks.get(share, True) is None for share in shares):
            return None
        needs = self._needs(trial, shares)
        plan = self._plan(trial)
        traffic_ns = self._traffic_ns.get(bounds.traffic_of(plan), 0) * plan.micro_batches
        if (least_ns := max(bounds.least_time_ns(needs, plan), traffic_ns)) > time_ns:
            return self._push(least_ns, trial, order)
        if self._overflows(trial.candidate.plan, shares[0], needs):
            return self._recompute_more(time_ns, trial)
        if unknown := [share for share in shares if share not in self._ranks]:
            self._push(time_ns, trial, order)
            return self._learn(unknown[0], trial.candidate)
        if (step_ns := self._step_ns(trial)) is not None:
            return self._push(step_ns, trial._replace(is_simulated=True), order)
        if not trial.levels[2:] or self._step_ns(trial._replace(levels=trial.levels[-1:])) is not None:
            self._recompute_more(time_ns, trial)
        return None

    def _recompute_more(self, time_ns: float, trial: _Trial) -> None:
        self.has_overflowed, candidate = True, trial.candidate
        for levels in [trial.levels[1:]] if trial.levels[0] else self.space.recomputations(candidate.plan):
            if levels:
                self._push(time_ns, _Trial(candidate, levels))

    def _policies(self, trial: _Trial) -> list[str]:
        """For each unit."""
        if self.workload.bindings.recompute or not trial.levels[0]:
            return [_AS_GIVEN if self.workload.bindings.recompute else "none"] * (self.space.layers + 2)
        layers = policies_of(trial.candidate.plan.recipe._replace(**trial.levels[0]), self.space.layers)
        return [layers[0], *layers, layers[-1]]

    def _shares(self, trial: _Trial) -> list[Share]:
        """One for each policy of its layers."""
        plan = trial.candidate.plan
        recipe, layout = plan.recipe, plan.layout
        experts = layout.expert_ranks if self.space.experts else layout.ep
        rest = accumulates(recipe, layout, plan.micro_batches), recipe.loss, experts
        own = layout.tp, layout.cp, recipe.micro_batch, "tp" in recipe.overlap and layout.tp > 1
        return [Share(*own, policy, rest) for policy in sorted(set(self._policies(trial)), reverse=True)]

    def _plan(self, trial: _Trial) -> Plan:
        rank = next(filter(None, self._ranks.values()), None)
        return with_host(trial.candidate.plan, rank) if rank else trial.candidate.plan

    def _needs(self, trial: _Trial, shares: Sequence[Share]) -> Needs:
        for share in (share for share in shares if share not in self._least):
            coarser = (each for each in self._known.items() if share.is_finer_than(each[0]))
            least = [np.zeros((3, self.space.layers + 2)), *(bounds.least_needs(share, *e) for e in coarser)]
            self._least[share] = self._known[share] if share in self._known else np.max(least, axis=0)
        if len(shares) == 1:
            return self._least[shares[0]]
        is_first = np.array(self._policies(trial)) == shares[0].policy
        return np.where(is_first, self._least[shares[0]], self._least[shares[1]])

    def _overflows(self, plan: Plan, share: Share, needs: Needs) -> bool:
        alike = (each for each in self._known if each.rest == share.rest and not share.tp % each.tp)
        if not (known := max(alike, key=lambda each: each.tp, default=None)) or not (
            rank := self._ranks[known]
        ):
            return False
        for stage in {0, plan.layout.pp - 1}:
            key = known.tp, share.rest, bounds.state_of(plan), stage
            if key not in self._resident:
                self._resident[key] = bounds.least_resident_bytes(
                    rank.micro_batch.parameters, share.tp // known.tp, plan, needs.shape[1], stage
                )
            size = self._resident[key] + int(bounds.least_live_bytes(needs, plan, stage))
            if self.fleet.device.excess_bytes(size) > 0:
                return True
        return False

    def _learn(self, share: Share, candidate: Candidate) -> None:
        """Simulate this rank or, first, a coarser one, which may rule out many."""
        given, largest = self.workload.bindings, share._replace(micro_batch=self._largest)
        coarser = largest._replace(cp=given.cp or 1)
        tp = given.tp or 1
        coarsest = coarser._replace(tp=tp, overlaps=share.overlaps and tp > 1)
        share = next(each for each in (coarsest, coarser, largest, share) if each not in self._ranks)
        plan, settings = candidate.plan, candidate.settings | {"micro_batch": share.micro_batch}
        layout = plan.layout._replace(tp=share.tp, cp=share.cp)
        layout = layout._replace(ep=plan.layout.expert_ranks) if self.space.experts else layout
        settings |= {axis: size if size > 1 else None for axis, size in layout._asdict().items()}
        settings |= {} if share.policy == _AS_GIVEN else {"recompute": share.policy}
        batch = share.micro_batch * layout.dp * plan.micro_batches
        self._ranks[share] = None
        workload = self._with(settings)
        if batch != self.space.batch and workload.model:
            workload = bind(workload.model, replace(workload.bindings, dims={**given.dims, "batch": batch}))
        recipe = plan.recipe._replace(micro_batch=share.micro_batch)
        rank = Rank.of(workload, self.fleet, self._pricing, plan._replace(recipe=recipe, layout=layout))
        self._ranks[share], self._known[share] = rank, bounds.needs_of(rank.micro_batch)
        self._least.clear()

    def _with(self, settings: Settings) -> Workload:
        return replace(self.workload, bindings=replace(self.workload.bindings, **settings))

    def _step_ns(self, trial: _Trial) -> int | None:
        """If it fits. Each layer runs as it does in the rank that has its policy throughout."""
        ranks = {share.policy: rank for share in self._shares(trial) if (rank := self._ranks[share])}
        units = [ranks[policy].micro_batch.units[at] for at, policy in enumerate(self._policies(trial))]
        rank = next(iter(ranks.values()))
        rank = replace(rank, micro_batch=rank.micro_batch._replace(units=units))
        step = simulate_step(rank, plan := plan_of(self._with(trial.settings), self.fleet), self.fleet)
        if traffic := bounds.traffic_of(plan):
            self._traffic_ns[traffic] = (
                int(step.timeline.loads.queue_ns[0, 1:].max(initial=0)) // plan.micro_batches
            )
        return step.timeline.makespan_ns if max(step.excess_bytes) <= 0 else None
