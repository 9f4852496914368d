"""A prediction for a transformers model, in the terms of those who serve and train them."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class MemorySplit:
    """Over all devices. Each part is at its own largest, so they can add up to more than the peak."""

    weight_bytes: int
    cache_bytes: int
    """After the step."""
    activation_bytes: int
    """The most of all else that is live at once, on each device."""
    gradient_bytes: int
    optimizer_bytes: int


@dataclass(frozen=True)
class LanguageAnswer:
    """The figures of an `hf:` model, in tokens and batches."""

    mode: str
    engine: str
    dtype: str
    dims: dict[str, int]
    has_encoder: bool
    """Whether the prompt goes to an encoder, and not into the context."""
    time_to_first_token_ns: int | None
    """For the whole batch. In decode mode, that of a prompt as long as the context."""
    prompt_fits: bool | None
    """Whether the pass that gives the first token fits."""
    tokens_per_second: float | None
    """Of the whole batch: generated, if the model generates and is not training, or else taken in."""
    prompt_tokens_per_second: float | None
    """Of the whole batch, in prefill mode, if the model generates."""
    samples_per_second: float
    """The batch over the latency."""
    memory: MemorySplit
    largest_batch: int | None
    """The largest batch that fits at this length. It is 0 if none fits, and None if memory has no limit or
    the search would need new traces.
    """
    largest_context: int | None
    """The longest `context` in decode mode, or else `seq`, that fits at this batch. `context_limit` caps it.
    """
    context_limit: int | None
    """The most that the model's own positions allow, with any rope scaling."""
    stages: dict[str, tuple[str, str]]
    """On several devices: the first and the last layer of each."""


class Answers(Protocol):
    def in_full(self) -> LanguageAnswer: ...

    def at_this_size(self) -> LanguageAnswer:
        """Without the searches for the largest batch and context."""
