"""The options of a prediction: those that bind a model, those that price it, and a plan's own."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from os import PathLike, fspath
from typing import Any, TypedDict

from forerun.checks import conformed
from forerun.errors import InputError, some_of, suggest
from forerun.estimate.pricing import Pricing, PricingChoice, choose_pricing
from forerun.graph.mesh import AXES
from forerun.graph.recipe import flag_of
from forerun.graph.workload import Bindings, Model, Workload
from forerun.hardware.cluster import MAX_ALIKE, Cluster
from forerun.hardware.placer import Placer
from forerun.hardware.targets import load_cluster
from forerun.passes.driver import bind
from forerun.passes.training.choices import LAYOUT_FIELDS, is_laid_out


class LoadOptions(TypedDict, total=False):
    """The keyword arguments that bind a model. Every function that takes a model accepts them.

    Each one means what the flag of that name means.
    """

    dims: Mapping[str, int]
    shapes: Mapping[str, Sequence[int]]
    feeds: Sequence[str]
    fetches: Sequence[str]
    branches: Mapping[str, bool]
    """True stands for "then"."""
    trips: Mapping[str, int]
    signature: str | None
    tags: Sequence[str]
    mode: str | None
    dtype: str | None
    engine: str | None
    architecture: str | None
    optim: str | None
    autocast: str | None
    channels_last: bool
    quantize_activations: bool | None
    block_scales: bool
    experts_only: bool
    kv_dtype: str | None
    tp: int | None
    pp: int | None
    dp: int | None
    ep: int | None
    cp: int | None
    lora: int | str | PathLike[str] | None
    """The adapters' rank, or a PEFT folder."""
    lora_targets: Sequence[str]
    lora_dropout: float | None
    freeze: Sequence[str]
    trainable: Sequence[str]
    master_weights: bool | None
    gradient_dtype: str | None
    loss: str | None
    fused_norms: bool | None
    attention: str | None
    recompute: str | None
    recompute_layers: int | None
    micro_batch: int | None
    zero: int | None
    shard_size: int | None
    sequence_parallel: bool | None
    overlap: str | None
    schedule: str | None
    virtual_stages: int | None
    unknown_as_one: bool
    """Leaves unbound dimensions unknown, so that they count as 1, as Grappler does."""
    example_inputs: object
    """For a `torch.nn.Module`: a tensor, a tuple of arguments or a mapping of keyword arguments."""


_FALSE_IS_AN_ANSWER = (
    *("quantize_activations", "master_weights", "sequence_parallel", "zero", "lora", "lora_dropout"),
    *("micro_batch", "shard_size", "virtual_stages", "recompute_layers"),
)
_FOR_FLAGS = {"learn_shapes": "; write static_shapes=False", "unrestricted": "; write contiguous=False"}


class PricingOptions(TypedDict, total=False):
    """The arguments of `predict` that say how the prediction is made, for the functions that pass them on."""

    costs: PricingChoice
    policy: str | None
    threads: int | None
    tf32: bool | None
    probe: bool
    static_shapes: bool
    """False runs the model once, to learn the shapes that depend on data."""


class PredictOptions(PricingOptions, LoadOptions, total=False):
    pass


@dataclass(frozen=True, eq=False)
class Options:
    """How a workload is priced and simulated. The first fields are the arguments of `predict`."""

    costs: PricingChoice = "auto"
    policy: str | None = None
    threads: int | None = None
    tf32: bool | None = None
    probe: bool = False
    static_shapes: bool = True
    runtime_graph: bool = False
    """Whether the costs apply to the graph that ONNX Runtime runs, though they do not ask for that."""
    of_plan: bool = False
    chosen: Pricing | None = None
    """What `costs` came to, if that is not to be worked out again."""

    def pricing(self, workload: Workload, cluster: Cluster) -> Pricing:
        try:
            pricing = self.chosen or choose_pricing(self.costs, workload, cluster, probe=self.probe)
        except InputError as error:
            if self.of_plan:
                raise InputError(
                    f"the plan's costs are not available ({error}); choose others with --costs"
                ) from None
            raise
        pricing = pricing._replace(sources=pricing.sources[: len(cluster.devices)])
        return pricing._replace(runtime_graph=True) if self.runtime_graph else pricing


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedWorkload(Workload):
    """Placed and ordered by a plan, whose cluster and options are then the default."""

    cluster: Cluster = field(repr=False)
    options: Options = field(repr=False)
    arrange: Callable[[Workload], Workload] | None = field(default=None, repr=False)
    """Places and orders the plan's model at another size."""

    @classmethod
    def of(cls, workload: Workload, **fields: Any) -> "PlannedWorkload":
        return cls(**vars(workload) | fields)


def target_of(workload: Workload, cluster: Cluster | None, options: Options) -> tuple[Cluster, Options]:
    """What to predict the workload on, and how. Without a cluster that is a plan's own, or this machine."""
    if isinstance(workload, PlannedWorkload) and cluster is None:
        cluster, own = workload.cluster, workload.options
        if options.costs == "auto":
            chosen, probe = None if options.probe else own.chosen, options.probe or own.probe
            options = replace(
                options,
                costs=own.costs,
                probe=probe,
                runtime_graph=own.runtime_graph,
                of_plan=True,
                chosen=chosen,
            )
    elif isinstance(workload, PlannedWorkload) and cluster:
        placer, used = Placer(cluster), filter(None, workload.graph.device_names)
        if lacking := [name for name in used if name in workload.cluster.names and not placer.matching(name)]:
            raise InputError(
                f"the plan is for {some_of(lacking)}, which --on does not include; leave --on out"
            )
    cluster = cluster or load_cluster(threads=options.threads)
    if options.threads and all(device.kind in ("gpu", "tpu") for device in cluster.devices):
        logging.getLogger("forerun").warning("--threads is for CPUs, and changes nothing here")
    return cluster if options.tf32 is None else cluster.with_tf32(options.tf32), options


def split_options(given: Mapping[str, Any]) -> tuple[Options, LoadOptions]:
    check_options(given, PredictOptions)
    hints = PredictOptions.__annotations__
    given = {key: conformed(value, hints[key], key) for key, value in given.items() if value is not None}
    pricing = {key: value for key, value in given.items() if key in PricingOptions.__annotations__}
    loading: Any = {key: value for key, value in given.items() if key not in pricing}
    return Options(**pricing), loading


def bound(source: Model | Workload, options: LoadOptions) -> Workload:
    """A workload is bound again, and keeps whatever the options do not change."""
    given = _checked(options)
    if not isinstance(source, Workload):
        return _warning_if_empty(bind(source, Bindings(**given)))
    if not given:
        return source
    if source.model is None:
        if fixed := given.keys() - {"feeds", "fetches", "branches", "unknown_as_one"}:
            raise InputError(f"this graph was not read from a model, so its {fixed.pop()} cannot be set")
        bindings = replace(
            source.bindings, branches={**source.bindings.branches, **given.get("branches", {})}
        )
        feeds, fetches = given.get("feeds", source.feeds), given.get("fetches", source.fetches)
        return replace(source, feeds=feeds, fetches=fetches, bindings=bindings)
    for key, value in given.items():
        if isinstance(value, Mapping):
            given[key] = {**getattr(source.bindings, key), **value}
    workload = _warning_if_empty(bind(source.model, replace(source.bindings, **given)))
    if not isinstance(source, PlannedWorkload):
        return workload
    refuse_layout(workload, "a plan has placed the model already")
    if not source.arrange:
        raise InputError("a plan in memory is for one size; save it, and load its folder at another")
    return source.arrange(workload)


def refuse_layout(workload: Workload, reason: str) -> None:
    names = (*AXES, *LAYOUT_FIELDS)
    flags = [flag_of(name) for name in names if getattr(workload.bindings, name) is not None]
    if flags := flags or [f"--engine {workload.bindings.engine}"] * is_laid_out(workload.bindings):
        raise InputError(f"{reason}; leave out {' and '.join(flags)}")


def _warning_if_empty(workload: Workload) -> Workload:
    zeros = [name for name, size in workload.bindings.dims.items() if not size]
    if zeros and workload.fetches and not any(workload.graph.spec(name).size for name in workload.fetches):
        return workload.with_warnings(f"every output is empty, since {zeros[0]} is 0")
    return workload


def check_options(options: Mapping[str, object], kind: type) -> None:
    """What Python does for a misspelt argument, which `**options` would let through."""
    for name in options.keys() - kind.__annotations__.keys():
        hint = _FOR_FLAGS.get(name) or suggest(name, kind.__annotations__)
        raise TypeError(f'there is no argument "{name}"{hint}')


def options_stated(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that were given. For a choice whose default depends on others, False is an answer."""
    return {k: v for k, v in options.items() if v or (v in (False, 0) and k in _FALSE_IS_AN_ANSWER)}


def _checked(options: LoadOptions) -> dict[str, Any]:
    check_options(options, LoadOptions)
    given = options_stated(options)
    for axis in (*AXES, "cp"):
        if (size := options.get(axis)) is not None and not 0 < _count(axis, size) <= MAX_ALIKE:
            raise InputError(f"--{axis} must be from 1 to {MAX_ALIKE:,}, not {size}")
    if isinstance(lora := given.get("lora"), str | PathLike):
        from forerun.formats.hf.adapters import adapter_options

        is_rank = str(lora).strip().lstrip("-").isdecimal()
        stated = {"lora": int(str(lora))} if is_rank else adapter_options(fspath(lora))
        given = options_stated(stated) | given | {"lora": stated["lora"], "as_peft": not is_rank or None}
    elif lora is not None:
        given["as_peft"] = None
    for key in given.keys() & {"feeds", "fetches", "tags", "lora_targets", "freeze", "trainable"}:
        given[key] = (given[key],) if isinstance(given[key], str) else tuple(given[key])
    for key in given.keys() & {"dims", "trips"}:
        given[key] = {name: _count(name, value) for name, value in given[key].items()}
    if "shapes" in given:
        given["shapes"] = {
            name: tuple(_count(name, n) for n in shape) for name, shape in given["shapes"].items()
        }
    return given


def _count(name: str, value: object) -> int:
    if not isinstance(value, Integral) or not 0 <= int(value) < 2**63:
        raise InputError(
            f'"{name}" must be a whole number that is not negative and within int64, not {value!r}'
        )
    return int(value)
