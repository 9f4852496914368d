"""From a deployment and a load to the whole answer."""

from collections.abc import Iterator
from functools import partial
from math import exp
from typing import cast

import numpy as np

from forerun.compiled import Floats
from forerun.formats.hf import HfModel
from forerun.notes import StandingNote
from forerun.results.serving import Percentiles, Serving
from forerun.serve.deployment import Deployment, Limits, Served
from forerun.serve.loads import Load

NOT_MODELLED = StandingNote("speculative decoding and disaggregated prefill are not modelled")
_CURVE = (0.1, 0.25, 0.4, 0.55, 0.7, 0.8, 0.9, 0.95, 1)
_MOST_FOR_A_RANGE = 50_000


def percentiles(times_ns: Floats) -> Percentiles:
    if not len(times_ns):
        return {}
    found = dict(zip(("p50", "p90", "p99"), np.percentile(times_ns, (50, 90, 99)), strict=True))
    return {name: round(time_ns) for name, time_ns in {"mean": times_ns.mean(), **found}.items()}


def overload(rate: float | None, capacity: float) -> list[str]:
    if rate is None or rate <= capacity:
        return []
    return [
        f"the load of {rate:.3g} requests/s is more than the {capacity:.3g} that the server can handle, so "
        "its queue keeps growing"
    ]


def answer(deployment: Deployment, load: Load, limits: Limits, seed: int) -> Serving:
    replica, served, mesh = deployment.replica, deployment.serve(load), deployment.mesh
    capacity, limited_by = deployment.saturated(load)
    overloaded, seconds, server = overload(load.rate, capacity), served.duration_ns / 1e9, replica.server
    return Serving(
        model=deployment.workload.name,
        device=deployment.fleet.device.name,
        engine=deployment.workload.bindings.engine or "",
        layout=mesh._asdict(),
        network=deployment.fleet.description,
        settings={
            "max_num_batched_tokens": server.token_budget,
            "max_num_seqs": server.most_running,
            "block_size": server.block_size,
            "max_model_len": deployment.longest,
            "gpu_memory_utilization": server.memory_share,
            "enable_prefix_caching": server.caches_prefixes,
            "enable_chunked_prefill": server.chunks_prompts,
            "async_scheduling": server.plans_ahead,
        },
        fits=True,
        requests=len(load),
        duration_ns=round(served.duration_ns),
        requests_per_second=len(load) / seconds,
        output_tokens_per_second=sum(int(run.generated.sum()) for run in served.runs) / seconds,
        ttft_ns=percentiles(served.ttft_ns),
        tpot_ns=percentiles(served.tpot_ns),
        request_ns=percentiles(served.request_ns),
        ranges=ranges_of(deployment, load, served),
        steps=sum(run.steps for run in served.runs),
        preemptions=sum(run.preemptions for run in served.runs),
        prefix_hit_share=sum(run.found_tokens for run in served.runs) / int(load.input_tokens.sum()),
        weight_bytes=int(replica.weight_bytes.max()),
        cache_bytes=int(replica.allocated_bytes.min()),
        cache_tokens=replica.cache_tokens,
        offered_rate=load.rate,
        capacity_rate=capacity,
        limited_by=limited_by,
        overloaded=bool(overloaded),
        highest_rate=deployment.highest_rate(load, limits, capacity, seed),
        max_ttft_ns=limits.max_ttft,
        max_tpot_ns=limits.max_tpot,
        misses=[*served.misses(limits), *overloaded] if limits != Limits() else [],
        inaccurate=deployment.is_inaccurate,
        warnings=[*overloaded, *load.warnings, *doubts(deployment, load), *deployment.table.warnings],
        notes=list(_notes(deployment)),
        _mean_tokens=(float(load.input_tokens.mean()), float(load.output_tokens.mean())),
        _concurrency=load.concurrency,
        _over_time=served.runs[0].samples.tolist(),
        _at_other_rates=partial(_curve, deployment, load, capacity, seed),
    )


def _means(served: Served) -> dict[str, float]:
    means = {"duration_ns": served.duration_ns, "ttft_ns": float(served.ttft_ns.mean())}
    return means | ({"tpot_ns": float(served.tpot_ns.mean())} if len(served.tpot_ns) else {})


def ranges_of(deployment: Deployment, load: Load, served: Served) -> dict[str, tuple[int, int]]:
    """From runs on a faster and a slower engine, since near its capacity a queue magnifies errors."""
    sample, means = load.take(slice(_MOST_FOR_A_RANGE)), _means(served)
    usual = means if len(sample) == len(load) else _means(deployment.serve(sample))
    ends = [
        _means(deployment.serve(sample, slowness)) for slowness in (1 / deployment.spread, deployment.spread)
    ]
    ranges = {}
    for name, mean in means.items():
        factors = [1, *(end[name] / usual[name] for end in ends if name in usual)]
        more = exp(deployment.constants["spread.first token"]) if name == "ttft_ns" else 1
        ranges[name] = round(mean * min(factors) / more), round(mean * max(factors) * more)
    return ranges


def _curve(deployment: Deployment, load: Load, capacity: float, seed: int) -> list[dict[str, float]]:
    def point(rate: float) -> dict[str, float]:
        served = deployment.serve(load.at_rate(rate, seed))
        times = {"ttft": percentiles(served.ttft_ns), "tpot": percentiles(served.tpot_ns)}
        tokens = rate * float(np.concatenate([run.generated for run in served.runs]).mean())
        return {"rate": rate, "output_tokens_per_second": tokens} | {
            f"{name}_{key}_ns": own.get(key, 0) for name, own in times.items() for key in ("p50", "p99")
        }

    return [point(share * capacity) for share in _CURVE]


def doubts(deployment: Deployment, load: Load) -> Iterator[str]:
    limit = cast(HfModel, deployment.workload.model).facts.context_limit
    if limit and deployment.longest > limit:
        name = deployment.workload.name
        yield f"{deployment.longest:,} tokens are more than the {limit:,} that {name} supports"
    if cut := int(np.count_nonzero(load.input_tokens + load.output_tokens > deployment.longest)):
        yield f"{cut:,} requests stop early, at --max-model-len {deployment.longest}"
    if deployment.crosses_servers:
        yield "each layer's collectives cross between servers, and no measured serving run checks that case"


def _notes(deployment: Deployment) -> Iterator[str]:
    if idle := deployment.fleet.size - deployment.mesh.devices:
        yield f"{idle} of the {deployment.fleet.size} devices are idle"
    yield from (note for note in deployment.workload.notes if "weights with a scale" in note)
    if not deployment.table.is_measured:
        name = deployment.fleet.device.name
        yield f"no serving kernels were measured on {name}, so its times are scaled from other GPUs"
    yield NOT_MODELLED
