"""Learn from one run what a model leaves to its data: shapes, branches and the trips of loops."""

from dataclasses import replace

import psutil

from forerun.errors import InputError
from forerun.graph.builder import graph_of
from forerun.graph.graph import Graph
from forerun.graph.work import Input, Unknown, Weight
from forerun.graph.workload import Bindings, Workload
from forerun.hardware.local import core_count
from forerun.runtimes.child import DEFAULT_TIMEOUT_S
from forerun.runtimes.inputs import Given, make_inputs, read_inputs
from forerun.runtimes.runtime import Setup, runtime_for
from forerun.units import format_bytes


def depends_on_data(workload: Workload) -> bool:
    """Whether some shape is unknown, or some branch or trip count is assumed."""
    ops = workload.cut().graph.ops
    return any(op.unknown_shapes or (op.implicit and isinstance(op.work, Unknown)) for op in ops)


def unknown_tensors(workload: Workload) -> list[str]:
    outputs = (pair for n in workload.cut().graph for pair in zip(n.outputs, n.op.outputs, strict=True))
    return [tensor for tensor, spec in outputs if not spec.known]


def with_real_shapes(
    workload: Workload,
    inputs: Given = None,
    *,
    timeout_s: float | None = DEFAULT_TIMEOUT_S,
    allow_pickle: bool = False,
) -> Workload:
    """Runs the model once, on made-up inputs by default, unless it leaves nothing to its data."""
    if not workload.model or not depends_on_data(workload):
        return workload
    runtime = runtime_for(workload)
    check_room(workload)
    arrays = make_inputs(workload, runtime.examples(workload) | read_inputs(inputs))
    setup = Setup(core_count(), allow_pickle=allow_pickle)
    return with_observed(workload, runtime.observe(workload, arrays, setup, timeout_s))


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
    graph, after = workload.graph, workload.model.bind(merged)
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


def is_as_written(workload: Workload) -> bool:
    """Whether its graph is that of its model, in that order and however placed."""
    assert workload.model
    one, other = workload.graph, workload.model.bind(workload.bindings).graph

    def described(graph: Graph) -> list[object]:
        return [(n.name, n.op.type, n.op.attributes, n.inputs, n.after) for n in graph]

    return one.structure is other.structure or described(one) == described(other)


def check_room(workload: Workload) -> None:
    """Refuse at once what would only fill the disk with stand-ins, and then the memory."""
    ops = [node.op for node in workload.cut().graph if isinstance(node.op.work, Weight | Input)]
    needed, there = sum(spec.bytes for op in ops for spec in op.outputs), psutil.virtual_memory().total
    needed += sum(op.work.handle_bytes for op in ops if isinstance(op.work, Weight))
    if needed > there:
        raise InputError(
            f"{workload.name} would run out of memory: its weights and inputs take {format_bytes(needed)}, "
            f"and this machine has {format_bytes(there)}"
        )
