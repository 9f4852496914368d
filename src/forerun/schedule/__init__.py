"""The simulator: a graph lowered to arrays, and the compiled kernels that run it."""
