"""What inference knows of a tensor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from forerun.formats.tensorflow.attributes import Array
from forerun.graph.tensor import Shape, TensorSpec


@dataclass(frozen=True, slots=True, eq=False)
class Fact:
    """Equal facts are made one object (`Inference.shared`), so that they hash by identity."""

    spec: TensorSpec
    value: Array | None = None
    """If only some elements are known, an array of objects with None for the others."""
    constant: bool = False
    """A weight, or the same in every run and on every trip of a loop."""
    held: tuple[TensorSpec, ...] = ()
    """What a handle stands for: a variable, the element of a list, or the members of an optional."""
    length: int | None = None
    """Of a list."""

    @property
    def key(self) -> Hashable:
        value = self.value
        content = None if value is None else tuple(value.flat) if value.dtype == object else value.tobytes()
        return self.spec.shape, self.spec.dtype, content, self.constant, self.held, self.length

    @property
    def whole_value(self) -> Array | None:
        return None if self.value is None or self.value.dtype == object else self.value

    @property
    def scalar(self) -> int | None:
        value = self.whole_value
        sound = value is not None and value.size == 1 and value.dtype.kind != "f"
        return int(value.item()) if sound and value is not None else None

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


def common_shape(shapes: Sequence[Shape | None]) -> Shape | None:
    """What all of them agree on."""
    ranked = [shape for shape in shapes if shape is not None]
    if len(ranked) < len(shapes) or len(set(map(len, ranked))) != 1:
        return None
    return tuple(dims[0] if len(set(dims)) == 1 else None for dims in zip(*ranked, strict=True))


def common_fact(facts: Sequence[Fact]) -> Fact:
    if all(fact is facts[0] for fact in facts):
        return facts[0]
    spec = TensorSpec(common_shape([fact.spec.shape for fact in facts]), facts[0].spec.dtype)
    return Fact(spec, held=max((fact.held for fact in facts), key=len))
