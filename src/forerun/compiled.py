"""The decorators for numba kernels, and the array types that they take."""

import logging
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching, event
from numba.core.runtime import rtsys
from numba.core.types.misc import unliteral
from numba.extending import is_jitted
from numpy.typing import NDArray

from forerun.files import home

Indices = NDArray[np.int32]
Int64s = NDArray[np.int64]
Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Kernels allocate nothing: the caller hands them every array. That lets numba's reference counting
# be switched off, which otherwise costs more than the work when tuples of arrays are passed around.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


class _KernelCache(caching.FunctionCache):  # type: ignore[misc]
    """What `cache=True` sets up, with two mends."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        """numba notices edits only in the kernel's own file, and would run stale code from the others."""
        return super()._index_key(signature, codegen), tuple(sorted(map(_checksum, _sources(self._py_func))))

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Spares the half second spent loading numba's compiler before each look-up."""
        rtsys.initialize(context)  # the symbols that compiled code may refer to
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)


@cache
def _sources(function: Any) -> frozenset[str]:
    """The files of a compiled function and of all that it calls."""
    named = (function.__globals__.get(name) for name in function.__code__.co_names)
    called = (each.py_func for each in named if is_jitted(each) and each.py_func is not function)
    return frozenset([function.__code__.co_filename]).union(*map(_sources, called))


@cache
def _checksum(file: str) -> int:
    return zlib.crc32(Path(file).read_bytes())


def kernel(function: _Function) -> _Function:
    """Compile on first use and keep the result on disk. It may not allocate, and bounds go unchecked."""
    dispatcher = _dispatcher(function)
    try:
        dispatcher._cache = _KernelCache(function)
    except RuntimeError:  # numba may write neither beside the package nor in the user's cache
        numba.config.CACHE_DIR = str(home() / "kernels")
        try:
            dispatcher._cache = _KernelCache(function)
        except RuntimeError:
            _CompileNotice.when = "on every run, until FORERUN_HOME names a writable folder"
    return cast(_Function, dispatcher)


def inlined(function: _Function) -> _Function:
    """A piece of a kernel: called from compiled code only, and merged into its caller."""
    return cast(_Function, _dispatcher(function, forceinline=True, no_cpython_wrapper=True))


def _dispatcher(function: Callable[..., Any], **options: bool) -> Any:
    """A call with a constant argument shares the plain version; numba would compile one for each value."""
    dispatcher = numba.njit(**_OPTIONS, **options)(function)
    template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda given, named: template(tuple(map(unliteral, given)), named)
    return dispatcher


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Explains the pause, once, when a kernel was not found on disk."""

    said = False
    when = "first run only; seconds for a prediction, up to a minute for a search"

    def on_start(self, started: Any) -> None:
        if not self.said and started.data["dispatcher"].py_func.__module__.startswith("forerun."):
            self.said = True
            logging.getLogger("forerun").info("compiling kernels (%s)", self.when)

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileNotice())
