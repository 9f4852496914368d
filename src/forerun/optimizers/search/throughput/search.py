"""Stages along one order, then the exact dynamic programme, then annealing from the best of them."""

import numpy as np

from forerun.compiled import Int64s
from forerun.optimizers.search.annealing import anneal
from forerun.optimizers.search.constraints import can_prove
from forerun.optimizers.search.scoring import needed_bytes
from forerun.optimizers.search.simulated import anneal_simulated, try_everything
from forerun.optimizers.search.throughput.balance import BalanceChain
from forerun.optimizers.search.throughput.blocks import Blocks, stage_blocks, unit_blocks, without_leaves
from forerun.optimizers.search.throughput.bounds import prove_islands, work_bound
from forerun.optimizers.search.throughput.exact import is_small, prove_interval
from forerun.optimizers.search.throughput.stages import split_along_order, split_exactly
from forerun.optimizers.search.tracker import Tracker
from forerun.schedule.simulate import simulate

_OTHER_ORDERS = 8


def balance(tracker: Tracker) -> None:
    space = tracker.space
    simulated = not space.rules.departs
    in_line = stage_blocks(space)
    blocks = in_line if space.contiguous else unit_blocks(space)
    if not blocks.allowed.any(axis=1).all():
        return
    tracker.prove(work_bound(blocks))
    if space.has_choice:
        split_along_order(tracker, in_line)
    elif tracker.value is not None:  # the order changes no load
        tracker.exhausted = True
    if tracker.open and not split_exactly(tracker, in_line, 0.85 if space.contiguous else 0.05):
        for _ in zip(range(_OTHER_ORDERS), tracker.turns(0.1, least=2), strict=False):
            split_along_order(tracker, in_line, shuffled=True)
    if simulated:
        try_everything(tracker)
    if not tracker.open:
        return
    relaxed = without_leaves(blocks, weigh=False)
    prove_islands(tracker, relaxed, 0.1)
    if not space.tight:
        blocks = relaxed
    if is_small(relaxed) and not space.contiguous:
        _improve(tracker, blocks, 0.4)
        if can_prove(tracker):
            prove_interval(tracker, relaxed, 0.4)
    _improve(tracker, blocks, 1.0)


def _improve(tracker: Tracker, blocks: Blocks, share: float) -> None:
    space = tracker.space

    def by_loads(part: float, room: Int64s, exact: bool = False) -> bool:
        if not space.has_choice:
            return False
        return anneal(tracker, lambda dice: BalanceChain(blocks, room, dice), part * share, exact=exact)

    if not space.tight or space.rules.weights_only:
        by_loads(1.0, space.capacity, exact=True)
    elif space.rules.departs:
        by_loads(1.0, _room_for_residents(tracker))
    else:
        if by_loads(0.2, _room_for_residents(tracker)):
            by_loads(0.5, _room_for_residents(tracker))
        anneal_simulated(tracker, share)


def _room_for_residents(tracker: Tracker) -> Int64s:
    """Each device's memory, less the activations that it has in the best plan."""
    space, best = tracker.space, tracker.best
    if best.score.faults:
        return space.capacity
    timeline = simulate(space.program, best.placement, order=best.order)
    live = needed_bytes(space, timeline) - timeline.persistent_bytes - timeline.input_bytes
    room: Int64s = space.capacity - np.where(live > 0, live, live.max())
    return room
