"""From what the user typed about training to a recipe, in one spelling."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from forerun.errors import InputError, suggest
from forerun.graph.recipe import FIELDS, OPTIMIZERS, POLICIES, SCHEDULES, Recipe, flag_of
from forerun.graph.tensor import FLOATS, plain_dtype
from forerun.graph.workload import Bindings
from forerun.passes.engines import engine_named

_CHOICES = {
    "loss": ("plain", "fused", "chunked"),
    "attention": ("flash", "unfused"),
    "schedule": SCHEDULES,
}
_SPELLINGS = {
    **dict.fromkeys(("sdpa", "flashattention2", "flashattention3", "flashattention"), "flash"),
    "eager": "unfused",
    "interleaved1f1b": "interleaved",
    "liger": "chunked",
}
LAYOUT_FIELDS = ("cp", "zero", "micro_batch", "schedule", "virtual_stages")
"""Each makes a layout, as the sizes of a mesh do."""
_MOST_RANK = 4096


def plain_training(bindings: Bindings) -> Bindings:
    """With each choice in its one spelling."""
    changes: dict[str, Any] = {}
    for field, choices in _CHOICES.items():
        if text := getattr(bindings, field):
            changes[field] = _one_of(field, text, choices)
    for field in ("lora_targets", "freeze", "trainable"):
        changes[field] = _listed(getattr(bindings, field))
    if bindings.optim:
        changes["optim"] = _optimizer(bindings.optim)
    if bindings.gradient_dtype:
        changes["gradient_dtype"] = plain_dtype("gradient-dtype", bindings.gradient_dtype, FLOATS)
    if bindings.recompute:
        policies = _listed([bindings.recompute]) or ("",)
        choices = POLICIES if len(policies) > 1 else (*POLICIES, "auto")
        changes["recompute"] = ",".join(_one_of("recompute", policy, choices) for policy in policies)
    if bindings.overlap:
        kinds = _listed([bindings.overlap.replace("+", ",")])
        changes["overlap"] = ",".join(
            sorted({_one_of("overlap", kind, ("dp", "tp", "none")) for kind in kinds})
        )
    return replace(bindings, **changes)


def _listed(texts: Sequence[str]) -> tuple[str, ...]:
    """A regular expression may have commas of its own."""
    parts = ([text] if text.startswith("re:") else re.split(r"[,\s]+", text) for text in texts)
    return tuple(part for each in parts for part in each if part)


def _one_of(field: str, text: str, choices: Sequence[str]) -> str:
    name = re.sub(r"[\s_-]", "", text.lower())
    if (name := name if name in choices else _SPELLINGS.get(name, name)) not in choices:
        raise InputError(f'unknown {flag_of(field)} "{text}"; the choices are {", ".join(choices)}')
    return name


def _optimizer(text: str) -> str:
    """Takes the names that transformers and bitsandbytes give them too."""
    name = re.sub(r"[\s_-]|paged|torch|bnb|fused|apex", "", text.lower())
    name = re.sub(r"^adam(?!w)", "adamw", name).replace("8bit", "-8bit").replace("32bit", "-32bit")
    if name not in OPTIMIZERS:
        raise InputError(f'unknown --optim "{text}"{suggest(name, OPTIMIZERS)}')
    return name


def chosen(bindings: Bindings) -> dict[str, Any]:
    """The choices about training that the user made."""
    values = {field: getattr(bindings, field) for field in (*FIELDS, "cp")}
    return {field: value for field, value in values.items() if value not in (None, ())}


def training_refusals(bindings: Bindings) -> Iterator[str]:
    given = chosen(bindings)
    if bindings.mode != "train":
        yield from (f"{flag_of(field)} is for a training step; add --mode train" for field in given)
        return
    for field in given.keys() & {"micro_batch", "shard_size", "virtual_stages", "recompute_layers"}:
        if given[field] < 1:
            yield f"{flag_of(field)} must be at least 1, not {given[field]}"
    recipe = recipe_of(bindings)
    if not 0 <= recipe.zero <= 3:
        yield f"--zero must be 0, 1, 2 or 3, not {recipe.zero}"
    if "lora" in given and not 0 < recipe.lora <= _MOST_RANK:
        yield f"--lora is the adapters' rank, from 1 to {_MOST_RANK}, and not {recipe.lora}"
    if not 0 <= recipe.lora_dropout < 1:
        yield f"--lora-dropout must be from 0 to below 1, not {recipe.lora_dropout}"
    for field in sorted(given.keys() & {"lora_targets", "lora_dropout"}) if not recipe.lora else ():
        yield f"{flag_of(field)} needs the adapters' rank; add --lora 16, for instance"
    if recipe.recompute_layers and recipe.recompute not in POLICIES[1:]:
        yield "--recompute-layers needs --recompute full or --recompute selective"
    if recipe.shard_size and not recipe.zero:
        yield "--shard-size says among how many devices ZeRO shards the state; add --zero 3"
    if recipe.virtual_stages > 1 and recipe.schedule != "interleaved":
        yield f"--virtual-stages needs the interleaved schedule; leave out --schedule {recipe.schedule}"
    if "none" in recipe.overlap and len(recipe.overlap) > 1:
        yield "--overlap is none, or else dp, tp or both"
    if bindings.kv_dtype:
        yield "a training step has no cache; leave out --kv-dtype"


def recipe_of(bindings: Bindings) -> Recipe:
    """The engine's defaults, with the user's choices."""
    given = {field: value for field, value in chosen(bindings).items() if field in FIELDS}
    if "overlap" in given:
        given["overlap"] = tuple(given["overlap"].split(","))
    if given.get("virtual_stages", 1) > 1:
        given.setdefault("schedule", "interleaved")
    if given.get("master_weights") is False:
        given.setdefault("gradient_dtype", "")
    usual = engine_named(bindings.engine or "eager").recipe
    assert usual
    return usual._replace(**given)


def is_laid_out(bindings: Bindings) -> bool:
    """Whether the devices share a training step by a layout, and do not just split its layers."""
    if bindings.mode != "train":
        return False
    given = chosen(bindings).keys() & set(LAYOUT_FIELDS)
    return bool(given or bindings.mesh) or recipe_of(bindings).style != "torch"
