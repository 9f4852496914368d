"""Synthetic ops for ONNX Runtime to run, and the timing of them. Used inside a `Child`."""
