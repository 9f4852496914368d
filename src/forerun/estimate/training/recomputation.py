"""`--recompute auto`: a policy for each layer that adds the least time, among those that fit.

Each fixed policy is simulated once, which tells what every layer then saves, needs and costs. Choosing among
them is a knapsack, which is solved by keeping the choices that no other beats in both time and memory.
The simulator judges the result, and the memory on offer is corrected by what it finds.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from forerun.estimate.training.step import Plan
from forerun.estimate.training.units import MicroBatch, read_micro_batch
from forerun.graph.recipe import POLICIES
from forerun.passes.training.driver import accumulates
from forerun.results.outcome import Outcome
from forerun.results.prediction import Prediction, outcome_of
from forerun.results.stepped import SteppedPrediction

_MOST_CHOICES = 1000
_MOST_TRIALS = 6
_FEW_LAYERS = 6
_MOST_TRIALS_OF_FEW = 100

Policies = tuple[str, ...]
"""One for each layer."""


class _Option(NamedTuple):
    """Of one unit."""

    policy: str
    time_ns: int
    saved_bytes: int
    peak_bytes: int
    """Of its own passes, without what earlier units saved."""


class _Load(NamedTuple):
    """What a unit has in memory when its stage has most passes in flight."""

    unit: int
    waiting: int
    """How many micro-batches' saved tensors, besides the one that runs."""
    runs: bool


class _Choice(NamedTuple):
    """For a stage's units so far."""

    time_ns: int = 0
    need_bytes: int = 0
    held_bytes: int = 0
    """While later units run."""
    policies: Policies = ()

    def then(self, option: _Option, load: _Load) -> "_Choice":
        waiting = load.waiting * option.saved_bytes
        return _Choice(
            self.time_ns + option.time_ns,
            waiting + max(self.need_bytes, (self.held_bytes + option.peak_bytes) * load.runs),
            waiting + self.held_bytes + option.saved_bytes * load.runs,
            (*self.policies, option.policy),
        )


def best_recomputation(predict: Callable[[str], Prediction], plan: Plan) -> tuple[Prediction, int | None]:
    """With a bound on the time that it adds to a micro-batch. If nothing fits, it is the nearest miss."""
    fixed = {"none": predict("none")}
    if _excess(fixed["none"]) <= 0:
        return fixed["none"], 0
    fixed |= {policy: predict(policy) for policy in POLICIES[1:]}
    within = {policy: outcome_of(_within(each)).timeline for policy, each in fixed.items()}
    if len(within["none"].program.cluster.devices) > 1:  # its layers are split by what they need
        return min(fixed.values(), key=_merit), None
    knapsack = _Knapsack({policy: read_micro_batch(each) for policy, each in within.items()}, plan)
    tried = {(policy,) * knapsack.layers: each for policy, each in fixed.items()}

    def corrected(policies: Policies) -> Policies | None:
        return knapsack.best(knapsack.rooms(outcome_of(tried[policies]), policies))

    choice = corrected(("none",) * knapsack.layers) or corrected(("full",) * knapsack.layers)
    for _ in range(_MOST_TRIALS):
        if not choice or choice in tried:
            break
        tried[choice] = predict(",".join(choice))
        choice = corrected(choice)
    most = _room_for_live_tensors(outcome_of(fixed["none"]))
    if knapsack.layers <= _FEW_LAYERS and plan.layout.devices > 1:
        # Recomputation may hide in a bubble or behind traffic, which matters where each layer does.
        for _, choice in zip(range(_MOST_TRIALS_OF_FEW), _rivals(knapsack, most, tried), strict=False):
            tried[choice] = predict(",".join(choice))
    least = knapsack.best(most)
    return min(tried.values(), key=_merit), sum(knapsack.times(least)) if least else None


def _rivals(
    knapsack: "_Knapsack", rooms: Sequence[float], tried: dict[Policies, Prediction]
) -> Iterator[Policies]:
    """All choices that may fit, but those that are in no layer faster than one that does."""
    choices = product(POLICIES, repeat=knapsack.layers)
    for choice in sorted(choices, key=lambda each: sum(knapsack.times(each))):
        fitting = (knapsack.times(other) for other, each in tried.items() if _excess(each) <= 0)
        is_open = choice not in tried and all(np.less_equal(knapsack.needs(choice), rooms))
        if is_open and not any(all(np.less_equal(times, knapsack.times(choice))) for times in fitting):
            yield choice


def _excess(prediction: Prediction) -> int:
    return max(outcome_of(prediction).excess_bytes)


def _merit(prediction: Prediction) -> tuple[int, int]:
    return max(_excess(prediction), 0), prediction.latency_ns


def _within(prediction: Prediction) -> Prediction:
    return prediction.micro_batch if isinstance(prediction, SteppedPrediction) else prediction


def _spare_bytes(outcome: Outcome, stage: int) -> float:
    """How many more could be live; below zero if the stage does not fit."""
    overheads = outcome.engines[stage].overheads
    return -outcome.excess_bytes[stage] / (1 + (overheads.arena_per_live_byte if overheads else 0))


def _room_for_live_tensors(outcome: Outcome) -> list[float]:
    """By stage. Buffers for communication take some of it, so no choice that needs more can fit."""
    timeline, stages = outcome.timeline, range(len(outcome.engines))
    return [timeline.peak_by_role(stage)[1].total() + _spare_bytes(outcome, stage) + 1 for stage in stages]


class _Knapsack:
    def __init__(self, readings: dict[str, MicroBatch], plan: Plan) -> None:
        self.layers = len(readings["none"].units) - 2
        units = range(self.layers + 2)
        self._stages = [_fullest_moment(plan, plan.chunks(len(units)), s) for s in range(plan.layout.pp)]
        self._options = [
            {p: _option(p, readings, unit, plan) for p in (POLICIES if 0 < unit <= self.layers else ["none"])}
            for unit in units
        ]

    def _chosen(self, policies: Policies) -> list[_Option]:
        return [options[p] for options, p in zip(self._options, ("none", *policies, "none"), strict=True)]

    def times(self, policies: Policies) -> list[int]:
        return [option.time_ns for option in self._chosen(policies)]

    def needs(self, policies: Policies) -> list[int]:
        chosen, choices = self._chosen(policies), [_Choice()] * len(self._stages)
        for stage, loads in enumerate(self._stages):
            for load in loads:
                choices[stage] = choices[stage].then(chosen[load.unit], load)
        return [choice.need_bytes for choice in choices]

    def rooms(self, simulated: Outcome, policies: Policies) -> list[float]:
        """What each stage may need follows from what it needed there, and by how much that fit."""
        return [need + _spare_bytes(simulated, stage) for stage, need in enumerate(self.needs(policies))]

    def best(self, rooms: Sequence[float]) -> Policies | None:
        policies = dict[int, str]()
        for loads, room in zip(self._stages, rooms, strict=True):
            choices = [_Choice()]
            for at, load in enumerate(loads):
                longer = [
                    each.then(option, load)
                    for each in choices
                    for option in self._options[load.unit].values()
                ]
                may_grow = any(later.waiting for later in loads[at + 1 :])
                choices = _unbeaten([each for each in longer if each.need_bytes <= room], may_grow)
            if not choices:
                return None
            policies |= zip((load.unit for load in loads), choices[0].policies, strict=True)
        return tuple(policies[unit] for unit in sorted(policies))[1:-1]


def _fullest_moment(plan: Plan, chunks: Sequence[range], stage: int) -> list[_Load]:
    """It is at the start of a backward pass."""
    in_flight, moments = Counter[int](), []
    for action in plan.actions(stage):
        in_flight[action.chunk] += -1 if action.is_backward else 1
        if action.is_backward:
            moments.append((in_flight.total(), action.chunk, in_flight.copy()))
    _, running, waiting = max(moments, key=lambda moment: moment[:2])
    own = range(stage, len(chunks), plan.layout.pp)
    # The units that only wait come first, since what they hold is there throughout.
    ordered = sorted(own, key=lambda chunk: chunk == running)
    return [_Load(unit, waiting[chunk], chunk == running) for chunk in ordered for unit in chunks[chunk]]


def _option(policy: str, readings: dict[str, MicroBatch], unit: int, plan: Plan) -> _Option:
    own, plain = readings[policy].units[unit], readings["none"].units[unit]
    added_ns = sum(task.time.total_ns for task in own[1:3]) - sum(task.time.total_ns for task in plain[1:3])
    later = (each for each in readings[policy].parameters if each.state_bytes and each.units[0] > unit)
    keeps_fresh = plan.recipe.zero < 2 and not accumulates(plan.recipe, plan.layout, plan.micro_batches)
    gradient_bytes = sum(each.weight_bytes for each in later) if keeps_fresh else 0
    peak_bytes = max(own.forward.rise_bytes, own.saved_bytes + own.backward.rise_bytes + gradient_bytes)
    return _Option(policy, max(added_ns, 0), own.saved_bytes, peak_bytes)


def _unbeaten(choices: list[_Choice], by_need: bool) -> list[_Choice]:
    """Fastest first. Of very many, some are passed over, but never the last, which is the smallest."""
    kept: list[_Choice] = []
    sizes = np.empty((len(choices), 2), np.int64)
    for choice in sorted(choices, key=lambda each: (each.time_ns, each.held_bytes, each.need_bytes)):
        own = choice.held_bytes, choice.need_bytes * by_need
        if not (sizes[: len(kept)] <= own).all(axis=1).any():
            sizes[len(kept)] = own
            kept.append(choice)
    return [*kept[: -1 : 1 + len(kept) // _MOST_CHOICES], *kept[-1:]]
