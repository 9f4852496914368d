"""What each ONNX op does. Importing this registers the rules; docs/counting.md states the conventions."""

from forerun.formats.onnx.rules import (
    attention,
    convolution,
    einsum,
    elementwise,
    movement,
    normalization,
    products,
    recurrent,
    reduction,
    sampling,
    tabular,
)

__all__ = [
    "attention",
    "convolution",
    "einsum",
    "elementwise",
    "movement",
    "normalization",
    "products",
    "recurrent",
    "reduction",
    "sampling",
    "tabular",
]
