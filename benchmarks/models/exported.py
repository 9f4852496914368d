"""Real architectures at their real widths, with few layers and seeded random weights, exported from torch."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import transformers as hf

from .folder import Size

Axes = Sequence[int | str]


class Architecture(NamedTuple):
    model: torch.nn.Module
    call: Callable[..., Sequence[torch.Tensor]]
    """From the model and the inputs, in order, to the outputs."""
    inputs: Mapping[str, Axes]
    """A named axis is dynamic."""
    outputs: Sequence[str]
    sizes: Sequence[Mapping[str, int]]


class _Positional(torch.nn.Module):
    """Exporters want plain tensors in and out."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.model, self.call = architecture.model, architecture.call

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self.call(self.model, *inputs))


_TOKENS = ("batch", "seq")
_TEXTS = [{"batch": 1, "seq": 32}, {"batch": 2, "seq": 128}]


def _bert(layers: int = 2) -> Architecture:
    return Architecture(
        hf.BertModel(hf.BertConfig(num_hidden_layers=layers)),
        lambda model, ids, mask, types: model(ids, attention_mask=mask, token_type_ids=types).to_tuple(),
        {"input_ids": _TOKENS, "attention_mask": _TOKENS, "token_type_ids": _TOKENS},
        ["last_hidden_state", "pooler_output"],
        _TEXTS,
    )


def _gpt2() -> Architecture:
    config = hf.GPT2Config(n_layer=2, vocab_size=8192, bos_token_id=0, eos_token_id=0, use_cache=False)
    return Architecture(
        hf.GPT2LMHeadModel(config),
        lambda model, ids, mask: [model(ids, attention_mask=mask).logits],
        {"input_ids": _TOKENS, "attention_mask": _TOKENS},
        ["logits"],
        _TEXTS,
    )


def _llama() -> Architecture:
    layers, kv_heads, head_size = 4, 4, 64
    config = hf.LlamaConfig(
        vocab_size=8192,
        hidden_size=12 * head_size,
        intermediate_size=2048,
        num_hidden_layers=layers,
        num_attention_heads=12,
        num_key_value_heads=kv_heads,
    )

    def step(model, ids, mask, positions, *past):
        cache = hf.DynamicCache(config=config)
        for layer in range(layers):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return [logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]

    cached = [f"{kind}_{layer}" for layer in range(layers) for kind in ("key", "value")]
    return Architecture(
        hf.LlamaForCausalLM(config),
        step,
        {"input_ids": _TOKENS, "attention_mask": ("batch", "total"), "position_ids": _TOKENS}
        | {f"past_{name}": ("batch", kv_heads, "past", head_size) for name in cached},
        ["logits", *(f"present_{name}" for name in cached)],
        [{"batch": 1, "seq": 1, "past": 255, "total": 256}, {"batch": 2, "seq": 48, "past": 16, "total": 64}],
    )


def _classifier(model: torch.nn.Module) -> Architecture:
    return Architecture(
        model,
        lambda model, pixels: [model(pixels).logits],
        {"pixel_values": ("batch", 3, 224, 224)},
        ["logits"],
        [{"batch": 1}, {"batch": 3}],
    )


def _vit() -> Architecture:
    small = {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}
    return _classifier(
        hf.ViTForImageClassification(hf.ViTConfig(num_hidden_layers=4, num_labels=1000, **small))
    )


def _swin() -> Architecture:
    # The dynamo exporter cannot decompose this model's fused attention.
    config = hf.SwinConfig(depths=[2, 2, 2, 1], num_labels=1000, attn_implementation="eager")
    return _classifier(hf.SwinForImageClassification(config))


def _convnext() -> Architecture:
    config = hf.ConvNextConfig(depths=[1, 1, 3, 1], num_labels=1000)
    return _classifier(hf.ConvNextForImageClassification(config))._replace(
        inputs={"pixel_values": ("batch", 3, "height", "width")},
        sizes=[{"batch": 1, "height": 160, "width": 160}, {"batch": 2, "height": 224, "width": 256}],
    )


def _whisper() -> Architecture:
    """The widths of whisper-tiny, on ten seconds of sound."""
    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = hf.WhisperConfig(
        vocab_size=8192,
        encoder_layers=2,
        decoder_layers=2,
        max_source_positions=500,
        use_cache=False,
        **tokens,
    )
    return Architecture(
        hf.WhisperForConditionalGeneration(config),
        lambda model, sound, ids, mask: [
            model(sound, decoder_input_ids=ids, decoder_attention_mask=mask).logits
        ],
        {
            "input_features": ("batch", 80, 1000),
            "decoder_input_ids": _TOKENS,
            "decoder_attention_mask": _TOKENS,
        },
        ["logits"],
        [{"batch": 1, "seq": 8}, {"batch": 2, "seq": 48}],
    )


def _lstm() -> Architecture:
    """A two-layer bidirectional tagger."""
    parts = {
        "embedding": torch.nn.Embedding(8192, 256),
        "lstm": torch.nn.LSTM(256, 384, num_layers=2, bidirectional=True, batch_first=True),
        "head": torch.nn.Linear(768, 64),
    }
    return Architecture(
        torch.nn.ModuleDict(parts),
        lambda model, ids: [model.head(model.lstm(model.embedding(ids))[0])],
        {"input_ids": _TOKENS},
        ["logits"],
        [{"batch": 1, "seq": 48}, {"batch": 8, "seq": 64}],
    )


_ARCHITECTURES = {
    "bert": _bert,
    "bert-base": lambda: _bert(layers=12),
    "gpt2": _gpt2,
    "llama": _llama,
    "vit": _vit,
    "swin": _swin,
    "convnext": _convnext,
    "whisper": _whisper,
    "lstm": _lstm,
}


def export(name: str, dynamo: bool, path: Path) -> list[Size]:
    """Write one self-contained file, and return the sizes to run it at."""
    torch.manual_seed(0)
    architecture = _ARCHITECTURES[name]()
    _perturb(architecture.model)
    inputs = architecture.inputs
    shapes = [
        {name: [dims.get(axis, axis) for axis in axes] for name, axes in inputs.items()}
        for dims in architecture.sizes
    ]
    # The last size has no dimension of 1, which a trace would take for a constant.
    example = tuple(
        torch.ones(shape, dtype=torch.int64) if name.endswith(("_ids", "_mask")) else torch.randn(shape)
        for name, shape in shapes[-1].items()
    )
    dynamic = {
        name: {position: axis for position, axis in enumerate(axes) if isinstance(axis, str)}
        for name, axes in inputs.items()
    }
    options = {"dynamic_shapes": (tuple(dynamic.values()),)} if dynamo else {"dynamic_axes": dynamic}
    torch.onnx.export(
        _Positional(architecture).eval(),
        example,
        path,
        input_names=list(inputs),
        output_names=list(architecture.outputs),
        opset_version=20 if dynamo else 17,
        dynamo=dynamo,
        external_data=False,
        verbose=False,
        **options,
    )
    return [Size(shapes=by_input) for by_input in shapes]


def _perturb(model: torch.nn.Module) -> None:
    """Fresh biases and norm scales are all alike, so exporters would merge or drop them."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.002)
