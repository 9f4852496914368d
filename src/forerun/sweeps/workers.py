"""Running a sweep's chunks: on local processes, or on any executor, such as a Dask cluster's."""

import logging
import pickle
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Event, Thread
from typing import Any

from forerun.errors import InputError, missing_extra
from forerun.runtimes.child import Child
from forerun.sweeps.job import Chunk, Deliver, Job, Result, cause_of, failed
from forerun.sweeps.shipping import work

# A process takes about a second to start, so each must have a few seconds of work to take over.
_SECONDS_PER_PROCESS = 2.0
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def check_workers(workers: int | None, executor: object, scheduler: str | None) -> None:
    if sum(engine is not None for engine in (workers, executor, scheduler)) > 1:
        raise InputError(
            "--workers starts local processes, so it cannot be used with --scheduler or an executor"
        )
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(f"executor must be a concurrent.futures.Executor or a Dask Client, not {executor!r}")
    if workers is not None and workers < 1:
        raise InputError(f"workers must be at least 1, not {workers}")


def run_on_processes(job: Job, chunks: Sequence[Chunk], packed: bytes, most: int, deliver: Deliver) -> None:
    """This process starts at once, and others join if that pays. `most` counts them all."""
    waiting, done, stopped = deque(chunks), SimpleQueue[dict[int, Result]](), Event()

    def take() -> Chunk | None:
        with suppress(IndexError):
            return waiting.popleft()
        return None

    def feed(child: Child) -> None:
        chunk, sample = None, chunks[-1]
        try:
            # It takes nothing until it is warm, so that the end of the sweep never waits for its start.
            child.call(work, packed, sample._replace(sites=dict(list(sample.sites.items())[:1])))
            while chunk := take():
                done.put(child.call(work, packed, chunk))
        except (InputError, OSError) as error:
            if not stopped.is_set():
                logging.getLogger("forerun").info("continuing with one process fewer: %s", error)
        finally:
            if chunk:
                waiting.append(chunk)

    last_s, missing, processes = 0.0, len(chunks), 1
    with ExitStack() as children, ExitStack() as before_they_end:
        before_they_end.callback(stopped.set)
        while missing:
            if done.empty() and (chunk := take()):
                started = time.perf_counter()
                done.put(job.evaluate(chunk))
                # The quicker of two chunks, since the first also loads the kernels.
                took_s = time.perf_counter() - started
                left_s, last_s = min(took_s, last_s) * len(waiting), took_s
                while processes < min(most, left_s // _SECONDS_PER_PROCESS, len(waiting)):
                    child = Child("a sweep's process", timeout_s=None, environment=_ONE_THREAD)
                    Thread(target=feed, args=[children.enter_context(child)], daemon=True).start()
                    processes += 1
            with suppress(Empty):
                deliver(done.get(timeout=0.1))
                missing -= 1


_CONNECT_S, _WAKE_S = 3, 0.5
_FATAL = InputError("every worker that took this point died")
# Each task carries the packed model, so that any worker can take it; this bounds what the queue holds.
_QUEUED_BYTES, _FEWEST_QUEUED, _MOST_QUEUED = 128 << 20, 32, 1024


@dataclass
class _Task:
    """Runs as it is unpickled. It travels as plain bytes, so a scheduler needs no forerun to pass it on."""

    packed: bytes
    chunk: Chunk

    def __reduce__(self) -> tuple[Any, ...]:
        return work, (self.packed, self.chunk)


def run_on_executor(given: Any, chunks: Sequence[Chunk], packed: bytes, deliver: Deliver) -> None:
    """`given` is an executor, or a Dask client."""
    is_client = hasattr(given, "get_executor")
    executor: Executor = given.get_executor(pure=False) if is_client else given
    window = min(max(_QUEUED_BYTES // len(packed), _FEWEST_QUEUED), _MOST_QUEUED)
    waiting = iter(chunks)
    running: dict[Future[dict[int, Result]], Chunk] = {}

    def check_scheduler() -> None:
        if is_client and given.status != "running":
            raise InputError("the Dask scheduler was lost; start it again")

    @contextmanager
    def blaming_the_workers() -> Iterator[None]:
        try:
            yield
        except ModuleNotFoundError as error:
            raise InputError(f"a worker cannot import {error.name}; give it the same forerun") from error
        except Exception as error:  # each executor has exceptions of its own
            check_scheduler()
            raise InputError(f"a worker failed or was lost: {cause_of(error).removesuffix(':')}") from error

    try:
        while True:
            for chunk in islice(waiting, window - len(running)):
                with blaming_the_workers():
                    running[executor.submit(pickle.loads, pickle.dumps(_Task(packed, chunk)))] = chunk
            if not running:
                return
            if not (done := wait(running, _WAKE_S, FIRST_COMPLETED).done):
                check_scheduler()  # a future whose result was on its way never ends
            # Rows first, so that none is lost to a failure beside it.
            for future in sorted(done, key=lambda each: each.cancelled() or bool(each.exception())):
                chunk = running.pop(future)
                with blaming_the_workers():
                    # Dask has tried the task on several workers by then, so the fault is in these points.
                    is_fatal = type(future.exception()).__name__ == "KilledWorker"
                    results = failed(chunk.sites, _FATAL) if is_fatal else future.result()
                deliver(results)
    finally:
        for future in running:
            future.cancel()


@contextmanager
def dask_client(address: str) -> Iterator[Any]:
    if not address.strip():  # Dask would start a cluster of its own
        raise InputError("--scheduler needs an address, such as tcp://127.0.0.1:8786")
    try:
        from distributed import Client
    except ImportError:
        raise missing_extra("--scheduler", "dask") from None
    try:
        client = Client(address.strip(), timeout=_CONNECT_S, set_as_default=False)  # type: ignore[no-untyped-call]
    except Exception as error:  # a bad address and a stranger at the port raise all kinds
        raise InputError(f'cannot reach a Dask scheduler at "{address}": {cause_of(error)}') from None
    with ExitStack() as stack:
        # These log tracebacks when the scheduler is lost.
        for log in map(logging.getLogger, ("distributed", "distributed.client", "tornado.application")):
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.CRITICAL + 1)
        stack.enter_context(client)
        if not client.nthreads():  # type: ignore[no-untyped-call]
            logging.getLogger("forerun").info("the scheduler has no workers yet; waiting for one")
        yield client
