"""The arguments that `serving` and `recommend` share, and the load and the model that they describe."""

import math
from collections.abc import Mapping
from dataclasses import fields, replace
from os import PathLike
from typing import Any, NamedTuple, TypedDict

from forerun.errors import InputError
from forerun.files import user_path
from forerun.formats.hf import HfModel
from forerun.graph.mesh import AXES
from forerun.graph.workload import Bindings, Model, Workload
from forerun.overwriting import note_inputs
from forerun.passes.driver import bind
from forerun.serve.deployment import Limits
from forerun.serve.loads import Lengths, Load, bounds_of, check_count, drawn_load
from forerun.serve.request_files import read_requests
from forerun.serve.settings import Settings
from forerun.units import parse_time_ns

_LEAST_RATE, _MOST_RATE = 1e-4, 1e7
_USUAL_CONTEXT = 4096
OF_THE_MODEL = (
    "engine",
    "dtype",
    "kv_dtype",
    "quantize_activations",
    "block_scales",
    "experts_only",
    "architecture",
)


class ServingOptions(TypedDict, total=False):
    """The keyword arguments of `serving` and `recommend`."""

    input_tokens: Lengths
    output_tokens: Lengths
    prefix_tokens: int
    rate: float
    concurrency: int
    requests: int
    requests_file: str | PathLike[str]
    seed: int
    max_ttft: str | float
    max_tpot: str | float
    """This and `max_ttft` are seconds, or text with a unit."""
    engine: str
    dtype: str
    kv_dtype: str
    quantize_activations: bool
    block_scales: bool
    experts_only: bool
    architecture: str
    tp: int
    pp: int
    dp: int
    ep: int
    max_num_batched_tokens: int
    max_num_seqs: int
    block_size: int
    max_model_len: int
    gpu_memory_utilization: float
    num_gpu_blocks_override: int
    enable_prefix_caching: bool
    enable_chunked_prefill: bool
    async_scheduling: bool


class Question(NamedTuple):
    load: Load
    limits: Limits
    settings: Settings
    sizes: dict[str, int]
    """The parallel sizes that were given."""
    seed: int
    longest: int
    """The most tokens that a request may have."""

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "Question":
        sizes = {axis: given[axis] for axis in AXES if axis in given}
        for axis, size in sizes.items():
            if size < 1:
                raise InputError(f"--{axis} must be at least 1, not {size}")
        if (seed := given.get("seed", 0)) < 0:
            raise InputError(f"--seed must not be negative, and is {seed}")
        limits = Limits(*(parse_time_ns(given[key]) if key in given else None for key in Limits._fields))
        settings = Settings(**{each.name: given.get(each.name) for each in fields(Settings)})
        load = _load(given, seed)
        if settings.max_model_len and (prompt := int(load.input_tokens.max())) >= settings.max_model_len:
            raise InputError(
                f"a prompt has {prompt:,} tokens, so --max-model-len must be at least {prompt + 1}"
            )
        stated = sum(
            bounds_of(key, given[key])[1] for key in ("input_tokens", "output_tokens") if key in given
        )
        return cls(load, limits, settings, sizes, seed, settings.max_model_len or stated or load.longest)


def _load(given: Mapping[str, Any], seed: int) -> Load:
    rate, concurrency, requests = map(given.get, ("rate", "concurrency", "requests"))
    check_count("--requests", requests)
    check_count("--concurrency", concurrency)
    if rate is not None and concurrency:
        raise InputError(
            "--rate and --concurrency are two different ways to send requests; give only one of them"
        )
    if rate is not None and not (_LEAST_RATE <= rate <= _MOST_RATE and math.isfinite(rate)):
        raise InputError(
            f"--rate must be from {_LEAST_RATE} to {_MOST_RATE:,.0f} requests a second, not {rate}"
        )
    if "requests_file" not in given:
        lengths = given.get("input_tokens"), given.get("output_tokens")
        counts = {
            "concurrency": concurrency,
            "requests": requests,
            "prefix_tokens": given.get("prefix_tokens"),
        }
        return drawn_load(*lengths, rate=rate, **counts, seed=seed)
    if flag := next(
        (key for key in ("input_tokens", "output_tokens", "prefix_tokens") if key in given), None
    ):
        raise InputError(f"--requests-file has the lengths, so leave out --{flag.replace('_', '-')}")
    path = user_path(given["requests_file"])
    note_inputs(lambda: [path])
    load = read_requests(path, requests)
    if concurrency:
        return replace(load.at_once(len(load)), concurrency=min(concurrency, len(load)))
    if rate and load.rate:
        return replace(load, arrival_ns=load.arrival_ns * load.rate / rate, rate=rate)
    return load.at_rate(rate, seed) if rate else load


def decoding_step(source: Model | Workload, given: Mapping[str, Any]) -> Workload:
    """The model in the engine and the types that were asked for."""
    model = source.model if isinstance(source, Workload) else source
    if not isinstance(model, HfModel):
        raise InputError("serving needs a language model; give hf:ORG/NAME or hf:FOLDER")
    own = source.bindings if isinstance(source, Workload) else Bindings()
    asked = {key: getattr(own, key) for key in OF_THE_MODEL[1:]} | {
        key: given[key] for key in OF_THE_MODEL if key in given
    }
    facts = model.as_class(asked["architecture"]).facts
    if not facts.generates or facts.has_encoder:
        raise InputError(
            f"{model.name} is a {facts.architecture}, and only decoder-only models can be served"
        )
    context = min(_USUAL_CONTEXT, (facts.context_limit or 2 * _USUAL_CONTEXT) - 1)
    dims = {"batch": 1, "seq": 1, "context": context}
    return bind(model, Bindings(dims, mode="decode", **{"engine": "vllm", **asked}))
