"""A trace as a serving engine runs it: attention and experts as one op each, a cache written in place."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from forerun.formats.hf.eager import Held, holding_idle, keys_and_values, needed_calls
from forerun.formats.torch.outline import DONE, Call, Meta, Outline, Source, own_signature

_TOKENS = re.compile(r"\b(length|seq)\b")
_OWN_ATTENTION = "this architecture has its own attention code, which is predicted unfused"
_LEARNT_MASK = (
    "its attention has a learnt mask; all keys are counted, though an engine may skip the masked ones"
)
_EXPANDS = "its latent attention is counted on expanded keys and values, which an engine may avoid"
_UNMEASURED_SCANS = (
    "its recurrent layers have no measured kernels, so they are timed as matrix multiplies and may be slower"
)
_OWN_EXPERTS = (
    "its experts have their own code, so they are counted as that code runs them, not as an engine would"
)

Tensors = Sequence[tuple[str, Meta]]


class Region(NamedTuple):
    """The calls from `start` up to `end` that one function of transformers made."""

    kind: Literal["head", "attention", "cache", "experts", "expansion", "scan"]
    """An expansion makes keys and values of a latent cache."""
    start: int
    end: int
    inputs: Tensors = ()
    outputs: Tensors = ()
    attributes: Mapping[str, int] = {}
    others: Mapping[str, tuple[str, Meta]] = {}
    """Of attention: its masks and the like, by the names of their arguments."""


def served_forms(trace: Outline, cache: Held, regions: Sequence[Region]) -> dict[str, Outline]:
    """ "absorbed" is for a few new tokens, which attend to a latent cache as it is."""
    learnt = _following_from_weights(trace)
    regions = [_with_learnt_inputs(region, learnt) for region in regions]
    warnings = [*trace.warnings, *_doubts(trace, regions)]
    forms = {"serving": _as_served(trace._replace(warnings=warnings), cache, regions, {})}
    expansions = {region.outputs[0][0]: region for region in regions if region.kind == "expansion"}
    if expansions and any(source.role == "cache" for source in trace.sources):
        attended = {region.inputs[1][0] for region in regions if region.kind == "attention"}
        absorbed = {keys: region for keys, region in expansions.items() if keys in attended}
        warnings = [*warnings, *[_EXPANDS] * (len(absorbed) < len(expansions))]
        forms["absorbed"] = _as_served(trace._replace(warnings=warnings), cache, regions, absorbed)
    return forms


def _following_from_weights(trace: Outline) -> set[str]:
    """The tensors that are worked out from parameters."""
    weights, learnt = {source.name for source in trace.sources if source.role == "parameter"}, set[str]()
    for call in trace.calls:
        is_shaped_alike = call.signature.type.startswith("new_") or call.signature.type.endswith("_like")
        if not is_shaped_alike and any(tensor in learnt or tensor in weights for tensor in call.inputs):
            learnt.update(call.outputs)
    return learnt


def _with_learnt_inputs(region: Region, learnt: Collection[str]) -> Region:
    """A kernel needs no mask that follows from positions alone, nor one beside a list of its keys."""
    others = {name: tensor for name, tensor in region.others.items() if tensor[0] in learnt or name == "bias"}
    if "indices" in others:
        others.pop("mask", None)
    return region._replace(others=others)


def _doubts(trace: Outline, regions: Sequence[Region]) -> Iterator[str]:
    kinds, experts = {region.kind for region in regions}, re.compile(r"(^|\.)experts\.|router")
    if "attention" not in kinds and any("softmax" in call.signature.type for call in trace.calls):
        yield _OWN_ATTENTION
    if any(region.others.keys() - {"bias", "indices"} for region in regions):
        yield _LEARNT_MASK
    if any(region.kind == "scan" and region.attributes["is_chunked"] for region in regions):
        yield _UNMEASURED_SCANS
    if "experts" not in kinds and any(experts.search(source.name) for source in trace.sources):
        yield _OWN_EXPERTS


def _as_served(
    trace: Outline, cache: Held, regions: Sequence[Region], absorbed: Mapping[str, Region]
) -> Outline:
    sources = {source.name: source for source in trace.sources}
    calls, results = list(trace.calls), trace.outputs
    made_at = {tensor: position for position, call in enumerate(calls) for tensor in call.outputs}
    parts_made_at = defaultdict(list)
    for name, (tensor, meta) in cache.items():
        parts_made_at[made_at.get(tensor)].append(name)
        if name in sources:
            sources[name] = Source(name, "cache", meta)
    for region in sorted(regions, key=lambda region: -region.start):  # so that positions stay true
        span = slice(region.start, region.end)
        if region.kind == "head":
            calls[region.start :] = map(_for_last_token, calls[region.start :])
        elif region.end == region.start:
            continue
        elif region.kind == "attention" and (expansion := absorbed.get(region.inputs[1][0])):
            calls[span] = _latent_attention(region, expansion, calls[region.start])
        elif region.kind == "attention":
            calls[span] = [_attention(region, calls[region.start])]
        elif region.kind in ("experts", "scan"):
            calls[span] = [_one_call(f"fused_{region.kind}", region, calls[region.start])]
        elif region.kind == "expansion":
            calls[span] = () if region.outputs[0][0] in absorbed else calls[span]
        elif parts := [name for at in range(region.start, region.end) for name in parts_made_at[at]]:
            stored = [Source(name, "cache", cache[name][1]) for name in parts]
            sources |= {source.name: source for source in stored}
            calls[span] = _cache_write(region, calls[region.start], stored)
    # A scan writes its new state over the old one.
    states = {tensor for region in regions if region.kind == "scan" for tensor, _ in region.outputs[1:]}
    calls = [
        call
        for call in calls
        if not (call.signature.type == "copy_" and call.inputs[0] in cache and call.inputs[1] in states)
    ]
    made = {tensor for call in calls for tensor in call.outputs}
    fresh = {name: tensor for name, (tensor, _) in cache.items() if name not in sources and tensor in made}
    # Spelled-out attention also returns its weights, which are now gone.
    results = (*(tensor for tensor in results if tensor in made or tensor in sources), *fresh.values())
    kept = needed_calls(calls, [*results, *(tensor for tensor, _ in cache.values())])
    held = {name: name for name in cache if name in sources} | fresh
    return holding_idle(
        trace._replace(
            sources=list(sources.values()),
            calls=kept,
            outputs=results,
            cache=list(held.values()),
            keys_and_values=keys_and_values(held),
        )
    )


def _for_last_token(call: Call) -> Call:
    def shortened(metas: Sequence[Meta]) -> tuple[Meta, ...]:
        return tuple(
            Meta(meta.dtype, tuple(_TOKENS.sub("1", n) if isinstance(n, str) else n for n in meta.sizes))
            if _TOKENS.search(str(meta.sizes))
            else meta
            for meta in metas
        )

    signature = call.signature
    inputs, outputs = shortened(signature.inputs), shortened(signature.outputs)
    return call._replace(signature=signature._replace(inputs=inputs, outputs=outputs))


def _one_call(op_type: str, region: Region, first: Call, operands: Sequence[str] = ()) -> Call:
    read = [*region.inputs, *region.others.values()]
    (inputs, metas), (outputs, made) = zip(*read, strict=True), zip(*region.outputs, strict=True)
    signature = own_signature(op_type, metas, made, **region.attributes)
    if operands:
        signature = signature._replace(operands=(*operands, *region.others))
    name = f"{first.name} ({op_type.replace('_', ' ')})"
    return Call(name, signature, inputs, outputs, first.layer, first.group)


def _attention(region: Region, first: Call) -> Call:
    """It takes the keys and values before their heads are repeated."""
    return _one_call("fused_attention", region, first, ("query", "key", "value"))


def _latent_attention(attention: Region, expansion: Region, first: Call) -> list[Call]:
    """The matrix that would expand every cached token is applied to the queries and the results instead."""
    (query, _, (_, values)), (latent, rotated, matrix) = attention.inputs, expansion.inputs
    dtype, (*by_query, head_size) = query[1].dtype, query[1].sizes
    rank, rotated_size = int(latent[1].sizes[-1]), int(rotated[1].sizes[-1])
    absorbed = f"{first.name} (absorbed queries)", Meta(dtype, (*by_query, rank + rotated_size))
    attended = f"{first.name} (latent results)", Meta(dtype, (*by_query, rank))
    into = {"k": int(head_size) - rotated_size, "n": rank}
    out_of = {"k": rank, "n": int(values.sizes[-1])}
    steps = (
        ("absorb_keys", Region("attention", 0, 0, [query, matrix], [absorbed], into), ()),
        (
            "latent_attention",
            attention._replace(inputs=[absorbed, rotated, latent], outputs=[attended]),
            ("query", "key", "value"),
        ),
        ("absorb_values", Region("attention", 0, 0, [attended, matrix], attention.outputs, out_of), ()),
    )
    return [_one_call(op_type, region, first, operands) for op_type, region, operands in steps]


def _cache_write(region: Region, first: Call, stored: Sequence[Source]) -> Iterator[Call]:
    """The new keys and values go into the stored cache, and what attention reads is a view of that."""
    inputs, metas = zip(*region.inputs, *((source.name, source.meta) for source in stored), strict=True)
    done = f"{first.name} (cache write)"
    yield Call(done, own_signature("write_cache", metas, [DONE]), inputs, (done,), first.layer, first.group)
    for number, (tensor, meta) in enumerate(region.outputs):
        source = stored[min(number, len(stored) - 1)]
        view = own_signature("join", (source.meta, DONE), [meta])
        yield Call(f"{tensor} (cached)", view, (source.name, done), (tensor,), first.layer, first.group)
