"""An immutable, acyclic graph, stored by column so that a million nodes stay cheap."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from forerun.compiled import Indices, Int64s
from forerun.errors import InputError, UnknownNameError, some_of, suggest
from forerun.graph.op import Op
from forerun.graph.tensor import TensorSpec
from forerun.graph.walks import offsets, owners, take_runs, topological_order

MAX_NODES = 5_000_000
CONTROL = -1
"""The port of an edge that carries no data, and only makes its reader wait."""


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

    def op_at(self, position: int) -> Op:
        return self.ops[int(self.op_index[position])]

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
        )

    def position(self, name: str) -> int:
        if name not in self._positions:
            raise InputError(f'no node is named "{name}"{suggest(name, self.names)}')
        return self._positions[name]

    def tensor_name(self, source: Port) -> str:
        node, port = source
        if port == CONTROL:
            return f"^{self.names[node]}"
        if self.output_names and port < len(self.output_names[node]) and self.output_names[node][port]:
            return self.output_names[node][port]
        return default_tensor_name(self.names[node], port)

    def port(self, tensor: str) -> Port:
        """Find a tensor by its own name, or as `node`, `node:1` or `^node`."""
        return find_port(tensor, self._named_tensors, self._positions, self.op_at)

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
        moved = replace(self, device_index=device_index, device_names=device_names)
        for shared in ("structure", "_positions", "_named_tensors"):
            if shared in vars(self):
                vars(moved)[shared] = vars(self)[shared]
        return moved

    def with_ops(self, ops: Sequence[Op]) -> "Graph":
        """The same nodes and edges with other ops. The tables of names are made once for all such graphs."""
        changed = replace(self, ops=ops)
        vars(changed).update(_positions=self._positions, _named_tensors=self._named_tensors)
        return changed

    def take(self, positions: Indices) -> "Graph":
        """These nodes in this order. They must include all that they read."""
        renumbered = np.full(len(self), -1, np.int32)
        renumbered[positions] = np.arange(len(positions))
        input_start, edges = take_runs(self.input_start, positions)
        used_ops, op_index = np.unique(self.op_index[positions], return_inverse=True)
        chosen = positions.tolist()
        return Graph(
            names=[self.names[node] for node in chosen],
            ops=[self.ops[op] for op in used_ops.tolist()],
            op_index=op_index.astype(np.int32),
            input_start=input_start,
            input_node=renumbered[self.input_node[edges]],
            input_port=self.input_port[edges],
            repeats=self.repeats[positions],
            device_index=self.device_index[positions],
            device_names=self.device_names,
            groups=self.groups and [self.groups[node] for node in chosen],
            layers=self.layers and [self.layers[node] for node in chosen],
            output_names=self.output_names and [self.output_names[node] for node in chosen],
        )

    def sorted(self) -> "Graph":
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
