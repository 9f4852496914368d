"""Eager PyTorch: measuring exported programs, modules and `hf:` models, and calibrating its CPU kernels."""
