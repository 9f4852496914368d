"""A TensorFlow model, read once and bound to concrete sizes any number of times."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from forerun.collector import collector_paused
from forerun.compiled import Flags
from forerun.errors import InputError, some_of, suggest
from forerun.formats import messages
from forerun.formats.messages import check_extents, shape_flag
from forerun.formats.tensorflow import kinds
from forerun.formats.tensorflow.assemble import IDLE, assemble
from forerun.formats.tensorflow.batch import OpenBatch, fixed_batch, with_open_batch
from forerun.formats.tensorflow.body import Body
from forerun.formats.tensorflow.choices import BATCH, Choices, bind_inputs
from forerun.formats.tensorflow.inference import Inference
from forerun.formats.tensorflow.parse import GraphLibrary
from forerun.formats.tensorflow.rules.counts import TABLE_BYTES
from forerun.formats.tensorflow.rules.sources import declared_shape
from forerun.formats.tensorflow.trace import WalkedBody, located
from forerun.formats.tensorflow.walk import Walker
from forerun.formats.tensorflow.weights import with_real_parameters
from forerun.graph.graph import CONTROL, Graph, Port, default_tensor_name
from forerun.graph.op import Op
from forerun.graph.tensor import IMMEDIATE_BYTES, Shape
from forerun.graph.walks import owners
from forerun.graph.work import Weight
from forerun.graph.workload import Bindings, Model, Subgraph, Workload

DEFAULT_SIGNATURE = "serving_default"


class ServingSignature(NamedTuple):
    """A way to call a model: its tensors, by the names that its user knows them by."""

    inputs: Mapping[str, str]
    outputs: Mapping[str, str]


@dataclass(frozen=True, eq=False)
class TensorFlowModel(Model):
    format = "tensorflow"

    name: str
    path: Path | None
    library: GraphLibrary = field(repr=False)
    entries: Mapping[str, ServingSignature]
    """The signatures, by name."""
    graph_def: Callable[[], Any] = field(repr=False)
    """Makes the whole GraphDef anew, with the weights that it has as literals."""
    tags: tuple[str, ...] = ()
    meta_graphs: Sequence["TensorFlowModel"] = field(default=(), repr=False)
    """All those of its SavedModel, if there are several."""
    _opened: dict[str, OpenBatch] = field(default_factory=dict, repr=False)
    """The graph with its fixed batch opened, by the other bindings. It holds only the latest."""

    def files(self) -> list[Path]:
        if not self.path or not (self.path.is_dir() or self.path.stem == "saved_model"):
            return super().files()
        folder = self.path if self.path.is_dir() else self.path.parent
        parts = ("*.pb", "*.pbtxt", "variables/*", "assets*/**/*")
        return [self.path, *(path for part in parts for path in folder.glob(part))]

    def subgraphs(self, workload: Workload) -> list[Subgraph]:
        graph, main, members = workload.graph, self.library.main, defaultdict(list)
        for name in graph.names:
            if name not in main and (node := main.holder(name)) is not None:
                members[main.names[node]].append(name)
        holders = ((name, graph[name]) for name in graph.names if name in members)
        return [
            Subgraph(name, node.op.type, node.op.domain, [*members[name], name], (), node.outputs)
            for name, node in holders
            if node.op.implicit
        ]

    def inseparable(self, workload: Workload) -> list[list[str]]:
        from forerun.formats.tensorflow.write import stay_together

        return stay_together(workload)

    def without_weights(self) -> "TensorFlowModel":
        others = [each.without_weights() for each in self.meta_graphs]
        return replace(self, path=None, graph_def=_left_behind, meta_graphs=others, _opened={})

    @collector_paused()
    def bind(
        self, bindings: Bindings, *, inline: bool | None = None, infer: Callable[..., Inference] = Inference
    ) -> Workload:
        """Without `inline`, a call, If or While stays one op, as it does by default with `unknown_as_one`."""
        chosen, is_assumed = self._meta_graph(bindings)
        if chosen.library is not self.library:
            return replace(chosen, meta_graphs=self.meta_graphs).bind(bindings, inline=inline, infer=infer)
        body, entry = self.library.main, self._entry(bindings)
        inline = not bindings.unknown_as_one if inline is None else inline
        aliases = {**entry.outputs, **entry.inputs}

        def own(name: str) -> str:
            return aliases[name] if name in aliases and name not in body else name

        fetches = [*map(own, bindings.fetches)] or list(dict.fromkeys(entry.outputs.values()))
        feeds = [*map(own, bindings.feeds)]
        shapes: dict[str, Shape] = {own(name): tuple(shape) for name, shape in bindings.shapes.items()}
        stored = _stored(body) if inline else []  # Grappler knows only what the fetches need
        loaded = [body.names[node] for node in stored]
        if self.entries and fetches:  # leave out the other signatures, and saving and restoring
            kept = [*fetches, *feeds, *shapes, *entry.inputs.values()]
            body = body.only(body.upstream([*stored, *(_holder(body, name) for name in kept)]))
        roots = [_holder(body, name) for name in fetches] or _results(body)
        given, inner = _split(body, shapes, feeds)
        needed = helpful = body.upstream(roots, _stops(body, feeds))
        if unshaped := [name for name in feeds if name in inner and inner[name] is None]:
            helpful = body.upstream(roots, _stops(body, [name for name in feeds if name not in unshaped]))
        declared = {node: body.kind_at(node) for node in body.of_types(kinds.PLACEHOLDERS)}
        is_open = any((declared_shape(op.attributes) or (0,))[0] is None for op in declared.values())
        fed = (op for node, op in declared.items() if needed[node])
        if BATCH in bindings.dims and not is_open and (fixed := fixed_batch(fed)):
            return self._with_batch(bindings, fixed, inline)
        labels = {tensor.removesuffix(":0"): label for label, tensor in entry.inputs.items()}
        inputs, warnings = bind_inputs(body, bindings, given, labels, needed, helpful)

        has_variables = any(kind.type in kinds.VARIABLES for kind in self.library.main.ops)
        inference = infer(has_variables=has_variables, as_declared=bindings.unknown_as_one)
        inside = [name for name in fetches if body.find(name) is None]
        choices = Choices(bindings, inner, inside, inline=inline)
        trace = Walker(self.library, inference, choices).walk(body, inputs)
        if full := choices.with_full_names():
            return self.bind(full, inline=inline, infer=infer)
        for node, problem in trace.problems.items():
            if needed[node]:
                raise located(problem, body.names[node])
        for name, node in zip(fetches, roots, strict=False):
            if node in trace.dead:
                raise InputError(f'"{name}" is on a branch that is not taken; choose it with --branch')
        idle_bytes = self._idle_bytes(trace, inference.ops) if inline else 0
        graph, running, remarks, notes = assemble(trace, inference.ops, needed, idle_bytes)

        fetches = [_spelt(body, name) for name in fetches] or [
            default_tensor_name(body.names[node], port)
            for node in roots
            if node not in trace.dead
            for port in range(len(body.kind_at(node).outputs) or 1)
        ]
        for name in inside:
            graph.port(name)  # refuses a name that is not there
        for name in inner:
            if not (spec := graph.spec(name)).known and name in feeds and not bindings.unknown_as_one:
                raise messages.open_feed(name, spec.shape)
        if self.meta_graphs:
            known = "; ".join(",".join(each.tags) for each in self.meta_graphs)
            said = f"the graph tagged {','.join(self.tags)} is used; --tags chooses among {known}"
            (warnings if is_assumed else notes).append(said)
        if inline:
            warnings += _unsized_tables(body)
        graph = with_real_parameters(graph, fetches, inference.fillings)
        placeholders = [body.names[node] for node in body.of_types(kinds.PLACEHOLDERS) if needed[node]]
        return Workload(
            graph,
            feeds=tuple(dict.fromkeys([*placeholders, *(name.removesuffix(":0") for name in feeds)])),
            fetches=tuple(fetches),
            name=self.name,
            policy="first-ready",
            warnings=(*warnings, *remarks, *(() if bindings.unknown_as_one else _blocked(graph, running))),
            notes=tuple(notes),
            model=self,
            loaded=(*(name for name in loaded if name in graph), *([IDLE] if idle_bytes else [])),
            bindings=bindings,
        )

    def _meta_graph(self, bindings: Bindings) -> tuple["TensorFlowModel", bool]:
        """The graph, and whether it is a guess. Tags must match as a whole, as in TensorFlow's loader."""
        graphs = self.meta_graphs or [self]
        wanted = {tag.strip() for text in bindings.tags for tag in text.split(",")}
        if wanted:
            for graph in graphs:
                if set(graph.tags) == wanted:
                    return graph, False
            known = "; ".join(",".join(graph.tags) for graph in graphs if graph.tags) or "none"
            raise InputError(f"no graph has the tags {','.join(sorted(wanted))}; the file has: {known}")
        graphs = [graph for graph in graphs if bindings.signature in graph.entries] or graphs
        chosen = min(graphs, key=lambda graph: (graph.tags != ("serve",), "serve" not in graph.tags))
        return chosen, len(graphs) > 1 and chosen.tags != ("serve",)

    def _idle_bytes(self, trace: WalkedBody, ops: Sequence[Op]) -> int:
        """Of what is stored in the functions that do not run, and on the dead side of a Switch."""
        walked = trace.with_inlined()
        dead = (ops[each.op_index[node]] for each in walked for node in each.dead)
        unused = self.library.idle_bytes({each.body for each in walked})
        return unused + sum(op.stored_bytes for op in dead if isinstance(op.work, Weight))

    def _with_batch(self, bindings: Bindings, fixed: int, inline: bool | None) -> Workload:
        asked, others = bindings.dims[BATCH], {k: v for k, v in bindings.dims.items() if k != BATCH}
        check_extents(messages.flag("dim", BATCH, asked), [asked])

        def walk(batch: int, infer: Callable[..., Inference] = Inference) -> Workload:
            shapes = {
                k: (batch, *v[1:]) if v and v[0] in (asked, fixed) else v for k, v in bindings.shapes.items()
            }
            return self.bind(replace(bindings, dims=others, shapes=shapes), inline=inline, infer=infer)

        if asked == fixed:
            return replace(walk(fixed), bindings=bindings)
        if not (opened := self._opened.get(key := repr((replace(bindings, dims=others), inline)))):
            self._opened.clear()
            opened = self._opened[key] = with_open_batch(walk(fixed), fixed, walk)
        notes = (messages.batch_changed(fixed, asked), *opened.workload.notes)
        return replace(opened.at(asked), notes=notes, model=self, bindings=bindings)

    def _entry(self, bindings: Bindings) -> ServingSignature:
        name = bindings.signature
        if name is None:
            if len(self.entries) > 1 and DEFAULT_SIGNATURE not in self.entries and not bindings.fetches:
                raise InputError(f"choose a signature with --signature: {some_of(self.entries)}")
            only = next(iter(self.entries.values())) if len(self.entries) == 1 else ServingSignature({}, {})
            return self.entries.get(DEFAULT_SIGNATURE, only)
        if name not in self.entries:
            hint = suggest(name, self.entries) or "; it has none"
            raise InputError(f'no signature is named "{name}"{hint}')
        return self.entries[name]


def _stored(body: Body) -> list[int]:
    """What loading puts in memory. A literal that only fills a variable or a table is counted there."""
    holders = body.of_types(kinds.VARIABLES | kinds.TABLES)
    literals = body.where(
        lambda kind: (
            kind.literal
            and not kind.uniform
            and max(kind.text_bytes, kind.outputs[0].bytes) > IMMEDIATE_BYTES
        )
    )
    if not holders or not literals:
        return holders + literals
    readers = owners(body.input_start)
    fills = np.zeros(len(body), np.bool_)
    fills[readers[np.isin(body.input_node, body.of_types(kinds.TABLES))]] = True
    fills[body.where(lambda kind: kind.type in ("Assign", "AssignVariableOp"))] = True
    # A signature that takes a table is no filler: it also takes an input.
    fills[readers[np.isin(body.input_node, body.of_types(kinds.PLACEHOLDERS))]] = False
    filling = np.setdiff1d(body.input_node[fills[readers]], body.input_node[~fills[readers]])
    return [*holders, *np.setdiff1d(literals, filling).tolist()]


def _unsized_tables(body: Body) -> list[str]:
    tables = body.where(lambda kind: kind.type in kinds.TABLES and TABLE_BYTES not in kind.attributes)
    names = some_of(body.names[node] for node in tables)
    return (
        [f"the model does not say what lookup table {names} holds, so memory is underestimated"]
        if tables
        else []
    )


def _results(body: Body) -> list[int]:
    """The sinks, less inputs that nothing reads, such as the dummies that freezing a loop leaves."""
    sinks = sorted(set(body.sinks().tolist()) - set(body.back_edges.values()))
    inputs = set(body.of_types(kinds.PLACEHOLDERS))
    return [node for node in sinks if node not in inputs] or sinks


def _holder(body: Body, tensor: str) -> int:
    """The node of the main graph that makes a tensor, itself or in its body."""
    if source := body.find(tensor):
        return source.node
    if (node := body.holder(tensor.removeprefix("^"))) is None:
        raise messages.unknown_tensor(tensor, body.names)
    return node


def _split(
    body: Body, shapes: Mapping[str, Shape], feeds: Sequence[str]
) -> tuple[dict[int, Shape], dict[str, Shape | None]]:
    """The given shapes of placeholders, and the other tensors that are fed or have a given shape."""
    given, inner = {}, {}
    for name, shape in (dict.fromkeys(feeds) | dict(shapes)).items():
        node = _holder(body, name)
        if shape is not None:
            check_extents(shape_flag(name, shape), [extent or 0 for extent in shape])
        if body.kind_at(node).type not in kinds.PLACEHOLDERS:
            inner[name] = shape
        elif shape is not None:
            given[node] = shape
    return given, inner


def _stops(body: Body, feeds: Sequence[str]) -> Flags | None:
    """The nodes that a feed replaces whole."""
    fed = [source.node for source in map(body.find, feeds) if source]
    stops = np.zeros(len(body), np.bool_)
    stops[[node for node in fed if len(body.kind_at(node).outputs) == 1]] = True
    return stops if stops.any() else None


def _spelt(body: Body, tensor: str) -> str:
    source = body.find(tensor)
    return tensor.partition(":")[0] if source and source.port == CONTROL else tensor


def _blocked(graph: Graph, needed: Flags) -> Iterator[str]:
    """Name the tensors at which shapes stop being known."""
    opens = np.array([op.unknown_shapes and all(s is None or s.known for s in op.inputs) for op in graph.ops])
    cause = "({}) is not known before the run".format
    tensors = [
        (graph.tensor_name(Port(node, port)), spec.shape, cause(graph.op_at(node).type))
        for node in np.flatnonzero(opens[graph.op_index] & needed).tolist()
        for port, spec in enumerate(graph.op_at(node).outputs)
        if not spec.known and spec.dtype not in ("string", "resource", "variant")
    ]
    return messages.open_sizes(tensors)


def _left_behind() -> None:
    raise InputError("a worker does not have the model's file")
