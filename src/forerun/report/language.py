"""What a summary says of tokens, caches and batches."""

from collections.abc import Iterator
from typing import NamedTuple

from forerun.results.language import LanguageAnswer
from forerun.results.prediction import Prediction
from forerun.units import format_bytes, format_time

_ENGINES = {
    "eager": "eager PyTorch",
    "compiled": "torch.compile",
    "onnxruntime": "ONNX Runtime",
    "tensorrt": "TensorRT",
    "tensorflow": "TensorFlow",
    "serving": "a serving engine",
    "vllm": "vLLM",
    "fsdp": "PyTorch FSDP",
    "megatron": "Megatron",
    "nemo": "NeMo",
    "sglang": "SGLang",
    "tensorrt-llm": "TensorRT-LLM",
}
_LENGTHS = {"context": "context length", "seq": "sequence length"}


class Figure(NamedTuple):
    label: str
    amount: str
    rest: str

    @property
    def phrase(self) -> str:
        return f"{self.amount} {self.rest}".strip()


def as_run_by(engine: str) -> str:
    name, _, version = engine.partition("@")
    if name not in _ENGINES:
        return "with each op as one kernel"
    return f"as {_ENGINES[name]} {version}".strip() + " runs it"


def setting(prediction: Prediction) -> str:
    """How the model is taken to run. Empty for a graph that was built, or whose times are given."""
    parts = []
    if answer := prediction.language_model:
        sizes = {name: n for name, n in answer.dims.items() if (answer.mode, name, n) != ("decode", "seq", 1)}
        parts += [f"{answer.mode} in {answer.dtype}", *(f"{name} {n:,}" for name, n in sizes.items())]
    if engine := answer.engine if answer else prediction.engine:
        parts.append(as_run_by(engine))
    if prediction.tf32:
        parts.append("with TF32")
    return ", ".join(parts)


def speeds(answer: LanguageAnswer) -> Iterator[Figure]:
    if answer.time_to_first_token_ns is not None:
        prompt = ""
        if answer.mode == "decode" and not answer.has_encoder:
            doubt = "" if answer.prompt_fits else ", which does not fit in one pass"
            batch, context = answer.dims["batch"], answer.dims.get("context", 0)
            prompts = f"a batch of {batch:,} prompts" if batch > 1 else "a prompt"
            prompt = f"for {prompts} of {context:,} tokens{doubt}"
        yield Figure("first token", format_time(answer.time_to_first_token_ns), prompt)
    if answer.prompt_tokens_per_second is not None:
        yield Figure("prefill", per_second(answer.prompt_tokens_per_second), "prompt tokens/s")
    if answer.tokens_per_second is None:
        yield Figure("throughput", per_second(answer.samples_per_second), "samples/s")
    elif answer.time_to_first_token_ns is None and answer.mode != "decode":
        sequences = f"{per_second(answer.samples_per_second)} sequences/s"
        yield Figure("throughput", per_second(answer.tokens_per_second), f"tokens/s, {sequences}")
    else:
        batch = answer.dims["batch"]
        each = f" ({per_second(answer.tokens_per_second / batch)} per sequence)" if batch > 1 else ""
        yield Figure("decode", per_second(answer.tokens_per_second), f"output tokens/s{each}")


def memory_split(answer: LanguageAnswer, peak_bytes: int, devices: int) -> str:
    """`peak_bytes` is the sum over the devices."""
    memory = answer.memory
    parts = {
        "weights": memory.weight_bytes,
        "KV cache": memory.cache_bytes,
        "activations": memory.activation_bytes,
        "gradients": memory.gradient_bytes,
        "optimizer state": memory.optimizer_bytes,
    }
    split = ", ".join(f"{name} {format_bytes(size)}" for name, size in parts.items() if size)
    apart = " (they peak at different times)" if sum(parts.values()) > 1.01 * peak_bytes else ""
    return (f"across {devices:,} devices: " if devices > 1 else "") + split + apart


def room(answer: LanguageAnswer) -> Iterator[Figure]:
    length = _length(answer)
    if answer.largest_batch is not None:
        rest = f"at this {_LENGTHS[length]}" if length in answer.dims else ""
        yield Figure("fits up to", _most("batch", answer.largest_batch), rest)
    if answer.largest_context is not None:
        limit = " (the model's limit)" if 0 < answer.largest_context == answer.context_limit else ""
        yield Figure("fits up to", _most(length, answer.largest_context), f"at this batch size{limit}")


def sizes_that_fit(answer: LanguageAnswer) -> Iterator[str]:
    length = _length(answer)
    if answer.largest_batch:
        rest = f" at this {_LENGTHS[length]}" if length in answer.dims else ""
        yield f"--dim batch={answer.largest_batch}, the largest batch that fits{rest}"
    if answer.largest_context:
        yield f"--dim {length}={answer.largest_context}, the longest that fits at this batch size"


def _length(answer: LanguageAnswer) -> str:
    return "context" if answer.mode == "decode" else "seq"


def _most(dimension: str, size: int) -> str:
    return f"{dimension} {size:,}" if size else f"no {dimension}"


def per_second(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
