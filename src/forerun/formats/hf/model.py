"""A transformers model, known by its configuration and bound to any mode, type and sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from forerun.errors import InputError
from forerun.formats.hf.configuration import find_configuration
from forerun.formats.hf.library import Library
from forerun.formats.hf.quantizing import GROUP, quantized
from forerun.formats.hf.setting import TRACED_DTYPE, Facts, Setting, settle
from forerun.formats.hf.traces import Trace
from forerun.formats.torch.ops import OpMaker
from forerun.formats.torch.template import Template
from forerun.graph.workload import Bindings, Workload

_NOTES = {
    "serving": "serving: attention, norms and activations are fused, the cache is written in place and holds "
    "just these tokens, and only the last token gets logits",
    "train": "the optimizer is fused AdamW, with two moments in the weights' type; nothing is recomputed",
    "int8": "int8 weights have a scale for each row; products, cache, embeddings and the head are in {}",
    "int4": f"int4 weights have a scale for each {GROUP}; products, cache, embeddings and head are in {{}}",
    "experts": "tokens are taken to spread evenly over the experts; all are held, and those in use are read",
}
_PER_LENGTH = "its plain PyTorch code loops over tokens or chunks, so each length needs a trace of its own"


class Holdings(NamedTuple):
    """The bytes of each tensor that is not an activation, by its name."""

    cache: dict[str, int]
    gradients: dict[str, int]
    optimizer: dict[str, int]


class _Wired(NamedTuple):
    trace: Trace
    template: Template
    has_experts: bool


def read(source: str) -> "HfModel":
    """`source` is what follows "hf:"."""
    name, configuration = f"hf:{source}", find_configuration(source)
    return HfModel(name, configuration, Library(name, configuration))


@dataclass(frozen=True, eq=False)
class HfModel:
    name: str
    configuration: Mapping[str, Any] = field(repr=False)
    _library: Library = field(repr=False)
    on_cpu: bool = False
    """In training, CPUs have no fused kernel for dropout, nor for attention with dropout."""
    _wired: dict[tuple[str, str, str], _Wired] = field(default_factory=dict, repr=False)

    @property
    def facts(self) -> Facts:
        return self._library.facts

    def setting(self, bindings: Bindings) -> Setting:
        return settle(self.name, self.facts, bindings)[0]

    def is_traced(self, bindings: Bindings) -> bool:
        """Whether binding these needs no new trace."""
        setting = self.setting(bindings)
        return self._library.find(setting.kind, setting.symbols, self.on_cpu) is not None

    def bind(self, bindings: Bindings) -> Workload:
        setting, warnings = settle(self.name, self.facts, bindings)
        trace, template, has_experts = self._wire(setting)
        graph = template.bind(_maker(setting))
        topics = (setting.engine, setting.mode, setting.dtype, "experts" * has_experts)
        return Workload(
            graph,
            feeds=(*template.feeds, *bindings.feeds),
            fetches=tuple(bindings.fetches) or template.fetches,
            name=self.name,
            warnings=(*warnings, *trace.warnings),
            notes=(
                f"traced as {self.facts.architecture}, for inputs without padding",
                *self.facts.notes,
                *(_NOTES[topic].format(setting.compute_dtype) for topic in topics if topic in _NOTES),
            ),
            model=self,
            bindings=replace(bindings, mode=setting.mode, engine=setting.engine),
            reuses=template.reuses,
        )

    def holdings(self, bindings: Bindings) -> Holdings:
        setting = self.setting(bindings)
        trace, maker = self._wire(setting).trace, _maker(setting)
        moments = {source.name: source.meta for source in trace.outline.sources if source.role == "optimizer"}
        parts = (trace.cache, trace.gradients, moments)
        return Holdings(*({name: maker.spec(meta).bytes for name, meta in part.items()} for part in parts))

    def _wire(self, setting: Setting) -> _Wired:
        narrow = setting.dtype if setting.dtype != setting.compute_dtype else ""
        try:
            entry = self._library.entry(setting.kind, setting.symbols, self.on_cpu)
        except InputError:
            limit, dims = self.facts.context_limit, setting.dims
            if limit and dims.get("seq", 0) + dims.get("context", 0) > limit:
                raise InputError(f"{self.name} takes at most {limit:,} tokens") from None
            raise
        key = entry.name, setting.engine, narrow
        if key not in self._wired:
            if (trace := self._library.load(entry, setting.engine)) is None:
                return self._wire(setting)
            if any(guard.startswith("Eq(length,") and guard != "Eq(length, 1)" for guard in entry.guards):
                trace = trace._replace(warnings=[*trace.warnings, _PER_LENGTH])
            outline = quantized(trace.outline, narrow, trace.head) if narrow else trace.outline
            has_experts = any(call.signature.type == "_grouped_mm" for call in outline.calls)
            self._wired[key] = _Wired(trace, Template(outline), has_experts)
        return self._wired[key]


def _maker(setting: Setting) -> OpMaker:
    return OpMaker(setting.symbols, {TRACED_DTYPE: setting.compute_dtype})
