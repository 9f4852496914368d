"""Loop, Scan and SequenceMap in the same terms: how often the body runs, and on what shapes.

The body is first walked with the trip number and the carried values unknown. If that leaves something
open (when the loop ends, a size, a branch), it is followed trip by trip with all that is known.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, islice, takewhile
from typing import NamedTuple

import numpy as np

from forerun.errors import InputError
from forerun.formats.choices import trips_statement
from forerun.formats.facts import common_spec
from forerun.formats.onnx.facts import MAX_ITEMS, Fact, sequence_of
from forerun.formats.onnx.outline import Step
from forerun.formats.onnx.walk import Trace, Walk
from forerun.graph.tensor import TensorSpec

NO_LIMIT = 2**31 - 1  # exporters write the largest int32 or int64 as the trip count of a while loop


class Loop:
    """The three ops as one: inputs that are carried or scanned, and results that are carried or stacked."""

    counters = 0
    """How many of the body's first inputs the loop itself makes."""
    controls: Sequence[str] = ()
    carried: Sequence[str] = ()
    scanned: Sequence[str] = ()
    limit: int | None = None
    has_condition = False
    starts: int | None = 1
    batched = False
    """Before opset 9, all tensors of a Scan have a batch axis first."""

    def __init__(self, step: Step, facts: Mapping[str, Fact]) -> None:
        self.step, self._facts = step, facts
        try:
            self.body = step.bodies["body"]
            self._describe()
            inputs = [*self.carried, *self.scanned]
            first = self.counters // 2
            self.conditions, results = self.body.outputs[:first], self.body.outputs[first:]
            self.carried_results = results[: len(self.carried)]
            self.stacked_results = results[len(self.carried) :]
            if not all(inputs) or len(self.body.inputs) != self.counters + len(inputs):
                raise ValueError("its inputs do not match those of its body")
            if len(results) < max(len(self.carried), len(step.outputs)):
                raise ValueError("its body has too few outputs")
            self.entry(None, [facts[tensor] for tensor in self.carried])
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(f'node "{step.name}" is not a valid {step.type}: {error}') from None

    def _describe(self) -> None:
        raise NotImplementedError

    def entry(self, trip: int | None, carried: Sequence[Fact]) -> list[Fact]:
        """The body's inputs on one trip, or on any."""
        raise NotImplementedError

    def stack(self, position: int, results: Sequence[Fact], trips: int) -> Fact:
        """`results` has one for each trip, or one for all."""
        return _stacked(results, trips, 0)


class _While(Loop):
    counters = 2

    def _describe(self) -> None:
        limit, condition, *self.carried = (*self.step.inputs, "", "")[: max(2, len(self.step.inputs))]
        self.controls = [tensor for tensor in (limit, condition) if tensor]
        self.limit = self._facts[limit].scalar if limit else NO_LIMIT
        self.starts = self._facts[condition].scalar if condition else 1
        self.has_condition = bool(condition) or not limit

    def entry(self, trip: int | None, carried: Sequence[Fact]) -> list[Fact]:
        number = Fact(TensorSpec((), "int64"), None if trip is None else np.array(trip, np.int64))
        return [number, Fact(TensorSpec((), "bool"), np.array(True)), *carried]


class _Scan(Loop):
    def _describe(self) -> None:
        self.batched = self.step.attributes["opset"] < 9
        inputs = self.step.inputs[self.batched :]
        count = self.step.attributes["num_scan_inputs"]
        self.carried, self.scanned = inputs[:-count], inputs[-count:]
        self._axes = self.step.attributes.get("scan_input_axes", (int(self.batched),) * count)
        shape = self._facts[self.scanned[0]].spec.shape
        self._grid = shape[:2] if shape and self.batched else (None, None)
        if self.batched:
            self.limit = None if None in self._grid else TensorSpec(self._grid).size
        else:
            self.limit = shape[self._axes[0]] if shape else None

    def entry(self, trip: int | None, carried: Sequence[Fact]) -> list[Fact]:
        slices = [_without(self._facts[t], axis) for t, axis in zip(self.scanned, self._axes, strict=True)]
        if self.batched:
            return [_without(fact, 0) for fact in (*(self._facts[t] for t in self.carried), *slices)]
        return [*carried, *slices]

    def stack(self, position: int, results: Sequence[Fact], trips: int) -> Fact:
        if self.batched:
            return _stacked([_stacked(results, self._grid[1], 0)], self._grid[0], 0)
        axes = self.step.attributes.get("scan_output_axes", ())
        return _stacked(results, trips, axes[position] if position < len(axes) else 0)


class _SequenceMap(Loop):
    def _describe(self) -> None:
        self.scanned = self.step.inputs
        items = self._facts[self.scanned[0]].items
        self.limit = None if items is None else len(items)

    def entry(self, trip: int | None, carried: Sequence[Fact]) -> list[Fact]:
        facts = [self._facts[tensor] for tensor in self.scanned]
        members = [_members(fact, trip) for fact in facts]
        return [Fact(common_spec(some or [fact])) for some, fact in zip(members, facts, strict=True)]

    def stack(self, position: int, results: Sequence[Fact], trips: int) -> Fact:
        if self.limit is None or trips > MAX_ITEMS:
            return Fact(TensorSpec(None, results[0].spec.dtype))
        return sequence_of(results if len(results) == trips else [results[0]] * trips, results[0].spec.dtype)


LOOP_KINDS: dict[str, type[Loop]] = {"Loop": _While, "Scan": _Scan, "SequenceMap": _SequenceMap}


def _members(fact: Fact, trip: int | None) -> list[Fact]:
    """Of a sequence: the one for this trip, or all."""
    if not fact.items or trip is None:
        return list(fact.items or ())
    return [fact.items[trip]] if trip < len(fact.items) else []


def _without(fact: Fact, axis: int) -> Fact:
    if fact.spec.shape is None:
        return Fact(fact.spec)
    dims = list(fact.spec.shape)
    del dims[axis]
    return Fact(replace(fact.spec, shape=tuple(dims)))


def _stacked(results: Sequence[Fact], count: int | None, axis: int) -> Fact:
    spec = common_spec(results)
    if spec.shape is None:
        return Fact(spec)
    axis %= len(spec.shape) + 1
    return Fact(replace(spec, shape=(*spec.shape[:axis], count, *spec.shape[axis:])))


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
    entries = zip(loop.entry(None, typical.carried), any_entry, strict=True)
    steady = all(second.form == first.form for second, first in entries)
    settled = not typical.trace.warnings and not any(node.op.unknown_shapes for node in typical.trace.nodes)
    regular = steady and settled
    trips = given or _count_trips(walk, loop, typical, initial, regular)
    assumed = trips is None or (given is None and loop.starts is None)
    if trips is None:
        trips = loop.limit if loop.limit is not None and loop.limit < NO_LIMIT else 1
    _state(walk, loop, trips, assumed)

    followed = [] if regular else list(islice(_follow(walk, loop, initial), trips))
    carried, stacked = [fact.varying() for fact in typical.carried], [typical.stacked]
    if len(followed) == trips:
        flops = [trip.trace.cost for trip in followed]
        mean = [sum(column) / trips for column in zip(*flops, strict=True)]
        nearest = min(range(trips), key=lambda i: [abs(a - b) for a, b in zip(flops[i], mean, strict=True)])
        chosen = followed[nearest]
        carried = [replace(fact, constant=False) for fact in followed[-1].carried]
        stacked = [trip.stacked for trip in followed]
        uneven = len({_cost_of_tensors(trip.trace) for trip in followed}) > 1
        how = f"all are timed like trip {nearest + 1}, which is nearest to the mean"
    else:
        uneven, how = not steady, "all are timed like the first, because there are too many to follow"
        if not steady:
            carried = [Fact(common_spec(pair)) for pair in zip(initial, carried, strict=True)]
    if uneven:
        walk.trace.warnings.append(f'the trips of {loop.step.type} "{loop.step.name}" differ in size; {how}')
    walk.facts.update(chosen.facts)
    outputs = [fact.varying() for fact in initial] if loop.batched else carried
    outputs += [loop.stack(i, results, trips) for i, results in enumerate(zip(*stacked, strict=True))]
    return Repetition(trips, chosen.entry, chosen.trace, outputs, assumed or uneven)


def _cost_of_tensors(trace: Trace) -> tuple[int, int]:
    """Without the ops on sequences, which grow as a loop gathers its results."""
    return Trace(
        [node for node in trace.nodes if "Sequence" not in node.op.type and node.op.type != "Identity"]
    ).cost


def _no_trips(walk: Walk, loop: Loop, initial: list[Fact], entry: list[Fact]) -> Repetition:
    _state(walk, loop, 0, assumed=False)
    try:
        results = _walk_trip(walk, loop, entry).stacked
    except InputError:  # a body that never runs need not fit its inputs
        results = [Fact(TensorSpec(()))] * len(loop.stacked_results)
    outputs = [*(fact.varying() for fact in initial), *(loop.stack(i, [r], 0) for i, r in enumerate(results))]
    return Repetition(0, entry, Trace(), outputs, assumed=False)


def _state(walk: Walk, loop: Loop, trips: int, assumed: bool) -> None:
    given = loop.step.name in walk.bindings.trips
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
    followed = []
    for trip in islice(_follow(walk, loop, initial, _deciding_steps(loop) if regular else None), loop.limit):
        followed.append(trip.goes_on)
        if not trip.goes_on:
            break
    ended = bool(followed) and (followed[-1] == 0 or len(followed) == loop.limit)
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


def _follow(walk: Walk, loop: Loop, carried: list[Fact], steps: list[Step] | None = None) -> Iterator[_Trip]:
    """Trip after trip, for as long as the budget lasts."""
    for number in takewhile(lambda _: walk.steps_followed < MAX_FOLLOWED_STEPS, count()):
        entry = loop.entry(number, [replace(fact, constant=False) for fact in carried])
        trip = _walk_trip(walk, loop, entry, steps)
        carried = trip.carried
        walk.steps_followed += 1 + len(trip.trace.nodes) + sum(len(f.items or ()) for f in carried) // 64
        yield trip
