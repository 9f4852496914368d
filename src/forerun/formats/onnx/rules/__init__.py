"""What each ONNX op does. Importing this registers the rules, which follow docs/how-it-works/costs.md."""

from forerun.formats.onnx.rules import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    mixers,
    movement,
    products,
    reduction,
    tabular,
)
