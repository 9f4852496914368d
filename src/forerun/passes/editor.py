"""How a pass changes a graph, in a way that can be replayed when the model is bound to another size.

An edit sees no op, only the trait that its pass asked of each, and it makes a new op by naming a function of
old ones. So while the traits stay the same, the nodes and edges that it left still hold, and another size
costs one call for each distinct op:

    def without_dropout(workload):
        return edited(workload, _bypass, lambda op: op.type == "Dropout")

    def _bypass(editor):
        for node in editor.nodes_with(True):
            editor.remove(node, instead=editor.inputs(node)[:1])
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import chain, pairwise, repeat
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from forerun.graph.graph import CONTROL, LABELS, Graph, Port, Topology, default_tensor_name
from forerun.graph.op import Op
from forerun.graph.walks import offsets, owners
from forerun.graph.workload import Workload

Trait = TypeVar("Trait", bound=Hashable)
_COLUMNS = {label: column for column, label in LABELS.items()}


class Recipe(NamedTuple):
    """A new op: `make(ops, *arguments)`, where `ops` are those with these numbers."""

    make: Callable[..., Op]
    ops: tuple[int, ...]
    arguments: tuple[Hashable, ...]


class _Replay(NamedTuple):
    graph: Graph
    """In place of each op it has a number, which counts the old ops and then the recipes."""
    recipes: Sequence[Recipe]
    fields: dict[str, Any]
    """Of the workload."""
    notes: Sequence[str]
    warnings: Sequence[str]


class Editor(Generic[Trait]):
    """Nodes keep their positions until the edit is over, and new ones are numbered after them."""

    def __init__(self, workload: Workload, traits: Sequence[Trait]) -> None:
        graph = self._graph = workload.graph
        self._workload = workload
        self._traits: list[Trait] = [traits[op] for op in graph.op_index.tolist()]
        self.nodes = range(len(graph))
        """Those that were there before the edit, in their order."""
        self.names = list(graph.names)
        self._ops: list[int] = graph.op_index.tolist()
        self._recipes: dict[Recipe, int] = {}
        # Port's own constructor is Python, and takes three times as long.
        pairs = zip(graph.input_node.tolist(), graph.input_port.tolist(), strict=True)
        edges = list(map(tuple.__new__, repeat(Port), pairs))
        self._edges = [edges[start:end] for start, end in pairwise(graph.input_start.tolist())]
        self._output_names = list(graph.output_names or [()] * len(graph))
        self._output_counts: list[int] = np.diff(graph.output_start).tolist()
        self._labels = {name: list(column) for name in LABELS if (column := getattr(graph, name))}
        self._like = list(self.nodes)
        self._places: dict[int, float] = dict(zip(self.nodes, self.nodes, strict=True))
        self._moved: dict[Port, Port] = {}
        self._parts: dict[int, Sequence[int]] = {}
        self._effects: list[int] = []
        self._fetched: dict[Port, Port] = {}
        self.notes: list[str] = []
        self.warnings: list[str] = []
        """These two are what the pass has to say to the user."""

    def trait(self, node: int) -> Trait:
        """A new node has that of the node which it is like."""
        return self._traits[self._like[node]]

    def nodes_with(self, trait: Trait) -> list[int]:
        return [node for node, own in enumerate(self._traits) if own == trait]

    def inputs(self, node: int) -> list[Port]:
        edges = self._edges[node]
        if edges and edges[-1].port == CONTROL:
            edges = [source for source in edges if source.port != CONTROL]
        return list(map(self._current, edges) if self._moved else edges)

    def waits_for(self, node: int) -> list[int]:
        if not (edges := self._edges[node]) or edges[-1].port != CONTROL:  # they follow the inputs
            return []
        return [self._current(source).node for source in edges if source.port == CONTROL]

    def outputs(self, node: int) -> list[Port]:
        return [Port(node, port) for port in range(self._output_counts[node])]

    def tensor_name(self, tensor: Port) -> str:
        names, port = self._output_names[tensor.node], tensor.port
        if port == CONTROL:
            return f"^{self.names[tensor.node]}"
        return (
            names[port]
            if port < len(names) and names[port]
            else default_tensor_name(self.names[tensor.node], port)
        )

    def port(self, tensor: str) -> Port:
        return self._current(self._graph.port(tensor))

    def label(self, node: int, label: str) -> Any:
        """The node's "group", "layer", "phase", "stream" or "roles"."""
        if column := self._labels.get(_COLUMNS[label]):
            return column[node]
        return self._graph.layer_at(self._like[node]) if label == "layer" else () if label == "roles" else ""

    def labels(self, label: str) -> list[Any]:
        """Of all nodes that were there before the edit."""
        column = self._labels.get(_COLUMNS[label])
        return column[: len(self.nodes)] if column else [self.label(node, label) for node in self.nodes]

    def runs(self, node: int) -> tuple[str, int]:
        """Where and how often: the device that it asks for, and its repeats."""
        graph, like = self._graph, self._like[node]
        return graph.device_names[graph.device_index[like]], int(graph.repeats[like])

    @cached_property
    def readers(self) -> Mapping[Port, list[int]]:
        """Of each tensor, before the edit."""
        graph, readers = self._graph, defaultdict(list)
        tensors = zip(graph.input_node.tolist(), graph.input_port.tolist(), strict=True)
        for tensor, reader in zip(tensors, owners(graph.input_start).tolist(), strict=True):
            readers[Port(*tensor)].append(reader)
        return readers

    @cached_property
    def results(self) -> set[Port]:
        """What is fed or fetched. Without fetches, whatever nothing reads is a result."""
        graph, workload = self._graph, self._workload
        named = set(map(graph.port, (*workload.feeds, *workload.fetches)))
        sinks = [] if workload.fetches else graph.sinks().tolist()
        return named.union(*([Port(node, CONTROL), *self.outputs(node)] for node in sinks))

    @cached_property
    def needed(self) -> set[int]:
        """The nodes that a run needs, before the edit."""
        fed = set(map(self._graph.port, self._workload.feeds))
        needed = {tensor.node for tensor in self.results - fed}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(source.node for source in self._edges[node] if source not in fed)
        return needed

    def op(self, make: Callable[..., Op], nodes: Iterable[int], *arguments: Hashable) -> int:
        """The number of the op `make(ops of these nodes, *arguments)`. `make` must depend on nothing else."""
        recipe = Recipe(make, tuple([self._ops[node] for node in nodes]), arguments)
        return self._recipes.setdefault(recipe, len(self._graph.ops) + len(self._recipes))

    def change(
        self,
        node: int,
        op: int | None = None,
        *,
        inputs: Sequence[Port] = (),
        more_inputs: Sequence[Port] = (),
        more_outputs: Sequence[str] = (),
        **labels: object,
    ) -> None:
        """It keeps its name, its place and its readers."""
        if op is not None:
            self._ops[node] = op
        if inputs or more_inputs:
            waits = [Port(other, CONTROL) for other in self.waits_for(node)]
            edges = *(inputs or self.inputs(node)), *more_inputs, *waits
            self._edges[node] = sorted(edges, key=lambda source: source.port == CONTROL)
        if more_outputs:
            self._output_names[node] = (*map(self.tensor_name, self.outputs(node)), *more_outputs)
            self._output_counts[node] += len(more_outputs)
        self._relabel(node, labels)

    def _relabel(self, node: int, labels: Mapping[str, object]) -> None:
        for label, value in labels.items():
            if _COLUMNS[label] not in self._labels:
                self._labels[_COLUMNS[label]] = [self.label(each, label) for each in range(len(self.names))]
            self._labels[_COLUMNS[label]][node] = value

    def insert(
        self,
        name: str,
        op: int,
        inputs: Sequence[Port],
        outputs: Sequence[str],
        *,
        like: int,
        after: int | None = None,
        before: int | None = None,
        **labels: object,
    ) -> int:
        """It has the device, repeats and labels of `like`, and comes right after that unless told otherwise.

        A node without outputs is there for its effect, and so is fetched.
        """
        node = len(self.names)
        self.names.append(name)
        self._ops.append(op)
        self._edges.append(sorted(inputs, key=lambda source: source.port == CONTROL))
        self._output_names.append(() if tuple(outputs) == (name,) else tuple(outputs))
        self._output_counts.append(len(outputs))
        self._like.append(self._like[like])
        place = self._places[like if after is None else after]
        self._places[node] = place if before is None else self._places[before] - 0.5
        for column, values in self._labels.items():
            values.append(() if column == "roles" else values[like])
        self._relabel(node, labels)
        if not outputs:
            self._effects.append(node)
        return node

    def replace(
        self,
        nodes: Sequence[int],
        name: str,
        op: int,
        inputs: Sequence[Port],
        outputs: Sequence[Port],
        *,
        like: int,
        **labels: object,
    ) -> int:
        """One node for several, in the place of `like`. It makes `outputs`, which keep names and readers."""
        earlier = {other for node in nodes for other in self.waits_for(node)}
        waits = sorted(earlier.difference(nodes, (source.node for source in inputs)))
        edges = [*inputs, *(Port(other, CONTROL) for other in waits)]
        new = self.insert(
            name,
            op,
            edges,
            list(map(self.tensor_name, outputs)),
            like=like,
            after=like,
            before=None,
            **labels,
        )
        roles = [dict(enumerate(self.label(node, "roles"))).get(port, "") for node, port in outputs]
        if any(roles):
            self.change(new, roles=tuple(roles))
        self._moved.update(zip(outputs, self.outputs(new), strict=True))
        for node in nodes:
            self._moved[Port(node, CONTROL)] = Port(new, CONTROL)
            del self._places[node]
        self._parts[new] = [part for node in nodes for part in self._parts.get(node, [node])]
        return new

    def remove(self, node: int, *, instead: Sequence[Port] = ()) -> None:
        """Its readers get the tensors `instead`, one for each output that is read."""
        self._moved.update(zip(self.outputs(node), instead, strict=False))
        del self._places[node]

    def fetch_instead(self, tensor: Port, other: Port) -> None:
        """If it is fetched. Its readers stay as they are."""
        self._fetched[tensor] = other

    def reorder(self, nodes: Sequence[int]) -> None:
        """A node that is not listed is dropped."""
        self._places = {node: place for place, node in enumerate(nodes)}

    def move(self, node: int, *, after: int) -> None:
        del self._places[node]
        self._places[node] = self._places[after]

    def forget_waits_for(self, nodes: Collection[int]) -> None:
        """No node waits for these any more."""
        for edges in self._edges:
            if edges and edges[-1].port == CONTROL:
                edges[:] = [edge for edge in edges if edge.port != CONTROL or edge.node not in nodes]

    def _current(self, tensor: Port) -> Port:
        while tensor in self._moved:
            tensor = self._moved[tensor]
        return tensor

    def _replay(self) -> _Replay:
        graph, edges = self._graph, list(chain.from_iterable(self._edges))
        if moved := self._moved:
            edges = [self._current(source) if source in moved else source for source in edges]
        columns: dict[str, Any] = self._labels
        whole = Graph(
            names=self.names,
            ops=list[Any](range(len(graph.ops) + len(self._recipes))),
            op_index=np.array(self._ops, np.int32),
            input_start=offsets(list(map(len, self._edges))),
            input_node=np.array([source.node for source in edges], np.int32),
            input_port=np.array([source.port for source in edges], np.int32),
            repeats=graph.repeats[self._like],
            device_index=graph.device_index[self._like],
            device_names=graph.device_names,
            output_names=self._output_names if any(self._output_names) else None,
            **columns,
        )
        order = np.array(sorted(self._places, key=self._places.__getitem__), np.int32)
        fields = {"fetches": self._fetches(), "origins": self._origins(), "reuses": self._reuses()}
        return _Replay(whole.take(order).sorted(), list(self._recipes), fields, self.notes, self.warnings)

    def _fetches(self) -> Sequence[str]:
        def now(name: str) -> str:
            tensor = self._graph.port(name)
            current = self._current(self._fetched.get(tensor, tensor))
            return name if current == tensor else self.tensor_name(current)

        def is_left(name: str) -> bool:
            return not name.startswith("^") or self.port(name).node in self._places

        fetches = tuple(filter(is_left, self._workload.fetches))
        effects = (f"^{self.names[node]}" for node in self._effects if node in self._places)
        return fetches and tuple(dict.fromkeys((*map(now, fetches), *effects)))

    def _origins(self) -> Mapping[str, Sequence[str]]:
        """Once any node stands for others, every node says what it stands for."""
        if not self._parts:
            return self._workload.origins
        known = self._workload.origins or {name: (name,) for name in self._graph.names}
        parts = ((node, self._parts.get(node, [node])) for node in self._places)
        found = {
            self.names[node]: [o for part in own for o in known.get(self.names[part], ())]
            for node, own in parts
        }
        return {name: tuple(origins) for name, origins in found.items() if origins}

    def _reuses(self) -> dict[str, str]:
        """A buffer is handed on only between tensors that are both still made."""

        def is_made(name: str) -> bool:
            tensor = self.port(name)
            return tensor.node in self._places and self.tensor_name(tensor) == self._graph.tensor_name(
                self._graph.port(name)
            )

        return {new: old for new, old in self._workload.reuses.items() if is_made(new) and is_made(old)}


_replays: WeakKeyDictionary[Topology, dict[Hashable, _Replay]] = WeakKeyDictionary()


def _on_known_topology(replay: _Replay, others: Iterable[_Replay]) -> _Replay:
    """Where two edits end in the same nodes and edges, later passes are replayed for both."""
    columns = [each.name for each in fields(Graph) if each.init and each.name != "ops"]

    def are_equal(one: Any, other: Any) -> bool:
        return np.array_equal(one, other) if isinstance(one, np.ndarray) else bool(one == other)

    for graph in (other.graph for other in others):
        if all(are_equal(getattr(graph, name), getattr(replay.graph, name)) for name in columns):
            return replay._replace(graph=graph.with_ops(replay.graph.ops))
    return replay


def edited(
    workload: Workload,
    edit: Callable[..., None],
    trait: Callable[[Op], Hashable],
    *arguments: Hashable,
) -> Workload:
    """The workload after `edit(editor, *arguments)`, which must depend on nothing else."""
    graph = workload.graph
    traits, widths = tuple(map(trait, graph.ops)), tuple([len(op.outputs) for op in graph.ops])
    ends = tuple(workload.feeds), tuple(workload.fetches), tuple(workload.reuses.items())
    key = edit, arguments, traits, widths, ends, tuple(map(tuple, workload.origins.values()))
    replays = _replays.setdefault(graph.topology, {})
    if (replay := replays.get(key)) is None:
        edit(editor := Editor(workload, traits), *arguments)
        replay = replays[key] = _on_known_topology(editor._replay(), replays.values())
    ops = list(graph.ops)
    for make, numbers, plain in replay.recipes:
        ops.append(make([ops[number] for number in numbers], *plain))
    used: Any = replay.graph.ops
    graph = replay.graph.with_ops([ops[number] for number in used])
    notes, warnings = (*workload.notes, *replay.notes), (*workload.warnings, *replay.warnings)
    return replace(workload, graph=graph, notes=notes, warnings=warnings, **replay.fields)
