"""Read ONNX models: their graph, the shape of every tensor, and the work of every op."""

from forerun.formats.onnx import shapes
from forerun.formats.onnx.model import OnnxModel, read

__all__ = ["OnnxModel", "read", "shapes"]
