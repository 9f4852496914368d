"""Variables, and the ops that change them in place."""

from forerun.formats.tensorflow.rules.common import work
from forerun.formats.tensorflow.shapes.arithmetic import SCATTERS, UPDATE_FLOPS
from forerun.graph.op import Op
from forerun.graph.tensor import TensorSpec, is_float
from forerun.graph.work import Copy, Elementwise, Weight, Work

_SLOTS = {
    "GradientDescent": 0, "ProximalGradientDescent": 0, "AdagradDA": 2, "Adadelta": 2, "RMSProp": 2,
    "CenteredRMSProp": 3, "Adam": 2, "AdamWithAmsgrad": 3, "AdaMax": 2, "Ftrl": 2, "FtrlV2": 2,
}  # fmt: skip
"""How many tensors an optimizer keeps beside each variable, where that is not one."""


@work("Variable VariableV2 VarHandleOp")
def variable(op: Op) -> Work:
    """Counters and seeds, which are wide integers, are stored and are not parameters."""
    is_handle = op.type == "VarHandleOp"
    spec = TensorSpec(op.attribute("shape"), op.attributes["dtype"]) if is_handle else op.outputs[0]
    learned = is_float(spec.dtype) or spec.dtype in ("int4", "uint4", "int8", "uint8")
    return Weight(spec.size if learned and spec.known else 0, handle_bytes=spec.bytes if is_handle else 0)


@work("Assign AssignVariableOp StridedSliceAssign ResourceStridedSliceAssign")
def assign(op: Op) -> Work:
    return Copy(moved_bytes=2 * op.input(len(op.inputs) - 1).bytes)


@work("AssignAdd AssignSub AssignAddVariableOp AssignSubVariableOp")
def accumulate(op: Op) -> Work:
    """The variable is read and written, and the change read."""
    return Elementwise(op.input(1).size, moved_bytes=3 * op.input(1).bytes)


@work(" ".join(f"{form}Scatter{name}" for name in SCATTERS for form in ("", "Resource")))
@work(" ".join(f"{form}ScatterNd{name}" for name in SCATTERS[:3] for form in ("", "Resource")))
def scatter(op: Op) -> Work:
    """Only the rows that are named are touched."""
    indices, updates = op.input(1), op.input(2)
    if op.type.endswith("Update"):
        return Copy(moved_bytes=indices.bytes + 2 * updates.bytes)
    return Elementwise(updates.size, moved_bytes=indices.bytes + 3 * updates.bytes)


@work(
    " ".join(
        f"{form}Apply{name}" for name in UPDATE_FLOPS for form in ("", "Sparse", "Resource", "ResourceSparse")
    )
)
def update(op: Op) -> Work:
    """The gradient is read, and as much of the variable and of each slot is read and written."""
    name = op.type.partition("Apply")[2]
    stored = 1 + _SLOTS.get(name, 1)
    gradient = max((op.input(position) for position in range(stored, len(op.inputs))), key=lambda s: s.size)
    return Elementwise(gradient.size, UPDATE_FLOPS[name], moved_bytes=(1 + 2 * stored) * gradient.bytes)
