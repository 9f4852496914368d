"""Values for weights whose data is not at hand. Times hardly depend on them."""

import zlib
from math import prod, sqrt

import numpy as np
from numpy.typing import NDArray

from forerun.graph.tensor import TensorSpec


def seeded_by(name: str) -> np.random.Generator:
    """Stand-ins must differ from one tensor to the next, as runtimes share equal weights."""
    return np.random.default_rng(zlib.crc32(name.encode()))


def real_stand_in(name: str, spec: TensorSpec) -> NDArray[np.float32]:
    """Values that keep activations in a normal range."""
    values = seeded_by(name).random(spec.size, np.float32)
    if sum(extent > 1 for extent in spec.dims) > 1:
        values -= 0.5
        values *= sqrt(12 / max(prod(spec.dims[1:]), spec.dims[0]))
    else:  # a scale or a variance must be positive
        values += 0.5
    return values.reshape(spec.dims)
