"""From the layouts of a search to choices in their order."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from forerun.errors import InputError
from forerun.results.serving import Choice, Recommendation
from forerun.serve.answer import NOT_MODELLED
from forerun.serve.launching import flags_of, launch_command
from forerun.serve.search import Found, Search
from forerun.sweeps.job import Result

_SHOWN = 8

Evaluate = Callable[[list[int]], dict[int, Result]]
"""Of some of the search's layouts, by their numbers."""


class Asked(NamedTuple):
    """As the user wrote it, so that a choice can be asked for again."""

    model: str
    targets: Sequence[Callable[[int], str]]
    """For each fleet, the value of --on for so many devices."""
    options: Mapping[str, Any]


def recommendation(search: Search, asked: Asked, evaluate: Evaluate) -> Recommendation:
    layouts = dict(enumerate(search.layouts))
    results = evaluate([number for number, each in layouts.items() if each.mesh.pp == 1])
    fewest = dict.fromkeys(range(len(search.fleets)), math.inf)
    for stages in sorted({each.mesh.pp for each in layouts.values()} - {1}):
        for number, result in results.items():
            if found := result.get("found"):
                fewest[layouts[number].kind] = min(fewest[layouts[number].kind], found.mesh.devices)
        # A pipeline is tried only where it could save devices.
        results |= evaluate(
            [n for n, (kind, mesh) in layouts.items() if mesh.pp == stages and mesh.devices < fewest[kind]]
        )
    results = dict(sorted(results.items()))
    if lost := next((each["error"] for each in results.values() if "error" in each), None):
        raise InputError(lost)
    if all("refused" in each for each in results.values()):
        raise InputError(results[max(results)]["refused"] if results else _too_small(search))
    ranked = sorted(
        ((layouts[number].kind, each["found"]) for number, each in results.items() if "found" in each),
        key=lambda each: (
            _cost(search, each[0], each[1].mesh.devices),
            _cost(search, each[0], each[1].devices_range[1]) > _cost(search, each[0], each[1].mesh.devices),
            each[1].mesh.pp,  # few pipelines were measured
            _slowness(search, each[1]),
        ),
    )
    # Each kind's best is shown, and the next best of all fill the places that are left.
    bests = {kind: at for at, (kind, _) in reversed(list(enumerate(ranked)))}
    others = [at for at in range(len(ranked)) if at not in bests.values()][: max(_SHOWN - len(bests), 0)]
    shown = [ranked[at] for at in sorted([*bests.values(), *others])]
    reasons = {
        layouts[number].kind: each[key]
        for key in ("refused", "missed")
        for number, each in results.items()
        if key in each
    }
    warnings = [
        f"no layout on {fleet.device.name} works; for example, {reasons.get(kind, 'the weights do not fit')}"
        for kind, fleet in enumerate(search.fleets)
        if kind not in bests
    ]
    warnings += [*search.question.load.warnings, *(shown[0][1].warnings if shown else ())]
    return Recommendation(
        search.workload.name,
        [_choice(search, asked, *each) for each in shown],
        _order_is_sure(search, ranked),
        list(dict.fromkeys(warnings)),
        [NOT_MODELLED],
    )


def _too_small(search: Search) -> str:
    return (
        f"these devices cannot hold the weights of {search.workload.name}; give more devices, or a smaller "
        "--dtype"
    )


def _cost(search: Search, kind: int, devices: int | None) -> float:
    price = search.fleets[kind].device.price
    return math.inf if devices is None else devices * (1 if price is None else price)


def _slowness(search: Search, found: Found) -> float:
    """Between choices that cost the same: how near it comes to a limit, or else a mean request's time."""
    times = zip((found.ttft_ns, found.tpot_ns), search.question.limits, strict=True)
    shares = [own.get("p99", 0) / limit for own, limit in times if limit]
    later = float(search.question.load.output_tokens.mean()) - 1
    return max(shares, default=found.ttft_ns["mean"] + found.tpot_ns.get("mean", 0) * later)


def _order_is_sure(search: Search, ranked: list[tuple[int, Found]]) -> bool:
    """Whether the first at the slow end of its range still costs less than all others at their fast ends."""
    if not ranked:
        return False
    (kind, first), *others = ranked
    most = _cost(search, kind, first.devices_range[1])
    return not first.is_inaccurate and all(
        most < _cost(search, other, found.devices_range[0]) for other, found in others
    )


def _choice(search: Search, asked: Asked, kind: int, found: Found) -> Choice:
    device, mesh, bindings = search.fleets[kind].device, found.mesh, search.workload.bindings
    chosen = {"max_num_batched_tokens": found.budget} if found.budget else {}
    sizes = {axis: size for axis, size in mesh._asdict().items() if size > 1 or axis in ("tp", "dp")}
    options = {**sizes, **asked.options, **chosen, "seed": search.question.seed}
    # Without a longest request, vLLM wants room for the longest that the model is made for.
    settings = replace(search.question.settings, max_model_len=search.question.longest).given | chosen
    return Choice(
        device=device.name,
        devices=mesh.devices,
        cost_per_hour=None if device.price is None else mesh.devices * device.price,
        layout=mesh._asdict(),
        settings=dict(chosen),
        ttft_ns=found.ttft_ns,
        tpot_ns=found.tpot_ns,
        capacity_rate=found.capacity_rate,
        is_sure=not found.is_inaccurate and (found.devices_range[1] or math.inf) <= mesh.devices,
        arguments=["serving", asked.model, "--on", asked.targets[kind](mesh.devices), *flags_of(options)],
        launch=launch_command(
            asked.model.removeprefix("hf:"), bindings.engine or "", mesh, settings, vars(bindings)
        ),
    )
