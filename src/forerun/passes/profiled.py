"""Passes that put what a real run showed into a graph: its sizes, and the time of each node."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from forerun.costs.profile import Profile, effort
from forerun.errors import InputError, some_of
from forerun.graph.builder import graph_of
from forerun.graph.graph import Graph, Node
from forerun.graph.op import Op
from forerun.graph.work import Constant, Copy, Free, Input, Weight
from forerun.graph.workload import Bindings, Workload
from forerun.hardware.catalogue import short_name
from forerun.hardware.cluster import Cluster
from forerun.hardware.local import LOCAL, is_processor
from forerun.passes.driver import with_observed
from forerun.passes.editor import Editor, edited

_MOST_LACKED = 0.5  # of a model's ops, or of their work


def with_times(workload: Workload, time_ns: Mapping[str, int]) -> Workload:
    """By node, for all its repeats. Equal ops take different times, so each node gets an op of its own."""
    graph = workload.graph
    once = tuple(
        round(time_ns[name] / repeats) if name in time_ns else None
        for name, repeats in zip(graph.names, graph.repeats.tolist(), strict=True)
    )
    return edited(workload, _enter_times, lambda op: isinstance(op.work, Input | Weight), once)


def _enter_times(editor: Editor[bool], time_ns: Sequence[int | None]) -> None:
    for node in editor.nodes_with(False):
        if time_ns[node] is not None:
            editor.change(node, editor.op(_timed, [node], time_ns[node]))


def _timed(ops: Sequence[Op], time_ns: int) -> Op:
    op = ops[0].with_facts(measured_ns=time_ns)
    if not time_ns:
        return op
    return replace(
        op, work=Copy(moved_bytes=0) if type(op.work) in (Free, Constant) else op.work, implicit=False
    )


def as_one_kernel(workload: Workload, time_ns: int) -> Workload:
    """For a run whose ops were not timed: they keep their tensors, and one more node bears all the time."""
    graph, fetches, _ = workload.cut()
    nodes = [replace(node, op=replace(node.op, implicit=True).with_facts(measured_ns=0)) for node in graph]
    op = Op("Run", work=Copy(moved_bytes=0), domain="forerun", stateful=True).with_facts(measured_ns=time_ns)
    whole = Node("(the whole model)", op, after=tuple(graph.names[n] for n in graph.sinks().tolist()))
    kept = (*map(graph.tensor_name, fetches), f"^{whole.name}")
    return replace(
        workload,
        graph=graph_of([*nodes, whole]),
        feeds=(),
        fetches=kept,
        origins={whole.name: tuple(graph.names)},
    )


def with_profiled_sizes(workload: Workload, profile: Profile, file_name: str) -> Workload:
    """With the shapes, branches and trips of the measured run."""
    if not profile.nodes:
        provider = profile.conditions.provider
        raise InputError(
            f"{file_name} has no op times, because {provider} does not report them; it can only be used "
            "with `forerun diff`"
        )
    graph = workload.cut().graph
    _refuse_another_model(profile, file_name, workload, graph, sizes=False)
    for node in graph:
        known = profile.nodes.get(node.name)
        spec = node.op.outputs[0] if isinstance(node.op.work, Input) else None
        if known and spec and spec.known and known.op == node.op.type and known.outputs != [str(spec)]:
            raise InputError(
                f'{file_name} was measured with "{node.outputs[0]}" of {some_of(known.outputs)}, '
                f"but here it is {spec}; measure at this size"
            )
    open_tensors = {name for node in graph if node.op.unknown_shapes for name in node.outputs}
    given = workload.bindings
    seen = Bindings(
        shapes={name: shape for name, shape in profile.shapes.items() if name in open_tensors},
        branches={
            n: taken for n, taken in profile.branches.items() if n in graph and n not in given.branches
        },
        trips={n: trips for n, trips in profile.trips.items() if n in graph and n not in given.trips},
    )
    return with_observed(workload, seen)


def with_profiled_times(workload: Workload, profile: Profile, file_name: str, cluster: Cluster) -> Workload:
    for device in cluster.devices:
        if device.like and (device.kind == "cpu") != (ran_on_cpu := profile.conditions.on_cpu):
            raise InputError(
                f"{file_name} was measured on a {'CPU' if ran_on_cpu else 'GPU'}, which says "
                f"nothing of {device.like}; measure there, or change --on or --costs"
            )
    graph = workload.cut().graph
    strangers = _refuse_another_model(profile, file_name, workload, graph, sizes=True)
    trips = {name: graph[name].repeats for name in graph.names if name in profile.nodes}
    time_ns = {
        name: profile.nodes[name].time_ns * repeats // profile.nodes[name].repeats
        for name, repeats in trips.items()
        if name not in strangers
    }
    warnings = _mismatches(profile, file_name, cluster)
    if strangers:
        warnings.append(f"{file_name} has no time for {some_of(strangers, 3)}, so a roofline guess is used")
    return with_times(workload, time_ns).with_warnings(*warnings)


def _refuse_another_model(
    profile: Profile, file_name: str, workload: Workload, graph: Graph, *, sizes: bool
) -> dict[str, None]:
    """Returns the few nodes that the profile does not have."""
    nodes = [node for node in graph if not (node.op.implicit or isinstance(node.op.work, Free))]
    strangers = dict.fromkeys(
        node.name
        for node in nodes
        if not (known := profile.nodes.get(node.name))
        or known.op != node.op.type
        or (sizes and known.outputs != list(map(str, node.op.outputs)))
    )
    efforts = {node.name: effort(node.op) * node.repeats for node in nodes}
    lacked_work = sum(efforts[name] for name in strangers) / (sum(efforts.values()) or 1)
    lacked = max(len(strangers) / (len(nodes) or 1), lacked_work)
    if lacked > _MOST_LACKED and not (profile.branches and not sizes):
        raise InputError(
            f"{file_name} is a profile of another model or size ({profile.model}): "
            f"it lacks {len(strangers):,} of the {len(nodes):,} ops of {workload.name}, "
            f"with {lacked_work:.0%} of its work" + _first_difference(profile, graph, strangers)
        )
    return strangers


def _first_difference(profile: Profile, graph: Graph, strangers: Iterable[str]) -> str:
    for name in strangers:
        if (known := profile.nodes.get(name)) and known.op == (op := graph[name].op).type:
            return f'; "{name}" gave {some_of(known.outputs)}, and here {some_of(map(str, op.outputs))}'
    return ""


def _mismatches(profile: Profile, name: str, cluster: Cluster) -> list[str]:
    conditions = profile.conditions
    warnings = [f"{name} was measured on a noisy machine"] if profile.noisy else []
    is_here = is_processor(conditions.processor)
    for device in cluster.devices:
        if device.like not in (None, LOCAL if is_here else short_name(conditions.processor)):
            warnings.append(f"the times are those of {conditions.processor}, not of {device.like}")
        elif device.threads not in (None, conditions.threads):
            warnings.append(f"{name} was measured with --threads {conditions.threads}, not {device.threads}")
    return warnings
