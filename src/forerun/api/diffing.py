"""`forerun.diff`."""

import os
import re
from os import PathLike, fspath
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from forerun.api.loading import LoadOptions, has_modes, load, read_once
from forerun.api.predicting import PredictOptions, parted, predict
from forerun.collector import collector_paused
from forerun.errors import InputError
from forerun.estimate.diff import Diff
from forerun.estimate.prediction import Prediction
from forerun.estimate.saved import Saved, read_saved
from forerun.graph.workload import Model, Workload
from forerun.hardware.targets import Target, load_cluster
from forerun.optimizers.plans.plan import Plan

# How each reader refuses a name that its model does not have.
_UNKNOWN_NAME = re.compile(r'(?:no (?:dimension|tensor|tensor or node) (?:is )?named|unknown name) "([^"]*)"')


class _Bound(NamedTuple):
    workload: Workload
    lacked: dict[str, InputError]
    """The dimensions and tensors that were given and that this model does not have."""


@collector_paused()
def diff(
    old: object,
    new: object,
    on: Target | None = None,
    **options: Unpack[PredictOptions],
) -> Diff:
    """Each side is a model, a plan, a result, or a result's JSON as a dictionary or a file.

    Models are predicted as by `predict`. One that stands beside a plan is by default on the plan's cluster.
    """
    pricing, loading = parted(options)
    costs = pricing.get("costs", "auto")
    cluster = None if on is None else load_cluster(on, threads=pricing.get("threads"))
    saved = [_saved(side) for side in (old, new)]
    sources = {i: read_once(side, costs, loading) for i, side in enumerate((old, new)) if saved[i] is None}
    any_modes = any(_has_modes(source) for source, _ in sources.values())
    bound = {i: _bind(source, given, any_modes) for i, (source, given) in sources.items()}
    for name, error in next(iter(bound.values())).lacked.items() if bound else ():
        if all(name in side.lacked for side in bound.values()):
            raise error

    plans = [side.workload.planned for side in bound.values() if side.workload.planned]
    for i, (workload, _) in bound.items():
        target = cluster or (plans[0].cluster if plans and not workload.planned else None)
        saved[i] = Saved.of(predict(workload, target, **pricing))
    asked = (value for key, value in options.items() if key not in ("costs", "static_shapes"))
    is_asked = on is not None or costs != "auto" or any(asked)
    warnings = ["both sides are results already, so the options for predicting change nothing"]
    before, after = filter(None, saved)
    return Diff((_name(old, before), _name(new, after)), before, after, warnings * (is_asked and not bound))


def _saved(side: object) -> Saved | None:
    if isinstance(side, Plan | Prediction):
        return Saved.of(side.prediction_after if isinstance(side, Plan) else side)
    if isinstance(side, dict):
        return Saved.from_document(side)
    if isinstance(side, str | PathLike) and (path := Path(side).expanduser()).suffix.lower() == ".json":
        return read_saved(path) if os.path.isfile(path) else None  # noqa: PTH113 (it never raises)
    return None


def _name(side: object, saved: Saved) -> str:
    return fspath(side) if isinstance(side, str | PathLike) else saved.model


def _has_modes(source: Model | Workload) -> bool:
    return has_modes(source.model if isinstance(source, Workload) else source)


def _bind(source: Model | Workload, options: LoadOptions, any_modes: bool) -> _Bound:
    """Leaves out what is meant for the other side."""
    given: Any = options.copy()
    if any_modes and not _has_modes(source):
        given.update(mode=None, dtype=None, engine=None)
    lacked: dict[str, InputError] = {}
    while True:
        try:
            return _Bound(load(source, **given), lacked)
        except InputError as error:
            name = found[1] if (found := _UNKNOWN_NAME.search(str(error))) else ""
            if not (holders := [key for key in ("dims", "shapes") if name in (given.get(key) or ())]):
                # A misspelt name is the cause of the dimension that is then found unbound.
                raise next((each for each in lacked.values() if "did you mean" in str(each)), error) from None
            lacked[name] = error
            given |= {key: {k: value for k, value in given[key].items() if k != name} for key in holders}
