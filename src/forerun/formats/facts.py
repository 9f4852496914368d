"""What a reader that infers shapes knows of a tensor. Each adds what its format's containers hold."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from forerun.graph.tensor import TensorSpec

Array = NDArray[Any]


@dataclass(slots=True, eq=False)
class TensorFact:
    spec: TensorSpec
    value: Array | None = None
    """If only some elements are known, an array of objects with None for the others."""
    constant: bool = False
    """A weight, or the same in every run and on every trip of a loop."""

    @property
    def tensor_key(self) -> Hashable:
        """Equal if these three fields are."""
        value = self.value
        content = None if value is None else tuple(value.flat) if value.dtype == object else value.tobytes()
        return self.spec.shape, self.spec.dtype, content, self.constant

    @property
    def whole_value(self) -> Array | None:
        return None if self.value is None or self.value.dtype == object else self.value

    @property
    def scalar(self) -> int | None:
        """Of an integer or a condition."""
        value = self.whole_value
        if value is None or value.size != 1 or value.dtype.kind == "f":
            return None
        return int(value.item())


def common_spec(facts: Sequence[TensorFact]) -> TensorSpec:
    """What all of them agree on."""
    shapes = [fact.spec.shape for fact in facts if fact.spec.shape is not None]
    if len(shapes) < len(facts) or len(set(map(len, shapes))) > 1:
        return TensorSpec(None, facts[0].spec.dtype)
    agreed = tuple(dims[0] if len(set(dims)) == 1 else None for dims in zip(*shapes, strict=True))
    return TensorSpec(agreed, facts[0].spec.dtype)
