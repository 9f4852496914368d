"""What the forward pass knows of a tensor."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from forerun.formats.facts import TensorFact
from forerun.graph.tensor import TensorSpec

LEFT_OUT = TensorSpec((0,), "float32")
"""Holds the place of an optional output that is not asked for."""


@dataclass(slots=True, eq=False)
class Fact(TensorFact):
    blocked: bool = False
    """Its value would be known, were it not for an unknown shape upstream."""
    items: "tuple[Fact, ...] | None" = None
    """The members of a sequence, whose `spec` is all their elements laid end to end."""
    absent: bool = False
    """An optional that holds nothing."""
    key: Hashable = field(init=False)

    def __post_init__(self) -> None:
        members = None if self.items is None else tuple(item.key for item in self.items)
        self.key = self.tensor_key, self.blocked, members, self.absent

    def varying(self) -> "Fact":
        """The same shape, with contents that are not known."""
        return Fact(
            self.spec, items=self.items and tuple(item.varying() for item in self.items), absent=self.absent
        )


def sequence_of(items: Sequence[Fact], dtype: str) -> Fact:
    size = sum(item.spec.size for item in items) if all(item.spec.known for item in items) else None
    return Fact(TensorSpec((size,), items[0].spec.dtype if items else dtype), items=tuple(items))
