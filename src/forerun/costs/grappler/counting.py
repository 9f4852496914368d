"""What a rule is given, and what it answers."""

from collections.abc import Callable
from typing import NamedTuple

from forerun.graph.op import Op
from forerun.graph.tensor import BITS, TensorSpec


class Count(NamedTuple):
    operations: int
    bytes: int
    flat: bool = False
    """Each operation takes 1 ns, on any device."""
    no_rule: bool = False
    failure: str = ""
    """Why the rule gave up, and charged nothing."""


class Shapes:
    """An op's tensors as a rule reads them. It notes whenever 1 had to stand for an unknown dimension."""

    def __init__(self, op: Op) -> None:
        self.op = op
        self.inputs = [spec for spec in op.inputs if spec is not None]
        self.outputs = op.outputs
        self.unknown = False

    def count(self, spec: TensorSpec) -> int:
        self.unknown |= not spec.known
        return spec.size

    def size(self, *specs: TensorSpec) -> int:
        return sum(self.bytes_of(self.count(spec), spec) for spec in specs)

    def dims(self, spec: TensorSpec, rank: int) -> tuple[int, ...]:
        """Exactly `rank` of them, filled up with ones."""
        dims = spec.dims
        self.unknown |= not spec.known or len(dims) != rank
        return (dims + (1,) * rank)[:rank]

    @staticmethod
    def bytes_of(elements: int, like: TensorSpec) -> int:
        return (elements * BITS[like.dtype] + 7) // 8

    def moving_all(self, operations: int) -> Count:
        """For an op that reads all its inputs and writes all its outputs."""
        return Count(operations, self.size(*self.inputs, *self.outputs))


Rule = Callable[[Shapes], Count]


def no_rule(shapes: Shapes) -> Count:
    return shapes.moving_all(0)._replace(no_rule=True)


def flat(shapes: Shapes, ns: int = 1) -> Count:
    shapes.size(*shapes.outputs)
    return Count(ns, 0, flat=True)
