"""What each ATen op does. Importing this registers the rules, which follow docs/how-it-works/costs.md.

An op's inputs are its tensor arguments in order. The attribute "operands" names the argument of each, and
"strides" has its strides. The other attributes are the plain arguments that the call states.
"""

from forerun.formats.torch.outline import ATEN, INNER_TENSOR, OWN, Signature
from forerun.formats.torch.rules import attention, elementwise, movement, products, reduction  # noqa: F401
from forerun.graph.op import Op
from forerun.graph.registry import work_rule

_LIGHT = (elementwise.from_table, elementwise.gelu, elementwise.clamp, reduction.layer_norm)
_ASSIGNMENTS = frozenset(("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__"))


def may_view(signature: Signature | Op) -> bool:
    """Whether its results can share the memory of its first input, at some sizes and types."""
    is_view = signature.domain == ATEN and signature.type.removesuffix("_") in movement.MAY_VIEW
    return is_view or signature.type == INNER_TENSOR


def writes_in_place(signature: Signature | Op) -> bool:
    """Whether it overwrites its first input."""
    name = signature.type
    assigns = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
    return assigns and bool(signature.inputs) and signature.domain in (ATEN, OWN) and not may_view(signature)


def is_light(signature: Signature | Op) -> bool:
    """Whether a compiler or a serving engine would fuse it with its neighbours."""
    if signature.domain != ATEN or writes_in_place(signature):
        return False
    found = work_rule.find(ATEN, signature.type)
    return (
        found in _LIGHT or may_view(signature) or signature.type in ("cat", "stack", "clone", "mean", "sum")
    )


def has_effect(signature: Signature) -> bool:
    """Whether two such calls on the same inputs cannot be merged into one."""
    name = signature.type
    random = name.startswith(("rand", "bernoulli", "multinomial", "normal", "uniform", "poisson", "empty"))
    training = "dropout" in name and dict(signature.attributes).get("train", True)
    return bool(random or training or writes_in_place(signature) or not signature.outputs)
