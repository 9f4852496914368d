"""Predictions for `hf:` models: the layers split over the devices, and the answer in tokens and batches."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from os import PathLike
from typing import cast

import numpy as np

from forerun.collector import collector_paused
from forerun.compiled import Indices
from forerun.costs.model import CostModel
from forerun.errors import InputError
from forerun.estimate.cost_models import cost_model
from forerun.estimate.language_answer import LanguageAnswer, MemorySplit
from forerun.estimate.largest import largest_fitting
from forerun.estimate.prediction import Prediction
from forerun.estimate.priced import Priced
from forerun.formats.hf import HfModel
from forerun.graph.workload import Bindings, Workload
from forerun.hardware.cluster import Cluster
from forerun.schedule.simulate import policy_named, simulate
from forerun.schedule.timeline import Timeline

_MOST_SIZE = 2**24
_PIPELINE = (
    "the layers are split into a pipeline, which is not tensor parallelism: a batch visits the devices in "
    "turn, so they add memory, and add speed only with several batches in flight"
)


def predict_language_model(
    workload: Workload, cluster: Cluster, costs: str | PathLike[str] | CostModel, policy: str | None
) -> Prediction:
    model = cast(HfModel, workload.model)
    on_cpu = all(device.kind == "cpu" for device in cluster.devices)
    if workload.bindings.mode == "train" and on_cpu != model.on_cpu and not _is_placed(workload):
        workload = replace(model, on_cpu=on_cpu).bind(workload.bindings)
    run = _Run.of(workload, cluster, cost_model(costs, workload, cluster), policy)
    prediction = run.priced.prediction(run.timeline, run.placement, run.policy)
    notes = [_PIPELINE, *_stage_notes(run.stages)] if len(run.stages) > 1 else []
    is_whole = not (workload.bindings.feeds or workload.bindings.fetches)
    answerer = _Answerer(workload, run, costs) if is_whole else None
    return replace(prediction, notes=[*notes, *prediction.notes], _language_model=answerer)


def quick_answer(prediction: Prediction) -> LanguageAnswer | None:
    """`prediction.language_model` without the searches for the largest sizes."""
    answerer = prediction._language_model
    return answerer.at_this_size() if isinstance(answerer, _Answerer) else None


def _is_placed(workload: Workload) -> bool:
    return any(workload.graph.device_names)


def _stage_notes(stages: dict[str, tuple[str, str]]) -> list[str]:
    return ["; ".join(f"{device} from {first}" for device, (first, _) in stages.items())]


@dataclass(frozen=True, eq=False)
class _Run:
    priced: Priced
    placement: Indices
    policy: str
    stages: dict[str, tuple[str, str]]

    @classmethod
    def of(
        cls,
        workload: Workload,
        cluster: Cluster,
        model: CostModel,
        policy: str | None,
        *,
        for_speed: bool = True,
    ) -> "_Run":
        """If the fastest split does not fit, or is not asked for, the one that fills the devices evenly."""
        priced = Priced.of(workload, cluster, model)
        policy = policy_named(policy) if policy else priced.policy
        if len(cluster.devices) == 1 or _is_placed(workload):
            return cls(priced, priced.place(workload.graph), policy, {})
        from forerun.api.stages import Stages

        stages = Stages(priced)

        def under(split: Indices) -> "_Run":
            ends: dict[str, tuple[str, str]] = {}
            for layer, device in zip(stages.layers, split.tolist(), strict=True):
                ends[cluster.names[device]] = ends.get(cluster.names[device], (layer,))[0], layer
            return cls(priced, stages.placement(split), policy, ends)

        fastest = stages.by_time() if for_speed else None
        if fastest is not None and (run := under(fastest)).excess_bytes <= 0:
            return run
        return under(stages.by_memory())

    @cached_property
    def timeline(self) -> Timeline:
        program = self.priced.program
        return simulate(program, self.placement[program.nodes], policy_named(self.policy))

    @cached_property
    def excess_bytes(self) -> int:
        """Of the fullest device; it fits if this is not above zero."""
        devices, timeline = self.priced.program.cluster.devices, self.timeline
        sizes = zip(devices, timeline.peak_bytes.tolist(), timeline.persistent_bytes.tolist(), strict=True)
        excess = [
            peak
            + device.reserved
            - device.memory
            + max(self.priced.model.overheads(device, stored, peak - stored).values(), default=0)
            for device, peak, stored in sizes
            if peak and device.memory is not None
        ]
        return max(excess, default=-(2**62))


def _peak_without(timeline: Timeline, buffers: list[int]) -> int:
    """The sum over the devices of the inputs and the most that is live at once, these buffers aside."""
    memory, total = timeline.memory, 0
    sizes = memory.bytes.copy()
    sizes[buffers] = 0
    for device, input_bytes in enumerate(timeline.input_bytes.tolist()):
        here, changes = memory.place == device, np.zeros(2 * timeline.steps + 1, np.int64)
        np.add.at(changes, memory.born[here], sizes[here])
        np.subtract.at(changes, memory.dead[here], sizes[here])
        total += input_bytes + int(changes.cumsum().max())
    return total


class _UntracedError(InputError):
    """Another size would need a new trace, which an answer on the side is not worth."""


class _Answerer:
    def __init__(self, workload: Workload, run: _Run, costs: str | PathLike[str] | CostModel) -> None:
        self._model, self._bindings = cast(HfModel, workload.model), workload.bindings
        self._setting = self._model.setting(workload.bindings)
        self._run, self._placed = run, _is_placed(workload)
        self._cluster, self._costs = run.priced.program.cluster, costs

    @cached_property
    def _cost_model(self) -> CostModel:
        """Not the prediction's own: a cost model keeps what it learnt of the last workload that it priced."""
        return copy(cost_model(self._costs, self._run.priced.workload, self._cluster))

    @collector_paused()
    def __call__(self) -> LanguageAnswer:
        answer = self.at_this_size()
        length = "context" if answer.mode == "decode" else "seq"
        answer = replace(answer, largest_batch=self._largest("batch", None, answer.memory))
        if length not in answer.dims:
            return answer
        return replace(answer, largest_context=self._largest(length, answer.context_limit, answer.memory))

    def at_this_size(self) -> LanguageAnswer:
        mode, engine, dtype, _, dims = self._setting
        first, decoding = self._first_and_next()
        seconds = max(self._run.timeline.makespan_ns, 1) / 1e9
        tokens = dims["batch"] * dims["seq"] / seconds if "seq" in dims else None
        prompt_tokens = None
        if first and mode == "prefill":
            prompt = dims.get("source" if self._model.facts.has_encoder else "seq")
            prompt_tokens = dims["batch"] * prompt / seconds if prompt else None
            tokens = dims["batch"] * 1e9 / max(decoding.timeline.makespan_ns, 1) if decoding else None
        limit = self._model.facts.context_limit
        limit = limit and max(limit - dims.get("seq" if mode == "decode" else "context", 0), 0)
        return LanguageAnswer(
            mode=mode,
            engine=engine,
            dtype=dtype,
            dims=dict(dims),
            has_encoder=self._model.facts.has_encoder,
            time_to_first_token_ns=first.timeline.makespan_ns if first else None,
            prompt_fits=first.excess_bytes <= 0 if first else None,
            tokens_per_second=tokens,
            prompt_tokens_per_second=prompt_tokens,
            samples_per_second=dims["batch"] / seconds,
            memory=self._memory(),
            largest_batch=None,
            largest_context=None,
            context_limit=limit,
            stages=self._run.stages,
        )

    def _at(self, bindings: Bindings, *, for_speed: bool) -> _Run:
        if self._placed or not self._model.is_traced(bindings):
            raise _UntracedError
        workload = self._model.bind(bindings)
        return _Run.of(workload, self._cluster, self._cost_model, self._run.policy, for_speed=for_speed)

    def _first_and_next(self) -> tuple[_Run | None, _Run | None]:
        """The pass that reads the prompt, and a step that generates a token after it."""
        mode, dims = self._setting.mode, dict(self._setting.dims)
        if mode == "train" or not self._model.facts.generates:
            return None, None
        if mode == "decode":
            # An encoder-decoder's prompt is its source, and its first token follows a start token.
            prompt = 1 if self._model.facts.has_encoder else dims["context"]
            other = replace(self._bindings, mode="prefill", dims=dims | {"seq": prompt, "context": 0})
        else:
            context = dims["seq"] + dims.get("context", 0)
            other = replace(self._bindings, mode="decode", dims=dims | {"seq": 1, "context": context})
        run = None
        with suppress(InputError):
            run = self._at(other, for_speed=True)
        return (run, self._run) if mode == "decode" else (self._run, run)

    def _memory(self) -> MemorySplit:
        cache, gradients, optimizer = self._model.holdings(self._bindings)
        graph, timeline = self._run.priced.cut.graph, self._run.timeline
        stored = {graph.names[node] for node in timeline.program.residents.node.tolist()}
        stored_cache = sum(size for name, size in cache.items() if name in stored)
        owned = self._buffers_of([name for name in (*cache, *gradients) if name not in stored])
        return MemorySplit(
            weight_bytes=sum(timeline.persistent_bytes.tolist()) - stored_cache - sum(optimizer.values()),
            cache_bytes=sum(cache.values()),
            activation_bytes=_peak_without(timeline, owned),
            gradient_bytes=sum(gradients.values()),
            optimizer_bytes=sum(optimizer.values()),
        )

    def _buffers_of(self, tensors: list[str]) -> list[int]:
        """The buffers that hold these tensors, or that they are views of."""
        timeline = self._run.timeline
        program, home = timeline.program, timeline.memory.home
        number = {node: index for index, node in enumerate(program.nodes.tolist())}
        ports = (program.graph.port(tensor) for tensor in tensors)
        return [
            home[program.wiring.output_start[number[node]] + port] for node, port in ports if node in number
        ]

    def _largest(self, dim: str, limit: int | None, memory: MemorySplit) -> int | None:
        """Each size that is tried is predicted in full."""
        rooms = [device.memory and device.memory - device.reserved for device in self._cluster.devices]
        if None in rooms:
            return None
        dims = dict(self._setting.dims)

        def excess(size: int) -> int:
            return self._at(replace(self._bindings, dims=dims | {dim: size}), for_speed=False).excess_bytes

        stored = memory.weight_bytes + memory.optimizer_bytes
        known = {0: (stored - sum(filter(None, rooms))) // len(rooms), dims[dim]: self._run.excess_bytes}
        with suppress(InputError):
            largest = largest_fitting(excess, known, _MOST_SIZE if limit is None else limit)
            return largest if largest < _MOST_SIZE else None
        return None
