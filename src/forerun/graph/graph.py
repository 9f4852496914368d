"""An immutable, acyclic graph, stored by column so that a million nodes stay cheap."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, NamedTuple, Self, get_args

import numpy as np

from forerun.checks import conformed
from forerun.compiled import Flags, Indices, Int64s
from forerun.errors import InputError, UnknownNameError, some_of, suggest
from forerun.graph.op import Op
from forerun.graph.task_ops import TaskOps
from forerun.graph.tensor import TensorSpec
from forerun.graph.walks import first, offsets, owners, take_runs, topological_order

MAX_NODES = 5_000_000
CONTROL = -1
"""The port of an edge that carries no data, and only makes its reader wait."""


Phase = Literal["", "recompute", "backward", "update"]
"""The part of a training step that a node is in. The forward pass has no name."""
Role = Literal["", "cache", "gradient", "optimizer", "buffer"]
"""What a tensor is kept for, if it is neither a weight nor an activation."""
ROLES: tuple[Role, ...] = get_args(Role)[1:]

LABELS = {"groups": "group", "layers": "layer", "phases": "phase", "streams": "stream", "roles": "roles"}
"""The optional columns of a graph, each with its field of `Node`."""


class Topology:
    """Stands for the nodes and edges of graphs that differ in their ops alone: one model at several sizes."""


class Port(NamedTuple):
    """One output of a node, by the node's position."""

    node: int
    port: int


@dataclass(frozen=True, slots=True)
class Node:
    """One row of a `Graph`. Tensors are named as the model names them, or else `node` and `node:1`."""

    name: str
    op: Op
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    """Nodes that must end first, though no data comes from them."""
    device: str = ""
    group: str = ""
    layer: str = ""
    repeats: int = 1
    stream: str = ""
    phase: Phase = ""
    roles: Sequence[Role] = ()


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes in a topological order. Make one with `GraphBuilder`, or by loading a model.

    Node i applies ops[op_index[i]] to the edges input_start[i]:input_start[i + 1], data edges first,
    each from port input_port[e] of node input_node[e]. An optional column is None where no node has a value.
    """

    names: Sequence[str]
    ops: Sequence[Op]
    op_index: Indices
    input_start: Indices
    input_node: Indices
    input_port: Indices
    repeats: Int64s
    """How often each node runs: more than once in the body of a loop."""
    device_index: Indices
    device_names: Sequence[str] = ("",)
    """The devices that nodes ask for; the empty name leaves the choice open."""
    groups: Sequence[str] | None = None
    layers: Sequence[str] | None = None
    """Scopes joined by "/". Without them a node's layer is its name less the last part."""
    output_names: Sequence[Sequence[str]] | None = None
    """An output that has no name here is `node` or `node:1`."""
    streams: Sequence[str] | None = None
    """A device has a queue for each stream, and its queues run side by side."""
    phases: Sequence[Phase] | None = None
    roles: Sequence[Sequence[Role]] | None = None
    """By output. A node whose outputs have no role lists none."""
    folded: Flags | None = None
    """The nodes that do not run: inputs, weights and what is known beforehand. A folding pass sets it."""
    topology: Topology = field(default_factory=Topology, init=False, repr=False)
    structure: object = field(default_factory=object, init=False, repr=False)
    """Shared by graphs that differ in placement alone, so that what was worked out for one serves all."""

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[Node]:
        return map(self.node_at, range(len(self)))

    def __contains__(self, name: str) -> bool:
        return name in self._positions

    def __getitem__(self, name: str) -> Node:
        return self.node_at(self.position(name))

    def __repr__(self) -> str:
        return f"<Graph of {len(self):,} nodes>"

    def __str__(self) -> str:
        return "\n".join(
            f"{node.name} = {node.op.type}({', '.join([*node.inputs, *(f'^{n}' for n in node.after)])})"
            f" -> {', '.join(map(str, node.op.outputs))}"
            for node in self
        )

    @property
    def is_placed(self) -> bool:
        return any(self.device_names)

    def op_at(self, position: int) -> Op:
        return self.ops[int(self.op_index[position])]

    @property
    def op_kinds(self) -> tuple[Sequence[Op], Indices]:
        """Like `ops` and `op_index`, but one op stands for all tasks, which differ only in their figures."""
        if isinstance(self.ops, TaskOps):
            return self.ops[:1], np.zeros(len(self), np.int32)
        return self.ops, self.op_index

    def inputs_at(self, position: int) -> list[Port]:
        edges = slice(self.input_start[position], self.input_start[position + 1])
        return list(map(Port, self.input_node[edges].tolist(), self.input_port[edges].tolist()))

    def layer_at(self, position: int) -> str:
        return self.layers[position] if self.layers else self.names[position].rpartition("/")[0].strip("/")

    def node_at(self, position: int) -> Node:
        op, inputs = self.op_at(position), self.inputs_at(position)
        return Node(
            self.names[position],
            op,
            inputs=tuple(self.tensor_name(source) for source in inputs if source.port != CONTROL),
            outputs=tuple(self.tensor_name(Port(position, port)) for port in range(len(op.outputs))),
            after=tuple(self.names[source.node] for source in inputs if source.port == CONTROL),
            device=self.device_names[int(self.device_index[position])],
            group=self.groups[position] if self.groups else "",
            layer=self.layer_at(position),
            repeats=int(self.repeats[position]),
            stream=self.streams[position] if self.streams else "",
            phase=self.phases[position] if self.phases else "",
            roles=self.roles[position] if self.roles else (),
        )

    def position(self, name: str) -> int:
        if name not in self._positions:
            raise InputError(f'no node is named "{name}"{suggest(name, self.names)}')
        return self._positions[name]

    def tensor_name(self, source: tuple[int, int]) -> str:
        node, port = source
        if port == CONTROL:
            return f"^{self.names[node]}"
        if self.output_names and port < len(self.output_names[node]) and self.output_names[node][port]:
            return self.output_names[node][port]
        return default_tensor_name(self.names[node], port)

    def port(self, tensor: str) -> Port:
        """Find a tensor by its own name, or as `node`, `node:1` or `^node`."""
        return find_port(tensor, self._named_tensors, self._positions, self.op_at)

    def has_tensor(self, tensor: str) -> bool:
        return tensor in self._named_tensors or tensor in self or tensor.rpartition(":")[0] in self

    def spec(self, tensor: str) -> TensorSpec:
        node, port = self.port(tensor)
        if port == CONTROL:
            raise InputError(f'"{tensor}" has no data')
        return self.op_at(node).outputs[port]

    def sinks(self) -> Indices:
        """The nodes that nothing reads or waits for."""
        return np.flatnonzero(np.bincount(self.input_node, minlength=len(self)) == 0).astype(np.int32)

    def with_devices(self, placement: Mapping[str, str]) -> "Graph":
        """The same graph with the named nodes asking for other devices."""
        if not isinstance(placement, Mapping) or set(map(type, placement.values())) - {str}:
            placement = conformed(placement, Mapping[str, str], "placement")
        index = {name: i for i, name in enumerate(dict.fromkeys([*self.device_names, *placement.values()]))}
        device_index = np.array([index[name] for name in self.device_names], np.int32)[self.device_index]
        try:
            moved = np.fromiter(map(self._positions.__getitem__, placement), np.int32, len(placement))
        except KeyError as missing:
            self.position(missing.args[0])
            raise
        device_index[moved] = np.fromiter(
            map(index.__getitem__, placement.values()), np.int32, len(placement)
        )
        return self.placed(device_index, tuple(index))

    def placed(self, device_index: Indices, device_names: Sequence[str]) -> "Graph":
        """The same graph with node i asking for device_names[device_index[i]]."""
        return self._same_structure(device_index=device_index, device_names=device_names)

    def with_folded(self, folded: Flags) -> "Graph":
        return self._same_structure(folded=folded)

    def _same_structure(self, **columns: Any) -> "Graph":
        changed = replace(self, **columns)
        for shared in ("structure", "output_start", "_positions", "_named_tensors"):
            if shared in vars(self):
                vars(changed)[shared] = vars(self)[shared]
        return changed

    def with_ops(self, ops: Sequence[Op]) -> "Graph":
        """The same nodes and edges with other ops. The tables of names are made once for all such graphs."""
        changed = replace(self, ops=ops)
        vars(changed).update(
            topology=self.topology, _positions=self._positions, _named_tensors=self._named_tensors
        )
        return changed

    def take(self, positions: Indices) -> Self:
        """These nodes in this order. They must include all that they read."""
        renumbered = np.full(len(self), -1, np.int32)
        renumbered[positions] = np.arange(len(positions))
        input_start, edges = take_runs(self.input_start, positions)
        used_ops, op_index = np.unique(self.op_index[positions], return_inverse=True)
        chosen, ops = positions.tolist(), self.ops
        lists: dict[str, Any] = {name: getattr(self, name) for name in ("names", "output_names", *LABELS)}
        lists = {name: column and [column[node] for node in chosen] for name, column in lists.items()}
        return replace(
            self,
            ops=ops.take(used_ops) if isinstance(ops, TaskOps) else [ops[op] for op in used_ops.tolist()],
            op_index=op_index.astype(np.int32),
            input_start=input_start,
            input_node=renumbered[self.input_node[edges]],
            input_port=self.input_port[edges],
            repeats=self.repeats[positions],
            device_index=self.device_index[positions],
            folded=None,
            **lists,
        )

    def lint(self, *, in_order: bool = True) -> None:
        """Raise an `InputError` unless all holds that the simulator relies on, for it checks no bounds."""
        by_node = ("op_index", "repeats", "device_index", "output_names", "folded", *LABELS)
        for name in by_node:
            if (column := getattr(self, name)) is not None and len(column) != len(self):
                raise InputError(f"its graph has {len(self):,} nodes, but {len(column):,} {name}")
        counts, edges = np.diff(self.input_start), len(self.input_node)
        if len(counts) != len(self) or (counts < 0).any() or {counts.sum(), len(self.input_port)} != {edges}:
            raise InputError("the edges of its graph do not match its nodes")
        for what, indices, count in (
            ("has an op", self.op_index, len(self.ops)),
            ("asks for a device", self.device_index, len(self.device_names)),
            ("reads a node", self.input_node, len(self)),
        ):
            if ((indices < 0) | (indices >= count)).any():
                raise InputError(f"its graph {what} that is not in it")
        if (
            (self.input_port < CONTROL) | (self.input_port >= np.diff(self.output_start)[self.input_node])
        ).any():
            raise InputError("its graph reads an output that a node does not have")
        if (node := first(self.repeats < 1)) is not None:
            raise InputError(f'in its graph "{self.names[node]}" runs {self.repeats[node]} times')
        if in_order and (edge := first(self.input_node >= owners(self.input_start))) is not None:
            raise InputError(
                f'its graph has "{self.names[self.input_node[edge]]}" after a node that reads it'
            )
        self._positions  # noqa: B018 (refuses two nodes of one name)

    def sorted(self) -> Self:
        """Put freshly read columns in a topological order, or name the cycle that prevents it."""
        if (self.input_node < owners(self.input_start)).all():
            return self
        order, acyclic = topological_order(self.input_start, self.input_node)
        if not acyclic:
            raise cycle_error([self.names[node] for node in order.tolist()])
        return self.take(order)

    @cached_property
    def output_start(self) -> Indices:
        """Numbers all tensors: output p of node i is tensor output_start[i] + p."""
        if isinstance(self.ops, TaskOps):
            return offsets(np.diff(self.ops.output_start)[self.op_index])
        return offsets(np.array([len(op.outputs) for op in self.ops], np.int32)[self.op_index])

    @cached_property
    def _positions(self) -> dict[str, int]:
        return positions_by_name(self.names)

    @cached_property
    def _named_tensors(self) -> dict[str, Port]:
        return named_tensors(self.output_names or ())


def default_tensor_name(node: str, port: int) -> str:
    return f"{node}:{port}" if port else node


def named_tensors(output_names: Sequence[Sequence[str]]) -> dict[str, Port]:
    return {
        name: Port(node, port)
        for node, names in enumerate(output_names)
        for port, name in enumerate(names)
        if name
    }


def find_port(
    tensor: str, named: Mapping[str, Port], positions: Mapping[str, int], op_at: Callable[[int], Op]
) -> Port:
    if tensor in named:
        return named[tensor]
    if tensor in positions:
        return Port(positions[tensor], 0 if op_at(positions[tensor]).outputs else CONTROL)
    if tensor.startswith("^") and tensor[1:] in positions:
        return Port(positions[tensor[1:]], CONTROL)
    node, _, port = tensor.rpartition(":")
    if node in positions and port.isdecimal() and int(port) < len(op_at(positions[node]).outputs):
        return Port(positions[node], int(port))
    nearest = suggest(tensor, chain(named, positions))
    raise UnknownNameError(f'no tensor or node is named "{tensor}"{nearest}', tensor)


def positions_by_name(names: Sequence[str]) -> dict[str, int]:
    positions = dict(zip(names, range(len(names)), strict=True))
    if len(positions) < len(names):
        raise InputError(f'two nodes are named "{Counter(names).most_common(1)[0][0]}"')
    return positions


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise InputError(f"the graph has more than {MAX_NODES:,} nodes, which is the limit")


def cycle_error(names: Sequence[str]) -> InputError:
    if len(names) > 12:
        return InputError(f"the graph has a cycle through {some_of(names, 12)}")
    return InputError(f"the graph has a cycle: {' -> '.join([*names, names[0]])}")


def per_op(graph: Graph, test: Callable[[Op], bool]) -> Flags:
    """Ask once for each of `graph.op_kinds`, and answer for each node."""
    kinds, kind_index = graph.op_kinds
    return np.fromiter(map(test, kinds), np.bool_, len(kinds))[kind_index]
