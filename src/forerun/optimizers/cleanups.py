"""Optimizers that take nodes out. What is fed or fetched keeps its name."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np

from forerun.graph.builder import graph_of
from forerun.graph.graph import Graph, Node
from forerun.graph.op import Op
from forerun.graph.walks import visit_order
from forerun.graph.work import Input, Unknown
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster
from forerun.optimizers.interface import GraphOptimizer

# In TensorFlow these decide whether and how often their readers run.
_FLOW = frozenset(
    prefix + name
    for name in ("Switch", "_SwitchN", "Merge", "Enter", "Exit", "NextIteration", "LoopCond")
    for prefix in ("", "Ref")
)
_VARIABLES = ("Variable", "VariableV2")

Substitute = Callable[[Node], Sequence[str] | None]
"""For a node whose inputs are up to date, the tensors to read in place of its outputs."""


def _named_nodes(workload: Workload) -> list[int]:
    """Without fetches, whatever nothing reads is a result."""
    graph = workload.graph
    named = [graph.port(tensor).node for tensor in (*workload.feeds, *workload.fetches)]
    return named if workload.fetches else [*named, *graph.sinks().tolist()]


class Pruning(GraphOptimizer):
    """Drops what no fetch needs."""

    name = "prune"

    def optimize(self, cluster: Cluster, workload: Workload) -> Graph | None:
        graph = workload.graph
        needed = visit_order(graph.input_start, graph.input_node, np.array(_named_nodes(workload), np.int32))
        return graph.take(np.sort(needed)) if len(needed) < len(graph) else None


class _Bypassing(GraphOptimizer):
    """One pass in topological order, so that each removal can lead to the next."""

    @abstractmethod
    def _substitute_for(self, workload: Workload) -> Substitute: ...

    def optimize(self, cluster: Cluster, workload: Workload) -> Graph | None:
        graph, substitute = workload.graph, self._substitute_for(workload)
        needed = {graph.names[node] for node in _named_nodes(workload)}
        needed.update(name for node in graph for name in node.after)
        renamed: dict[str, str] = {}
        nodes = []
        for node in graph:
            if self.deadline_exceeded():
                raise TimeoutError("it ran past its deadline")
            node = replace(node, inputs=tuple(renamed.get(tensor, tensor) for tensor in node.inputs))
            tensors = substitute(node)
            if tensors is None or node.name in needed:
                nodes.append(node)
            else:
                renamed.update(zip(node.outputs, tensors, strict=True))
        return graph_of(nodes) if len(nodes) < len(graph) else None


class IdentityRemoval(_Bypassing):
    """Keeps an Identity that orders nodes, moves data to a device, or reads a variable or a branch."""

    name = "identity"

    def _substitute_for(self, workload: Workload) -> Substitute:
        graph = workload.graph

        def substitute(node: Node) -> Sequence[str] | None:
            if node.op.qualified_type != "Identity" or node.op.implicit or node.after or node.group:
                return None
            if not len(node.inputs) == len(node.outputs) == 1:
                return None
            source = graph.node_at(graph.port(node.inputs[0]).node)
            marks_a_moment = source.op.domain == "tensorflow" and source.op.type in (*_FLOW, *_VARIABLES)
            plain = node.device in ("", source.device) and node.repeats == source.repeats
            return node.inputs if plain and not marks_a_moment else None

        return substitute


class CommonSubexpressions(_Bypassing):
    """Merges nodes that do the same to the same inputs. Stored tensors are equal only if both were read."""

    name = "cse"

    def _substitute_for(self, workload: Workload) -> Substitute:
        graph = workload.graph
        fed = {graph.port(tensor).node for tensor in workload.feeds}
        first: dict[Hashable, Node] = {}

        def operand(node: Node, position: int, tensor: str) -> Hashable:
            source = graph.port(tensor).node
            stored = not graph.inputs_at(source) and not isinstance(graph.op_at(source).work, Input)
            value = node.op.values.get(position) if stored and source not in fed else None
            if value is None or graph.op_at(source).stateful or np.asarray(value).dtype.hasobject:
                return position, tensor
            return position, node.op.inputs[position], np.asarray(value).tobytes()

        def substitute(node: Node) -> Sequence[str] | None:
            op = node.op
            if not node.inputs or not _is_pure(op) or graph.position(node.name) in fed:
                return None
            sources = (graph.op_at(graph.port(tensor).node) for tensor in node.inputs)
            if any(source.domain == "tensorflow" and source.type in _VARIABLES for source in sources):
                return None  # it may be assigned to between the two reads
            given = [position for position, spec in enumerate(op.inputs) if spec]
            if len(given) != len(node.inputs):
                return None
            key = (
                (op.domain, op.type, repr(sorted(op.attributes.items())), op.outputs, repr(op.work)),
                tuple(operand(node, *each) for each in zip(given, node.inputs, strict=True)),
                (frozenset(node.after), node.device, node.group, node.repeats),
            )
            twin = first.setdefault(key, node)
            return None if twin is node else twin.outputs

        return substitute


def _is_pure(op: Op) -> bool:
    """Whether its outputs follow from its inputs and from the attributes that were read."""
    if op.stateful or op.implicit or op.persistent_bytes or isinstance(op.work, Unknown):
        return False
    if op.domain == "tensorflow" and op.type in _FLOW:
        return False
    # Of a large tensor in an attribute, only the type is kept.
    tensors = (name.removesuffix("_dtype") for name in op.attributes if name.endswith("_dtype"))
    return op.domain == "tensorflow" or all(name in op.attributes for name in tensors)
