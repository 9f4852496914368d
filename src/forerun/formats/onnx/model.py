"""An ONNX model, read once and bound to concrete sizes any number of times."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from forerun.errors import InputError, some_of
from forerun.formats import messages
from forerun.formats.choices import with_full_names
from forerun.formats.messages import flag
from forerun.formats.onnx.batches import BATCH, Rebatch, Rebatcher, fixed_batch
from forerun.formats.onnx.control import ControlWalk
from forerun.formats.onnx.dimensions import Dimensions
from forerun.formats.onnx.outline import Outline
from forerun.formats.onnx.parse import parse
from forerun.formats.onnx.roles import Roles, find_roles, loaded_tensors
from forerun.formats.onnx.skim import skim
from forerun.formats.onnx.tensors import text
from forerun.formats.onnx.walk import Trace
from forerun.graph.builder import graph_of
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Constant, Weight
from forerun.graph.workload import Bindings, Model, Subgraph, Workload


def read(source: Path | onnx.ModelProto) -> "OnnxModel":
    """Read a file without its weights, or a model in memory, which is left as it is."""
    path = None if isinstance(source, onnx.ModelProto) else source
    name = text(source.graph.name) or "model" if isinstance(source, onnx.ModelProto) else source.name
    try:
        proto = source if isinstance(source, onnx.ModelProto) else skim(source)
        outline = parse(proto, path)
    except InputError as error:
        raise InputError(f"cannot read {name}: {error}") from None
    return OnnxModel(name, path, proto, outline, find_roles(outline))


@dataclass(frozen=True, eq=False)
class OnnxModel(Model):
    format = "onnx"

    name: str
    path: Path | None
    proto: onnx.ModelProto = field(repr=False)
    """Without its large tensors' data if it came from `path`; otherwise the caller's own."""
    outline: Outline = field(repr=False)
    roles: Roles = field(repr=False)

    def files(self) -> list[Path]:
        from forerun.formats.onnx.weights import tensors_of

        entries = (entry for tensor in tensors_of(self.proto) for entry in tensor.external_data)
        names = {text(entry.value) for entry in entries if entry.key == "location"}
        return (
            [self.path, *(self.path.parent / name for name in names if name.strip("./"))] if self.path else []
        )

    def subgraphs(self, workload: Workload) -> list[Subgraph]:
        from forerun.formats.onnx.units import inlined_subgraphs

        return inlined_subgraphs(workload, self.proto)

    def inseparable(self, workload: Workload) -> list[list[str]]:
        from forerun.formats.onnx.units import stay_together

        return stay_together(workload)

    def without_weights(self) -> "OnnxModel":
        nodes = onnx.GraphProto(node=self.proto.graph.node)
        return replace(self, path=None, proto=onnx.ModelProto(graph=nodes, functions=self.proto.functions))

    def bind(self, bindings: Bindings, owners: dict[str, int] | None = None) -> Workload:
        """`owners` is given, for each node that a step of the main graph adds, that step's `index`."""
        main = self.outline.main
        if (bindings.branches or bindings.trips) and (
            full := with_full_names(bindings, self._names_of("If"), self._names_of("Loop", "Scan"))
        ):
            return self.bind(full, owners)
        rebatch = self.rebatch(bindings)
        dimensions = Dimensions(self._outline_for(bindings), bindings)
        fed = {tensor for name in bindings.feeds for tensor in self._tensors(name)} - set(main.inputs)
        fetches, wanted = bindings.fetches or main.outputs, self._wanted(bindings)
        needed_steps, needed = main.upstream(wanted, fed)
        # A fed tensor without a given shape takes the one that it would have had.
        helpful = main.upstream(wanted, fed & set(bindings.shapes))[1] if fed else needed
        inputs, warnings = dimensions.bind_inputs(needed, helpful)

        walk = self._start(bindings, dimensions, inputs, fed)
        if rebatch:
            walk.targets.update(rebatch.targets)
            walk.trace.notes.append(rebatch.note)
        for step in main.steps:
            nodes = walk.take_whole(step, needed=step in needed_steps)
            if owners is not None:
                owners.update((node.name, step.index) for node in nodes)
        for tensor in sorted(fed & needed):
            if not (spec := walk.facts[tensor].spec).known and not bindings.unknown_as_one:
                raise messages.open_feed(tensor, spec.shape)

        tested = (step.inputs for step in main.all_steps() if step.standard_type == "OptionalHasElement")
        optional = dict.fromkeys(
            name for names in tested for name in names if name in inputs and name in needed
        )
        warnings += [f'optional input "{name}" is assumed to be given' for name in optional]
        warnings += [f"{flag('dim', name, bindings.dims[name])} has no effect" for name in dimensions.unused]
        # A runtime reaches inner tensors only in a model that was cut at them.
        is_cut = fed.difference(self.outline.overridable) or not set(wanted).issubset(main.outputs)
        steps = [step for step in main.steps if step in needed_steps or not is_cut]
        kept = loaded_tensors(steps, wanted if is_cut else main.outputs, self.roles, walk.dropped)
        kept.update(() if is_cut else self.outline.overridable)
        sources = (node for node in walk.trace.nodes if not node.inputs and not kept.isdisjoint(node.outputs))
        return Workload(
            graph_of(walk.trace.nodes),
            feeds=tuple(dict.fromkeys([*main.inputs, *bindings.feeds])),
            fetches=tuple(fetches),
            name=self.name,
            warnings=(*self.outline.warnings, *warnings, *walk.trace.warnings, *self._blocked(walk.trace)),
            notes=tuple(walk.trace.notes),
            model=self,
            bindings=bindings,
            loaded=tuple(node.name for node in sources if isinstance(node.op.work, Weight | Constant)),
        )

    def rebatch(self, bindings: Bindings) -> Rebatch | None:
        """What must change in the file, if it fixes another batch than the one that is asked for."""
        old, new, main = fixed_batch(self.outline), bindings.dims.get(BATCH), self.outline.main
        if old is None or new in (None, old):
            return None

        def start(batch: int) -> ControlWalk:
            shapes = {
                t: (batch, *dims[1:]) for t, dims in bindings.shapes.items() if t in main.inputs and dims
            }
            own = replace(bindings, dims={**bindings.dims, BATCH: batch}, shapes=shapes, unknown_as_one=True)
            dimensions = Dimensions(self._outline_for(own), own)
            return self._start(own, dimensions, dimensions.bind_inputs((), ())[0], set())

        wanted, file_nodes = self._wanted(bindings), self.proto.graph.node
        needed = main.upstream(wanted)[0]
        steps = [step for step in main.steps if step in needed]
        editable = [step for step in steps if file_nodes[step.index].op_type == step.type]
        return Rebatcher(old, bindings.dims[BATCH], start, editable).run(steps, wanted)

    def _outline_for(self, bindings: Bindings) -> Outline:
        """A batch that the file fixes is opened, if the user gives one."""
        if BATCH not in bindings.dims or fixed_batch(self.outline) is None:
            return self.outline
        declared = dict(self.outline.declared)
        for name in self.outline.main.inputs:
            if shape := declared[name].shape:
                declared[name] = declared[name]._replace(shape=(BATCH, *shape[1:]))
        return replace(self.outline, declared=declared)

    def _start(
        self, bindings: Bindings, dimensions: Dimensions, inputs: dict[str, TensorSpec], fed: set[str]
    ) -> ControlWalk:
        walk = ControlWalk(self.outline, self.roles, bindings, dimensions, fed)
        for tensor, spec in inputs.items():
            walk.add_input(tensor, spec)
        walk.run(self.outline.main, ())
        return walk

    def _wanted(self, bindings: Bindings) -> list[str]:
        main = self.outline.main
        wanted = [tensor for name in bindings.fetches or main.outputs for tensor in self._tensors(name)]
        return wanted or [tensor for step in main.steps for tensor in step.outputs]

    def _names_of(self, *op_types: str) -> dict[str, str]:
        steps = self.outline.main.all_steps()
        return {step.name: step.name for step in steps if step.standard_type in op_types}

    def _tensors(self, name: str) -> Sequence[str]:
        """The tensors of the main graph that a feed or fetch means: by their name, or their node's."""
        main = self.outline.main
        if name in main.outputs or name in main.inputs:
            return [name]
        tensors = [*main.inputs, *main.initializers, *(t for step in main.steps for t in step.outputs if t)]
        if name in tensors:
            return [name]
        node, _, port = name.rpartition(":")
        for step in main.steps:
            if name in (step.name, f"^{step.name}"):
                return step.outputs if name != step.name else step.outputs[:1]
            if node == step.name and port.isdecimal() and int(port) < len(step.outputs):
                return [step.outputs[int(port)]]
        if name in self.outline.tensor_names:
            raise InputError(f'"{name}" is inside a branch or a loop, so it cannot be fed or fetched')
        raise messages.unknown_tensor(name, tensors)

    def _blocked(self, trace: Trace) -> Iterable[str]:
        stored, tensors = self.outline.stored, []
        for step, tensor, spec, cause in trace.blockers:
            unread = [t for t in step.inputs if t in stored and stored[t].value is None]
            if absent := [f'"{t}"' for t in unread if t in self.roles.settings and stored[t].spec.size <= 64]:
                cause = f"follows from {some_of(absent)}, whose data is not in the model's folder"
            tensors.append((tensor, spec.shape, f'({step.type} node "{step.name}") {cause}'))
        return messages.open_sizes(tensors)
