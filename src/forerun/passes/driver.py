"""Running passes, and binding a model as its engine builds it."""

from collections.abc import Iterable
from dataclasses import replace

from forerun.errors import InputError
from forerun.graph.builder import graph_of
from forerun.graph.engine import Pass
from forerun.graph.graph import Graph
from forerun.graph.workload import Bindings, Model, Workload
from forerun.passes.engines import version_warning
from forerun.passes.loading import changes_the_model, load_passes, plain_bindings


def run_passes(workload: Workload, passes: Iterable[Pass]) -> Workload:
    for rewrite in passes:
        before, workload = workload, rewrite(workload)
        try:
            if not isinstance(workload, Workload):
                raise InputError(f"it returned a {type(workload).__name__}, not a Workload")
            if workload.graph.structure is not before.graph.structure:
                workload.lint()
        except InputError as error:
            name = getattr(getattr(rewrite, "func", rewrite), "__name__", type(rewrite).__name__)
            raise InputError(f'pass "{name}" broke {before.name}: {error}') from None
    return workload


def bind(model: Model, bindings: Bindings) -> Workload:
    """The model at these sizes, in the mode, type and engine that were asked for."""
    bindings = plain_bindings(model, bindings)
    if not (model.is_architecture or bindings.mode or bindings.engine or changes_the_model(bindings)):
        return model.bind(bindings)
    # The user's feeds and fetches name tensors of the rewritten graph, which is then the model as written.
    whole = model.bind(replace(bindings, feeds=(), fetches=()) if model.is_architecture else bindings)
    whole = run_passes(whole, load_passes(whole))
    if warning := version_warning(bindings.engine or ""):
        whole = whole.with_warnings(warning)
    return replace(
        whole,
        feeds=tuple(dict.fromkeys((*whole.feeds, *bindings.feeds))),
        fetches=tuple(bindings.fetches or whole.fetches),
        bindings=replace(whole.bindings, feeds=bindings.feeds, fetches=bindings.fetches),
        origins={},
    )


def is_as_written(workload: Workload) -> bool:
    """Whether its graph is that of its model, in that order and however placed."""
    assert workload.model
    one, other = workload.graph, bind(workload.model, workload.bindings).graph

    def described(graph: Graph) -> list[object]:
        return [(n.name, n.op.type, n.op.attributes, n.inputs, n.after) for n in graph]

    return (
        one.topology is other.topology
        or one.structure is other.structure
        or described(one) == described(other)
    )


def for_processor(workload: Workload, *, on_cpu: bool) -> Workload:
    """A model may run other kernels on CPUs than on accelerators. A placed or rewritten graph stays."""
    model = workload.model and workload.model.on_processor(workload.bindings, on_cpu=on_cpu)
    if not model or model is workload.model or workload.graph.is_placed or not is_as_written(workload):
        return workload
    return bind(model, workload.bindings)


def with_observed(workload: Workload, seen: Bindings) -> Workload:
    """Bind again with what a run showed. What the user gave holds, and so does a rewriting of the graph."""
    if not workload.model or not (seen.shapes or seen.branches or seen.trips):
        return workload
    given = workload.bindings
    merged = replace(
        given,
        shapes={**seen.shapes, **given.shapes},
        branches={**seen.branches, **given.branches},
        trips={**seen.trips, **given.trips},
    )
    graph, after = workload.graph, bind(workload.model, merged)
    if is_as_written(workload):
        devices = {node.name: node.device for node in graph if node.device and node.name in after.graph}
        graph = after.graph.with_devices(devices)
    else:
        graph = graph_of(
            replace(node, op=known.op, repeats=known.repeats)
            if node.name in after.graph
            and (known := after.graph[node.name]).op.type == node.op.type
            and len(known.inputs) == len(node.inputs)
            and (node.op.unknown_shapes or node.repeats != known.repeats)
            else node
            for node in graph
        )
    return replace(after, graph=graph, feeds=workload.feeds, fetches=workload.fetches, name=workload.name)
