"""What the passes over a training step know of it: its kinds of op, its linear layers and its parameters."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from forerun.graph.graph import CONTROL, Port
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Attention, Collective, Matrix, MatrixProduct, View, Weight, Work, pieces
from forerun.graph.workload import Workload
from forerun.passes.editor import Editor, edited

Kind = Literal[
    "matrix",  # a weight with several axes
    "weight",
    "stored",  # an input, a buffer or a constant
    "hold",
    "update",
    "view",
    "copy",  # the same values in another type
    "collective",
    "product",
    "experts",
    "attention",
    "heavy",
    "embedding",
    "loss",
    "add",
    "light",
]
HEAVY: tuple[Kind, ...] = ("product", "experts", "attention", "heavy", "collective")


def kind_of(op: Op) -> Kind:
    if isinstance(op.work, Weight):
        return "matrix" if len(op.outputs[0].dims) > 1 else "weight"
    if op.type == "hold":
        return "hold"
    if op.implicit and not op.inputs:
        return "stored"
    if op.domain == OWN_DOMAIN and not op.outputs:
        return "update"
    if isinstance(op.work, View):
        return "view"
    if op.type == "cast":
        return "copy"
    if isinstance(op.work, Collective):
        return "collective"
    if main := next((work for work in pieces(op.work) if isinstance(work, Matrix)), None):
        if isinstance(main, Attention) or "attention" in op.type:
            return "attention"
        return (
            "experts"
            if "grouped_mm" in op.type
            else "product"
            if isinstance(main, MatrixProduct)
            else "heavy"
        )
    if op.type.startswith(("embedding", "nll_loss")):
        return "embedding" if op.type.startswith("embedding") else "loss"
    return "add" if op.type == "add" and len(op.inputs) == 2 else "light"


def step_edited(
    workload: Workload, edit: Callable[..., None], *arguments: Hashable, trait: Callable[[Op], Any] = kind_of
) -> Workload:
    return edited(workload, edit, trait, *arguments)


def new_op(
    op_type: str, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], work: Work, **rest: Any
) -> Op:
    """One of torch's own, on contiguous tensors."""
    layout = {"operands": ("self", "other", "tensors")[: len(inputs)], "strides": ((),) * len(inputs)}
    return Op(op_type, tuple(inputs), tuple(outputs), work, "aten", layout, **rest)


def given(op: Op, edge: int) -> TensorSpec:
    """Edges count only the inputs that are there."""
    return [spec for spec in op.inputs if spec][edge]


@dataclass
class Linear:
    """The products of one call of a linear layer, each with the edges that carry its operands."""

    weight: int
    forward: int
    input_edge: int
    input_gradient: int | None = None
    weight_gradient: int | None = None
    saved_edge: int = 0
    """Where `weight_gradient` reads the layer's input."""
    gradient_edges: Mapping[int, int] = field(default_factory=dict)
    """By backward product: where it reads the gradient of the layer's output."""

    @property
    def products(self) -> list[int]:
        return [self.forward, *self.gradient_edges]


class Step:
    """Reads a graph as it was before the edit."""

    def __init__(self, editor: Editor[Any], kind: Callable[[Any], Kind] = lambda trait: trait) -> None:
        self.editor = editor
        self.kind = list(map(kind, map(editor.trait, editor.nodes)))
        self.inputs = list(map(editor.inputs, editor.nodes))
        self.phase: list[str] = editor.labels("phase")
        self.weight_of: dict[int, int] = {}
        """By node that gives a weight, a view of one or a converted one: that weight."""
        for node, inputs in enumerate(self.inputs):
            if self.kind[node] in ("matrix", "weight"):
                self.weight_of[node] = node
            elif len(inputs) == 1 and inputs[0].node in self.weight_of and editor.outputs(node):
                self.weight_of[node] = self.weight_of[inputs[0].node]

    def nodes_of(self, *kinds: Kind) -> list[int]:
        return [node for node, kind in enumerate(self.kind) if kind in kinds]

    def viewed(self, tensor: Port, through: Sequence[Kind] = ("view",)) -> Port:
        """The tensor that this is a view of."""
        while tensor.node < len(self.kind) and self.kind[tensor.node] in through:
            tensor = self.inputs[tensor.node][0]
        return tensor

    def _origin(self, tensor: Port) -> Port:
        return self.viewed(tensor, ("view", "copy", "collective"))

    def layer(self, node: int) -> str:
        return str(self.editor.label(node, "layer"))

    @cached_property
    def backward_start(self) -> int:
        return next((node for node, phase in enumerate(self.phase) if phase), len(self.phase))

    @cached_property
    def linears(self) -> list[Linear]:
        """In the order of the forward pass. Stacks of routed experts count too."""
        found, by_layer = [], defaultdict[str, list[Linear]](list)
        for node in self.nodes_of("product", "experts"):
            weights = [self.weight_of.get(tensor.node) for tensor in self.inputs[node]]
            matrix = next(
                (each for each in weights if each is not None and self.kind[each] == "matrix"), None
            )
            edges = [edge for edge, weight in enumerate(weights) if weight is None]
            if not self.phase[node] and matrix is not None and edges:
                found.append(Linear(matrix, node, edges[0]))
                by_layer[self.layer(node)].append(found[-1])
            elif self.phase[node] == "backward":
                self._match(node, matrix, edges, by_layer[self.layer(node)])
        return found

    def _match(self, node: int, matrix: int | None, edges: Sequence[int], linears: Sequence[Linear]) -> None:
        """The backward pass comes to a layer's calls last first."""
        for linear in reversed(linears):
            if matrix == linear.weight and linear.input_gradient is None and edges:
                linear.input_gradient = node
                linear.gradient_edges = {**linear.gradient_edges, node: edges[0]}
                return
            if matrix is None and linear.weight_gradient is None:
                saved = self._origin(self.inputs[linear.forward][linear.input_edge])
                for edge in (edge for edge in edges[:2] if self._origin(self.inputs[node][edge]) == saved):
                    linear.weight_gradient, linear.saved_edge = node, edge
                    linear.gradient_edges = {**linear.gradient_edges, node: 1 - edge}
                    return

    def rewire(self, node: int, edge: int, tensor: Port) -> None:
        inputs = self.editor.inputs(node)
        inputs[edge] = tensor
        self.editor.change(node, inputs=inputs)

    def add(self, name: str, op: int, inputs: Sequence[Port], **where: Any) -> Port:
        """A new node with one output."""
        return Port(self.editor.insert(name, op, inputs, [name], **where), 0)


def prune(workload: Workload, *, saves_otherwise: bool = False) -> Workload:
    """Drop what no result needs any more, and let go of the tensors that were saved for it.

    Autograd also saves some that it never reads. Those stay, unless a pass has changed what is saved.
    """
    return step_edited(workload, _prune, saves_otherwise)


def _prune(editor: Editor[Kind], saves_otherwise: bool) -> None:
    step = Step(editor)
    needed = {tensor.node for tensor in editor.results if tensor.port != CONTROL}
    needed.update(node for node, port in editor.results if port == CONTROL and step.phase[node] != "backward")
    needed.update(step.nodes_of("matrix", "weight", "stored", "update"))
    for node in reversed(editor.nodes):
        if node in needed and step.kind[node] != "hold":
            for tensor in step.inputs[node]:
                needed.add(tensor.node)
            for other in editor.waits_for(node):
                if step.kind[other] != "hold":
                    needed.add(other)
    saved, given_up = set[Port](), set[Port]()
    for node in range(step.backward_start, len(step.kind)):
        if step.phase[node] == "backward" and step.kind[node] != "hold":
            (saved if node in needed else given_up).update(map(step.viewed, step.inputs[node]))
        elif not saves_otherwise and node - 1 in needed and step.kind[node] == "hold":
            saved.update(map(step.viewed, step.inputs[node]))
    saved -= given_up
    for node in step.nodes_of("hold"):
        # Of the forward pass, the backward pass holds only what it saves as it did.
        first = step.backward_start if node > step.backward_start else 0
        edges = tuple(
            at
            for at, tensor in enumerate(step.inputs[node])
            if tensor.node in needed and (tensor.node >= first or step.viewed(tensor) in saved)
        )
        if not edges:
            needed.discard(node)
        elif len(edges) < len(step.inputs[node]):
            inputs = [step.inputs[node][edge] for edge in edges]
            editor.change(node, editor.op(_holding_less, [node], edges), inputs=inputs)
    editor.reorder(sorted(needed))
    editor.forget_waits_for(set(editor.nodes) - needed)


def _holding_less(ops: Sequence[Op], edges: Sequence[int]) -> Op:
    inputs = tuple(given(ops[0], edge) for edge in edges)
    layout = {"operands": ("tensors",) * len(edges), "strides": ((),) * len(edges)}
    return replace(ops[0], inputs=inputs, attributes=layout, constant_inputs=frozenset())


def holding(ops: Sequence[Op]) -> Op:
    """Takes no time, and keeps the first results of these ops alive."""
    return Op(
        "hold", tuple(op.outputs[0] for op in ops), (), View(), OWN_DOMAIN, stateful=True, implicit=True
    )


def is_block(group: str) -> bool:
    """Whether a group of nodes is one of the model's repeated layers."""
    return group.rpartition("/")[2].rpartition(".")[2].isdecimal() and " " not in group


def blocks_of(workload: Workload) -> list[str]:
    graph = workload.graph
    running = (group for node, group in enumerate(graph.groups or ()) if graph.op_at(node).inputs)
    return [group for group in dict.fromkeys(running) if is_block(group)]


def in_blocks(workload: Workload) -> Workload:
    """A module of the user's has no groups. Its layers are its outermost numbered parts."""
    return workload if workload.graph.groups else edited(workload, _group, lambda op: None)


def _group(editor: Editor[None]) -> None:
    for node in editor.nodes:
        scopes = editor.label(node, "layer").split("/")
        outer = ("/".join(scopes[: depth + 1]) for depth in range(len(scopes)))
        editor.change(node, group=next(filter(is_block, outer), "rest"))
