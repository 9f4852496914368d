"""Run the search for a goal, and turn what it found into an answer or a refusal."""

from dataclasses import replace
from pkgutil import resolve_name

import numpy as np

from forerun.compiled import Indices, Int64s
from forerun.compiled.dispatch import now
from forerun.errors import InputError
from forerun.search.arrays import inverse
from forerun.search.problem import Budget, NoFitError, Problem, Solution
from forerun.search.space import NO_LIMIT, Space
from forerun.search.tracker import Tracker, line_of, score
from forerun.units import format_bytes

# Each is in the package that is named as its goal, and is slow to import.
_SEARCHES = {"latency": "search:shorten", "throughput": "stages:balance", "memory": "search:lower_peak"}


def solve(problem: Problem, budget: Budget | None = None) -> Solution:
    """Never worse than a valid start. Raises `NoFitError` if nothing that it finds fits."""
    search = resolve_name(f"{__package__}.{problem.goal}.{_SEARCHES[problem.goal]}")
    started = now()
    if not len(problem.program.nodes):
        return Solution(np.zeros(0, np.int32), np.zeros(0, np.int64), 0, 0, "start")
    space = Space(problem)
    if space.tight and space.goal != "memory":
        _check_room(space)
    tracker = Tracker(space, budget or Budget(), started)
    try:
        if space.goal != "memory" and not space.has_choice and tracker.best.score.excess_bytes:
            _reorder_to_fit(tracker)
        search(tracker)
        if tracker.exhausted and tracker.value is not None:
            tracker.prove(tracker.value)
        if problem.stage_ns is not None and tracker.value is not None and space.has_choice:
            from forerun.search.fewer_stages import with_fewer_stages

            tracker.best = with_fewer_stages(tracker, problem.stage_ns)
    except KeyboardInterrupt:
        tracker.interrupted = True
    return _solution(tracker)


def _reorder_to_fit(tracker: Tracker) -> None:
    """With every node's device settled, only the order can make room."""
    budget, space = tracker.budget, tracker.space
    half = replace(
        budget,
        time_limit_s=max(tracker.seconds_left / 2, 0) if np.isfinite(tracker.seconds_left) else None,
        iterations=budget.iterations and budget.iterations // 2,
        on_progress=None,
    )
    lowest = solve(Problem(space.program, "memory", placement=space.placement, order=space.order), half)
    tracker.offer(lowest.placement, lowest.order, lowest.method)
    tracker.interrupted = lowest.interrupted


def _solution(tracker: Tracker) -> Solution:
    space, (placement, order, verdict, method) = tracker.space, tracker.best
    line = line_of(space, placement) if space.contiguous else []
    if line is None:
        raise InputError(
            "found no split into contiguous stages that respects the pins, the groups and where each node "
            "can run; --unrestricted would find one"
        )
    if verdict.faults:
        space.simulated(placement, order)  # names the missing link
    if verdict.excess_bytes:
        raise _overflow(space, placement, order, proved=tracker.exhausted)
    if line and space.rules.precedence is None:
        by_stage = order[np.argsort(inverse(np.array(line), space.devices)[placement[order]], kind="stable")]
        # The order moves a host and the transfers in time, and so changes what is live at once.
        if not space.tight or score(space, placement, by_stage) == verdict:
            order = by_stage
    tracker.report(final=True)
    stopped = tracker.interrupted or tracker.budget.stop.is_set()
    return Solution(placement, order, verdict.value, tracker.bound, method, tracker.scope, (*line,), stopped)


def _check_room(space: Space) -> None:
    """Refuse at once what no search could fit."""
    names, capacity = space.program.cluster.names, space.capacity
    usable = space.allowed.any(axis=0)
    weights, step = int(space.program.residents.bytes.sum()), int(space.step_bytes.max())
    room = sum(capacity[usable].tolist())
    if room < NO_LIMIT and weights + step > room:
        where = f'"{names[usable.argmax()]}" has' if usable.sum() == 1 else f"the {usable.sum()} devices have"
        raise NoFitError(
            f"nothing fits: the model needs at least {_parts(weights + step, weights)},"
            f" and {where} {_short(weights + step, room)}"
        )
    roomiest = np.where(space.allowed[space.leaders], capacity, -1).argmax(axis=1)
    short = space.unit_bytes - capacity[roomiest]
    if short[unit := int(short.argmax())] > 0:
        others = np.count_nonzero(space.unit == unit) - 1
        what = f'"{space.program.names[space.leaders[unit]]}"' + (" with its group" if others else "")
        needed, device = space.unit_bytes[unit], roomiest[unit]
        parts = _parts(needed, space.unit_weight_bytes[unit])
        raise NoFitError(
            f"nothing fits: {what} needs at least {parts}, and the largest device"
            f' that it may use, "{names[device]}", has {_short(needed, capacity[device])}'
        )


def _overflow(space: Space, placement: Indices, order: Int64s, *, proved: bool) -> NoFitError:
    timeline = space.simulated(placement, order)
    needed = space.needed_bytes(timeline)
    short = needed - space.capacity
    device, others = int(short.argmax()), int(np.count_nonzero(short > 0)) - 1
    resident = timeline.persistent_bytes[device] + timeline.input_bytes[device]
    parts = _parts(needed[device], resident, max(needed[device] - timeline.peak_bytes[device], 0))
    verdict = "nothing fits" if proved else "found no plan that fits"
    in_line = space.contiguous and space.has_choice
    return NoFitError(
        f"{verdict}{' in contiguous stages' if in_line else ''}:"
        f' the nearest needs {parts} on "{space.program.cluster.names[device]}",'
        f" which has {_short(needed[device], space.capacity[device])}"
        + (f", and by {format_bytes(short[short > 0].sum())} on all devices together" if others else "")
        + ("" if proved else "; a longer --time-limit may find one")
        + ("; --unrestricted tries other splits too" if in_line else "")
    )


def _parts(needed: int, resident: int, overhead: int = 0) -> str:
    whole, weights, activations = map(format_bytes, (needed, resident, needed - resident - overhead))
    runtime = f", the runtime's overhead {format_bytes(overhead)}" if overhead else ""
    return f"{whole} (weights and inputs {weights}, activations {activations}{runtime})"


def _short(needed: int, room: int) -> str:
    return f"{format_bytes(room)}: short by {format_bytes(needed - room)}"
