"""The forward pass: turn each step into a `Node`, with concrete shapes."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np

from forerun.errors import InputError
from forerun.formats.messages import contradiction, matches_shape
from forerun.formats.onnx.dimensions import Dimensions
from forerun.formats.onnx.facts import Fact
from forerun.formats.onnx.inference import NO_RULE, Inferred, finished, infer_step
from forerun.formats.onnx.outline import Body, Names, Outline, Step
from forerun.formats.onnx.roles import Roles
from forerun.graph.graph import Node
from forerun.graph.op import Op
from forerun.graph.registry import with_work
from forerun.graph.tensor import IMMEDIATE_BYTES, TensorSpec
from forerun.graph.work import Constant, Input, Unknown, Weight, Work
from forerun.graph.workload import Bindings


@dataclass
class Trace:
    """The nodes of some steps, and what must be said of them."""

    nodes: list[Node] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    blockers: list[tuple[Step, str, TensorSpec, str]] = field(default_factory=list)
    """Where unknown sizes begin: the step, its output and spec, and the cause."""

    @property
    def cost(self) -> tuple[int, int]:
        return (
            sum(node.op.work.flops * node.repeats for node in self.nodes),
            sum(node.op.bytes * node.repeats for node in self.nodes),
        )

    def extend(self, other: "Trace") -> None:
        self.nodes += other.nodes
        self.notes += other.notes
        self.warnings += other.warnings
        self.blockers += other.blockers


def _holding(op: Op, held: Sequence[Node]) -> Op:
    """With these stored tensors as further inputs. A look-up reads no more of them than it moves besides."""
    specs = tuple(node.op.outputs[0] for node in held)
    size = sum(spec.bytes for spec in specs)
    read = size if op.work.matrix_flops or isinstance(op.work, Unknown) else min(size, op.bytes)
    return replace(
        op,
        inputs=(*op.inputs, *specs),
        work=replace(op.work, moved_bytes=op.bytes + read),
        constant_inputs=op.constant_inputs.union(range(len(op.inputs), len(op.inputs) + len(specs))),
    )


class Walk:
    """One binding of a model. Subclasses add the steps that hold subgraphs."""

    def __init__(
        self, outline: Outline, roles: Roles, bindings: Bindings, dimensions: Dimensions, fed: Collection[str]
    ) -> None:
        self.outline, self.bindings = outline, bindings
        self.facts: dict[str, Fact] = {}
        self.trace = Trace()
        self.steps_followed = 0
        self.targets: dict[str, tuple[int, tuple[int, ...]]] = {}
        """By step: the position of an input that spells out a shape, and the shape to take in its place."""
        self.dropped: set[Body] = set()
        """Branches that the runtime removes as it loads the model."""
        self.roles, self._dimensions, self._fed = roles, dimensions, fed
        self._set_by_user = {*bindings.shapes, *fed}
        self._node_names = Names(outline.node_names)
        self._made_up: dict[Hashable, str] = {}
        self._inferred: dict[Hashable, Inferred] = {}
        self._ops: dict[Hashable, Op] = {}
        self._doubtful: set[str] = set()
        """Tensors that follow from what was taken for the outputs of an op without a rule."""
        self._first_layers = {
            tensor: step.layer for step in reversed(list(outline.main.all_steps())) for tensor in step.inputs
        }

    @contextmanager
    def aside(self) -> Iterator[Trace]:
        """Collect what is walked inside apart, to be kept or dropped."""
        outer, self.trace = self.trace, Trace()
        try:
            yield self.trace
        finally:
            self.trace = outer

    def node_name(self, wanted: str) -> str:
        """For a node that the file does not have. It stays the same when a body is walked again."""
        if wanted not in self._made_up:
            self._made_up[wanted] = self._node_names.claim(wanted)
        return self._made_up[wanted]

    def add_input(self, tensor: str, spec: TensorSpec) -> None:
        self._add_source(self.node_name(tensor), "Input", tensor, Fact(spec), Input())

    def run(self, body: Body, steps: Iterable[Step] | None = None) -> None:
        """Walk a body whose inputs are among the facts, or only some of its steps."""
        for tensor in body.initializers:
            self._add_stored(self.node_name(tensor), "Initializer", tensor)
        for step in body.steps if steps is None else steps:
            self.take(step)

    def take(self, step: Step) -> None:
        if step.standard_type == "Constant":
            self._add_stored(step.name, "Constant", step.outputs[0])
            return
        reads = (*step.inputs, *step.captured)
        inputs = [self.facts[tensor] if tensor else None for tensor in reads]
        if step.name in self.targets:
            position, dims = self.targets[step.name]
            inputs[position] = Fact(
                TensorSpec((len(dims),), "int64"), np.array(dims, np.int64), constant=True
            )
        values_needed = not self.roles.settings.isdisjoint(step.outputs)
        doubtful = not self._doubtful.isdisjoint(reads)
        key: Hashable = (step.kind, values_needed, doubtful, *[fact and fact.key for fact in inputs])
        try:
            if key not in self._inferred:
                self._inferred[key] = infer_step(step, inputs, values_needed, doubtful)
            op, outputs, cause = self._inferred[key]
            if doubtful or cause == NO_RULE:
                self._doubtful.update(filter(None, step.outputs))
            settled = self.settle(step, outputs, cause)
            if settled is not outputs:
                op = finished(step, op, settled, cause).op
                key = (key, op.outputs)
            if step.outputs and step.outputs[0] in self.roles.filled:
                op = self._source_op(step.type, op.outputs[0], Weight(op.outputs[0].size))
                self.facts[step.outputs[0]], reads = Fact(op.outputs[0], constant=True), ()
            elif key in self._ops:
                op = self._ops[key]
            else:
                op = self._ops[key] = with_work(op)
        except InputError as error:
            raise InputError(f'node "{step.name}": {error}') from None
        if step.tables or step.bodies:
            held = self.stored_in(step)
            self.trace.nodes += held
            op, reads = _holding(op, held), (*reads, *(node.outputs[0] for node in held))
        if step.bodies:
            self.trace.warnings.append(
                f'the work in the subgraphs of {step.type} "{step.name}" is not counted, except for '
                "reading their weights once; to predict a subgraph, save it as a separate model"
            )
        self.trace.nodes.append(
            Node(step.name, op, tuple(filter(None, reads)), step.outputs, layer=step.layer)
        )

    def stored_in(self, step: Step) -> list[Node]:
        """The nodes of the weights and large constants in its attributes, which include its subgraphs."""
        steps = [step, *(inner for body in step.bodies.values() for inner in body.all_steps())]
        with self.aside() as trace:
            for each in steps:
                for tensor in (
                    *each.tables,
                    *(t for body in each.bodies.values() for t in body.initializers),
                ):
                    self._add_stored(self.node_name(tensor), "Initializer", tensor)
            for each in steps[1:]:
                if each.standard_type == "Constant" or not self.roles.filled.isdisjoint(each.outputs):
                    self.take(each)
        return [
            n for n in trace.nodes if isinstance(n.op.work, Weight) or n.op.stored_bytes > IMMEDIATE_BYTES
        ]

    def settle(self, step: Step, outputs: Sequence[Fact], cause: str) -> Sequence[Fact]:
        """Record a step's outputs, completed by the user and the file. Without a cause, none is a blocker."""
        if not all(fact.spec.known for fact in outputs) or not self._set_by_user.isdisjoint(step.outputs):
            if any(self.facts[tensor].blocked or not self.facts[tensor].spec.known for tensor in step.reads):
                cause = ""  # it lies upstream
            pairs = zip(step.outputs, outputs, strict=True)
            outputs = [self._completed(tensor, fact, trust_file=cause == NO_RULE) for tensor, fact in pairs]
            self.trace.blockers += [
                (step, tensor, fact.spec, cause)
                for tensor, fact in zip(step.outputs, outputs, strict=True)
                if cause and not fact.spec.known
            ]
        self.facts.update(zip(step.outputs, outputs, strict=True))
        return outputs

    def _completed(self, tensor: str, fact: Fact, *, trust_file: bool) -> Fact:
        """Declared shapes are often stale, so they serve only where nothing can be inferred."""
        spec, is_fed = fact.spec, tensor in self._fed
        if not spec.known and (declared := self.outline.declared.get(tensor)):
            shape = self._dimensions.resolve(declared, inner_only=not (trust_file or is_fed))
            if spec.shape is not None and shape is not None and len(shape) == len(spec.shape):
                shape = tuple(b if a is None else a for a, b in zip(spec.shape, shape, strict=True))
            elif spec.shape is not None or not (trust_file or is_fed or any(shape or ())):
                shape = spec.shape
            spec = TensorSpec(shape, spec.dtype if declared.dtype == "unknown" else declared.dtype)
        if (given := self.bindings.shapes.get(tensor)) is not None:
            if not is_fed and not matches_shape(given, fact.spec.shape):
                raise InputError(contradiction(tensor, given, fact.spec))
            spec = replace(spec, shape=tuple(given))
        return Fact(spec) if is_fed else replace(fact, spec=spec)

    def _add_stored(self, name: str, op_type: str, tensor: str) -> None:
        (spec, value), work = self.outline.stored[tensor], self.roles.stored[tensor]
        # The values of weights would keep equal layers from sharing an op.
        keep = isinstance(work, Constant) or tensor in self.roles.settings
        fact = Fact(spec, value if keep else None, constant=True)
        if tensor in self._set_by_user:
            fact = self._completed(tensor, fact, trust_file=False)
        self._add_source(name, op_type, tensor, fact, work)

    def _add_source(self, name: str, op_type: str, tensor: str, fact: Fact, work: Work) -> None:
        self.facts[tensor] = fact
        op = self._source_op(op_type, fact.spec, work)
        self.trace.nodes.append(Node(name, op, outputs=(tensor,), layer=self._first_layers.get(tensor, "")))

    def _source_op(self, op_type: str, spec: TensorSpec, work: Work) -> Op:
        key, implicit = (op_type, spec, work), op_type in ("Input", "Initializer")
        if key not in self._ops:
            self._ops[key] = Op(op_type, outputs=(spec,), work=work, implicit=implicit)
        return self._ops[key]
