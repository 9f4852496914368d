"""The lines of a summary that speak of tokens, caches and batches."""

from collections.abc import Iterator

from forerun.estimate.language_answer import LanguageAnswer
from forerun.units import format_bytes, format_time

_ENGINES = {"eager": "as eager PyTorch runs it", "serving": "as a serving engine runs it"}


def speed_lines(answer: LanguageAnswer) -> Iterator[tuple[str, str]]:
    dims = ", ".join(f"{name} {size:,}" for name, size in answer.dims.items())
    yield "run", f"{answer.mode} in {answer.dtype}, {dims}, {_ENGINES[answer.engine]}"
    if answer.time_to_first_token_ns is not None:
        prompt = " after a prompt as long as the context" * (
            answer.mode == "decode" and not answer.has_encoder
        )
        doubt = "" if answer.prompt_fits or not prompt else ", which does not fit in one pass"
        yield "first token", format_time(answer.time_to_first_token_ns) + prompt + doubt
    if answer.prompt_tokens_per_second is not None:
        yield "prompt", f"{_rate(answer.prompt_tokens_per_second)} tokens read a second"
    if answer.tokens_per_second is None:
        yield "speed", f"{_rate(answer.samples_per_second)} samples a second"
    elif answer.time_to_first_token_ns is None and answer.mode != "decode":
        yield "speed", f"{_rate(answer.tokens_per_second)} tokens a second"
    else:
        batch = answer.dims["batch"]
        each = f", {_rate(answer.tokens_per_second / batch)} for each sequence" if batch > 1 else ""
        label = "after it" if answer.prompt_tokens_per_second is not None else "speed"
        yield label, f"{_rate(answer.tokens_per_second)} tokens generated a second{each}"


def memory_lines(answer: LanguageAnswer, peak_bytes: int, devices: int) -> Iterator[tuple[str, str]]:
    """`peak_bytes` is the sum over the devices."""
    memory = answer.memory
    parts = {
        "weights": memory.weight_bytes,
        "cache": memory.cache_bytes,
        "activations": memory.activation_bytes,
        "gradients": memory.gradient_bytes,
        "optimizer state": memory.optimizer_bytes,
    }
    split = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
    apart = " (each at its own peak, not all at once)" * (sum(parts.values()) > 1.01 * peak_bytes)
    yield "", ("over all devices: " if devices > 1 else "") + split + apart


def room_lines(answer: LanguageAnswer) -> Iterator[tuple[str, str]]:
    length = "context" if answer.mode == "decode" else "seq"
    room = []
    if answer.largest_batch is not None:
        at = f" at this {length}" if length in answer.dims else ""
        room.append((f"batch {answer.largest_batch:,}" if answer.largest_batch else "no batch") + at)
    if answer.largest_context:
        limit = " (the model's limit)" if answer.largest_context == answer.context_limit else ""
        room.append(f"{length} {answer.largest_context:,}{limit} at this batch")
    elif answer.largest_context == 0:
        room.append(f"no {length} at this batch")
    if room:
        yield "room for", "; ".join(room)


def _rate(per_second: float) -> str:
    return f"{per_second:,.0f}" if per_second >= 100 else f"{per_second:.3g}"
