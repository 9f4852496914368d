"""The model zoo that the benchmarks share. Only building it needs torch and transformers.

for entry in entries(folder):
    for size in entry.sizes:
        forerun.load(entry.path, shapes=size.shapes)
        session.run(None, entry.make_inputs(size))
"""

from .build import build
from .folder import Entry, Size, entries

__all__ = ["Entry", "Size", "build", "entries"]
