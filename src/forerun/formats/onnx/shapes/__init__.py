"""Shape rules for ONNX ops. Importing this package registers them."""

from forerun.formats.onnx.shapes import attention, contrib, corrections, standard, tabular

__all__ = ["attention", "contrib", "corrections", "standard", "tabular"]
