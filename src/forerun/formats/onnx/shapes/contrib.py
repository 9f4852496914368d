"""Shapes of the ops that ONNX Runtime adds."""
