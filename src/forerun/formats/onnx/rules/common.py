"""What the rules of several families share."""

from forerun.graph.op import Op

MICROSOFT = "com.microsoft"
BLOCKED = "com.microsoft.nchwc"
"""ONNX Runtime's ops on tensors whose channels are stored in blocks. Their shapes include the padding."""


def given(op: Op, *positions: int) -> int:
    """How many of these optional inputs are there."""
    return sum(op.optional_input(position) is not None for position in positions)


def known_integer(op: Op, position: int) -> int | None:
    """The value of a scalar input, if it is known before the run."""
    return int(op.values[position].item()) if position in op.values else None


def before_opset(op: Op, version: int) -> bool:
    """An op that states no opset is of the newest."""
    return bool(op.attribute("opset", version) < version)


def is_channels_last(op: Op) -> bool:
    return op.type.startswith("Nhwc") or bool(op.attribute("channels_last"))
