"""What the forward pass knows of a tensor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from forerun.formats.onnx.tensors import Array
from forerun.graph.tensor import TensorSpec

LEFT_OUT = TensorSpec((0,), "float32")
"""Holds the place of an optional output that is not asked for."""


@dataclass(slots=True, eq=False)
class Fact:
    spec: TensorSpec
    value: Array | None = None
    """If only some elements are known, an array of objects with None for the others."""
    constant: bool = False
    """The same in every run and on every trip of a loop."""
    blocked: bool = False
    """Its value would be known, were it not for an unknown shape upstream."""
    items: "tuple[Fact, ...] | None" = None
    """The members of a sequence, whose `spec` is all their elements laid end to end."""
    absent: bool = False
    """An optional that holds nothing."""
    key: Hashable = field(init=False)

    def __post_init__(self) -> None:
        value = self.value
        content = None if value is None else tuple(value.flat) if value.dtype == object else value.tobytes()
        members = None if self.items is None else tuple(item.key for item in self.items)
        self.key = (
            self.spec.shape,
            self.spec.dtype,
            content,
            self.constant,
            self.blocked,
            members,
            self.absent,
        )

    @property
    def whole_value(self) -> Array | None:
        return None if self.value is None or self.value.dtype == object else self.value

    @property
    def scalar(self) -> int | None:
        value = self.whole_value
        return (
            int(value.item()) if value is not None and value.size == 1 and value.dtype.kind != "f" else None
        )

    def varying(self) -> "Fact":
        """The same shape, with contents that are not known."""
        return Fact(
            self.spec, items=self.items and tuple(item.varying() for item in self.items), absent=self.absent
        )


def sequence_of(items: Sequence[Fact], dtype: str) -> Fact:
    size = sum(item.spec.size for item in items) if all(item.spec.known for item in items) else None
    return Fact(TensorSpec((size,), items[0].spec.dtype if items else dtype), items=tuple(items))


def common_spec(specs: Sequence[TensorSpec]) -> TensorSpec:
    """What all of them agree on."""
    shapes = [spec.shape for spec in specs if spec.shape is not None]
    if len(shapes) < len(specs) or len(set(map(len, shapes))) > 1:
        return TensorSpec(None, specs[0].dtype)
    return TensorSpec(
        tuple(d[0] if len(set(d)) == 1 else None for d in zip(*shapes, strict=True)), specs[0].dtype
    )
