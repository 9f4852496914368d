"""From a question about training to its choices, or to one line with the nearest that can be."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from heapq import merge
from itertools import islice
from math import gcd
from typing import Any, NamedTuple

from forerun.errors import InputError
from forerun.estimate.estimator import estimate, for_cluster
from forerun.estimate.options import Options, bound
from forerun.estimate.parallel import global_batch
from forerun.estimate.training.planning import divisors
from forerun.graph.mesh import nearest
from forerun.graph.recipe import Layout, flag_of
from forerun.graph.workload import Model, Workload
from forerun.hardware.cluster import MAX_ALIKE, Cluster
from forerun.hardware.network import Fleet
from forerun.hardware.targets import load_any_cluster
from forerun.layouts.launching import in_words, launch_text, predict_flags
from forerun.layouts.search import Found, Search
from forerun.layouts.space import Settings, fixes_split
from forerun.passes.training.choices import recipe_of
from forerun.results.layouts import TrainingChoice, TrainingRecommendation
from forerun.results.prediction import Prediction

_SHOWN = 3
_RANK = 16
_MOST_DOUBLINGS = 8
_SEARCHED = (
    *Layout._fields,
    *("micro_batch", "zero", "shard_size", "recompute", "recompute_layers", "schedule", "virtual_stages"),
    "loss",
)
_CHANGES: tuple[tuple[Settings, list[str]], ...] = (
    ({"optim": "adamw-8bit"}, ["an 8-bit optimizer"]),
    ({"lora": _RANK}, [f"LoRA of rank {_RANK}"]),
    ({"lora": _RANK, "dtype": "int4"}, [f"LoRA of rank {_RANK}", "4-bit weights (QLoRA)"]),
)


class Site(NamedTuple):
    text: str
    """As --on takes it."""
    cluster: Cluster
    fleet: Fleet
    price: float | None = None


class Question(NamedTuple):
    model: str
    """As it was typed."""
    source: Model | Workload
    given: Settings
    """The options that bind it."""
    pricing: Options
    stated: Settings
    """The flags for `pricing`."""
    tokens: float | None

    def with_given(self, **changes: Any) -> "Question":
        given = {name: value for name, value in (self.given | changes).items() if value is not None}
        return self._replace(given=given)

    def bound(self, **settings: Any) -> Workload:
        options: Any = self.given | settings
        return bound(self.source, options)

    def cluster(self, site: Site) -> Cluster:
        return site.cluster if self.pricing.tf32 is None else site.cluster.with_tf32(self.pricing.tf32)


class _Option(NamedTuple):
    site: Site
    found: Found
    changes: Settings
    words: Sequence[str] = ()


def recommendation(question: Question, sites: Sequence[Site]) -> TrainingRecommendation:
    options, failures = list[_Option](), list[str]()
    for site in sites:
        try:
            options += _options(question, site, _SHOWN if len(sites) == 1 else 2)
        except InputError as error:
            failures.append(str(error))
    if not options:
        raise InputError(failures[0])
    levels = [
        {},
        *({key: changes[key] for key in changes if key not in question.given} for changes, _ in _CHANGES),
    ]
    options.sort(key=lambda each: (levels.index(each.changes), _cost(each, each.found.prediction.latency_ns)))
    best, others = options[0], [each for each in options[1:] if each.changes == options[0].changes]
    is_sure = all(_cost(best, _range(best)[1]) < _cost(each, _range(each)[0]) for each in others)
    batches = (
        warning for site in sites for warning in _awkward_batch(best.found.space.batch, site, question)
    )
    warnings = [*failures, *batches, *best.found.prediction.warnings]
    return TrainingRecommendation(
        best.found.space.workload.name,
        [_choice(question, option) for option in options],
        is_sure,
        list(dict.fromkeys(warnings)),
        list(_notes(question, best, options)),
    )


def _cost(option: _Option, time_ns: int) -> float:
    return time_ns * (option.site.price * option.found.plan.layout.devices if option.site.price else 1)


def _range(option: _Option) -> tuple[int, int]:
    return option.found.prediction.latency_range_ns or (0, 2**62)


def _options(question: Question, site: Site, most: int) -> list[_Option]:
    if found := list(islice(_fastest(question, site), most)):
        return [_Option(site, each, {}) for each in found]
    options = []
    for changes, words in _changes(question) if site.fleet.size == 1 else ():
        with suppress(InputError):
            found = list(islice(_fastest(question.with_given(**changes), site), 1))
            options += [_Option(site, each, changes, words) for each in found]
    if not options:
        name = question.bound(engine=_engines(question, site)[0]).name
        raise InputError(f"no way to train {name} fits on {site.text}; {_nearest(question, site)}")
    return options


def _changes(question: Question) -> Iterator[tuple[Settings, list[str]]]:
    """Each needs less memory than the one before, and changes the training more."""
    given = question.given
    if "optim" not in given and "lora" not in given:
        yield _CHANGES[0]
    if "lora" not in given and not given.keys() & {"freeze", "trainable"}:
        yield from _CHANGES[1 : 2 if "dtype" in given else 3]
    elif "lora" in given and "dtype" not in given:
        yield {"dtype": "int4"}, _CHANGES[2][1][1:]


def _engines(question: Question, site: Site) -> list[str]:
    given = question.given
    if "engine" in given:
        return [given["engine"]]
    if site.fleet.size == 1:
        return ["eager"]
    workload = question.bound(engine="fsdp")
    recipe = recipe_of(workload.bindings)
    is_whole = workload.is_architecture and workload.heads and not recipe.trains_a_part
    is_split = fixes_split(workload.bindings)
    can_run = {
        "megatron": (is_whole or is_split) and site.fleet.device.kind == "gpu" and given.get("zero", 0) < 2,
        "fsdp": recipe.zero >= 2 and "tp" not in recipe.overlap,
        "eager": not is_split and (not is_whole or given.get("zero") == 0),
    }
    return [engine for engine, can in can_run.items() if can] or ["fsdp"]


def _search(question: Question, site: Site, engine: str) -> Search:
    cluster = question.cluster(site)
    fleet, workload = Fleet.of(cluster), for_cluster(question.bound(engine=engine), cluster)

    def predict(settings: Settings) -> Prediction:
        return estimate(question.bound(engine=engine, **settings), cluster, question.pricing)

    return Search(workload, fleet, question.pricing.pricing(workload, fleet.one_of_each(1, 1)), predict)


def _fastest(question: Question, site: Site) -> Iterator[Found]:
    """Over all engines, which take turns. If memory is not what stops them, it raises what does."""
    searches = [_search(question, site, engine) for engine in _engines(question, site)]
    is_found = False
    for _, found in merge(*(search.fastest() for search in searches), key=lambda each: each[0]):
        if found:
            is_found = True
            yield found
    if is_found or any(search.has_overflowed for search in searches):
        return
    for search in searches:
        for refusal in search.refusals:
            raise refusal
    raise searches[0].refusal()


def _better_batch(batch: int, site: Site, question: Question) -> int | None:
    """If this one keeps the devices from sharing the batch as widely as one of about its size would."""
    size = site.fleet.size
    other = nearest([*divisors(size), max(round(batch / size), 1) * size], batch)
    return other if "dp" not in question.given and gcd(other, size) > 4 * gcd(batch, size) else None


def _awkward_batch(batch: int, site: Site, question: Question) -> Iterator[str]:
    if other := _better_batch(batch, site, question):
        most = gcd(batch, site.fleet.size)
        yield f"a batch of {batch:,} allows at most --dp {most} on {site.text}; try --dim batch={other}"


def _nearest(question: Question, site: Site) -> str:
    for advice, other, where in _neighbours(question, site):
        with suppress(InputError):
            if found := next(_fastest(other, where), None):
                flags = shlex.join(predict_flags({"engine": _engine(found), **found.settings}))
                return f"the nearest that does is {advice}, with {flags}"
    return "give more devices, or a smaller --dim seq"


def _neighbours(question: Question, site: Site) -> Iterator[tuple[str, Question, Site]]:
    if fixed := [name for name in _SEARCHED if name in question.given]:
        question = question.with_given(**dict.fromkeys(fixed))
        yield f"without your {' '.join(map(flag_of, fixed))}", question, site
    batch = global_batch(question.bound(engine=_engines(question, site)[0]))
    if other := _better_batch(batch, site, question):
        question = question.with_given(dims={**question.given.get("dims", {}), "batch": other})
        yield f"--dim batch={other}", question, site
    if not site.fleet.device.like or site.text.lower().endswith(".toml"):
        return
    first = 2 ** site.fleet.size.bit_length()
    for size in (first * 2**step for step in range(_MOST_DOUBLINGS) if first * 2**step <= MAX_ALIKE):
        cluster = load_any_cluster(text := f"{size}x{site.fleet.device.like}")
        advice = f"--on {text}" + (f" --dim batch={other}" if other else "")
        yield advice, question, Site(text, cluster, Fleet.of(cluster))


def _engine(found: Found) -> str:
    return found.space.workload.bindings.engine or "eager"


def _choice(question: Question, option: _Option) -> TrainingChoice:
    site, found, prediction = option.site, option.found, option.found.prediction
    assert prediction.training
    answer = prediction.training.for_run(question.tokens, site.price)
    stated: Mapping[str, Any] = question.given | {"engine": _engine(found)} | option.changes | found.settings
    run = {"tokens": answer.tokens, "price": site.price}
    flags = predict_flags({**stated, **question.stated, **{k: v for k, v in run.items() if v is not None}})
    chosen = {name: value for name, value in found.settings.items() if name not in Layout._fields}
    return TrainingChoice(
        device=site.fleet.device.name,
        devices=answer.devices,
        cost_per_hour=answer.cost_per_hour,
        engine=_engine(found),
        layout=answer.layout,
        settings={
            name: value for name, value in (option.changes | chosen).items() if name not in question.given
        },
        steps=list(in_words(found)),
        changes_training=list(option.words),
        latency_ns=prediction.latency_ns,
        latency_range_ns=prediction.latency_range_ns,
        samples_per_second=answer.samples_per_second,
        tokens_per_second=answer.tokens_per_second,
        mfu=answer.mfu,
        peak_bytes=answer.memory.allocated_bytes,
        hours=answer.hours,
        cost=answer.cost,
        inaccurate=prediction.inaccurate,
        arguments=["predict", question.model, "--on", site.text, *flags],
        launch=launch_text(found, stated),
    )


def _notes(question: Question, best: _Option, options: Sequence[_Option]) -> Iterator[str]:
    if description := best.site.fleet.description:
        yield f"{best.site.text} is {description}"
    shown = {_engine(each.found) for each in options if each.site is best.site}
    for engine in _engines(question, best.site) if "engine" not in question.given else ():
        if engine not in shown:
            yield f"nothing that fits with --engine {engine} is as fast; add that flag to see its best"
