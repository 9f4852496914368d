"""What inference knows of a tensor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from forerun.formats.facts import TensorFact, common_spec
from forerun.graph.tensor import Shape, TensorSpec


@dataclass(slots=True, eq=False)
class Fact(TensorFact):
    """Equal facts are made one object (`Inference.shared`), so that they hash by identity."""

    held: tuple[TensorSpec, ...] = ()
    """What a handle stands for: a variable, the element of a list, or the members of an optional."""
    length: int | None = None
    """Of a list."""

    @property
    def key(self) -> Hashable:
        return self.tensor_key, self.held, self.length

    def varying(self) -> "Fact":
        """The same shape, with contents that are not known."""
        return Fact(self.spec, held=self.held, length=self.length)


def refined(shape: Shape | None, other: Shape | None) -> Shape | None:
    """With what is open taken from another description of the same tensor, unless the two clash."""
    if shape is None or other is None:
        return other if shape is None else shape
    pairs = list(zip(shape, other, strict=False))
    if len(shape) != len(other) or any(a != b and None not in (a, b) for a, b in pairs):
        return shape
    return tuple(b if a is None else a for a, b in pairs)


def common_fact(facts: Sequence[Fact]) -> Fact:
    if all(fact is facts[0] for fact in facts):
        return facts[0]
    return Fact(common_spec(facts), held=max((fact.held for fact in facts), key=len))
