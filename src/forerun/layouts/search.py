"""Finds the fastest ways to run a step that fit, on one fleet and with one engine.

Each candidate waits in a queue under the least time that it can take. The one in front gets a tighter bound,
then a simulation of its step, and at last the same prediction that `predict` makes.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from forerun.errors import InputError
from forerun.estimate.pricing import Pricing
from forerun.estimate.training.planning import plan_of
from forerun.estimate.training.predicting import Rank, simulate_step, with_host
from forerun.estimate.training.step import Plan
from forerun.graph.workload import Workload
from forerun.hardware.network import Fleet
from forerun.layouts.bounds import Bounds, Share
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
    levels: Sequence[Settings]
    """What it recomputes, and then what it will if that does not fit."""
    policies: Sequence[str]
    """By unit."""
    shares: Sequence[Share]
    """One for each of those policies."""
    is_simulated: bool = False
    prediction: Prediction | None = None

    @property
    def settings(self) -> Settings:
        return self.candidate.settings | self.levels[0]


class Search:
    def __init__(
        self, workload: Workload, fleet: Fleet, pricing: Pricing, predict: Callable[[Settings], Prediction]
    ) -> None:
        self._workload, self._fleet, self._pricing, self._predict = workload, fleet, pricing, predict
        self._space = Space(workload, fleet)
        self.refusals: list[InputError] = []
        self.has_overflowed = False
        """Whether any candidate could be run but for its memory."""
        self._candidates = list(self._space.candidates())
        self._largest = max((each.plan.recipe.micro_batch for each in self._candidates), default=1)
        self._bounds = Bounds(self._space.layers + 2, fleet.device)
        self._refused = set[Share]()
        self._rank: Rank | None = None
        """Any one, for its costs and its engine."""
        self._queue: list[tuple[float, int, _Trial]] = []
        self._order = count()

    def fastest(self) -> Iterator[tuple[float, Found | None]]:
        """Best first, with one for each layout and kind of loss. Between them come bounds on the next."""
        done = set[tuple[object, ...]]()
        for candidate in self._candidates:
            self._push(0, self._trial(candidate, [{}]))
        while self._queue:
            time_ns, order, trial = heappop(self._queue)
            plan = trial.candidate.plan
            if (kind := (plan.layout, plan.recipe.loss)) in done or self._refused.intersection(trial.shares):
                continue
            if trial.prediction:
                done.add(kind)
                plan = plan._replace(recipe=plan.recipe._replace(**trial.levels[0]))
                yield time_ns, Found(self._space, trial.settings, plan, trial.prediction)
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
            f"{self._workload.bindings.engine} cannot run {self._workload.name} with these sizes on "
            f"{self._fleet.size:,} devices; leave out some of the flags that fix its layout"
        )

    def _push(self, time_ns: float, trial: _Trial, order: int | None = None) -> None:
        heappush(self._queue, (time_ns, next(self._order) if order is None else order, trial))

    def _trial(self, candidate: Candidate, levels: Sequence[Settings]) -> _Trial:
        recipe, layout, micro_batches = candidate.plan[:3]
        if levels[0]:
            layers = policies_of(recipe._replace(**levels[0]), self._space.layers)
            policies = [layers[0], *layers, layers[-1]]
        else:
            policies = [_AS_GIVEN if self._workload.bindings.recompute else "none"] * (self._space.layers + 2)
        experts = layout.expert_ranks if self._space.experts else layout.ep
        rest = accumulates(recipe, layout, micro_batches), recipe.loss, experts
        own = layout.tp, layout.cp, recipe.micro_batch, "tp" in recipe.overlap and layout.tp > 1
        shares = [Share(*own, policy, rest) for policy in sorted(set(policies), reverse=True)]
        return _Trial(candidate, levels, policies, shares)

    def _advance(self, time_ns: float, order: int, trial: _Trial) -> None:
        plan = with_host(trial.candidate.plan, self._rank) if self._rank else trial.candidate.plan
        needs = self._bounds.needs(trial.shares, trial.policies)
        if trial.is_simulated:
            prediction = self._predict(trial.settings)
            if max(outcome_of(prediction).excess_bytes) <= 0:
                self._push(prediction.latency_ns, trial._replace(prediction=prediction), order)
            else:
                self._recompute_more(time_ns, trial)
        elif (least_ns := self._bounds.least_time_ns(needs, plan)) > time_ns:
            self._push(least_ns, trial, order)
        elif self._bounds.overflows(needs, plan, trial.shares[0]):
            self._recompute_more(time_ns, trial)
        elif unknown := [share for share in trial.shares if share not in self._bounds.simulated]:
            self._push(time_ns, trial, order)
            self._learn(unknown[0], trial.candidate)
        elif (step_ns := self._step_ns(trial)) is not None:
            self._push(step_ns, trial._replace(is_simulated=True), order)
        else:
            self._recompute_more(time_ns, trial)

    def _recompute_more(self, time_ns: float, trial: _Trial) -> None:
        self.has_overflowed, candidate = True, trial.candidate
        for levels in [trial.levels[1:]] if trial.levels[0] else self._space.recomputations(candidate.plan):
            if levels and not self._is_hopeless(self._trial(candidate, levels[-1:])):
                self._push(time_ns, self._trial(candidate, levels))

    def _is_hopeless(self, trial: _Trial) -> bool:
        needs = self._bounds.needs(trial.shares, trial.policies)
        return self._bounds.overflows(needs, trial.candidate.plan, trial.shares[0])

    def _learn(self, share: Share, candidate: Candidate) -> None:
        """Simulate this rank or, first, a coarser one, which may rule out many."""
        given, plan = self._workload.bindings, candidate.plan
        coarser = share._replace(cp=given.cp or 1, micro_batch=self._largest)
        coarsest = coarser._replace(tp=given.tp or 1, overlaps=share.overlaps and (given.tp or 1) > 1)
        tried = self._bounds.simulated.keys() | self._refused
        share = next(each for each in (coarsest, coarser, share) if each not in tried)
        layout = plan.layout._replace(tp=share.tp, cp=share.cp)
        layout = layout._replace(ep=plan.layout.expert_ranks) if self._space.experts else layout
        settings = candidate.settings | {"micro_batch": share.micro_batch}
        settings |= {axis: size if size > 1 else None for axis, size in layout._asdict().items()}
        workload = self._with(settings | ({} if share.policy == _AS_GIVEN else {"recompute": share.policy}))
        plan = plan._replace(recipe=plan.recipe._replace(micro_batch=share.micro_batch), layout=layout)
        batch = share.micro_batch * layout.dp * plan.micro_batches
        try:
            if batch != self._space.batch and workload.model:
                dims = {**given.dims, "batch": batch}
                workload = bind(workload.model, replace(workload.bindings, dims=dims))
            self._rank = Rank.of(workload, self._fleet, self._pricing, plan)
        except InputError:
            self._refused.add(share)
            raise
        self._bounds.add_rank(share, self._rank.micro_batch)

    def _with(self, settings: Settings) -> Workload:
        return replace(self._workload, bindings=replace(self._workload.bindings, **settings))

    def _step_ns(self, trial: _Trial) -> int | None:
        """If it fits. Each layer runs as it does in the rank that has its policy throughout."""
        assert self._rank
        own = {share.policy: self._bounds.simulated[share] for share in trial.shares}
        units = [own[policy].units[at] for at, policy in enumerate(trial.policies)]
        rank = replace(self._rank, micro_batch=own[trial.policies[0]]._replace(units=units))
        plan = plan_of(self._with(trial.settings), self._fleet)
        step = simulate_step(rank, plan, self._fleet)
        self._bounds.add_step(plan, step.timeline)
        return step.timeline.makespan_ns if max(step.excess_bytes) <= 0 else None
