"""What each file format says about nodes that belong together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forerun.graph.op import ONNX_DOMAIN
from forerun.graph.workload import Workload


@dataclass(frozen=True)
class Body:
    """One node of the file, which the graph has inlined: a call, a conditional or a loop."""

    name: str
    type: str
    domain: str
    members: Sequence[str]
    """In the graph's order."""
    reads: Sequence[str] = ()
    """Includes what only a branch that is not taken reads."""
    writes: Sequence[str] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)


def format_of(workload: Workload) -> str:
    """The name of its reader in `formats` or, for a graph that was built, of the one that suits its ops."""
    if workload.model:
        return type(workload.model).__module__.removeprefix("forerun.formats.").partition(".")[0]
    domains = {op.domain for op in workload.graph.ops}
    if all(op.type == "Task" for op in workload.graph.ops):
        return "tasks"
    return "onnx" if ONNX_DOMAIN in domains else "tensorflow" if "tensorflow" in domains else ""


def bodies_of(workload: Workload) -> list[Body]:
    if not workload.model:
        return []
    find = {"onnx": _onnx_bodies, "tensorflow": _tensorflow_bodies}.get(format_of(workload))
    return find(workload) if find else []


def inseparable(workload: Workload) -> list[list[str]]:
    """Sets of nodes that must share a device if the plan is to be written as a model."""
    if workload.model and format_of(workload) == "onnx":
        from forerun.formats.onnx.units import stay_together

        return stay_together(workload)
    if workload.model and format_of(workload) == "tensorflow":
        from forerun.formats.tensorflow import write

        return write.stay_together(workload)
    return []


def _onnx_bodies(workload: Workload) -> list[Body]:
    from forerun.formats.onnx.attributes import plain_attributes
    from forerun.formats.onnx.model import OnnxModel
    from forerun.formats.onnx.units import units_of

    assert isinstance(workload.model, OnnxModel)
    tensors = {tensor for node in workload.graph for tensor in node.outputs}
    bodies = []
    for unit in units_of(workload):
        if unit.renamed is not None and unit.index is not None:
            node = workload.model.proto.graph.node[unit.index]
            reads, writes = ([t for t in each if t in tensors] for each in (unit.reads, unit.writes))
            attributes = plain_attributes({each.name: each for each in node.attribute}, None)
            members = [member.name for member in unit.nodes]
            bodies.append(
                Body(unit.name, node.op_type, node.domain or ONNX_DOMAIN, members, reads, writes, attributes)
            )
    return bodies


def _tensorflow_bodies(workload: Workload) -> list[Body]:
    """The nodes of a body are named under their holder, with underscores added if that name is taken."""
    from forerun.formats.tensorflow import TensorFlowModel

    assert isinstance(workload.model, TensorFlowModel)
    graph, own = workload.graph, set(workload.model.library.main.names)
    holders = {node.name: node for node in graph if node.op.implicit and node.name in own}
    members: dict[str, list[str]] = {name: [] for name in holders}
    for name in graph.names:
        scope = "" if name in own else name
        while scope := scope.rpartition("/")[0]:
            if holder := next((each for each in (scope, scope.rstrip("_")) if each in holders), None):
                members[holder].append(name)
                break
    return [
        Body(name, node.op.type, node.op.domain, [*members[name], name], (), node.outputs, node.op.attributes)
        for name, node in holders.items()
        if members[name]
    ]
