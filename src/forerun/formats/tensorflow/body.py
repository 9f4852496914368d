"""The nodes of a graph or of a function, by column, before any shape is known."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from forerun.compiled import Flags, Indices
from forerun.errors import InputError
from forerun.formats.tensorflow.kinds import IDENTITIES, Kind
from forerun.graph.graph import CONTROL, Port
from forerun.graph.walks import offsets, owners, take_runs, visit_order

_MOST_SEARCHES = 8


@dataclass(frozen=True, eq=False)
class Body:
    """Laid out like a `Graph`. A function's first nodes are its arguments, and its last reads its results."""

    names: list[str]
    kinds: Sequence[Kind]
    kind_index: Indices
    input_start: Indices
    input_node: Indices
    input_port: Indices
    device_index: Indices
    device_names: Sequence[str]
    groups: Sequence[str] | None = None
    back_edges: Mapping[int, int] = field(default_factory=dict)
    """For the Merge of a loop, its NextIteration. That edge is not among the inputs, so there is no cycle."""
    arguments: int = 0
    _found: dict[str, int] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.names)

    def kind_at(self, node: int) -> Kind:
        return self.kinds[int(self.kind_index[node])]

    def inputs_at(self, node: int) -> list[Port]:
        edges = slice(self.input_start[node], self.input_start[node + 1])
        return list(map(Port, self.input_node[edges].tolist(), self.input_port[edges].tolist()))

    def data_at(self, node: int) -> list[Port]:
        return [source for source in self.inputs_at(node) if source.port != CONTROL]

    def of_types(self, op_types: Collection[str]) -> list[int]:
        chosen = np.array([kind.type in op_types for kind in self.kinds], np.bool_)
        return np.flatnonzero(chosen[self.kind_index]).tolist() if chosen.any() else []

    def tensor(self, source: Port) -> int:
        return int(self.output_start[source.node]) + source.port

    def origin(self, source: Port, through: Collection[str] = IDENTITIES) -> Port:
        """Follow a tensor back through nodes that only hand on their first input."""
        while self.kind_at(source.node).type in through and (inputs := self.data_at(source.node)):
            source = inputs[0]
        return source

    def find(self, name: str) -> int | None:
        """Searching for a few names is quicker than indexing all."""
        if name not in self._found and len(self._found) < len(self):
            if len(self._found) >= _MOST_SEARCHES:
                self._found.update(zip(self.names, range(len(self)), strict=True))
            elif name in self.names:
                self._found[name] = self.names.index(name)
        return self._found.get(name)

    def port(self, tensor: str) -> Port | None:
        """Of `node`, `node:1` or `^node`."""
        name, _, port = tensor.removeprefix("^").partition(":")
        node = self.find(name)
        if node is None:
            return None
        outputs = len(self.kind_at(node).dtypes)
        if tensor.startswith("^") or not (outputs or port.strip("0")):
            return Port(node, CONTROL)
        if not (port or "0").isdecimal() or int(port or 0) >= outputs:
            raise InputError(f'there is no tensor "{tensor}": node "{name}" has {outputs} output(s)')
        return Port(node, int(port or 0))

    def prefix(self, node: int, role: str = "") -> str:
        """What the names of an inlined body start with. No name of this body starts with it."""
        scope = f"{self.names[node]}/{role}".removesuffix("/")
        while scope in self._scopes:
            scope += "_"
        return f"{scope}/"

    @cached_property
    def _scopes(self) -> set[str]:
        scopes = {name.rpartition("/")[0] for name in self.names}
        latest = scopes
        while latest := {scope.rpartition("/")[0] for scope in latest} - scopes:
            scopes |= latest
        return scopes

    @cached_property
    def output_start(self) -> Indices:
        return offsets(np.array([len(kind.dtypes) for kind in self.kinds], np.int32)[self.kind_index])

    def sinks(self) -> list[int]:
        readers = np.bincount(self.input_node, minlength=len(self))
        readers[list(self.back_edges.values())] = 1
        return np.flatnonzero(readers == 0).tolist()

    def upstream(self, roots: Iterable[int], stops: Flags | None = None) -> Flags:
        """The roots and all that they need, without looking past the stops."""
        reader, source = owners(self.input_start), self.input_node
        if self.back_edges:
            reader = np.append(reader, list(self.back_edges))
            order = np.argsort(reader, kind="stable")
            reader = reader[order]
            source = np.append(source, list(self.back_edges.values()))[order].astype(np.int32)
        if stops is not None:
            followed = ~stops[reader]
            reader, source = reader[followed], source[followed]
        start = offsets(np.bincount(reader, minlength=len(self)))
        reached = np.zeros(len(self), np.bool_)
        reached[visit_order(start, source, np.fromiter(roots, np.int32))] = True
        return reached

    def take(self, nodes: Indices) -> "Body":
        """These nodes in this order. They must include all that they read."""
        renumbered = np.full(len(self), -1, np.int32)
        renumbered[nodes] = np.arange(len(nodes))
        input_start, edges = take_runs(self.input_start, nodes)
        chosen = nodes.tolist()
        back_edges = {int(renumbered[merge]): int(renumbered[end]) for merge, end in self.back_edges.items()}
        back_edges.pop(-1, None)
        return Body(
            names=[self.names[node] for node in chosen],
            kinds=self.kinds,
            kind_index=self.kind_index[nodes],
            input_start=input_start,
            input_node=renumbered[self.input_node[edges]],
            input_port=self.input_port[edges],
            device_index=self.device_index[nodes],
            device_names=self.device_names,
            groups=self.groups and [self.groups[node] for node in chosen],
            back_edges=back_edges,
            arguments=self.arguments,
        )

    def only(self, kept: Flags) -> "Body":
        return self if kept.all() else self.take(np.flatnonzero(kept).astype(np.int32))
