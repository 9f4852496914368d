"""A graph with what goes in and what is wanted, and the model that it was bound from."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from forerun.checks import check_fields
from forerun.compiled import Indices
from forerun.errors import InputError
from forerun.graph.builder import graph_of
from forerun.graph.graph import CONTROL, Graph, Node, Port
from forerun.graph.mesh import Mesh
from forerun.graph.op import ONNX_DOMAIN, Op
from forerun.graph.quantisation import Quantisation
from forerun.graph.walks import visit_order
from forerun.graph.work import Input

Policy = Literal["in-order", "fifo", "lifo", "first-ready", "composite", "priority"]


@dataclass(frozen=True)
class Bindings:
    """The user's answers to what a model file leaves open."""

    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Of inputs, and of inner tensors whose size depends on data."""
    feeds: Sequence[str] = ()
    fetches: Sequence[str] = ()
    """The model's own outputs, if empty."""
    branches: Mapping[str, bool] = field(default_factory=dict)
    """By the name of a conditional: whether it takes its "then" branch."""
    trips: Mapping[str, int] = field(default_factory=dict)
    """By the name of a loop: how often its body runs."""
    signature: str | None = None
    """Of a SavedModel."""
    mode: str | None = None
    """Of an `hf:` model: "prefill", "decode" or "train"."""
    dtype: str | None = None
    """As if the model had been converted to it."""
    engine: str | None = None
    """A name, or NAME@VERSION."""
    unknown_as_one: bool = False
    """Leave unbound dimensions unknown instead of refusing them, as Grappler's rules do."""
    architecture: str | None = None
    """Of an `hf:` model: a class of transformers to build, or "base" for the model without a head."""
    tags: Sequence[str] = ()
    """Of a SavedModel that holds several graphs: all the tags of one."""
    optim: str | None = None
    """Of a training step: the optimizer."""
    autocast: str | None = None
    """The type in which a float32 model multiplies."""
    channels_last: bool = False
    quantize_activations: bool | None = None
    """Whether products multiply in the type of their quantised weights. The default goes by the type."""
    block_scales: bool = False
    experts_only: bool = False
    kv_dtype: str | None = None
    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: int | None = None
    cp: int | None = None
    """This and the rest are for a training step. `graph.recipe.Recipe` has their meanings and defaults."""
    lora: int | None = None
    lora_targets: Sequence[str] = ()
    lora_dropout: float | None = None
    as_peft: bool | None = None
    freeze: Sequence[str] = ()
    trainable: Sequence[str] = ()
    master_weights: bool | None = None
    gradient_dtype: str | None = None
    loss: str | None = None
    fused_norms: bool | None = None
    attention: str | None = None
    recompute: str | None = None
    recompute_layers: int | None = None
    micro_batch: int | None = None
    zero: int | None = None
    shard_size: int | None = None
    sequence_parallel: bool | None = None
    overlap: str | None = None
    schedule: str | None = None
    virtual_stages: int | None = None

    @property
    def mesh(self) -> Mesh | None:
        """If any of its sizes was given."""
        sizes = self.tp, self.pp, self.dp, self.ep
        return Mesh(*(size or 1 for size in sizes)) if any(sizes) else None


@dataclass(frozen=True)
class Subgraph:
    """One node of the file, which the graph has inlined: a call, a conditional or a loop."""

    name: str
    type: str
    domain: str
    members: Sequence[str]
    """In the graph's order."""
    reads: Sequence[str] = ()
    """Includes what only a branch that is not taken reads."""
    writes: Sequence[str] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)


class Model(ABC):
    """A file that has been read, with its dimensions still open. Each format has a subclass."""

    format: ClassVar[str]
    is_architecture: ClassVar[bool] = False
    """Whether it also leaves its mode, type and engine open, and has its nodes grouped into layers."""

    @property
    def can_train(self) -> bool:
        return self.is_architecture

    @abstractmethod
    def bind(self, bindings: Bindings) -> "Workload":
        """As the file has it. `passes.driver.bind` adds what the mode, the type and the engine change."""

    def on_processor(self, bindings: Bindings, *, on_cpu: bool) -> "Model":
        """Another model, if at these bindings its ops depend on the kind of processor."""
        return self

    @property
    def quantisation(self) -> Quantisation | None:
        """That of its checkpoint, if `bind` gives the weights without it."""
        return None

    def files(self) -> list[Path]:
        """Those that it was read from, and those that it needs beside them, such as its weights."""
        path: Path | None = getattr(self, "path", None)
        return [path] if path else []

    def subgraphs(self, workload: "Workload") -> list[Subgraph]:
        return []

    def inseparable(self, workload: "Workload") -> list[list[str]]:
        """Sets of nodes that must share a device if a plan is to be written in this format."""
        return []

    def without_weights(self) -> "Model":
        """One that binds alike, and can be pickled for a machine that lacks the file."""
        return self


class Cut(NamedTuple):
    """The part of a graph that runs."""

    graph: Graph
    fetches: list[Port]
    positions: Indices | None
    """Where its nodes stand in the whole graph; None if feeds added nodes."""


@dataclass(frozen=True, eq=False)
class Workload:
    """A graph with its inputs (feeds) and outputs (fetches). Without fetches, every node runs. A fetch
    written `^node` runs the node but keeps no output.
    """

    graph: Graph
    feeds: Sequence[str] = ()
    fetches: Sequence[str] = ()
    name: str = "graph"
    policy: Policy = "in-order"
    """The order in which the model's own runtime takes nodes."""
    warnings: Sequence[str] = ()
    """The reasons to doubt a prediction of it."""
    notes: Sequence[str] = ()
    """Facts that a prediction of it should state, such as the trips of a loop."""
    model: Model | None = field(default=None, repr=False)
    bindings: Bindings = field(default_factory=Bindings, repr=False)
    keeps_order: bool = False
    """Whether nodes run in the graph's order even if the runtime would choose another."""
    origins: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    """If a runtime rewrote the graph, the original nodes whose work each node does."""
    leaders: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Of such a graph: for each node, the one of the user's whose device and layer it takes."""
    reuses: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For a tensor, an earlier one whose buffer the runtime gives it: in place, or once that is dead."""

    loaded: Sequence[str] = field(default=(), repr=False)
    """The nodes of stored tensors that the runtime holds in memory, whether or not this run reads them."""
    gradients: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Of a training step: by parameter, the tensor that holds its gradient."""
    heads: Sequence[str] = field(default=(), repr=False)
    """Of a language model: the layers that give the logits."""
    doubts: Sequence[str] = field(default=(), repr=False)
    """Warnings that also make a prediction inaccurate."""
    keys_and_values: Sequence[str] = field(default=(), repr=False)
    """Of a language model: the tensors of its cache that attention reads."""

    def __post_init__(self) -> None:
        check_fields(self, "graph", "feeds", "fetches", "name", "policy", "warnings", "notes")

    @property
    def format(self) -> str:
        """Its model's or, for a graph that was built, the one that suits its ops."""
        if self.model:
            return self.model.format
        domains = {op.domain for op in self.graph.ops}
        if all(op.type == "Task" for op in self.graph.ops):
            return "tasks"
        return "onnx" if ONNX_DOMAIN in domains else "tensorflow" if "tensorflow" in domains else ""

    @property
    def is_architecture(self) -> bool:
        return bool(self.model and self.model.is_architecture)

    def lint(self) -> None:
        self.graph.lint()
        for tensor in (*self.feeds, *self.fetches, *self.reuses, *self.reuses.values()):
            self.graph.port(tensor)  # refuses a name that is not there

    def with_graph(self, graph: Graph) -> "Workload":
        return replace(self, graph=graph)

    def with_warnings(self, *warnings: str) -> "Workload":
        return replace(self, warnings=(*self.warnings, *warnings))

    def cut(self) -> Cut:
        """Only what the fetches need, with nothing upstream of a feed."""
        graph = self.graph
        if not len(graph):
            raise InputError(f"{self.name} has no nodes")
        fetches = [graph.port(tensor) for tensor in self.fetches] or [
            Port(node, CONTROL) for node in graph.sinks().tolist()
        ]
        fed = {graph.port(tensor) for tensor in self.feeds}
        inner = {source for source in fed if not isinstance(graph.op_at(source.node).work, Input)}
        if inner:
            graph, fetches = _with_inputs(graph, inner, fetches)
        roots = np.array([fetch.node for fetch in fetches], np.int32)
        needed = np.sort(visit_order(graph.input_start, graph.input_node, roots))
        if len(needed) < len(graph):
            nodes = np.searchsorted(needed, roots).tolist()
            fetches = [Port(node, fetch.port) for node, fetch in zip(nodes, fetches, strict=True)]
            graph = graph.take(needed)
        return Cut(graph, fetches, None if inner else needed)


def _with_inputs(graph: Graph, fed: set[Port], fetches: list[Port]) -> tuple[Graph, list[Port]]:
    """Make each fed tensor the output of an input node."""
    nodes = list(graph)
    for source in sorted(fed):
        node, tensor = nodes[source.node], graph.tensor_name(source)
        if source.port == CONTROL:
            raise InputError(f'"{node.name}" has no output to feed')
        spec = node.op.outputs[source.port]
        op = Op("Placeholder", outputs=(spec,), work=Input(), domain=node.op.domain, implicit=True)
        stand_in = Node(node.name, op, outputs=(tensor,), device=node.device, layer=node.layer)
        if len(node.outputs) == 1:
            nodes[source.node] = stand_in
        else:  # its other outputs may still be needed
            outputs = tuple(f"{name} (unused)" if name == tensor else name for name in node.outputs)
            nodes[source.node] = replace(node, outputs=outputs)
            nodes.append(replace(stand_in, name=f"{tensor} (fed)"))
    rewired = graph_of(nodes)
    return rewired, [rewired.port(graph.tensor_name(fetch)) for fetch in fetches]
