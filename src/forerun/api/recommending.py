"""`forerun.recommend`."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from forerun.api.predicting import read_once
from forerun.checks import checked, conformed
from forerun.collector import collector_paused
from forerun.compiled.dispatch import prefer_compiled
from forerun.errors import InputError, suggest
from forerun.estimate.options import PredictOptions, check_options, options_stated, split_options
from forerun.graph.recipe import flag_of
from forerun.hardware import catalogue
from forerun.hardware.cluster import MAX_DEVICES
from forerun.hardware.local import core_count
from forerun.hardware.network import Fleet
from forerun.hardware.targets import Target, load_any_cluster, load_fleet
from forerun.results.layouts import TrainingRecommendation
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
    mode: str | None = None,
    price: Mapping[str, float] | float | None = None,
    tokens: float | None = None,
    workers: int | None = None,
    executor: object = None,
    scheduler: str | None = None,
    **options: Any,
) -> Recommendation | TrainingRecommendation:
    """Find the fewest devices that serve a load within its limits or, given hourly prices, the cheapest. With
    `mode="train"`, find the fastest ways to run a training step that fit.

    `options` are those of `serving` or, for training, of `predict`. `price` is for one device and hour, by
    kind of device, or else one number for all.

    A target with a count, such as "8xl40s", is the most that may be used. Options that are given stay fixed.

    The search covers the kind of GPU, the parallel sizes, the number of replicas and
    `max_num_batched_tokens`, for which it tries the engine's own, 8,192, 2,048 and 512. It never changes the
    engine or the types. Tensors are split only within a server. For each `tp`, it tries the three shortest
    pipelines that hold the weights, where they could save devices. Layouts are tried in parallel, as the
    points of a `sweep` are.

    Among choices that cost the same, a sure one comes first, then the one with fewer pipeline stages, and
    then the one that stays furthest from the limits. The best choice for each kind of GPU is always listed.
    If nothing meets the limits, the warnings say why.

    For training, each target is used whole, and the cheapest step comes first if there are prices. The search
    covers the engines megatron and fsdp, the parallel sizes, virtual stages, the micro-batch, ZeRO, overlap
    and recomputation, as far as the engine accepts them. On one device it covers the micro-batch, the loss
    and recomputation. Only if none of those fits does it offer an 8-bit optimizer, LoRA and QLoRA. `tokens`
    is the length of the whole run. It is an error if nothing fits, and the message names the nearest that
    does.
    """
    check_workers(workers, executor, scheduler)
    named = list(on) if isinstance(on, Iterable) and not isinstance(on, str) else [on]
    targets = [target for at, target in enumerate(named) if target not in named[:at]]
    if not targets:
        raise InputError("name the GPUs to choose from with --on, as in --on h100-sxm --on l40s")
    given = {key: value for key, value in options.items() if value is not None}
    of_serving, of_training = ServingOptions.__annotations__, {*PredictOptions.__annotations__, "tokens"}
    if mode is not None:
        if mode.strip().lower() != "train":
            raise InputError(f'recommend takes --mode train, or no --mode for serving, and not "{mode}"')
        for name in (name for name in given if name in of_serving.keys() - of_training):
            raise InputError(f"{flag_of(name)} is for serving; leave it out, or leave out --mode train")
        if executor or scheduler:
            raise InputError("the search for training runs in one process; leave out --scheduler")
        return _for_training(model, targets, price, tokens, given)
    for name in (*given, *["tokens"] * (tokens is not None)):
        if name in of_training - of_serving.keys():
            raise InputError(
                f"{flag_of(name.replace('dims', 'dim'))} is for a training step; add --mode train"
            )
    check_options(options, ServingOptions)
    given = {key: conformed(value, of_serving[key], key) for key, value in given.items()}
    fleets, names = zip(*map(_fleet_of, targets), strict=True)
    question, workload = Question.of(given), decoding_step(read_once(model, None, {})[0], given)
    assert workload.model
    of_the_model = {
        key: value for key in OF_THE_MODEL if (value := getattr(workload.bindings, key)) is not None
    }
    search = Search(workload.model, of_the_model, question, _priced(list(fleets), price))
    packed = pack_job(search, workload)
    if not isinstance(model, str):
        given = of_the_model | given
    asked = Asked(
        model if isinstance(model, str) else f"hf:{workload.name.removeprefix('hf:')}", names, given
    )
    with nullcontext(executor) if scheduler is None else dask_client(scheduler) as executor:
        return recommendation(search, asked, partial(_evaluate, search, packed, executor, workers))


@collector_paused()
def _for_training(
    model: object,
    targets: list[Target],
    price: Mapping[str, float] | float | None,
    tokens: float | None,
    given: dict[str, Any],
) -> TrainingRecommendation:
    from forerun.layouts import choosing

    if tokens is not None and not 1 <= tokens < math.inf:
        raise InputError("--tokens must be at least 1")
    pricing, loading = split_options(given)
    clusters = [load_any_cluster(target, pricing.threads) for target in targets]
    fleets = _priced(list(map(Fleet.of, clusters)), price)
    sites = [
        choosing.Site(_typed(target), cluster, fleet, fleet.device.price)
        for target, cluster, fleet in zip(targets, clusters, fleets, strict=True)
    ]
    source, loading = read_once(model, pricing.costs, {"mode": "train"} | loading)
    fixed = options_stated(loading)
    if str(fixed.get("recompute")).strip().lower() == "auto":
        del fixed["recompute"]
    stated = {name: given[name] for name in ("tf32", "costs") if isinstance(given.get(name), bool | str)}
    text = os.fspath(model) if isinstance(model, str | os.PathLike) else "MODEL"
    prefer_compiled()
    return choosing.recommendation(choosing.Question(text, source, fixed, pricing, stated, tokens), sites)


def _typed(target: Target) -> str:
    return os.fspath(target) if isinstance(target, str | os.PathLike) else "CLUSTER.toml"


def _fleet_of(target: Target) -> tuple[Fleet, Callable[[int], str]]:
    """A catalogue's GPU without a count is to be had in any number."""
    fleet = load_fleet(target)
    if not isinstance(target, str) or target.lower().endswith(".toml") or not fleet.device.like:
        return fleet, lambda _: _typed(target)
    has_count = fleet.size > 1 or target.strip().lower().startswith("1x")
    return fleet if has_count else fleet._replace(
        size=MAX_DEVICES
    ), lambda count: f"{count}x{fleet.device.like}"


def _priced(fleets: list[Fleet], prices: Mapping[str, float] | float | None) -> list[Fleet]:
    kinds = {name: fleet.device.like or name for fleet in fleets for name in [fleet.device.name]}
    if not isinstance(prices, Mapping):
        prices = {} if prices is None else dict.fromkeys(kinds, prices)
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
