"""A prediction for a transformers model, in the terms of those who serve and train them."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class MemorySplit:
    """Memory by kind, summed over all devices. The parts peak at different times, so may exceed the peak."""

    weight_bytes: int
    cache_bytes: int
    """The size of the KV cache after the step."""
    activation_bytes: int
    """The peak of all other live tensors, summed over the devices."""
    gradient_bytes: int
    optimizer_bytes: int


@dataclass(frozen=True)
class LanguageAnswer:
    """The figures of an `hf:` model, in tokens and batches."""

    mode: str
    engine: str
    dtype: str
    dims: dict[str, int]
    """The sizes that were predicted, such as `batch`, `seq` and `context`."""
    has_encoder: bool
    """Whether the prompt goes to an encoder, and not into the context."""
    time_to_first_token_ns: int | None
    """The prefill time of the whole batch. In decode mode, the prompts are as long as the context."""
    prompt_fits: bool | None
    """Whether the prefill of the whole batch fits in memory in one pass."""
    tokens_per_second: float | None
    """The output tokens per second of the whole batch. For training or an encoder, the input tokens."""
    prompt_tokens_per_second: float | None
    """The prompt tokens per second of the whole batch, for a generating model in prefill mode."""
    samples_per_second: float
    """The batch size divided by the latency."""
    memory: MemorySplit
    largest_batch: int | None
    """The largest batch that fits at this length. It is 0 if none fits, and None if memory has no limit or
    the search would need new traces.
    """
    largest_context: int | None
    """The longest `context` in decode mode, or else `seq`, that fits at this batch. `context_limit` caps it.
    """
    context_limit: int | None
    """The longest sequence that the model supports, including any RoPE scaling."""
    stages: dict[str, tuple[str, str]]
    """The first and the last layer on each device, if the layers are split."""


class Answers(Protocol):
    def in_full(self) -> LanguageAnswer: ...

    def at_this_size(self) -> LanguageAnswer:
        """Without the searches for the largest batch and context."""
