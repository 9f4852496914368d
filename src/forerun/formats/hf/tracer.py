"""Run a model on tensors without data, and turn what it called into traces for each engine."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from forerun.errors import InputError, some_of
from forerun.formats.hf import architecture
from forerun.formats.hf.configuration import FUSED_SCANS
from forerun.formats.hf.eager import as_eager
from forerun.formats.hf.recorder import Recorder, Recording
from forerun.formats.hf.serving import served_forms
from forerun.formats.hf.setting import IMAGE_DIMS, TRACED_DTYPE, Variant
from forerun.formats.hf.symbols import Symbols
from forerun.formats.hf.watching import BETWEEN, Watcher
from forerun.formats.torch.live import contained
from forerun.formats.torch.outline import Outline

Traced = tuple[Variant, list[str], dict[str, Outline]]
"""The kind of pass, its guards, and a trace for each engine."""


def _guards_of_a_scan(guards: Sequence[str], cache: Collection[str]) -> set[str]:
    """A first pass that loops over tokens or chunks leaves a state whose size does not tell how many.

    Beside keys, a pinned length must stay so, since their sizes were then recorded as plain numbers.
    """
    attended = [name.endswith(("keys", "values")) for name in cache]
    if all(attended):
        return set()
    marks = ("Mod(", "//") if any(attended) else ("Mod(", "//", "Eq(length,")
    return {guard for guard in guards if "length" in guard and any(mark in guard for mark in marks)}


class Tracer:
    def __init__(self, name: str, configuration: Mapping[str, Any]) -> None:
        self._name, self._fuses_scans = name, FUSED_SCANS in configuration
        with contained(f"cannot build {name}: CAUSE"), torch.device("meta"):
            self._model = architecture.build(configuration, TRACED_DTYPE)
            self.facts = architecture.facts_of(self._model, configuration)

    def trace(self, variant: Variant, symbols: Mapping[str, int]) -> list[Traced]:
        """Without training, the first pass is followed by the next, which reads the cache that it left."""
        fixed = {name: size for name, size in symbols.items() if size == 1 or name in IMAGE_DIMS}
        hints = {name: size for name, size in symbols.items() if name not in fixed}
        later = {"seq": fixed.pop("seq", 1)} if "seq" not in hints else {}
        remedy = (
            "if transformers can run this configuration, export it with torch.export and predict the .pt2"
        )
        failure = f"{self._name} ({self.facts.architecture}) does not trace at these sizes (CAUSE); {remedy}"
        traced = []
        try:
            with contained(failure):
                session = _Session(
                    self._model, Symbols(hints, fixed), variant == "train-on-cpu", self._fuses_scans
                )
                if variant.startswith("train"):
                    return [(variant, *session.train())]
                traced.append(session.first())
                if self.facts.generates:
                    traced.append(session.next(later))
        except InputError:
            if variant == "next" or not traced:
                raise
        return traced


class _Session:
    def __init__(self, model: Any, symbols: Symbols, on_cpu: bool, fuses_scans: bool) -> None:
        self._model, self._symbols = model, symbols
        self._recorder = Recorder(symbols)
        self._watcher = Watcher(model, self._recorder, on_cpu, fuses_scans)
        self._output: Any = None

    def _input(self, name: str, shape: tuple[Any, ...], dtype: Any) -> Any:
        return self._recorder.declare(torch.empty(shape, dtype=dtype, device="meta"), name, "input")

    def _start(self, *, training: bool) -> None:
        self._model.train(training)
        self._recorder.recording = Recording()
        for name, parameter in self._model.named_parameters():
            self._recorder.declare(parameter, name, "parameter")
        for name, buffer in self._model.named_buffers():
            self._recorder.declare(buffer, name, "buffer")

    def first(self) -> Traced:
        self._start(training=False)
        traces = self._infer(architecture.first_inputs(self._model, self._symbols.sizes, self._input))
        return "first", self._symbols.guards(), traces

    def next(self, fixed: Mapping[str, int]) -> Traced:
        self._start(training=False)
        inputs = architecture.next_inputs(
            self._model, self._output, {**self._symbols.sizes, **fixed}, self._input
        )
        for name, tensor in self._cache().items():
            self._recorder.declare(tensor, name, "cache")
        spared = _guards_of_a_scan(self._symbols.guards(), self._cache().keys())
        traces = self._infer(inputs)
        guards = [guard for guard in self._symbols.guards() if guard not in spared]
        return "next", [*guards, *(f"Eq({name}, {n})" for name, n in fixed.items())], traces

    def _cache(self) -> dict[str, Any]:
        cache = architecture.cache_in(self._output)
        return architecture.cache_tensors(cache[1]) if cache else {}

    def _infer(self, inputs: Mapping[str, Any]) -> dict[str, Outline]:
        with self._watcher.watching():
            self._output = self._model(**inputs, return_dict=True)
        recorder, regions = self._recorder, self._watcher.regions
        tensors = [value for value in self._output.values() if isinstance(value, torch.Tensor)]
        results = tuple(recorder.described(tensor)[0] for tensor in tensors)
        cache = {name: recorder.described(tensor) for name, tensor in self._cache().items()}
        trace = self._trace(results)
        eager = as_eager(trace, cache, recorder.recording.released)
        return {"eager": eager, **served_forms(trace, cache, regions)}

    def train(self) -> tuple[list[str], dict[str, Outline]]:
        self._start(training=True)
        inputs = architecture.first_inputs(self._model, self._symbols.sizes, self._input)
        parameters = {name: each for name, each in self._model.named_parameters() if each.requires_grad}
        with self._watcher.watching():
            loss = architecture.loss_of(self._model, inputs)
            found = torch.autograd.grad(loss, list(parameters.values()), allow_unused=True)
        gradients = {
            name: self._recorder.described(gradient)[0]
            for name, gradient in zip(parameters, found, strict=True)
            if gradient is not None
        }
        trace = self._trace((self._recorder.described(loss)[0], *gradients.values()), gradients)
        if idle := [name for name in parameters if name not in gradients]:
            trace = trace._replace(warnings=[*trace.warnings, f"no gradient reaches {some_of(idle, 2)}"])
        return self._symbols.guards(), {"eager": as_eager(trace, {}, self._recorder.recording.released)}

    def _trace(self, results: tuple[str, ...], gradients: Mapping[str, str] = {}) -> Outline:
        recording, last = self._recorder.recording, self._recorder.group
        calls = recording.calls
        if last.startswith(BETWEEN):
            calls = [call._replace(group="output") if call.group == last else call for call in calls]
        head = [calls[region.start].layer for region in self._watcher.regions if region.kind == "head"]
        doubts = []
        if layers := list(dict.fromkeys(layer or "the model" for layer in recording.data_branches)):
            doubts.append(f"a data-dependent condition in {some_of(layers, 2)} is assumed to be false")
        return Outline(list(recording.sources), calls, results, doubts, gradients=gradients, heads=head)
