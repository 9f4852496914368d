"""The graphs that runtimes make of models, kept because getting one takes seconds."""

from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

from forerun.cache import cached
from forerun.errors import InputError
from forerun.files import home
from forerun.graph.workload import Workload
from forerun.hardware.local import processor_name

_DIGEST_BYTES = 32


def cached_graph(key: object, make: Callable[[], bytes]) -> bytes:
    """`key` holds all that the graph depends on, besides the processor."""
    path = home() / "graphs" / f"{digest((processor_name(), key))}.graph"
    return cached(path, "the runtime's graph", read=_checked, make=make, encode=_with_digest)


def digest(content: object) -> str:
    return sha256(repr(content).encode()).hexdigest()[:24]


def _with_digest(data: bytes) -> bytes:
    return sha256(data).digest() + data


def _checked(path: Path) -> bytes | None:
    kept = path.read_bytes()
    return data if _with_digest(data := kept[_DIGEST_BYTES:]) == kept else None


def as_written(workload: Workload, error: InputError) -> Workload:
    """For a model that the runtime cannot load."""
    return workload.with_warnings(
        f"{error}; the graph is predicted as written, without the runtime's fusions, so the times are rough"
    )
