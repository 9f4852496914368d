"""The flags of a training step."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from forerun.cli.options import parallel
from forerun.cli.parameters import Option
from forerun.errors import InputError

_MULTIPLES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
_NUMBER = r"(\d+\.?\d*(?:e\+?\d{1,2})?|\.\d+)"


def _choice(metavar: str, text: str, *flags: str) -> Option:
    return Option(*flags, metavar=metavar, help=text)


def _count(text: str, *flags: str) -> Option:
    return Option(*flags, least=1, metavar="N", help=text)


@dataclass(frozen=True)
class Training:
    """Each is an argument of the same name in Python."""

    lora: Annotated[
        str | None,
        _choice(
            "RANK|FOLDER",
            "Train LoRA adapters of this rank, or those of a PEFT folder. With --dtype int4, this is QLoRA.",
        ),
    ] = None
    lora_targets: Annotated[
        list[str] | None,
        _choice(
            "NAME,NAME",
            "The linear layers that get adapters, such as q_proj,v_proj. Default: all but the head.",
        ),
    ] = None
    lora_dropout: Annotated[
        float | None, _choice("P", "The dropout on each adapter's input. Default: none.")
    ] = None
    freeze: Annotated[
        list[str] | None,
        _choice("NAME,NAME", "Do not train these modules, such as embed_tokens or layers.0-15."),
    ] = None
    trainable: Annotated[
        list[str] | None, _choice("NAME,NAME", "Train only these modules, besides any adapters.")
    ] = None
    master_weights: Annotated[
        bool | None,
        Option(
            "--master-weights/--no-master-weights",
            help="Keep float32 master weights and optimizer state. The default for fsdp and megatron.",
        ),
    ] = None
    gradient_dtype: Annotated[
        str | None,
        _choice("TYPE", "The type in which gradients are accumulated and reduced. Default: the engine's."),
    ] = None
    loss: Annotated[
        str | None,
        _choice(
            "KIND",
            "plain, which is never compiled; fused, which makes no float32 copy of the logits; or chunked, "
            "which never holds them all.",
        ),
    ] = None
    fused_norms: Annotated[
        bool, Option(help="Run each normalisation as one kernel, as Liger or Apex do.")
    ] = False
    attention: Annotated[
        str | None, _choice("KIND", "In training: flash (the default), or unfused, which stores its scores.")
    ] = None
    recompute: Annotated[
        str | None,
        _choice(
            "POLICY",
            "Activation checkpointing: none, selective, full, a list with one for each layer, "
            "or auto for the fastest that fits.",
        ),
    ] = None
    recompute_layers: Annotated[int | None, _count("Recompute only this many layers, spread evenly.")] = None
    micro_batch: Annotated[
        int | None,
        _count(
            "The batch of one pass on one device; gradients are accumulated up to --dim batch.",
            "--micro-batch",
            "--micro-batch-size",
        ),
    ] = None
    zero: Annotated[
        int | None,
        _choice(
            "0..3",
            "Shard the optimizer state (1), the gradients too (2) and the weights too (3, as FSDP does).",
        ),
    ] = None
    shard_size: Annotated[
        int | None, _count("Shard among this many devices, and replicate beyond them (HSDP).")
    ] = None
    cp: Annotated[
        int | None, parallel("cp", "context", "In training, split each sequence among this many devices.")
    ] = None
    sequence_parallel: Annotated[
        bool | None,
        Option(
            "--sequence-parallel/--no-sequence-parallel",
            help="With --tp in training, whether norms and residuals are split by tokens. "
            "They are by default.",
        ),
    ] = None
    overlap: Annotated[
        str | None,
        _choice("KINDS", "Which communication runs beside computation: dp (the default), dp,tp or none."),
    ] = None
    schedule: Annotated[
        str | None, _choice("NAME", "The pipeline's schedule: 1f1b (the default), gpipe or interleaved.")
    ] = None
    virtual_stages: Annotated[
        int | None,
        _count(
            "The chunks of layers on each stage of an interleaved pipeline. "
            "Default: the fewest that divide its layers."
        ),
    ] = None

    def options(self) -> dict[str, Any]:
        from forerun.estimate.options import options_stated

        return options_stated(vars(self))


def _tokens(text: str) -> float:
    plain = re.sub(r"[\s_]|,(?=\d{3}\b)", "", text.lower())
    if not (found := re.fullmatch(f"{_NUMBER}([kmbgt]?)", plain)):
        raise InputError(f'cannot read "{text}"; write it like 300B, 15T or 2e12')
    return float(found[1]) * _MULTIPLES[found[2]]


def price_of(text: str) -> float:
    """`recommend` takes NAME=PRICE, and so does this."""
    if not (found := re.fullmatch(rf"(?:.+=)?\s*[$€£]?\s*{_NUMBER}\s*", text)):
        raise InputError(f'cannot read "{text}"; write it like 2.50')
    return float(found[1])


Tokens = Annotated[
    float | None,
    Option(
        parser=_tokens, metavar="N", help="Say how long training on this many tokens takes, such as 300B."
    ),
]
Price = Annotated[
    float | None,
    Option(
        parser=price_of,
        metavar="PRICE",
        help="What one device costs for an hour, to give the cost of training.",
    ),
]
