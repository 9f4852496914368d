"""Packing a model and its costs for workers that have neither the caller's files nor its processor.

The same bytes identify a sweep that is resumed: whatever bears on a row is in them.
"""

import pickle
import zlib
from functools import lru_cache
from io import BytesIO
from threading import Lock
from typing import Any, cast

from forerun.costs.model import CostModel
from forerun.errors import InputError
from forerun.estimate.sources import CostSource
from forerun.graph.workload import Model, Workload
from forerun.sweeps.job import Chunk, Job, Result, SweepJob


def unpack(data: bytes) -> Any:
    return _Unpacker(BytesIO(data)).load()


class _Unpacker(pickle.Unpickler):
    def persistent_load(self, pid: tuple[type, list[Any]]) -> Any:
        return pid[0](pid[1])


class Parcel(pickle.Pickler):
    """`data` is None if bytes cannot identify the content, as for a cost model that may be edited."""

    def __init__(self, content: object, pilot: Workload) -> None:
        """`pilot` is the model at any one size."""
        super().__init__(stream := BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.portable, self._pilot = True, pilot
        try:
            self.dump(content)
            self.data: bytes | None = stream.getvalue()
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError):
            self.data, self.portable = None, False

    def persistent_id(self, obj: Any) -> Any:
        """Sets of names are sorted, since their order differs from one process to the next."""
        if type(obj) in (set, frozenset) and obj and all(type(item) is str for item in obj):
            return type(obj), sorted(obj)
        return None

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if isinstance(obj, CostModel) and not kind.__module__.startswith("forerun."):
            raise pickle.PicklingError
        if isinstance(obj, CostSource):
            portable = obj.portable(self._pilot)
            self.portable &= portable is not None
            return (portable or obj).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if isinstance(obj, Model):
            return obj.without_weights().__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        if getattr(getattr(kind, "DESCRIPTOR", None), "full_name", "").startswith("tensorflow."):
            return _tensorflow_message, (kind.DESCRIPTOR.full_name, obj.SerializeToString(deterministic=True))
        return NotImplemented


def _tensorflow_message(name: str, data: bytes) -> object:
    from forerun.formats.tensorflow.protos import message_class

    return message_class(name.removeprefix("tensorflow.")).FromString(data)


def pack_job(job: Job, pilot: Workload) -> bytes:
    """For `work`, a job that holds all that it needs."""
    return zlib.compress(pickle.dumps(Parcel(job, pilot).data), 1)


_one_at_a_time = Lock()  # a job keeps its last binding, and threads would only take turns at the interpreter


def work(packed: bytes, chunk: Chunk) -> dict[int, Result]:
    """What a worker runs. The model is unpacked for the first task only."""
    with _one_at_a_time:
        return _job(packed).evaluate(chunk)


@lru_cache(maxsize=2)
def _job(packed: bytes) -> Job:
    if isinstance(content := pickle.loads(zlib.decompress(packed)), bytes):
        return cast(Job, unpack(content))
    core, sites, pilot, signature = content
    job = SweepJob(*unpack(core))
    job.sites = {site: unpack(data) for site, data in sites.items()}
    if job.signature(pilot) != signature:
        raise InputError(
            "it counts the model's work differently; give it the same version of forerun and the same op "
            "rules"
        )
    return job
