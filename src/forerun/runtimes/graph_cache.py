"""The graphs that runtimes make of models, kept because getting one takes seconds."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from forerun.errors import InputError
from forerun.files import home, write_atomically
from forerun.graph.workload import Workload

_DIGEST_BYTES = 32


def cached_graph(key: str, make: Callable[[], bytes]) -> bytes:
    """`key` is a digest of all that the graph depends on."""
    path = home() / "graphs" / f"{key[:32]}.graph"
    with suppress(OSError):  # a damaged cache is only a miss
        kept = path.read_bytes()
        if hashlib.sha256(kept[_DIGEST_BYTES:]).digest() == kept[:_DIGEST_BYTES]:
            return kept[_DIGEST_BYTES:]
    data = make()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, hashlib.sha256(data).digest() + data)
    except (OSError, InputError):
        logging.getLogger("forerun").warning(
            "cannot keep the runtime's graph in %s; set FORERUN_HOME to a writable folder", path.parent
        )
    return data


def as_written(workload: Workload, error: InputError) -> Workload:
    """For a model that the runtime cannot load."""
    warning = f"{error}; the graph is taken as written, without the runtime's fusions, so times are rough"
    return replace(workload, warnings=(*workload.warnings, warning))
