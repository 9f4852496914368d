"""How often the body of a loop runs, and on what shapes.

The body is first walked with the trip number and the carried values unknown. If that leaves something
open (when the loop ends, a size, a branch), it is followed trip by trip with all that is known.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from forerun.errors import InputError
from forerun.formats.choices import trips_statement
from forerun.formats.facts import common_spec
from forerun.formats.onnx.facts import Fact
from forerun.formats.onnx.loops import NO_LIMIT, Loop
from forerun.formats.onnx.outline import Step
from forerun.formats.onnx.walk import Trace, Walk
from forerun.graph.tensor import TensorSpec

MAX_FOLLOWED_STEPS = 40_000
"""Over all loops of a model, so that following them takes seconds at most."""


class _Trip(NamedTuple):
    entry: list[Fact]
    trace: Trace
    goes_on: int | None
    carried: list[Fact]
    stacked: list[Fact]
    facts: dict[str, Fact]


class Repetition(NamedTuple):
    trips: int
    entry: list[Fact]
    """The body's inputs on the trip that stands for all."""
    trace: Trace
    outputs: list[Fact]
    assumed: bool


def repeat(walk: Walk, loop: Loop) -> Repetition:
    """Leaves the walk's facts as those of the trip that stands for all, and states what was taken."""
    initial = [walk.facts[tensor] for tensor in loop.carried]
    given = walk.bindings.trips.get(loop.step.name)
    any_entry = loop.entry(None, [fact.varying() for fact in initial])
    if given == 0 or (given is None and (loop.starts == 0 or (loop.limit is not None and loop.limit <= 0))):
        return _no_trips(walk, loop, initial, any_entry)
    chosen = typical = _walk_trip(walk, loop, any_entry)
    steady = [f.varying().key for f in loop.entry(None, typical.carried)] == [
        f.varying().key for f in any_entry
    ]
    regular = (
        steady and not typical.trace.warnings and all(not n.op.unknown_shapes for n in typical.trace.nodes)
    )
    trips = given or _count_trips(walk, loop, typical, initial, regular)
    assumed = trips is None or (given is None and loop.starts is None)
    if trips is None:
        trips = loop.limit if loop.limit is not None and loop.limit < NO_LIMIT else 1
    _state(walk, loop, trips, assumed=assumed, given=given is not None)

    followed = [] if regular else _follow(walk, loop, initial, trips)
    carried, stacked = [fact.varying() for fact in typical.carried], [typical.stacked]
    if len(followed) == trips:
        flops = [trip.trace.cost for trip in followed]
        mean = [sum(column) / trips for column in zip(*flops, strict=True)]
        nearest = min(range(trips), key=lambda i: [abs(a - b) for a, b in zip(flops[i], mean, strict=True)])
        chosen = followed[nearest]
        carried, stacked = (
            [replace(f, constant=False) for f in followed[-1].carried],
            [t.stacked for t in followed],
        )
        uneven = len({_cost_of_tensors(trip.trace) for trip in followed}) > 1
        how = f"all are costed as trip {nearest + 1}, the nearest to the mean"
    else:
        uneven, how = not steady, "all are costed as the first, as they are too many to follow"
        if not steady:
            carried = [Fact(common_spec(pair)) for pair in zip(initial, carried, strict=True)]
    if uneven:
        walk.trace.warnings.append(f'the trips of {loop.step.type} "{loop.step.name}" differ in size; {how}')
    walk.facts.update(chosen.facts)
    outputs = [loop.final(position, fact) for position, fact in enumerate(carried)]
    outputs += [loop.stack(i, results, trips) for i, results in enumerate(zip(*stacked, strict=True))]
    return Repetition(trips, chosen.entry, chosen.trace, outputs, assumed or uneven)


def _cost_of_tensors(trace: Trace) -> tuple[int, int]:
    """Without the ops on sequences, which grow as a loop gathers its results."""
    return Trace(
        [node for node in trace.nodes if "Sequence" not in node.op.type and node.op.type != "Identity"]
    ).cost


def _no_trips(walk: Walk, loop: Loop, initial: list[Fact], entry: list[Fact]) -> Repetition:
    _state(walk, loop, 0, assumed=False, given=loop.step.name in walk.bindings.trips)
    try:
        results = _walk_trip(walk, loop, entry).stacked
    except InputError:  # a body that never runs need not fit its inputs
        results = [Fact(TensorSpec(()))] * len(loop.stacked_results)
    outputs = [*(fact.varying() for fact in initial), *(loop.stack(i, [r], 0) for i, r in enumerate(results))]
    return Repetition(0, entry, Trace(), outputs, assumed=False)


def _state(walk: Walk, loop: Loop, trips: int, *, assumed: bool, given: bool) -> None:
    statement = trips_statement(
        loop.step.type, loop.step.name, trips, assumed=assumed, given=given, at_limit=trips == loop.limit
    )
    (walk.trace.warnings if assumed else walk.trace.notes).append(statement)


def _walk_trip(walk: Walk, loop: Loop, entry: list[Fact], steps: Sequence[Step] | None = None) -> _Trip:
    walk.facts.update(zip(loop.body.inputs, entry, strict=True))
    with walk.aside() as trace:
        walk.run(loop.body, steps)
    return _Trip(
        entry,
        trace,
        walk.facts[loop.conditions[0]].scalar if loop.has_condition else 1,
        [walk.facts[tensor] for tensor in loop.carried_results],
        [walk.facts[tensor] for tensor in loop.stacked_results],
        {tensor: walk.facts[tensor] for tensor in loop.body.outputs},
    )


def _count_trips(walk: Walk, loop: Loop, typical: _Trip, initial: list[Fact], regular: bool) -> int | None:
    """None unless the count follows from what is known."""
    if loop.limit is None:
        return None
    if not loop.has_condition or (typical.goes_on and regular):
        return loop.limit if loop.limit < NO_LIMIT or not loop.has_condition else None
    followed = _follow(
        walk, loop, initial, loop.limit, _deciding_steps(loop) if regular else None, counting=True
    )
    ended = bool(followed) and (followed[-1].goes_on == 0 or len(followed) == loop.limit)
    return len(followed) if ended else loop.limit if typical.goes_on and loop.limit < NO_LIMIT else None


def _deciding_steps(loop: Loop) -> list[Step]:
    """The steps that the loop's condition depends on, on this trip or an earlier one."""
    sources = dict(zip(loop.body.inputs[loop.counters :], loop.carried_results, strict=False))
    wanted = set(loop.conditions)
    while True:
        steps, tensors = loop.body.upstream(wanted)
        if (more := {sources[tensor] for tensor in tensors if tensor in sources}) <= wanted:
            return [step for step in loop.body.steps if step in steps]
        wanted |= more


def _follow(
    walk: Walk,
    loop: Loop,
    carried: list[Fact],
    most: int,
    steps: Sequence[Step] | None = None,
    *,
    counting: bool = False,
) -> list[_Trip]:
    """Trip after trip, for as long as the budget lasts and, if `counting`, the loop is known to go on."""
    trips: list[_Trip] = []
    while len(trips) < most and walk.steps_followed < MAX_FOLLOWED_STEPS:
        entry = loop.entry(len(trips), [replace(fact, constant=False) for fact in carried])
        trips.append(_walk_trip(walk, loop, entry, steps))
        carried = trips[-1].carried
        walk.steps_followed += 1 + len(trips[-1].trace.nodes) + sum(len(f.items or ()) for f in carried) // 64
        if counting and not trips[-1].goes_on:
            break
    return trips
