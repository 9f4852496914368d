"""The answer for an `hf:` model in tokens and batches, which takes further passes at other sizes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import cast

from forerun.collector import collector_paused
from forerun.errors import InputError
from forerun.formats.hf import HfModel
from forerun.graph.graph import ROLES
from forerun.graph.workload import Bindings, Workload
from forerun.notes import StandingNote
from forerun.passes.driver import bind, is_as_written
from forerun.results.language import LanguageAnswer, MemorySplit
from forerun.results.outcome import Outcome
from forerun.results.prediction import Prediction, outcome_of

_MOST_GUESSES = 8


def largest_fitting(excess: Callable[[int], int], known: Mapping[int, int], most: int) -> int:
    """From 0 to `most`. It was seen to fit, and the next size was seen not to, unless that is over `most`.

    `excess` gives the bytes by which a size is too large, and `known` has it for at least two sizes.
    The entry for size 0 may be an estimate.
    """
    trials = sorted(known.items())
    while True:
        fits = max((size for size, over in trials if over <= 0 and size <= most), default=0)
        fails = min((size for size, over in trials if over > 0 and size > fits), default=most + 1)
        if min(fails, most + 1) - fits <= 1:
            return fits
        (first, first_over), (second, second_over) = trials[-2:]
        slope = (second_over - first_over) / (second - first)
        if len(trials) - len(known) >= _MOST_GUESSES and fails <= most:
            guess = (fits + fails) // 2
        else:
            guess = int(second - second_over / slope) if slope > 0 else most if second_over <= 0 else 1
        guess = min(max(guess, fits + 1), fails - 1, most)
        trials.append((guess, excess(guess)))


_MOST_SIZE = 2**24
_PIPELINE = (
    "the layers are split into a pipeline, so the devices add memory, but add speed only with several "
    "batches in flight"
)

Simulate = Callable[[Workload, bool], Outcome]
"""Simulates the model at another size, with its layers split for speed or else for memory."""


def with_language_answer(
    prediction: Prediction, workload: Workload, run: Simulate | None, *, is_split: bool
) -> Prediction:
    """`is_split` says whether the layers were spread over the devices, and not placed by the user.

    Without `run`, the answer is of this size alone.
    """
    outcome = outcome_of(prediction)
    stages = _stages(outcome) if is_split or (run and (workload.bindings.pp or 1) > 1) else {}
    if len(stages) > 1 and is_split:
        starts = StandingNote("; ".join(f"{name} starts at {first}" for name, (first, _) in stages.items()))
        prediction = replace(prediction, notes=[_PIPELINE, starts, *prediction.notes])
    if workload.bindings.feeds or workload.bindings.fetches:
        return prediction
    return replace(prediction, _answers=_Answers(workload, outcome, stages, run))


def _stages(outcome: Outcome) -> dict[str, tuple[str, str]]:
    """The first and the last layer of each device."""
    program, groups = outcome.timeline.program, outcome.graph.groups
    assert groups
    placed = zip(program.nodes.tolist(), outcome.timeline.run.placement.tolist(), strict=True)
    ends: dict[str, tuple[str, str]] = {}
    for layer, index in {groups[node]: index for node, index in placed}.items():
        device = program.cluster.devices[index].name
        ends[device] = ends.get(device, (layer,))[0], layer
    return ends


class _Answers:
    def __init__(
        self, workload: Workload, outcome: Outcome, stages: dict[str, tuple[str, str]], run: Simulate | None
    ) -> None:
        self._model, self._workload = cast(HfModel, workload.model), workload
        self._bindings, self._setting = workload.bindings, self._model.setting(workload.bindings)
        self._outcome, self._stages, self._run = outcome, stages, run

    @collector_paused()
    def in_full(self) -> LanguageAnswer:
        answer = self.at_this_size()
        length = "context" if answer.mode == "decode" else "seq"
        answer = replace(answer, largest_batch=self._largest("batch", None, answer.memory))
        if length not in answer.dims:
            return answer
        return replace(answer, largest_context=self._largest(length, answer.context_limit, answer.memory))

    def at_this_size(self) -> LanguageAnswer:
        mode, engine, dtype, _, dims = self._setting
        first, decoding = self._first_and_next()
        seconds = max(self._outcome.timeline.makespan_ns, 1) / 1e9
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
            prompt_fits=max(first.excess_bytes) <= 0 if first else None,
            tokens_per_second=tokens,
            prompt_tokens_per_second=prompt_tokens,
            samples_per_second=dims["batch"] / seconds,
            memory=self._memory(),
            largest_batch=None,
            largest_context=None,
            context_limit=limit,
            stages=self._stages,
        )

    def _at(self, bindings: Bindings, *, for_speed: bool) -> Outcome:
        if not self._run or not self._has_other_sizes or not self._model.is_traced(bindings):
            raise InputError("this size would need a new trace, which is skipped for a secondary figure")
        return self._run(bind(self._model, bindings), for_speed)

    @cached_property
    def _has_other_sizes(self) -> bool:
        """A placement or a rewriting of the user's is of this size alone."""
        return not self._workload.graph.is_placed and is_as_written(self._workload)

    def _first_and_next(self) -> tuple[Outcome | None, Outcome | None]:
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
        return (run, self._outcome) if mode == "decode" else (self._outcome, run)

    def _memory(self) -> MemorySplit:
        timeline = self._outcome.timeline
        state_bytes = sum(timeline.bytes_of(role, persistent=True) for role in ROLES)
        gradient_bytes = timeline.bytes_of("gradient")
        if not self._run:  # tasks make their gradients anew for each micro-batch
            made = timeline.peaks_by(
                timeline.memory.place, len(timeline.input_bytes), timeline.buffers_of("gradient")
            )
            gradient_bytes = timeline.bytes_of("gradient", persistent=True) + sum(made.tolist())
        sizes = (
            sum(timeline.persistent_bytes.tolist()) - state_bytes,
            timeline.bytes_of("cache"),
            sum(timeline.activation_bytes.tolist()),
            gradient_bytes,
            timeline.bytes_of("optimizer"),
        )
        return MemorySplit(*(size * self._outcome.copies for size in sizes))

    def _largest(self, dim: str, limit: int | None, memory: MemorySplit) -> int | None:
        """Each size that is tried is predicted in full."""
        devices = self._outcome.timeline.program.cluster.devices
        rooms = [device.memory and device.memory - device.reserved for device in devices]
        if None in rooms or not self._run:
            return None
        dims = dict(self._setting.dims)

        def excess(size: int) -> int:
            sized = replace(self._bindings, dims=dims | {dim: size})
            return max(self._at(sized, for_speed=False).excess_bytes)

        stored = (memory.weight_bytes + memory.optimizer_bytes) // self._outcome.copies
        known = {
            0: (stored - sum(filter(None, rooms))) // len(rooms),
            dims[dim]: max(self._outcome.excess_bytes),
        }
        with suppress(InputError):
            largest = largest_fitting(excess, known, _MOST_SIZE if limit is None else limit)
            return largest if largest < _MOST_SIZE else None
        return None
