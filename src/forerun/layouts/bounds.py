"""The least time and memory that a step can need, so that most layouts are never simulated.

What is known of one rank bounds every rank that cuts the same work into smaller pieces: sharing a layer among
more devices, or taking fewer samples at once, at best divides the time and the activations evenly.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.estimate.training.schedules import actions_of, chunks_of
from forerun.estimate.training.state import State
from forerun.estimate.training.step import Plan
from forerun.estimate.training.units import MicroBatch, Parameter

Needs = NDArray[np.float64]
"""Three rows, by unit: the time of its passes, the bytes that it saves, and those that its backward adds."""

_LUCK = 0.02
"""A smaller kernel may fill the GPU's last wave better, and so take this much less than its share."""


class Share(NamedTuple):
    """All that decides a rank's micro-batch."""

    tp: int
    cp: int
    micro_batch: int
    overlaps: bool
    policy: str
    rest: tuple[object, ...]
    """What two shares must have in common for one to bound the other."""

    def is_finer_than(self, other: "Share") -> bool:
        divides = not (self.tp % other.tp or self.cp % other.cp) and self.micro_batch <= other.micro_batch
        is_alike = self.rest == other.rest and (other.tp == 1 or self.overlaps == other.overlaps)
        return divides and is_alike and other.policy in (self.policy, "none")

    @property
    def samples(self) -> float:
        return self.micro_batch / (self.tp * self.cp)


def needs_of(micro_batch: MicroBatch) -> Needs:
    rows = (
        (unit.forward.time.total_ns + unit.backward.time.total_ns, unit.saved_bytes, unit.backward.rise_bytes)
        for unit in micro_batch.units
    )
    return np.array(list(rows), np.float64).T


def least_needs(share: Share, known: Share, needs: Needs) -> Needs:
    """Recomputation only adds time, but nothing follows for its memory."""
    least = needs * (share.samples / known.samples * (1 - _LUCK))
    least[1:] *= share.policy == known.policy
    return least


def least_time_ns(needs: Needs, plan: Plan) -> float:
    """A stage does all its passes, after the first micro-batch reaches it and before the last gets back."""
    stages = plan.layout.pp
    if stages == 1:
        return float(needs[0].sum()) * plan.micro_batches + plan.host_ns
    chunks = _by_chunk(needs[0], plan) + 2 * plan.pass_ns
    earlier = chunks[:stages].cumsum() - chunks[:stages]
    return float((earlier + chunks.reshape(-1, stages).sum(0) * plan.micro_batches).max()) + plan.host_ns


def _by_chunk(values: Needs, plan: Plan) -> Needs:
    return np.add.reduceat(values, _starts(len(values) - 2, plan.layout.pp * plan.virtual_stages))


@lru_cache(4096)
def _starts(layers: int, chunks: int) -> NDArray[np.int64]:
    return np.array([chunk.start for chunk in chunks_of(layers, chunks)])


def state_of(plan: Plan) -> tuple[object, ...]:
    """All that decides how its parameters are shared out."""
    layout, recipe = plan.layout, plan.recipe
    sizes = layout.tp, layout.ep, layout.stage, layout.pp, plan.virtual_stages
    return *sizes, recipe.zero, recipe.shard_size, plan.micro_batches > 1


def traffic_of(plan: Plan) -> tuple[object, ...] | None:
    """Plans for which this is the same send the same in each micro-batch."""
    return state_of(plan)[:-1] if plan.recipe.zero == 3 and plan.layout.pp == 1 else None


def least_live_bytes(needs: Needs, plan: Plan, stage: int) -> float:
    """What a stage holds in its first backward pass."""
    stages, count = plan.layout.pp, plan.micro_batches
    if stages == 1:
        return float(needs[1].sum() + needs[2, -1])
    held = _in_flight(plan.recipe.schedule, stage, stages, plan.virtual_stages, count)
    return float(_by_chunk(needs[1], plan)[held].sum() + needs[2, -1] * (stage == stages - 1))


@lru_cache(4096)
def _in_flight(schedule: str, stage: int, stages: int, virtual_stages: int, count: int) -> list[int]:
    actions = actions_of(schedule, stage, stages, virtual_stages, count)
    return [action.chunk for action in takewhile(lambda action: not action.is_backward, actions)]


def least_resident_bytes(
    parameters: Sequence[Parameter], parts: int, plan: Plan, units: int, stage: int
) -> int:
    """If all parameters but the experts' are cut into so many parts, with no padding."""
    own = {unit for chunk in plan.chunks(units)[stage :: plan.layout.pp] for unit in chunk}

    def cut(each: Parameter, parts: int) -> Parameter:
        elements, size, state = (n // parts for n in (each.elements, each.weight_bytes, each.state_bytes))
        return each._replace(rows=elements or 1, elements=elements or 1, weight_bytes=size, state_bytes=state)

    shares = [
        cut(each, 1 if each.is_expert else parts) for each in parameters if own.intersection(each.units)
    ]
    state = State(shares, plan.recipe, plan.layout, plan.micro_batches)
    size = sum(state.resident_bytes().values())
    if state.reduces_each and plan.micro_batches > 1:
        size += state.reduced_bytes(state.trained)
    if state.gathers_each and plan.recipe.zero == 2:  # they stay whole until their backward pass
        size += sum(each.weight_bytes for each in shares)
    return size
