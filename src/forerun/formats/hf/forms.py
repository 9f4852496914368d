"""The graphs that are kept of a trace. They are wired at once, as that takes longer than reading them."""

from collections.abc import Mapping, Sequence

from forerun.formats.hf.quantizing import quantized
from forerun.formats.hf.setting import Kind, narrow_form
from forerun.formats.hf.traces import Trace, Wired, holds
from forerun.formats.torch.outline import Outline
from forerun.formats.torch.wiring import wire

_LOOPS = (
    "its plain PyTorch code loops over tokens or chunks: that is slower than the kernels made for it, "
    "and each length needs a trace of its own"
)


def forms_of(
    kind: Kind, guards: Sequence[str], symbols: Mapping[str, int], traces: Mapping[str, Trace]
) -> dict[str, Wired]:
    """By `Setting.form`, from the trace of each engine, which was made at these `symbols`."""
    length, equations = symbols.get("length", 1), [guard for guard in guards if guard.startswith("Eq(")]
    loops = length > 1 and not holds(equations, {"seq": 1, **symbols, "length": length + 2**16})

    def wired(trace: Trace, outline: Outline) -> Wired:
        moments = {source.name: source.meta for source in outline.sources if source.role == "optimizer"}
        warnings = [*trace.warnings, *[_LOOPS] * loops]
        return Wired(wire(outline), trace.cache, trace.gradients, moments, warnings)

    forms = {}
    for engine, trace in traces.items():
        forms[engine] = wired(trace, trace.outline)
        if kind != "train":
            forms[narrow_form(engine)] = wired(trace, quantized(trace.outline, trace.head))
    return forms
