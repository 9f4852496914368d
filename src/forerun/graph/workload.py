"""A graph with what goes in and what is wanted, and the model that it was bound from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from forerun.compiled import Indices
from forerun.errors import InputError
from forerun.graph.builder import graph_of
from forerun.graph.graph import CONTROL, Graph, Node, Port
from forerun.graph.op import Op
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
    """Of an `hf:` model, as are `dtype` and `engine`: "prefill", "decode" or "train"."""
    dtype: str | None = None
    engine: str | None = None
    unknown_as_one: bool = False
    """Leave unbound dimensions unknown instead of refusing them, as Grappler's rules do."""


@runtime_checkable
class Model(Protocol):
    """A file that has been read, with its dimensions still open."""

    def bind(self, bindings: Bindings) -> "Workload": ...


class Cut(NamedTuple):
    """The part of a graph that runs."""

    graph: Graph
    fetches: list[Port]
    positions: Indices | None
    """Where its nodes stand in the whole graph; None if feeds added nodes."""


@dataclass(frozen=True, eq=False)
class Workload:
    """Without fetches, every node runs. A fetch written `^node` runs the node and keeps nothing."""

    graph: Graph
    feeds: Sequence[str] = ()
    fetches: Sequence[str] = ()
    name: str = "graph"
    policy: Policy = "in-order"
    """The order in which the model's own runtime takes nodes."""
    warnings: Sequence[str] = ()
    """What had to be assumed or is not known."""
    notes: Sequence[str] = ()
    """What was settled and is worth stating, such as the trips of a loop."""
    model: Model | None = field(default=None, repr=False)
    bindings: Bindings = field(default_factory=Bindings, repr=False)
    keeps_order: bool = False
    """Whether nodes run in the graph's order even if the runtime would choose another."""
    planned: Any = field(default=None, repr=False)
    """Of a plan: the cluster and the costs that it was made for."""
    origins: Mapping[str, Sequence[str]] = field(default_factory=dict, repr=False)
    """Of a graph that a runtime rewrote: for each node, the user's nodes whose work it does."""
    reuses: Mapping[str, str] = field(default_factory=dict, repr=False)
    """For a tensor, an earlier one whose buffer the runtime gives it: in place, or once that is dead."""

    def with_graph(self, graph: Graph) -> "Workload":
        return replace(self, graph=graph)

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
