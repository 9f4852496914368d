"""Shape rules for ONNX ops. Importing this package registers them."""

from forerun.formats.onnx.shapes import contrib, corrections, standard

__all__ = ["contrib", "corrections", "standard"]
