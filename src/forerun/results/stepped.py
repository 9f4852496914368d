"""A prediction whose timeline has tasks, and which leaves what it says of ops to one of its micro-batches."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from forerun.results import what_if
from forerun.results.outcome import Outcome
from forerun.results.prediction import Prediction
from forerun.results.stages import Chunk, Stages
from forerun.results.training import time_of

# Collectives that nothing hides may take this much longer than predicted, on top of the usual range.
_NETWORK_DOUBT = 0.5


def _of_micro_batch(name: str) -> Any:
    return property(lambda self: getattr(self.micro_batch, name))


@dataclass(frozen=True, eq=False, repr=False)
class SteppedPrediction(Prediction):
    micro_batch: Prediction = field(kw_only=True)
    """One micro-batch through all layers on one rank, op by op."""
    _chunks: Sequence[Chunk] = field(kw_only=True)

    @classmethod
    def of(cls, micro_batch: Prediction, step: Outcome, chunks: Sequence[Chunk]) -> "SteppedPrediction":
        own = {each.name: getattr(micro_batch, each.name) for each in fields(Prediction)}
        own |= {"latency_ns": step.timeline.makespan_ns, "_outcome": step}
        return cls(**own, micro_batch=micro_batch, _chunks=chunks)

    tf32 = _of_micro_batch("tf32")
    input_shapes = _of_micro_batch("input_shapes")
    inaccurate = _of_micro_batch("inaccurate")
    ops_with_unknown_shapes = _of_micro_batch("ops_with_unknown_shapes")
    unknown_ops = _of_micro_batch("unknown_ops")
    share_by_basis = _of_micro_batch("share_by_basis")
    share_by_bound = _of_micro_batch("share_by_bound")
    op_types = _of_micro_batch("op_types")
    layers = _of_micro_batch("layers")

    @property
    def interval_ns(self) -> int:
        """A step ends before the next begins."""
        return self.latency_ns

    @cached_property
    def what_would_help(self) -> list[what_if.WhatIf]:
        """None are tried, since tasks have their times given. `recommend` tries other layouts."""
        return []

    @cached_property
    def latency_range_ns(self) -> tuple[int, int] | None:
        if not (own := self.micro_batch.latency_range_ns):
            return None
        low, high = (end / (self.micro_batch.latency_ns or 1) * self.latency_ns for end in own)
        return round(low), round(high + _NETWORK_DOUBT * time_of(self._outcome).communication_ns)


def stages_of(prediction: SteppedPrediction) -> Stages:
    return Stages(prediction._outcome, prediction._chunks)


def op_by_op(prediction: Prediction) -> Prediction:
    """The prediction whose nodes are this one's ops."""
    return prediction.micro_batch if isinstance(prediction, SteppedPrediction) else prediction
