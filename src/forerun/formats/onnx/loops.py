"""Loop, Scan and SequenceMap, described in the same terms."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from forerun.errors import InputError
from forerun.formats.facts import common_spec
from forerun.formats.onnx.facts import Fact, sequence_of
from forerun.formats.onnx.outline import Step
from forerun.formats.onnx.sequences import MAX_ITEMS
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

    def __init__(self, step: Step, facts: Mapping[str, Fact]) -> None:
        self.step, self._facts = step, facts
        try:
            self.body = step.bodies["body"]
            self._describe()
            inputs = [*self.carried, *self.scanned]
            results = len(self.body.outputs) - len(self.conditions)
            if not all(inputs) or len(self.body.inputs) != self.counters + len(inputs):
                raise ValueError("its inputs do not match those of its body")
            if results < max(len(self.carried), len(step.outputs)):
                raise ValueError("its body has too few outputs")
            self.entry(None, [facts[tensor] for tensor in self.carried])
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise InputError(f'node "{step.name}" is not a valid {step.type}: {error}') from None

    @property
    def conditions(self) -> list[str]:
        return self.body.outputs[: self.counters // 2]

    @property
    def carried_results(self) -> list[str]:
        return self.body.outputs[len(self.conditions) :][: len(self.carried)]

    @property
    def stacked_results(self) -> list[str]:
        return self.body.outputs[len(self.conditions) + len(self.carried) :]

    def _describe(self) -> None:
        raise NotImplementedError

    def entry(self, trip: int | None, carried: Sequence[Fact]) -> list[Fact]:
        """The body's inputs on one trip, or on any."""
        raise NotImplementedError

    def final(self, position: int, result: Fact) -> Fact:
        return result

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
        self._batched = self.step.attributes["opset"] < 9  # then all have a batch axis first
        inputs = self.step.inputs[self._batched :]
        count = self.step.attributes["num_scan_inputs"]
        self.carried, self.scanned = inputs[:-count], inputs[-count:]
        self._axes = self.step.attributes.get("scan_input_axes", (int(self._batched),) * count)
        shape = self._facts[self.scanned[0]].spec.shape
        self._grid = shape[:2] if shape and self._batched else (None, None)
        if self._batched:
            self.limit = None if None in self._grid else TensorSpec(self._grid).size
        else:
            self.limit = shape[self._axes[0]] if shape else None

    def entry(self, trip: int | None, carried: Sequence[Fact]) -> list[Fact]:
        slices = [_without(self._facts[t], axis) for t, axis in zip(self.scanned, self._axes, strict=True)]
        if self._batched:
            return [_without(fact, 0) for fact in (*(self._facts[t] for t in self.carried), *slices)]
        return [*carried, *slices]

    def final(self, position: int, result: Fact) -> Fact:
        return self._facts[self.carried[position]].varying() if self._batched else result

    def stack(self, position: int, results: Sequence[Fact], trips: int) -> Fact:
        if self._batched:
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
        members = [
            (fact.items if trip is None else fact.items[trip:][:1]) if fact.items else () for fact in facts
        ]
        return [Fact(common_spec(some or [fact])) for some, fact in zip(members, facts, strict=True)]

    def stack(self, position: int, results: Sequence[Fact], trips: int) -> Fact:
        if self.limit is None or trips > MAX_ITEMS:
            return Fact(TensorSpec(None, results[0].spec.dtype))
        return sequence_of(results if len(results) == trips else [results[0]] * trips, results[0].spec.dtype)


LOOP_KINDS: dict[str, type[Loop]] = {"Loop": _While, "Scan": _Scan, "SequenceMap": _SequenceMap}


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
