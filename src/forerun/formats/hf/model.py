"""A transformers model, known by its configuration and bound to any mode, type and sizes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from forerun.errors import InputError
from forerun.files import about, user_path
from forerun.formats.hf.checkpoint import SIDE_FILES, Checkpoint, checkpoint_of
from forerun.formats.hf.configuration import CHOSEN_CLASS, FUSED_SCANS, IN_FLOAT16, find_configuration
from forerun.formats.hf.library import TraceLibrary
from forerun.formats.hf.setting import TRACED_DTYPE, Facts, Setting, Variant, setting_of
from forerun.formats.torch.ops import OpMaker
from forerun.graph.quantisation import Quantisation
from forerun.graph.workload import Bindings, Model, Workload
from forerun.notes import StandingNote

_NOTES = {
    "serving": "a serving engine fuses attention, norms and activations, updates the KV cache in place, "
    "sizes it for just these tokens, and computes logits only for the last token",
    "experts": "tokens are assumed to spread evenly over the experts; all experts are held in memory, "
    "and only the active ones are read",
}


def read(source: str) -> "HfModel":
    """`source` is what follows "hf:"."""
    name, configuration = f"hf:{source}", find_configuration(source)
    return HfModel(name, configuration, TraceLibrary(name, configuration))


@dataclass(frozen=True, eq=False)
class HfModel(Model):
    format = "hf"
    is_architecture = True

    name: str
    configuration: Mapping[str, Any] = field(repr=False)
    _library: TraceLibrary = field(repr=False)
    on_cpu: bool = False
    """In training, CPUs have no fused kernel for dropout, nor for attention with dropout."""

    def files(self) -> list[Path]:
        path = user_path(self.name.removeprefix("hf:"))
        path = path / "config.json" if path.is_dir() else path
        return [path, *(path.parent / name for name in SIDE_FILES)]

    @property
    def facts(self) -> Facts:
        return self._library.facts

    @cached_property
    def _checkpoint(self) -> Checkpoint:
        with about(self.name):
            return checkpoint_of(self.configuration)

    @property
    def quantisation(self) -> Quantisation | None:
        return self._checkpoint.quantisation

    def setting(self, bindings: Bindings) -> Setting:
        return setting_of(self.name, self.facts, self._checkpoint, bindings)[0]

    def _variant(self, setting: Setting) -> Variant:
        return "train-on-cpu" if setting.kind == "train" and self.on_cpu else setting.kind

    @cached_property
    def _libraries(self) -> dict[tuple[str, ...], TraceLibrary]:
        return {(): self._library}

    def _traces(self, setting: Setting) -> TraceLibrary:
        """Some settings change the code that runs, and so have traces of their own."""
        differs = {
            IN_FLOAT16: setting.compute_dtype == "float16" and self.facts.differs_in_float16,
            FUSED_SCANS: setting.trace != "eager" and self.facts.has_scans,
        }
        if (keys := tuple(filter(differs.get, differs))) not in self._libraries:
            self._libraries[keys] = TraceLibrary(
                self.name, {**self.configuration, **dict.fromkeys(keys, True)}
            )
        return self._libraries[keys]

    def is_traced(self, bindings: Bindings) -> bool:
        """Whether binding these needs no new trace."""
        setting = self.setting(bindings)
        return self._traces(setting).find(self._variant(setting), setting.symbols) is not None

    def on_processor(self, bindings: Bindings, *, on_cpu: bool) -> "HfModel":
        return replace(self, on_cpu=on_cpu) if bindings.mode == "train" and on_cpu != self.on_cpu else self

    def as_class(self, architecture: str | None) -> "HfModel":
        chosen = "AutoModel" if architecture == "base" else architecture
        if not chosen or chosen == self.configuration.get(CHOSEN_CLASS):
            return self
        configuration = {**self.configuration, CHOSEN_CLASS: chosen}
        return replace(self, configuration=configuration, _library=TraceLibrary(self.name, configuration))

    def bind(self, bindings: Bindings) -> Workload:
        if (other := self.as_class(bindings.architecture)) is not self:
            return other.bind(bindings)
        setting, warnings = setting_of(self.name, self.facts, self._checkpoint, bindings)
        try:
            template = self._traces(setting).template(self._variant(setting), setting.symbols, setting.trace)
        except InputError:
            limit, dims = self.facts.context_limit, setting.dims
            if limit and dims.get("seq", 0) + dims.get("context", 0) > limit:
                raise InputError(f"{self.name} takes at most {limit:,} tokens") from None
            raise
        workload = template.bind(OpMaker(setting.symbols, {TRACED_DTYPE: setting.compute_dtype}))
        topics = [setting.engine, setting.dtype]
        if any(op.type in ("_grouped_mm", "fused_experts") for op in workload.graph.ops):
            topics.append("experts")
        as_stored = not bindings.dtype
        own_cache = self._checkpoint.kv_dtype if as_stored and setting.trace != "eager" else None
        return replace(
            workload,
            doubts=self._checkpoint.doubts if as_stored else (),
            feeds=(*workload.feeds, *bindings.feeds),
            fetches=tuple(bindings.fetches or workload.fetches),
            name=self.name,
            warnings=(*warnings, *workload.warnings),
            notes=(
                StandingNote(f"the model was traced as {self.facts.architecture}, with unpadded inputs"),
                *self.facts.notes,
                *(StandingNote(_NOTES[topic]) for topic in topics if topic in _NOTES),
            ),
            model=self,
            bindings=replace(
                bindings, mode=setting.mode, engine=setting.engine, kv_dtype=bindings.kv_dtype or own_cache
            ),
        )
