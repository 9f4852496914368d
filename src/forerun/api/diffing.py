"""`forerun.diff`."""

from contextlib import suppress
from dataclasses import replace
from os import PathLike, fspath
from typing import Any, Unpack

from forerun.api.predicting import load, read_once
from forerun.checks import checked
from forerun.collector import collector_paused
from forerun.errors import InputError, UnknownNameError, some_of
from forerun.estimate.estimator import estimate
from forerun.estimate.options import (
    LoadOptions,
    Options,
    PlannedWorkload,
    PredictOptions,
    options_stated,
    split_options,
    target_of,
)
from forerun.estimate.pricing import GRAPPLER_COSTS
from forerun.files import about, user_path
from forerun.graph.workload import Model, Workload
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.network import LargeCluster, usual_links
from forerun.hardware.targets import Target, load_any_cluster, named_device, with_catalogue_links
from forerun.passes.engines import UNFUSED
from forerun.plans.plan import Plan
from forerun.results.diff import Diff, diff_of
from forerun.results.limits import require_fit
from forerun.results.prediction import Prediction
from forerun.results.saved import Saved, read_saved

_DEFAULTS = {"costs": "auto", "static_shapes": True}
_NOTHING_TO_PREDICT = "both sides are saved results, so the prediction options have no effect"
_SIZES = ("dims", "shapes")


@collector_paused()
@checked
def diff(
    old: object,
    new: object,
    on: Target | None = None,
    *,
    must_fit: bool = False,
    **options: Unpack[PredictOptions],
) -> Diff:
    """Compare two models in latency, memory and FLOPs, in total and by layer.

    Each side is a model, a plan, a result, a profile, or a result's JSON as a dictionary or a file. Models
    are predicted as by `predict`, and `dims` and `shapes` apply to each model that has the name. With
    `must_fit`, it is an error if the new side is not known to fit.

    A model beside a result or a plan takes over its devices, sizes, TF32 setting, engine, mode, type,
    parallel layout, costs and policy, unless you give them. It does not take over a profile as its costs, or
    learnt shapes. A result saved by 0.1.0 does not record a cluster file in full, so give that file again.
    """
    pricing, loading = split_options(options)
    sides, labels = (old, new), [_name(old, "old"), _name(new, "new")]
    cluster = None if on is None else load_any_cluster(on, threads=pricing.threads)
    saved = {index: found for index, side in enumerate(sides) if (found := _saved(side))}
    sources = {i: read_once(side, pricing.costs, loading) for i, side in enumerate(sides) if i not in saved}
    any_architecture = any(source.is_architecture for source, _ in sources.values())
    # A plan comes first, since the model beside it follows it.
    order = sorted(sources, key=lambda index: not isinstance(sources[index][0], PlannedWorkload))
    guide, lacked, unknowns = next(iter(saved.values()), None), [], []
    for index in order:
        (source, own), target, priced = sources[index], cluster, pricing
        is_plan = isinstance(source, PlannedWorkload)
        if any_architecture and not source.is_architecture:
            own = own | LoadOptions(kv_dtype=None, architecture=None)
            if own.get("mode") != "train":  # which a module follows, and a file refuses
                own["mode"] = None
        with about(labels[index]):
            if guide and not is_plan:
                target, priced = _cluster_as(guide, cluster, pricing), _priced_as(guide, source, pricing)
                unknowns = _unrecorded(guide) if cluster is None else []
            workload, missing = _bound_as(None if is_plan else guide, source, own, priced)
            saved[index] = Saved.of(estimate(workload, *target_of(workload, target, priced)))
        lacked.append(missing)
        guide = guide or (saved[index] if is_plan else None)
    for name, error in lacked[0].items() if lacked else ():
        if name in lacked[-1]:  # a name is refused only if it suits none of the models
            raise error
    is_asked = on is not None or any(value and value != _DEFAULTS.get(key) for key, value in options.items())
    warnings = [_NOTHING_TO_PREDICT] if is_asked and not sources else []
    names = [_name(side, saved[index].model) for index, side in enumerate(sides)]
    result = diff_of(saved[0], saved[1], names, warnings, unknowns)
    require_fit([result.new.fit_fault] if must_fit else ())
    return result


def _saved(side: object) -> Saved | None:
    if isinstance(side, Plan | Prediction):
        return Saved.of(side.prediction_after if isinstance(side, Plan) else side)
    if isinstance(side, dict):
        return Saved.from_document(side)
    return read_saved(user_path(side)) if isinstance(side, str | PathLike) else None


def _name(side: object, otherwise: str) -> str:
    return fspath(side) if isinstance(side, str | PathLike) else otherwise


def _cluster_as(guide: Saved, given: Cluster | None, pricing: Options) -> Cluster:
    """Devices that are given still take the guide's TF32, unless they or a flag set it."""
    devices, links = guide.settings.cluster.devices, guide.settings.cluster.links
    tf32 = Device.tf32
    if pricing.tf32 == Options.tf32:
        tf32 = next((device.tf32 for device in devices if device.tf32 != Device.tf32), tf32)
    else:
        devices = [replace(device, tf32=tf32) for device in devices]
    if given:
        devices = [replace(each, tf32=tf32) if each.tf32 == Device.tf32 else each for each in given.devices]
        return replace(given, devices=devices)
    if pricing.threads:
        parts = sum(device.like == "local" for device in devices)
        devices = [
            replace(named_device("local", pricing.threads, parts), name=each.name)
            if each.like == "local"
            else each
            for each in devices
        ]
    if size := guide.settings.cluster.size:
        return LargeCluster(devices, size=size, tiers=tuple(guide.settings.cluster.tiers))
    links = usual_links(devices) if guide.settings.cluster.usual_network else links
    return with_catalogue_links(Cluster(devices, links))


def _unrecorded(guide: Saved) -> list[str]:
    names = [device.name for device in guide.settings.cluster.devices if not device.like]
    if not (names and guide.settings.are_deduced):
        return []
    return [f"devices: the saved result does not describe {some_of(names)} in full; give its file with --on"]


def _priced_as(guide: Saved, source: Model | Workload, given: Options) -> Options:
    """A profile is not taken over, since its times are those of the other model."""
    own = guide.settings.pricing
    if guide.measured:
        return given
    given = replace(given, policy=given.policy or own.policy)
    if given.costs != "auto" or guide.cost_model == "profile":
        return given
    costs = own.costs
    if costs == "auto" and guide.cost_model in ("roofline", "gpu", *GRAPPLER_COSTS) and not given.probe:
        costs = guide.cost_model  # whether or not this machine is calibrated
    runtime_graph = own.runtime_graph and source.format == "onnx"
    return replace(given, costs=costs, probe=given.probe or own.probe, runtime_graph=runtime_graph)


def _bound_as(
    guide: Saved | None, source: Model | Workload, given: LoadOptions, pricing: Options
) -> tuple[Workload, dict[str, InputError]]:
    """With as much of the guide's bindings as the model takes. The diff tells of those that it does not."""
    if not guide or isinstance(source, Workload):
        return _bound(source, dict(given))
    taken = {
        key: value for key, value in guide.settings.bindings.items() if key in LoadOptions.__annotations__
    }
    if source.is_architecture != guide.is_architecture:
        taken = {key: taken[key] for key in _SIZES if key in taken}
    elif guide.settings.are_deduced and guide.cost_model == "gpu" and source.format in ("onnx", "tensorflow"):
        taken["engine"] = UNFUSED
    if str(pricing.costs) in GRAPPLER_COSTS:
        taken["unknown_as_one"] = True
    stated = options_stated(given)
    sized = taken | stated | {key: {**taken.get(key, {}), **stated.get(key, {})} for key in _SIZES}
    attempts = [sized, {key: taken[key] for key in taken.keys() - _SIZES} | stated]
    if not source.is_architecture and (guide.settings.are_deduced or "dims" not in stated):
        inputs = {name: shape for name, shape in guide.input_shapes.items() if shape and None not in shape}
        attempts.insert(0, sized | {"shapes": inputs | sized["shapes"]})
    own_names = {*stated.get("dims", ()), *stated.get("shapes", ())}
    for attempt in attempts:
        with suppress(InputError):
            workload, lacked = _bound(source, attempt)
            return workload, {name: error for name, error in lacked.items() if name in own_names}
    return _bound(source, stated)


def _bound(source: Model | Workload, options: dict[str, Any]) -> tuple[Workload, dict[str, InputError]]:
    """Leaves out the dimensions and tensors that this model does not have, and gives them too."""
    lacked: dict[str, InputError] = {}
    while True:
        try:
            return load(source, **options), lacked
        except UnknownNameError as error:
            if not (holders := [key for key in _SIZES if error.name in (options.get(key) or ())]):
                raise
            lacked[error.name] = error
            options = options | {k: {n: v for n, v in options[k].items() if n != error.name} for k in holders}
        except InputError as error:
            if not lacked:
                raise
            # A misspelt name may be why another is unbound.
            raise InputError(f"{error}; also, {next(iter(lacked.values()))}") from None
