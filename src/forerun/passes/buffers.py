"""Passes about memory: kernels' scratch, and what a runtime's use of buffers comes to."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from forerun.graph.engine import Pass
from forerun.graph.op import Op
from forerun.graph.tensor import IMMEDIATE_BYTES, TensorSpec
from forerun.graph.work import Given
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster, Device
from forerun.notes import StandingNote
from forerun.passes.editor import Editor, edited
from forerun.passes.folding import fold_joints
from forerun.schedule.program import lower
from forerun.schedule.simulate import simulate
from forerun.schedule.timeline import Timeline
from forerun.units import format_bytes

ScratchRule = Callable[[Op], int]

_NOTABLE_BYTES = 2**20


def add_scratch(workload: Workload, scratch_bytes: ScratchRule) -> Workload:
    """A kernel's scratch memory is one more output, which nothing reads."""
    return edited(workload, _add_scratch, lambda op: not op.implicit and scratch_bytes(op) > 0, scratch_bytes)


def _add_scratch(editor: Editor[bool], scratch_bytes: ScratchRule) -> None:
    for node in editor.nodes_with(True):
        op = editor.op(_with_scratch, [node], scratch_bytes)
        editor.change(node, op, more_outputs=[f"{editor.names[node]} (scratch)"])


def _with_scratch(ops: Sequence[Op], scratch_bytes: ScratchRule) -> Op:
    (op,) = ops
    outputs = (*op.outputs, TensorSpec((scratch_bytes(op),), "uint8"))
    return replace(op, outputs=outputs, work=replace(op.work, moved_bytes=op.bytes)).with_facts(
        has_scratch=True
    )


def hold_idle_weights(workload: Workload) -> Workload:
    """What is loaded takes memory though no fetch needs it, so a node of no time is made to read it."""
    graph = workload.graph
    running = workload.cut().graph if workload.loaded else graph
    idle = tuple(graph.position(name) for name in workload.loaded if name in graph and name not in running)
    size = sum(graph.op_at(node).stored_bytes for node in idle)
    if size <= IMMEDIATE_BYTES:
        return workload
    note = (
        f"{format_bytes(size)} of weights are loaded but not read by this run; they still count towards "
        "memory"
    )
    note = note if size >= _NOTABLE_BYTES else StandingNote(note)
    return replace(edited(workload, _hold, lambda op: None, idle), notes=(*workload.notes, note))


def _hold(editor: Editor[None], idle: Sequence[int]) -> None:
    by_place = defaultdict(list)
    for node in idle:
        by_place[editor.runs(node), editor.label(node, "group")].append(node)
    for nodes in by_place.values():
        name, inputs = f"{editor.names[nodes[0]]} (idle)", [t for node in nodes for t in editor.outputs(node)]
        editor.insert(name, editor.op(_holding, nodes), inputs, [], like=nodes[0], after=max(nodes))


def _holding(ops: Sequence[Op]) -> Op:
    specs = tuple(spec for op in ops for spec in op.outputs)
    return Op("hold", specs, work=Given(0, moved_bytes=0), domain="forerun", implicit=True)


def with_facts(workload: Workload, **by_node: Mapping[str, int]) -> Workload:
    """Each keyword is a field of `RunFacts`, with its values by the name of a node."""
    names = workload.graph.names
    facts = tuple(
        tuple((fact, values[name]) for fact, values in by_node.items() if values.get(name)) for name in names
    )
    return edited(workload, _enter_facts, lambda op: None, facts)


def _enter_facts(editor: Editor[None], facts: Sequence[tuple[tuple[str, int], ...]]) -> None:
    for node, own in enumerate(facts):
        if own:
            editor.change(node, editor.op(_knowing, [node], own))


def _knowing(ops: Sequence[Op], facts: Sequence[tuple[str, int]]) -> Op:
    return ops[0].with_facts(**dict(facts))


def in_order(workload: Workload, folding: Pass) -> Timeline:
    """One node after another on one device, for a pass to read lifetimes from. Its times mean nothing."""
    cut = workload.cut()
    graph = folding(workload.with_graph(cut.graph)).graph
    duration_ns = np.ones((len(graph), 1), np.int64)
    program = lower(
        replace(graph, streams=None), cut.fetches, Cluster([Device("")]), duration_ns, reuses=workload.reuses
    )
    return simulate(program, np.zeros(len(program.nodes), np.int32))


def reuse_in_place_only(workload: Workload) -> Workload:
    """No dead buffer is held for a later tensor, though a node may still write over its own input."""
    if not workload.reuses:
        return workload
    timeline = in_order(workload, fold_joints)
    program, home = timeline.program, timeline.memory.home
    wiring, in_place = program.wiring, {}
    for tensor in np.flatnonzero(program.storage.reuse >= 0).tolist():
        node = wiring.tensor_node[tensor]
        for read in wiring.input_tensor[wiring.input_start[node] : wiring.input_start[node + 1]].tolist():
            if home[read] == home[tensor]:
                taker, giver = (program.graph.tensor_name(program.tensor_port(t)) for t in (tensor, read))
                in_place[taker] = giver
    return replace(workload, reuses=in_place)
