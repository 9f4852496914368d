"""What tracing leaves: outlines with open dimensions, and the sizes at which they hold."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forerun.formats.sizes import evaluate
from forerun.formats.torch.outline import Call, Meta, Outline
from forerun.formats.torch.rules import writes_in_place
from forerun.formats.torch.template import Template


class Region(NamedTuple):
    """The calls from `start` up to `end` that one function of transformers made."""

    kind: str
    start: int
    end: int
    inputs: Sequence[tuple[str, Meta]] = ()
    outputs: Sequence[tuple[str, Meta]] = ()
    attributes: Mapping[str, int] = {}


class Trace(NamedTuple):
    outline: Outline
    cache: Mapping[str, Meta]
    """After the step, by the tensor that holds each part."""
    gradients: Mapping[str, Meta]
    head: Sequence[str]
    """The layer that gives the logits, whose weight is not quantised."""
    warnings: Sequence[str]


class Wired(NamedTuple):
    """A trace that is ready to be bound. The mappings are by the name of a tensor."""

    template: Template
    cache: Mapping[str, Meta]
    gradients: Mapping[str, Meta]
    optimizer: Mapping[str, Meta]
    warnings: Sequence[str]


def holds(guards: Sequence[str], symbols: Mapping[str, int]) -> bool:
    """torch reasons as if sizes were at least 2. A size of 1 makes the same calls, or saves a few copies."""
    raised = {name: max(size, 2) for name, size in symbols.items()}
    return all(evaluate(guard, symbols if guard.startswith("Eq(") else raised) for guard in guards)


def needed_calls(calls: Sequence[Call], results: Sequence[str]) -> list[Call]:
    """Those that lead to a result or write to memory."""
    wanted, kept = set(results), []
    for call in reversed(calls):
        if not call.outputs or not wanted.isdisjoint(call.outputs) or writes_in_place(call.signature):
            wanted.update(call.inputs)
            kept.append(call)
    return kept[::-1]
