"""`forerun.sweep`."""

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from itertools import product
from typing import Any

from forerun.api.predicting import read_once
from forerun.checks import checked
from forerun.collector import collector_paused
from forerun.errors import InputError, some_of
from forerun.estimate.options import split_options
from forerun.hardware.local import core_count
from forerun.hardware.targets import Target, load_any_cluster
from forerun.results.limits import require_fit
from forerun.results.sweep import Sweep, fit_faults, sweep_of
from forerun.sweeps.grid import Grid
from forerun.sweeps.job import Result
from forerun.sweeps.journal import Journal
from forerun.sweeps.preparing import Prepared
from forerun.sweeps.workers import check_workers, dask_client, run_on_executor, run_on_processes

_log = logging.getLogger("forerun")


@checked
def sweep(
    model: object,
    on: Target | Iterable[Target] | None = None,
    *,
    dims: Mapping[str, int | Iterable[int]] | None = None,
    dtype: str | Iterable[str] | None = None,
    threads: int | Iterable[int] | None = None,
    tp: int | Iterable[int] | None = None,
    pp: int | Iterable[int] | None = None,
    dp: int | Iterable[int] | None = None,
    ep: int | Iterable[int] | None = None,
    must_fit: bool = False,
    workers: int | None = None,
    executor: object = None,
    scheduler: str | None = None,
    on_progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> Sweep:
    """Predict every combination of targets, threads, dimensions, types and parallel sizes.

    The rest is as for `predict`. The points go to at most `workers` local processes, to an `executor`, or to
    the Dask `scheduler` at that address. `on_progress` gets the points done and their total. Called again, an
    interrupted sweep resumes. With `must_fit`, it is an error if any point is not known to fit.

    A sweep has at most 100,000 points. It starts in your own process, and further processes join when seconds
    of work remain, so a script needs no `__main__` guard. `executor` is any `concurrent.futures.Executor`, or
    a Dask `Client`.

    Dask workers need the same version of forerun, and `forerun[torch]` for `hf:` models, but no shared disk.
    "local" means the machine that you call this on. A worker that dies costs no row. Points that need this
    machine's runtime or your own code stay in your process: those with `probe`, learnt shapes, a profile,
    your own cost model, a plan made for memory, a calibration of TensorFlow, PyTorch or a GPU, or a
    calibration together with `feeds`.

    Rows are kept in `FORERUN_HOME` until the sweep ends. It starts afresh if the model's graph, a cluster, a
    calibration, an option or the version of forerun has changed, and always with learnt shapes or your own
    cost model.
    """
    check_workers(workers, executor, scheduler)
    pricing, loading = split_options(options)
    grid = Grid(on, dims or {}, dtype, threads, tp=tp, pp=pp, dp=dp, ep=ep)
    clusters = [
        None if target is None else load_any_cluster(target, threads=count) for target, count in grid.sites
    ]
    with nullcontext(executor) if scheduler is None else dask_client(scheduler) as executor:
        with collector_paused():
            prepared = Prepared(grid, *read_once(model, pricing.costs, loading), pricing, clusters)
        results = _evaluate(prepared, executor, workers or core_count(), on_progress or (lambda *_: None))
    if all("error" in result for result in results.values()):
        raise InputError(results[0]["error"])
    sites = [
        {"device": label} | ({"threads": count} if grid.threads[1:] else {})
        for label, (_, count) in zip(prepared.labels, grid.sites, strict=True)
    ]
    table = sweep_of(prepared.model, product(sites, grid.variants), results)
    require_fit(fit_faults(table) if must_fit else ())
    return table


def _evaluate(
    prepared: Prepared, executor: object, workers: int, on_progress: Callable[[int, int], object]
) -> dict[int, Result]:
    journal, total = Journal(prepared.key), len(prepared.grid)
    if results := journal.read():
        _log.info(f"resuming: {len(results):,} of {total:,} points were done already")
    results |= prepared.refused

    def deliver(found: dict[int, Result]) -> None:
        journal.add(found)
        results.update(found)
        on_progress(len(results), total)

    staying = [prepared.labels[site] for site in prepared.job.sites if site not in prepared.shipped]
    if executor and staying:
        _log.info("the points on %s need this machine, so they are predicted here", some_of(staying))
    try:
        on_progress(len(results), total)
        chunks = prepared.chunks(results, portable=True)
        if executor:
            run_on_executor(executor, chunks, prepared.packed, deliver)
        else:
            run_on_processes(prepared.job, chunks, prepared.packed, workers, deliver)
        for chunk in prepared.chunks(results, portable=False):
            deliver(prepared.job.evaluate(chunk))
    except (KeyboardInterrupt, InputError):
        if journal.path and results:
            _log.info(f"stopped after {len(results):,} of {total:,} points; run it again to resume")
        raise
    journal.discard()
    return results
