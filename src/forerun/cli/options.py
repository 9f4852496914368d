"""Flags that several commands share, declared once so that they mean the same everywhere."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from forerun.cli.parameters import Argument, Option
from forerun.errors import InputError
from forerun.units import parse_time_ns

if TYPE_CHECKING:
    from forerun.estimate.options import LoadOptions

_Texts = list[str] | None


def _repeatable(metavar: str, text: str) -> Option:
    return Option(metavar=metavar, help=f"{text} Can be repeated.")


_RUNNABLE = ".onnx, .pt2, .pb, .pbtxt, .keras or a SavedModel"
Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help=f"A model file ({_RUNNABLE}), a transformers model as hf:ORG/NAME or hf:FOLDER, a task graph, "
        "or a saved plan.",
    ),
]
RunnableModel = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help=f"A model file ({_RUNNABLE}), or a transformers model as hf:ORG/NAME or hf:FOLDER.",
    ),
]
On = Annotated[
    str | None,
    Option(
        metavar="TARGET",
        help="The hardware to predict for: a device (h100-sxm), several (4xl4), or a cluster file "
        "(.toml). The default is local, this machine. `forerun devices` lists the names.",
    ),
]
Costs = Annotated[
    str,
    Option(
        metavar="COSTS",
        help="Where op times come from: auto, roofline, gpu, calibrated, grappler, grappler-2018, or "
        "the path of a profile or calibration. auto takes a calibration if there is one, then the "
        "GPU kernel models, then the roofline.",
    ),
]
Policy = Annotated[
    str | None,
    Option(
        metavar="POLICY",
        help="The order in which ready ops run: in-order, fifo, lifo, first-ready, composite or "
        "priority. The default is the runtime's own.",
    ),
]
Threads = Annotated[
    int | None,
    Option(
        least=1,
        metavar="N",
        help="The number of threads that each op uses on this machine. The default is all cores.",
    ),
]
Tf32 = Annotated[
    bool | None,
    Option(
        "--tf32/--no-tf32",
        help="Whether float32 matrix multiplies and convolutions use TF32. By default the engine decides.",
    ),
]
Probe = Annotated[
    bool, Option(help="Time any ops that the calibration does not cover, and cache their times.")
]
LearnShapes = Annotated[
    bool, Option(help="Run the model once on this machine to learn the shapes that depend on data.")
]
Json = Annotated[bool, Option("--json", help="Print the whole result as JSON instead of a summary.")]
Details = Annotated[bool, Option(help="Print a longer summary, with more rows and every assumption.")]
Steps = Annotated[
    int | None,
    Option(
        least=1, metavar="N", help="The number of timed runs. The default is as many as take two seconds."
    ),
]
Inputs = Annotated[
    Path | None,
    Option(
        metavar="FILE.npz",
        help="A NumPy archive with an array for each input, by name. Missing inputs are generated.",
    ),
]
Timeout = Annotated[
    str, Option(metavar="SECONDS", help="The time limit for each phase, such as loading or timing.")
]
DEFAULT_TIMEOUT = "600"


def seconds(flag: str, text: str) -> float:
    if not (time_ns := parse_time_ns(text)):
        raise InputError(f"{flag} must be above 0")
    return time_ns / 1e9


@dataclass(frozen=True)
class Pricing:
    """The flags that say how a prediction is made."""

    costs: Costs = "auto"
    policy: Policy = None
    threads: Threads = None
    tf32: Tf32 = None
    probe: Probe = False
    learn_shapes: LearnShapes = False

    def options(self) -> dict[str, Any]:
        options = dict(vars(self))
        options["static_shapes"] = not options.pop("learn_shapes")
        return options


def parallel(flag: str, kind: str, help: str) -> Option:
    """vLLM's and Megatron's spellings are taken too."""
    spellings = (
        f"--{kind}-parallel-size",
        *[f"--{kind}-model-parallel-size"] * (kind not in ("data", "context")),
    )
    return Option(f"--{flag}", *spellings, least=1, metavar="N", help=help)


Dtype = Annotated[
    str | None,
    Option(
        metavar="TYPE",
        help="Predict the model as if it were converted to float32, bfloat16, float16, float8, int8, "
        "int4, nvfp4 or mxfp4. The default is the type that it is stored in.",
    ),
]
QuantizeActivations = Annotated[
    bool | None,
    Option(
        "--quantize-activations/--weights-only",
        help="Whether a quantised --dtype applies to activations as well as weights. The default "
        "depends on the type.",
    ),
]
BlockScales = Annotated[bool, Option(help="Give float8 or int8 weights one scale per block of 128.")]
ExpertsOnly = Annotated[bool, Option(help="Quantise only the routed experts of a mixture-of-experts model.")]
KvDtype = Annotated[
    str | None,
    Option(
        "--kv-dtype",
        "--kv-cache-dtype",
        metavar="TYPE",
        help="The data type of the KV cache of an hf: model, such as float8.",
    ),
]
Tp = Annotated[
    int | None, parallel("tp", "tensor", "Tensor parallelism: split each layer across this many devices.")
]
Pp = Annotated[
    int | None, parallel("pp", "pipeline", "Pipeline parallelism: split the layers into this many stages.")
]
Ep = Annotated[
    int | None, parallel("ep", "expert", "Expert parallelism: spread the experts over this many devices.")
]
Architecture = Annotated[
    str | None,
    Option(
        metavar="CLASS",
        help="The transformers class to build for an hf: model, or base for the model without its head. "
        "The default is the class in config.json.",
    ),
]
Autocast = Annotated[
    str | None,
    Option(
        metavar="TYPE",
        help="Use mixed precision: keep float32 weights, and multiply in float16 or bfloat16.",
    ),
]
Optim = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="With --mode train: adamw (the default), sgd or lion, each also with -8bit, "
        "or adamw-32bit or adafactor.",
    ),
]
Workers = Annotated[
    int | None,
    Option(
        least=1,
        metavar="N",
        help="The maximum number of local worker processes. The default is one per core.",
    ),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Send the work to the Dask cluster at this address.")
]


@dataclass(frozen=True)
class Binding:
    """The flags that settle what a model leaves open."""

    dim: Annotated[
        _Texts,
        _repeatable(
            "NAME=N",
            "Set a symbolic dimension, as in batch=8. For hf: models they include batch, seq and context.",
        ),
    ] = None
    shape: Annotated[
        _Texts,
        _repeatable(
            "TENSOR=1,3,224,224", "Set the shape of an input, or of a tensor whose shape depends on data."
        ),
    ] = None
    feed: Annotated[
        _Texts, _repeatable("TENSOR", "Treat this tensor as an input, and skip the ops that produce it.")
    ] = None
    fetch: Annotated[
        _Texts, _repeatable("TENSOR", "Treat this tensor as an output, and run only the ops that it needs.")
    ] = None
    branch: Annotated[_Texts, _repeatable("NODE=then|else", "Choose which branch a conditional takes.")] = (
        None
    )
    trips: Annotated[_Texts, _repeatable("NODE=N", "Set the number of iterations of a loop.")] = None
    signature: Annotated[
        str | None, Option(metavar="NAME", help="Which signature of a SavedModel to use.")
    ] = None
    tags: Annotated[
        str | None, Option(metavar="TAG,TAG", help="Which graph of a SavedModel to use, by its tags.")
    ] = None
    mode: Annotated[
        str | None,
        Option(
            metavar="MODE",
            help="What an hf: model does: prefill processes the prompt (the default), decode generates one "
            "token, and train takes one training step.",
        ),
    ] = None
    dtype: Dtype = None
    quantize_activations: QuantizeActivations = None
    block_scales: BlockScales = False
    experts_only: ExpertsOnly = False
    kv_dtype: KvDtype = None
    autocast: Autocast = None
    channels_last: Annotated[bool, Option(help="Store images in the channels-last (NHWC) layout.")] = False
    engine: Annotated[
        str | None,
        Option(
            metavar="NAME[@VERSION]",
            help="The runtime that runs the model: eager, compiled, onnxruntime, tensorrt, tensorflow, "
            "vllm, sglang, tensorrt-llm or serving, and for training also fsdp, megatron or nemo. "
            "A version, as in eager@2.4, selects that release's defaults. "
            "The default is the usual runtime for the model's format.",
        ),
    ] = None
    tp: Tp = None
    pp: Pp = None
    dp: Annotated[
        int | None, parallel("dp", "data", "Data parallelism: split the batch across this many replicas.")
    ] = None
    ep: Ep = None
    architecture: Architecture = None
    optim: Optim = None

    def options(self) -> "LoadOptions":
        return {
            "dims": assignments("--dim", self.dim, int, "seq=128"),
            "shapes": assignments("--shape", self.shape, _shape, "input=1,3,224,224"),
            "feeds": self.feed or (),
            "fetches": self.fetch or (),
            "branches": assignments("--branch", self.branch, _branch, "NODE=then or NODE=else"),
            "trips": assignments("--trips", self.trips, int, "NODE=10"),
            "signature": self.signature,
            "tags": self.tags or (),
            "mode": self.mode,
            "dtype": self.dtype,
            "engine": self.engine,
            "architecture": self.architecture,
            "optim": self.optim,
            "tp": self.tp,
            "pp": self.pp,
            "dp": self.dp,
            "ep": self.ep,
            "quantize_activations": self.quantize_activations,
            "block_scales": self.block_scales,
            "experts_only": self.experts_only,
            "kv_dtype": self.kv_dtype,
            "autocast": self.autocast,
            "channels_last": self.channels_last,
        }


def assignments(flag: str, texts: _Texts, parse: Callable[[str], Any], example: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for text in texts or ():
        name, _, written = (part.strip() for part in text.rpartition("="))
        try:
            value = parse(written)
        except (ValueError, KeyError):
            name = ""
        if not name or ("=" in name and flag == "--dim"):
            raise InputError(
                f'cannot read {flag} "{text}": write it like {flag} {example}, and repeat the flag for '
                "each name"
            )
        if values.setdefault(name, value) != value:
            raise InputError(f'{flag} gives "{name}" two values')
    return values


def _shape(text: str) -> tuple[int, ...]:
    extents = text.strip("[]() ").removesuffix(",")
    return tuple(map(int, re.split(r"\s*[,xX×]\s*|\s+", extents))) if extents else ()


def _branch(text: str) -> bool:
    return {"then": True, "true": True, "else": False, "false": False}[text.lower()]
