"""How often a loop runs, found by following only the counters that its condition depends on."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np

from forerun.formats.choices import trips_statement
from forerun.formats.facts import common_spec
from forerun.formats.tensorflow import kinds
from forerun.formats.tensorflow.facts import HANDED_ON, Fact, Facts
from forerun.formats.tensorflow.inference import Inference
from forerun.formats.tensorflow.trace import Remark, WalkedBody
from forerun.formats.tensorflow.values import EVALUATED
from forerun.graph.graph import Port

_MOST_FOLLOWED_NODES = 20_000
"""For a counter that does not go in equal steps, and so is followed trip by trip."""
_ADDITIVE = HANDED_ON | {"Add", "AddV2", "Sub"}
_CONVEX = _ADDITIVE | {"Less", "LessEqual", "Greater", "GreaterEqual", "LogicalAnd", "Cast", "Squeeze"}

State = Mapping[int, Fact]
"""Loop variables by position."""


class LoopPart(NamedTuple):
    """The condition or the body of a loop, walked without knowing which trip it is."""

    trace: WalkedBody
    variables: Mapping[Port, int]
    results: Sequence[Port]


class TripCount(NamedTuple):
    trips: int
    assumed: bool = False
    final: State = MappingProxyType({})
    """The counters after the last trip."""
    given: bool = False

    def remarks(self, node: int, name: str, before: Facts, after: Facts) -> Iterator[Remark]:
        """`before` and `after` are the loop's variables around the first trip."""
        trips, assumed, _, given = self
        text = partial(trips_statement, "loop", trips=trips, assumed=assumed, given=given, at_limit=trips > 1)
        yield Remark(node, name, text, assumed)
        if trips > 1 and any(map(_is_uneven, before, after)):
            uneven = 'the trips of loop "{}" differ in size; all are timed like the first'
            yield Remark(node, name, uneven.format, is_warning=True)


class _Counters:
    def __init__(
        self,
        test: LoopPart,
        step: LoopPart,
        initial: Facts,
        inference: Inference,
        also: Collection[int] = (),
    ) -> None:
        self._test, self._step, self._inference = test, step, inference
        self.test_nodes, wanted = _needs(test, test.results)
        wanted.update(also)
        self.start: dict[int, Fact] = {}
        self.step_nodes: set[int] = set()
        while wanted:
            variable = wanted.pop()
            if variable not in self.start and initial[variable].whole_value is not None:
                self.start[variable] = initial[variable]
                nodes, more = _needs(step, [step.results[variable]])
                self.step_nodes |= nodes
                wanted |= more

    def goes_on(self, state: State) -> int | None:
        return self._run(self._test, self.test_nodes, state, self._test.results)[0].scalar

    def advance(self, state: State) -> State:
        results = self._run(self._step, self.step_nodes, state, [self._step.results[v] for v in state])
        return dict(zip(state, results, strict=True))

    def _run(self, part: LoopPart, nodes: set[int], state: State, wanted: Sequence[Port]) -> list[Fact]:
        body = part.trace.body
        facts = {source: state[variable] for source, variable in part.variables.items() if variable in state}
        for node in sorted(nodes):
            inputs = [facts.get(source) or part.trace.fact(source) for source in body.data_at(node)]
            outputs = self._inference.apply(body.kind_at(node), inputs).facts
            facts.update((Port(node, port), fact) for port, fact in enumerate(outputs))
        return [facts.get(source) or part.trace.fact(source) for source in wanted]

    def strides(self) -> dict[int, int] | None:
        """What each trip adds to each counter, if that is fixed and the condition cannot come true again."""
        test, step = self._test.trace.body, self._step.trace.body
        if any(test.kind_at(node).type not in _CONVEX for node in self.test_nodes) or any(
            step.kind_at(node).type not in _ADDITIVE for node in self.step_nodes
        ):
            return None
        second = self.advance(self.start)
        third = self.advance(second)
        strides = {}
        for variable, fact in self.start.items():
            a, b, c = fact.scalar, second[variable].scalar, third[variable].scalar
            if a is None or b is None or c is None or b - a != c - b:
                return None
            strides[variable] = b - a
        return strides

    def after(self, trips: int, strides: Mapping[int, int]) -> State:
        state = {}
        for variable, fact in self.start.items():
            value = np.full(fact.spec.dims, (fact.scalar or 0) + trips * strides[variable], fact.spec.dtype)
            state[variable] = self._inference.shared(Fact(fact.spec, value))
        return state


def _needs(part: LoopPart, results: Sequence[Port]) -> tuple[set[int], set[int]]:
    """The nodes that lead from loop variables to these results, and those variables."""
    body, nodes, variables, pending = part.trace.body, set[int](), set[int](), list(results)
    while pending:
        source = pending.pop()
        kind = body.kind_at(source.node)
        if part.trace.fact(source).whole_value is not None or source.node in nodes:
            continue
        if source in part.variables:
            variables.add(part.variables[source])
        elif kind.type in EVALUATED - kinds.ENTERS - kinds.EXITS and source.node not in part.trace.problems:
            nodes.add(source.node)
            pending += body.data_at(source.node)[: 1 if kind.type in kinds.SWITCHES else None]
    return nodes, variables


def count_trips(
    test: LoopPart, step: LoopPart, initial: Facts, inference: Inference, given: int | None
) -> TripCount:
    """A loop that data may end early is taken to its limit, and one without any limit to run once."""
    counters = _Counters(test, step, initial, inference)
    count = _derive(counters) if given is None else TripCount(given, given=True)
    # The gradient of a loop runs as often as a counter of the loop itself says at its end.
    final = dict(count.final)
    for variable, fact in enumerate(initial):
        if variable not in final and fact.scalar is not None:
            alone = _Counters(test._replace(results=()), step, initial, inference, {variable})
            with suppress(OverflowError):
                final |= alone.after(count.trips, strides) if (strides := alone.strides()) else {}
    return count._replace(final=final)


def _derive(counters: _Counters) -> TripCount:
    state: State = counters.start
    assumed = False
    if counters.goes_on(state) == 0:
        return TripCount(0, final=state)
    if (strides := counters.strides()) is not None:
        return _by_bisection(counters, strides)
    for trips in range(_MOST_FOLLOWED_NODES // (1 + len(counters.test_nodes) + len(counters.step_nodes))):
        goes_on = counters.goes_on(state)
        if goes_on == 0:
            return TripCount(trips, assumed, state)
        assumed |= goes_on is None
        state, previous = counters.advance(state), state
        if state == previous:
            break
    return TripCount(1, assumed=True)


def _by_bisection(counters: _Counters, strides: Mapping[int, int]) -> TripCount:
    going, ended = 0, 1
    try:
        while counters.goes_on(counters.after(ended, strides)) != 0:
            if ended >= 2**62 or not any(strides.values()):
                return TripCount(1, assumed=True)
            going, ended = ended, 2 * ended
    except OverflowError:  # the counter would pass the range of its type first
        return TripCount(1, assumed=True)
    while ended - going > 1:
        middle = (going + ended) // 2
        has_ended = counters.goes_on(counters.after(middle, strides)) == 0
        going, ended = (going, middle) if has_ended else (middle, ended)
    return TripCount(ended, counters.goes_on(counters.start) is None, counters.after(ended, strides))


def after_loop(first: Fact, second: Fact, trips: int) -> Fact:
    """A loop variable at the end, from what it was before the first trip and after it."""
    if not trips:
        return replace(first.varying(), held=second.held)
    length = None
    if first.length is not None and second.length is not None:
        length = first.length + trips * (second.length - first.length)
    steady = trips == 1 or not _is_uneven(first, second)
    spec = second.spec if steady else common_spec([first, second])
    return Fact(spec, held=second.held, length=length)


def grown_lengths(
    initial: Facts, entry: Facts, count: TripCount, step: Callable[[Facts], Facts]
) -> Iterator[tuple[int, int]]:
    """By position, the lists that grow to fit what is written, where the index rises in equal steps."""
    if count.assumed or not count.trips:
        return
    reached = []
    for trip in (0, count.trips - 1):
        state = [replace(fact, length=0) if fact.length else fact for fact in entry]
        for position, final in count.final.items():
            if (start := initial[position].scalar) is None or final.scalar is None:
                continue
            stride, rest = divmod(final.scalar - start, count.trips)
            if not rest:
                state[position] = Fact(
                    final.spec, np.full(final.spec.dims, start + trip * stride, final.spec.dtype)
                )
        reached.append([fact.length for fact in step(state)])
    for position, (fact, first, last) in enumerate(zip(initial, *reached, strict=True)):
        steady = (
            first
            and last
            and (count.trips == 1 or (first != last and (last - first) % (count.trips - 1) == 0))
        )
        if steady and step(entry)[position].length is None and fact.length is not None:
            yield position, max(fact.length, first or 0, last or 0)


def _is_uneven(first: Fact, second: Fact) -> bool:
    return first.spec.shape != second.spec.shape and first.spec.known
