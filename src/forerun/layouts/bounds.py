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
from forerun.estimate.training.step import PACK, Plan
from forerun.estimate.training.units import MicroBatch, Parameter
from forerun.graph.graph import per_op
from forerun.hardware.cluster import Device
from forerun.schedule.timeline import Timeline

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


class Bounds:
    """They get tighter with each rank and each step that is simulated."""

    def __init__(self, units: int, device: Device) -> None:
        self._units, self._device = units, device
        self.simulated: dict[Share, MicroBatch] = {}
        self._exact: dict[Share, Needs] = {}
        self._least: dict[Share, Needs] = {}
        self._parameters: dict[tuple[int, object], Sequence[Parameter]] = {}
        """By `tp` and the rest of a share."""
        self._resident: dict[tuple[object, ...], int] = {}
        self._copying_ns: dict[tuple[object, ...], int] = {}
        self._sending_ns: dict[tuple[object, ...], int] = {}
        """What FSDP adds to each micro-batch on the device, and on its busiest network."""

    def add_rank(self, share: Share, micro_batch: MicroBatch) -> None:
        rows = [
            (
                unit.forward.time.total_ns + unit.backward.time.total_ns,
                unit.saved_bytes,
                unit.backward.rise_bytes,
            )
            for unit in micro_batch.units
        ]
        self.simulated[share], self._exact[share] = micro_batch, np.array(rows, np.float64).T
        self._parameters[share.tp, share.rest] = micro_batch.parameters
        for other, least in self._least.items():
            if other.is_finer_than(share):
                np.maximum(least, self._scaled(share, other), out=least)

    def add_step(self, plan: Plan, timeline: Timeline) -> None:
        if _gathers_each(plan):
            program, count = timeline.program, plan.micro_batches
            copies = np.flatnonzero(per_op(program.graph, lambda op: op.type == PACK)[program.nodes])
            self._copying_ns[_share_of_weights(plan)] = int(timeline.run.duration_ns[copies].sum()) // count
            self._sending_ns[_sharding(plan)] = int(timeline.loads.queue_ns[0, 1:].max(initial=0)) // count

    def _scaled(self, known: Share, share: Share) -> Needs:
        """Recomputation only adds time, but nothing follows for its memory."""
        least = self._exact[known] * (share.samples / known.samples * (1 - _LUCK))
        least[1:] *= share.policy == known.policy
        return least

    def needs(self, shares: Sequence[Share], policies: Sequence[str]) -> Needs:
        """The least of a rank whose units have these policies, for each of which there is a share."""
        for share in (share for share in shares if share not in self._least):
            coarser = (self._scaled(known, share) for known in self._exact if share.is_finer_than(known))
            self._least[share] = np.max([np.zeros((3, self._units)), *coarser], axis=0)
        first, *other = (self._exact.get(share, self._least[share]) for share in shares)
        return np.where([each == shares[0].policy for each in policies], first, *other) if other else first

    def least_time_ns(self, needs: Needs, plan: Plan) -> float:
        """A stage does all its passes, after the first micro-batch gets there and before the last is back."""
        stages, count = plan.layout.pp, plan.micro_batches
        if stages > 1:
            chunks = _by_chunk(needs[0], plan) + 2 * plan.pass_ns
            earlier = chunks[:stages].cumsum() - chunks[:stages]
            return float((earlier + chunks.reshape(-1, stages).sum(0) * count).max()) + plan.host_ns
        each_ns = float(needs[0].sum())
        if _gathers_each(plan):
            each_ns += self._copying_ns.get(_share_of_weights(plan), 0)
            each_ns = max(each_ns, self._sending_ns.get(_sharding(plan), 0))
        return each_ns * count + plan.host_ns

    def overflows(self, needs: Needs, plan: Plan, share: Share) -> bool:
        """Whether the first stage or the last has no room for its first backward pass."""
        sizes = (tp for tp in range(share.tp, 0, -1) if (tp, share.rest) in self._parameters)
        if not (tp := next((tp for tp in sizes if not share.tp % tp), None)):
            return False
        for stage in {0, plan.layout.pp - 1}:
            key = tp, share.rest, _sharding(plan), plan.virtual_stages, plan.micro_batches > 1, stage
            if key not in self._resident:
                own = {unit for chunk in plan.chunks(self._units)[stage :: plan.layout.pp] for unit in chunk}
                parameters = [
                    each for each in self._parameters[tp, share.rest] if own.intersection(each.units)
                ]
                self._resident[key] = _resident_bytes(parameters, share.tp // tp, plan)
            if self._device.excess_bytes(self._resident[key] + int(_live_bytes(needs, plan, stage))) > 0:
                return True
        return False


def _gathers_each(plan: Plan) -> bool:
    return plan.recipe.zero == 3 and plan.layout.pp == 1


def _share_of_weights(plan: Plan) -> tuple[object, ...]:
    return plan.layout.tp, plan.layout.ep, plan.layout.pp


def _sharding(plan: Plan) -> tuple[object, ...]:
    return *_share_of_weights(plan), plan.layout.stage, plan.recipe.zero, plan.recipe.shard_size


def _by_chunk(values: Needs, plan: Plan) -> Needs:
    return np.add.reduceat(values, _starts(len(values) - 2, plan.layout.pp * plan.virtual_stages))


@lru_cache(4096)
def _starts(layers: int, chunks: int) -> NDArray[np.int64]:
    return np.array([chunk.start for chunk in chunks_of(layers, chunks)])


def _live_bytes(needs: Needs, plan: Plan, stage: int) -> float:
    stages, count = plan.layout.pp, plan.micro_batches
    if stages == 1:
        return float(needs[1].sum() + needs[2, -1])
    held = _in_flight(plan.recipe.schedule, stage, stages, plan.virtual_stages, count)
    return float(_by_chunk(needs[1], plan)[held].sum() + needs[2, -1] * (stage == stages - 1))


@lru_cache(4096)
def _in_flight(schedule: str, stage: int, stages: int, virtual_stages: int, count: int) -> NDArray[np.int64]:
    """The chunk of each forward pass that comes before any backward pass."""
    actions = actions_of(schedule, stage, stages, virtual_stages, count)
    return np.array([action.chunk for action in takewhile(lambda action: not action.is_backward, actions)])


def _resident_bytes(parameters: Sequence[Parameter], parts: int, plan: Plan) -> int:
    """If all parameters but the experts' are cut into so many parts, with no padding."""

    def cut(each: Parameter, parts: int) -> Parameter:
        elements, size, state = (n // parts for n in (each.elements, each.weight_bytes, each.state_bytes))
        return Parameter(each.units, elements or 1, elements or 1, size, each.is_expert, state)

    shares = [cut(each, 1 if each.is_expert else parts) for each in parameters]
    state = State(shares, plan.recipe, plan.layout, plan.micro_batches)
    size = sum(state.resident_bytes().values())
    if state.reduces_each and plan.micro_batches > 1:
        size += state.reduced_bytes(state.trained)
    if state.gathers_each and plan.recipe.zero == 2:  # they stay whole until their backward pass
        size += sum(each.weight_bytes for each in shares)
    return size
