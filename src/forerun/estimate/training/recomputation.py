"""`--recompute auto`: a policy for each layer that adds the least time, among those that fit.

Each fixed policy is simulated once, which tells what every layer then saves, needs and costs. Choosing among
them is a knapsack, which is solved by keeping the choices that no other beats in both time and memory.
The simulator judges the result, and less memory is offered while it does not fit.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from forerun.estimate.training.step import Plan
from forerun.estimate.training.units import MicroBatch, read_micro_batch
from forerun.graph.recipe import POLICIES
from forerun.passes.training.driver import accumulates
from forerun.results.prediction import Prediction, outcome_of
from forerun.results.stepped import SteppedPrediction

_MOST_CHOICES = 2000
_MOST_TRIALS = 6


class _Option(NamedTuple):
    """Of one unit."""

    policy: str
    time_ns: int
    saved_bytes: int
    peak_bytes: int
    """Of its own passes, without what earlier units saved."""


class _Choice(NamedTuple):
    time_ns: int
    saved_bytes: int
    policies: tuple[str, ...]


def best_recomputation(predict: Callable[[str], Prediction], plan: Plan) -> tuple[Prediction, int | None]:
    """With a bound on the time that it adds to a micro-batch. If nothing fits, it is the nearest miss."""
    fixed = {"none": predict("none")}
    if _excess(fixed["none"]) <= 0:
        return fixed["none"], 0
    fixed |= {policy: predict(policy) for policy in POLICIES[1:]}
    tried, bound_ns = list(fixed.values()), None
    within = {policy: _within(each) for policy, each in fixed.items()}
    if len(outcome_of(within["none"]).timeline.program.cluster.devices) == 1:  # its layers are not split
        knapsack = _Knapsack(
            fixed["none"],
            {p: read_micro_batch(outcome_of(each).timeline) for p, each in within.items()},
            plan,
        )
        for trial in range(_MOST_TRIALS):
            if not (choice := knapsack.best()):
                break
            bound_ns = bound_ns if trial else choice.time_ns
            is_uniform = len(set(choice.policies)) == 1
            tried.append(fixed[choice.policies[0]] if is_uniform else predict(",".join(choice.policies)))
            if _excess(tried[-1]) <= 0:
                break
            knapsack.tighten(tried[-1], choice)
    return min(tried, key=lambda each: (max(_excess(each), 0), each.latency_ns)), bound_ns


def _excess(prediction: Prediction) -> int:
    return max(outcome_of(prediction).excess_bytes)


def _within(prediction: Prediction) -> Prediction:
    return prediction.micro_batch if isinstance(prediction, SteppedPrediction) else prediction


class _Knapsack:
    def __init__(self, plain: Prediction, readings: dict[str, MicroBatch], plan: Plan) -> None:
        units, stages = len(readings["none"].units), plan.layout.pp
        chunks = plan.chunks(units)
        self._stages = [
            [unit for chunk in chunks[stage::stages] for unit in chunk] for stage in range(stages)
        ]
        self._in_flight = [
            max(accumulate(-1 if action.is_backward else 1 for action in plan.actions(stage)))
            / plan.virtual_stages
            for stage in range(stages)
        ]
        self._options = [
            [
                _option(policy, readings, unit, plan)
                for policy in (POLICIES if 0 < unit < units - 1 else POLICIES[:1])
            ]
            for unit in range(units)
        ]
        self._rooms = [float("inf")] * stages
        self._set_rooms(plain, ["none"] * (units - 2))

    def _need(self, stage: int, option: _Option, earlier_bytes: int) -> float:
        """While this unit runs, if the stage's earlier ones saved so much of each micro-batch."""
        count = self._in_flight[stage]
        return count * earlier_bytes + (count - 1) * option.saved_bytes + option.peak_bytes

    def _set_rooms(self, simulated: Prediction, policies: Sequence[str], only_if_over: bool = False) -> None:
        """What the units may need follows from what they needed there, and by how much that fit."""
        outcome, own = outcome_of(simulated), ["none", *policies, "none"]
        for stage, units in enumerate(self._stages):
            chosen = [self._options[unit][POLICIES.index(own[unit])] for unit in units]
            saved = accumulate((option.saved_bytes for option in chosen), initial=0)
            need = max(self._need(stage, *pair) for pair in zip(chosen, saved, strict=False))
            overheads, excess = outcome.engines[stage].overheads, outcome.excess_bytes[stage]
            if excess > 0 or not only_if_over:
                self._rooms[stage] = need - excess / (1 + (overheads.arena_per_live_byte if overheads else 0))

    def tighten(self, simulated: Prediction, choice: _Choice) -> None:
        self._set_rooms(simulated, choice.policies, only_if_over=True)

    def best(self) -> _Choice | None:
        policies, time_ns = dict[int, str](), 0
        for stage, units in enumerate(self._stages):
            choices = [_Choice(0, 0, ())]
            for unit in units:
                choices = _unbeaten(
                    [
                        _Choice(time + option.time_ns, saved + option.saved_bytes, (*earlier, option.policy))
                        for time, saved, earlier in choices
                        for option in self._options[unit]
                        if self._need(stage, option, saved) <= self._rooms[stage]
                    ]
                )
            if not choices:
                return None
            policies |= dict(zip(units, choices[0].policies, strict=True))
            time_ns += choices[0].time_ns
        return _Choice(time_ns, 0, tuple(policies[unit] for unit in sorted(policies))[1:-1])


def _option(policy: str, readings: dict[str, MicroBatch], unit: int, plan: Plan) -> _Option:
    own, plain = readings[policy].units[unit], readings["none"].units[unit]
    added_ns = sum(task.time.total_ns for task in own[1:3]) - sum(task.time.total_ns for task in plain[1:3])
    later = (each for each in readings[policy].parameters if each.state_bytes and each.units[0] > unit)
    keeps_fresh = plan.recipe.zero < 2 and not accumulates(plan.recipe, plan.layout, plan.micro_batches)
    gradient_bytes = sum(each.weight_bytes for each in later) if keeps_fresh else 0
    peak_bytes = max(own.forward.rise_bytes, own.saved_bytes + own.backward.rise_bytes + gradient_bytes)
    return _Option(policy, max(added_ns, 0), own.saved_bytes, peak_bytes)


def _unbeaten(choices: list[_Choice]) -> list[_Choice]:
    """Fastest first. Of very many, some are passed over, but never the one that saves least."""
    kept: list[_Choice] = []
    for choice in sorted(choices, key=lambda each: each[:2]):
        if not kept or choice.saved_bytes < kept[-1].saved_bytes:
            kept.append(choice)
    return [*kept[: -1 : 1 + len(kept) // _MOST_CHOICES], *kept[-1:]]
