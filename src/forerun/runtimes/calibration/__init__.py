"""Curves fitted to a runtime's kernels on one processor, and the cost model that reads them."""
