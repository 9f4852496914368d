"""A cost model of GPUs, fitted to public measurements by benchmarks/fit_gpu.py."""
