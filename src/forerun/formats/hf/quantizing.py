"""Weights stored in 8 or 4 bits. Products read them so, and multiply in 16 bits."""

from collections import defaultdict
from collections.abc import Collection

from forerun.formats.hf.setting import SCALE_GROUP, TRACED_NARROW
from forerun.formats.torch.outline import Call, Meta, Outline, Source
from forerun.formats.torch.rules import may_view

_PRODUCTS = ("linear", "merged_linear", "addmm", "mm", "matmul", "bmm", "_grouped_mm")


def quantized(outline: Outline, spared_layers: Collection[str]) -> Outline:
    """Only matrices that products alone read: not embeddings, nor the layers that are spared."""
    parameters = {source.name: source for source in outline.sources if source.role == "parameter"}
    base = {name: name for name, source in parameters.items() if len(source.meta.sizes) > 1}
    suited: dict[str, bool] = defaultdict(lambda: True)
    for call in outline.calls:
        for position, tensor in enumerate(call.inputs):
            if tensor not in base:
                continue
            if may_view(call.signature) and position == 0:
                base |= dict.fromkeys(call.outputs, base[tensor])
            elif call.signature.type == "hold":
                suited[base[tensor]] &= not any(word in tensor for word in ("embed", "shared"))
            else:
                suited[base[tensor]] &= call.signature.type in _PRODUCTS and call.layer not in spared_layers
    narrow = {tensor: name for tensor, name in base.items() if suited.get(name)}
    scales = {name: _scales(parameters[name]) for name in dict.fromkeys(narrow.values())}

    def narrowed(call: Call) -> Call:
        signature, inputs = call.signature, call.inputs
        metas, made = (
            tuple(
                meta._replace(dtype=TRACED_NARROW) if name in narrow else meta
                for name, meta in zip(*side, strict=True)
            )
            for side in ((inputs, signature.inputs), (call.outputs, signature.outputs))
        )
        read = (
            [] if may_view(signature) else [scales[narrow[tensor]] for tensor in inputs if tensor in narrow]
        )
        signature = signature._replace(
            operands=signature.operands + ("scales",) * len(read),
            inputs=metas + tuple(source.meta for source in read),
            outputs=made,
        )
        return call._replace(signature=signature, inputs=inputs + tuple(source.name for source in read))

    sources = [
        s._replace(meta=s.meta._replace(dtype=TRACED_NARROW)) if s.name in scales else s
        for s in outline.sources
    ]
    calls = [call if narrow.keys().isdisjoint(call.inputs) else narrowed(call) for call in outline.calls]
    return Outline([*sources, *scales.values()], calls, outline.outputs)


def _scales(weight: Source) -> Source:
    *rows, width = weight.meta.sizes
    groups = f"CeilDiv({width}, {SCALE_GROUP})"
    return Source(f"{weight.name} (scales)", "scales", Meta("float16", (*rows, groups)))
