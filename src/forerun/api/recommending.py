"""`forerun.recommend`."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

from forerun.api.predicting import read_once
from forerun.checks import checked
from forerun.errors import InputError, suggest
from forerun.estimate.options import check_options
from forerun.hardware import catalogue
from forerun.hardware.cluster import MAX_DEVICES
from forerun.hardware.local import core_count
from forerun.hardware.network import Fleet
from forerun.hardware.targets import Target, load_fleet
from forerun.results.serving import Recommendation
from forerun.serve.asking import OF_THE_MODEL, Question, ServingOptions, decoding_step
from forerun.serve.choosing import Asked, recommendation
from forerun.serve.search import Search
from forerun.sweeps.grid import Variant
from forerun.sweeps.job import Chunk, Result
from forerun.sweeps.shipping import pack_job
from forerun.sweeps.workers import check_workers, dask_client, run_on_executor, run_on_processes


@checked
def recommend(
    model: object,
    on: Target | Iterable[Target],
    *,
    price: Mapping[str, float] | None = None,
    workers: int | None = None,
    executor: object = None,
    scheduler: str | None = None,
    **options: Unpack[ServingOptions],
) -> Recommendation:
    """Find the fewest devices that serve a load within its limits or, given hourly prices, the cheapest.

    A target with a count, such as "8xl40s", is the most that may be used. Options that are given stay fixed.

    The search covers the kind of GPU, the parallel sizes, the number of replicas and
    `max_num_batched_tokens`, for which it tries the engine's own, 8,192, 2,048 and 512. It never changes the
    engine or the types. Tensors are split only within a server. For each `tp`, it tries the three shortest
    pipelines that hold the weights, where they could save devices. Layouts are tried in parallel, as the
    points of a `sweep` are.

    Among choices that cost the same, a sure one comes first, then the one with fewer pipeline stages, and
    then the one that stays furthest from the limits. The best choice for each kind of GPU is always listed.
    If nothing meets the limits, the warnings say why.
    """
    check_options(options, ServingOptions)
    check_workers(workers, executor, scheduler)
    given: dict[str, Any] = {key: value for key, value in options.items() if value is not None}
    targets = list(on) if isinstance(on, Iterable) and not isinstance(on, str) else [on]
    if not targets:
        raise InputError("name the GPUs to choose from with --on, as in --on h100-sxm --on l40s")
    fleets, names = zip(*map(_fleet_of, dict.fromkeys(targets)), strict=True)
    question, workload = Question.of(given), decoding_step(read_once(model, None, {})[0], given)
    assert workload.model
    of_the_model = {
        key: value for key in OF_THE_MODEL if (value := getattr(workload.bindings, key)) is not None
    }
    search = Search(workload.model, of_the_model, question, _priced(list(fleets), price or {}))
    packed = pack_job(search, workload)
    if not isinstance(model, str):
        given = of_the_model | given
    asked = Asked(
        model if isinstance(model, str) else f"hf:{workload.name.removeprefix('hf:')}", names, given
    )
    with nullcontext(executor) if scheduler is None else dask_client(scheduler) as executor:
        return recommendation(search, asked, partial(_evaluate, search, packed, executor, workers))


def _fleet_of(target: Target) -> tuple[Fleet, Callable[[int], str]]:
    """A catalogue's GPU without a count is to be had in any number."""
    fleet = load_fleet(target)
    if not isinstance(target, str) or target.lower().endswith(".toml") or not fleet.device.like:
        text = os.fspath(target) if isinstance(target, str | os.PathLike) else "CLUSTER.toml"
        return fleet, lambda _: text
    has_count = fleet.size > 1 or target.strip().lower().startswith("1x")
    return fleet if has_count else fleet._replace(
        size=MAX_DEVICES
    ), lambda count: f"{count}x{fleet.device.like}"


def _priced(fleets: list[Fleet], prices: Mapping[str, float]) -> list[Fleet]:
    kinds = {name: fleet.device.like or name for fleet in fleets for name in [fleet.device.name]}
    for name, price in prices.items():
        if not (math.isfinite(price) and price > 0):
            raise InputError(f"the price of {name} must be above 0, not {price}")
        kind = name if name in kinds else catalogue.entry(name).device.like
        if name not in kinds and kind not in kinds.values():
            raise InputError(f'"{name}" has a price, but is not among --on{suggest(name, kinds)}')
        fleets = [
            fleet._replace(device=replace(fleet.device, price=price))
            if kind in (fleet.device.name, fleet.device.like)
            else fleet
            for fleet in fleets
        ]
    unpriced = [fleet.device.name for fleet in fleets if fleet.device.price is None]
    if 0 < len(unpriced) < len(fleets):
        raise InputError(f"{unpriced[0]} has no price, but other devices do; add --price {unpriced[0]}=N")
    return fleets


def _evaluate(
    search: Search, packed: bytes, executor: object, workers: int | None, numbers: list[int]
) -> dict[int, Result]:
    chunks = [Chunk(Variant({}, None, {}), {number: number}) for number in numbers]
    results: dict[int, Result] = {}
    if executor:
        run_on_executor(executor, chunks, packed, results.update)
    else:
        run_on_processes(search, chunks, packed, workers or core_count(), results.update)
    return results
