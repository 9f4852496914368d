"""The decorators for kernels, and the array types that they take.

A kernel runs in one of three ways, with the same result. It is interpreted, at about 10 us for each node,
while that has cost the process less than the next way would. Stored machine code takes 40 ms to load, without
numba. When two seconds of interpreting are due, and in every search, numba compiles the kernel and its code
is stored.

The code lies in `__pycache__` beside its source, or else in `FORERUN_HOME/kernels`. It is compiled again when
the processor, the kernel's file, a constant that it names or a function that it calls has changed. Only
`compiler.py` imports numba. If the internals that it uses change, numba's public cache takes over, which
starts more slowly.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from forerun.compiled.dispatch import Kernel

Indices = NDArray[np.int32]
Int64s = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_Function = TypeVar("_Function", bound=Callable[..., Any])


def kernel(function: _Function) -> _Function:
    """A loop over arrays, which is compiled when that pays. It may not allocate, and bounds go unchecked.

    It takes arrays, numbers and tuples of them, and returns nothing, a number or a tuple of numbers.
    """
    return cast(_Function, Kernel(function))


def inlined(function: _Function) -> _Function:
    """Marks a piece of a kernel: called from kernels only, and merged into its caller when compiled."""
    return function
