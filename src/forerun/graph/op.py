"""An op applied to tensors of certain shapes: all that its cost depends on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Free, Unknown, Weight, Work

ONNX_DOMAIN = "ai.onnx"
OWN_DOMAIN = "forerun"

_NO_RULE = Unknown()


class RunFacts(NamedTuple):
    """What a pass found out from an op's place in a run, for a cost model to price."""

    starts_run: bool = False
    """The first op bears the cost of the call."""
    fresh_bytes: int = 0
    """How much of its memory the system must map anew on every run."""
    module_calls: int = 0
    """The calls of PyTorch modules that begin with it."""
    has_scratch: bool = False
    """Whether its last output is the kernel's scratch memory."""
    measured_ns: int | None = None
    trips: int = 0
    """If it is in a loop, how often it runs."""
    loop_bytes: int = 0
    """What each trip of that loop comes back to."""
    trip_results: int = 0
    """One op of a body or a branch bears the cost of entering it, which grows with the results handed on."""
    is_scanned: bool = False
    """Whether that body is a Scan's, which has no counter and no condition."""
    crowding: int = 0
    """How much the ops of that body push each other's code out of the cache."""
    runs_alone: bool = False
    """Whether it is outside the part of a model that is compiled, and so shares no kernel."""


_NO_FACTS = RunFacts()


@dataclass(frozen=True, slots=True, eq=False)
class Op:
    """What a node computes. Nodes that do the same share one `Op`, so that it is counted and priced once."""

    type: str
    inputs: tuple[TensorSpec | None, ...] = ()
    """By position, with None for an optional input that was left out."""
    outputs: tuple[TensorSpec, ...] = ()
    work: Work = _NO_RULE
    domain: str = ONNX_DOMAIN
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """Plain values: numbers, strings and tuples of them."""
    values: Mapping[int, Any] = field(default_factory=dict)
    """The contents of small inputs known before the run, as numpy arrays, by position."""
    constant_inputs: frozenset[int] = frozenset()
    """The positions of inputs that are weights or follow from constants alone."""
    stateful: bool = False
    """Random, or with a side effect, or different on each trip of a loop: never folded or merged."""
    implicit: bool = False
    """Not an op in the file: it stands for an input or a stored tensor, or joins a body to its caller."""
    persistent_bytes: int = 0
    """Memory that each such node holds for the whole run, besides any weights it reads."""
    facts: RunFacts = _NO_FACTS

    def with_facts(self, **facts: Any) -> "Op":
        return replace(self, facts=self.facts._replace(**facts))

    @property
    def results(self) -> tuple[TensorSpec, ...]:
        """The outputs, without scratch memory."""
        return self.outputs[:-1] if self.facts.has_scratch else self.outputs

    def input(self, position: int) -> TensorSpec:
        """The input at this position, which must be present."""
        spec = self.optional_input(position)
        if spec is None:
            raise IndexError(f"input {position} is missing")
        return spec

    def optional_input(self, position: int) -> TensorSpec | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    @property
    def tensors(self) -> list[TensorSpec]:
        return [spec for spec in (*self.inputs, *self.outputs) if spec is not None]

    @property
    def unknown_shapes(self) -> bool:
        return not all(spec.known for spec in self.tensors)

    @property
    def bytes(self) -> int:
        """Bytes read and written."""
        if self.work.moved_bytes is not None:
            return self.work.moved_bytes
        return 0 if isinstance(self.work, Free) else sum(spec.bytes for spec in self.tensors)

    @property
    def stored_bytes(self) -> int:
        """Of a weight or a constant."""
        behind_handle = self.work.handle_bytes if isinstance(self.work, Weight) else 0
        return behind_handle + sum(spec.bytes for spec in self.outputs)

    @property
    def qualified_type(self) -> str:
        """The type, with its domain where that is not a format's own."""
        return self.type if self.domain in _OWN_DOMAINS else f"{self.domain}.{self.type}"


_OWN_DOMAINS = (ONNX_DOMAIN, "tensorflow", "aten", OWN_DOMAIN)
