"""The engines that `--engine` names, each with its runtime's defaults."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from forerun.errors import InputError, suggest
from forerun.graph.engine import Engine, Overheads
from forerun.graph.recipe import Recipe
from forerun.graph.work import Convolution, Matrix, Recurrent
from forerun.graph.workload import Workload
from forerun.hardware.constants import serving_constants, whole_run_constants
from forerun.passes.attention import fuse_attention
from forerun.passes.converting import narrow_activations
from forerun.passes.folding import fold_constants, fold_weight_views
from forerun.passes.fusing import FusionRules, fuse, merge_linears
from forerun.passes.libraries import LibraryRules, launch_kernels

Version = tuple[int, ...]
UNFUSED = "unfused"
"""How 0.1.0 took ONNX and TensorFlow models to run, and so the engine of what it saved."""
SERVERS = ("vllm", "sglang", "tensorrt-llm")
_NEWEST: Version = (10**6,)
# The oldest and the newest release whose defaults are known. Other engines have one set for all releases.
_KNOWN_RELEASES = {
    "eager": ("1.0", "2.16"),
    "compiled": ("2.0", "2.16"),
    "fsdp": ("1.11", "2.16"),
    "megatron": ("0.1", "3.0"),
    "onnxruntime": ("1.0", "1.32"),
    "tensorflow": ("1.0", "2.22"),
    "vllm": ("0.6", "0.36"),
}
_SPELLINGS = {
    **dict.fromkeys(("torch", "pytorch"), "eager"),
    **dict.fromkeys(("compile", "torchcompile", "inductor"), "compiled"),
    **dict.fromkeys(("ort", "onnx"), "onnxruntime"),
    **dict.fromkeys(("megatronlm", "megatroncore", "mcore"), "megatron"),
    "megatronbridge": "nemo",
    **dict.fromkeys(("fsdp2", "torchtitan"), "fsdp"),
    "trt": "tensorrt",
    "tf": "tensorflow",
    **dict.fromkeys(("trtllm", "tensorrtllm"), "tensorrt-llm"),
}

_BY_FORMAT = {"onnx": "onnxruntime", "tensorflow": "tensorflow"}

_MIB = 2**20
# cuBLAS's workspace is 32 MiB. In public training runs torch reserves 3 to 9% more than it allocates.
_CACHING_ALLOCATOR = Overheads(32 * _MIB, 0.06, 0)
# Assumed: an arena that grows by powers of two is a quarter too large on average.
_ARENA = Overheads(32 * _MIB, 0.25, 0)
_PLANNED_MEMORY = Overheads(32 * _MIB, 0, 0)


def _host_ns(name: str) -> int:
    return round(whole_run_constants()[f"host_ns.{name}"])


def _eager(version: Version) -> Engine:
    libraries = LibraryRules(
        op_by_op=True, fused_attention=version >= (2,), fused_grouped_heads=version >= (2, 16)
    )
    return Engine(
        "eager",
        folding=fold_weight_views,
        evidence="eager",
        # Assumed since torch 2: a lone call takes 25 us or more in NeuSight's data.
        host_ns=20_000 if version >= (2,) else _host_ns("eager@1"),
        tf32=(Matrix,) if (1, 7) <= version < (1, 12) else (Convolution, Recurrent),
        on_gpu=partial(launch_kernels, rules=libraries),
        gpu_overheads=_CACHING_ALLOCATOR,
        recipe=Recipe(attention_kernel="flash2" if version >= (2, 2) else "flash1"),
    )


def _fsdp(version: Version) -> Engine:
    """Eager PyTorch under FSDP's mixed precision. torch 2.4 brought FSDP2, which reduces in float32."""
    eager = _eager(max(version, (2,)))
    assert eager.recipe
    reduced = "float32" if version >= (2, 4) else ""
    recipe = eager.recipe._replace(style="fsdp", zero=3, master_weights=True, gradient_dtype=reduced)
    return replace(eager, name="fsdp", recipe=recipe)


def _megatron(version: Version) -> Engine:
    """Versions 2 and 3 are the Megatron-LM of 2021 and 2022. Megatron-Core followed, from version 0.1."""
    recipe = Recipe(
        master_weights=True,
        gradient_dtype="float32",
        loss="fused",
        zero=1,
        style="megatron",
        fuses=True,
        hides_backward_collectives=version[0] != 2,
        attention_kernel="cudnn",
        software="megatron",
    )
    if version[0] in (2, 3):
        older: dict[str, Any] = {"gradient_dtype": "", "attention": "unfused", "zero": 0, "overlap": ()}
        recipe = recipe._replace(**older, sequence_parallel=False, software="megatron-lm")
    return replace(_compiled(_NEWEST), name="megatron", run_passes=(), recipe=recipe)


def _nemo(version: Version) -> Engine:
    """Megatron-Core as NVIDIA's recipes for speed set it up: all fusions on, and gradients in 16 bits."""
    megatron = _megatron(_NEWEST)
    assert megatron.recipe
    recipe = megatron.recipe._replace(gradient_dtype="", overlap=("dp", "tp"), software="nemo")
    return replace(megatron, name="nemo", recipe=recipe)


def _compiled(version: Version) -> Engine:
    """Inductor leaves products and convolutions to the libraries, and writes kernels for all the rest."""
    if version < (2,):
        raise InputError("torch.compile came with torch 2.0; for an older torch, use --engine eager@VERSION")
    rules = FusionRules(
        ("pointwise", "move", "concatenation", "row"),
        leading=("window",),
        ending=("reduction",),
        folds_constants=False,
    )
    return Engine(
        "compiled",
        evidence="compiled",
        run_passes=(fuse_attention, partial(fuse, rules=rules)),
        recipe=Recipe(
            fuses=True, software="compiled", attention_kernel="flash2" if version >= (2, 2) else "flash1"
        ),
        folding=fold_weight_views,
        host_ns=10_000,  # assumed: a generated wrapper skips the modules and the dispatcher
        tf32=(Convolution, Recurrent),
        on_gpu=partial(launch_kernels, rules=LibraryRules(channels_last=True)),
        gpu_overheads=_CACHING_ALLOCATOR,
    )


def _onnxruntime(version: Version) -> Engine:
    """It knows patterns: activations, normalisations with their residual, and attention."""
    rules = FusionRules(("pointwise", "row"), epilogue=("pointwise",), most_inputs=1)
    return Engine(
        "onnxruntime",
        run_passes=(fuse_attention, merge_linears, partial(fuse, rules=rules)),
        folding=fold_constants,
        host_ns=_host_ns("onnxruntime"),
        tf32=(Matrix,),
        on_gpu=partial(
            launch_kernels, rules=LibraryRules(fused_attention=version >= (1, 14), epilogues=False)
        ),
        gpu_overheads=_ARENA,
    )


def _tensorrt(version: Version) -> Engine:
    rules = FusionRules(
        ("pointwise", "move", "row"),
        epilogue=("pointwise", "move"),
        concatenates_in_place=True,
    )
    return Engine(
        "tensorrt",
        evidence="tensorrt",
        library="tensorrt-llm",
        tunes=True,
        run_passes=(fuse_attention, merge_linears, partial(fuse, rules=rules), narrow_activations),
        folding=fold_constants,
        host_ns=2_500,  # assumed: a bare launch, from a plan that is ready
        tf32=(Matrix,),
        on_gpu=partial(launch_kernels, rules=LibraryRules(channels_last=True)),
        gpu_overheads=_PLANNED_MEMORY,
    )


def _tensorflow(version: Version) -> Engine:
    """Without XLA, Grappler folds a bias and an activation into the op before them."""
    rules = FusionRules(("pointwise",), epilogue=("pointwise",), most_inputs=1)
    return Engine(
        "tensorflow",
        run_passes=(partial(fuse, rules=rules),),
        folding=fold_constants,
        host_ns=_host_ns("onnxruntime"),  # not measured; both queue their ops from C++
        tf32=(Matrix,) if version >= (2, 4) else (),
        on_gpu=partial(launch_kernels, rules=LibraryRules(channels_last=True, epilogues=False)),
        gpu_overheads=_ARENA,
    )


def _serving(version: Version) -> Engine:
    rules = FusionRules(("pointwise", "move", "concatenation", "row"), folds_constants=False)
    passes = merge_linears, partial(fuse, rules=rules)
    return Engine("serving", passes, folding=fold_weight_views, library="vllm")


def _server(name: str, version: Version) -> Engine:
    """It fuses once the model is shared out, and replays its kernels from CUDA graphs."""
    from forerun.costs.gpu.parts import scales_of

    passes = _serving(version).load_passes
    scales = scales_of(serving_constants(), name)
    return Engine(
        name, run_passes=passes, folding=fold_weight_views, library=name, evidence="served", scales=scales
    )


def _unfused(version: Version) -> Engine:
    """Each op of the file is one kernel, and no host holds them up."""
    return Engine(UNFUSED, folding=fold_constants, evidence="")


ENGINES: dict[str, Callable[[Version], Engine]] = {
    "eager": _eager,
    "compiled": _compiled,
    "onnxruntime": _onnxruntime,
    "tensorrt": _tensorrt,
    "tensorflow": _tensorflow,
    "serving": _serving,
    "megatron": _megatron,
    "nemo": _nemo,
    "fsdp": _fsdp,
    **{name: partial(_server, name) for name in SERVERS},
    UNFUSED: _unfused,
}


def plain_engine(text: str) -> str:
    """NAME or NAME@VERSION, in its one spelling."""
    given, at, version = (part.strip().lower() for part in text.partition("@"))
    name = re.sub(r"[\s._-]", "", given)
    if (name := _SPELLINGS.get(name, name)) not in ENGINES:
        hint = suggest(name, ENGINES, or_list=False) or f"; the choices are {', '.join(ENGINES)}"
        raise InputError(f'unknown --engine "{text}"{hint}')
    if not at:
        return name
    if not (number := re.fullmatch(r"v?(\d{1,4}(?:\.\d{1,4}){0,3})(?:[+a-z].*)?", version)):
        raise InputError(f'--engine "{text}" needs a version number after the @, as in eager@2.4')
    return f"{name}@{number[1]}"


def version_of(engine: str) -> Version:
    version = engine.partition("@")[2]
    return tuple(map(int, version.split("."))) if version else _NEWEST


def version_warning(engine: str) -> str | None:
    """For a release whose own defaults are not known, which defaults stand in."""
    name, _, version = engine.partition("@")
    if not version:
        return None
    if name not in _KNOWN_RELEASES:
        return f"forerun has one set of defaults for all releases of {name}, so @{version} changes nothing"
    oldest, newest = _KNOWN_RELEASES[name]
    asked, first, last = ((*version_of(f"@{each}"), 0)[:2] for each in (version, oldest, newest))
    if first <= asked <= last:
        return None
    nearest = oldest if asked < first else newest
    return (
        f"forerun knows {name} {oldest} to {newest}, so {engine} is predicted with the defaults of {nearest}"
    )


@cache
def engine_named(text: str) -> Engine:
    name, _, version = plain_engine(text).partition("@")
    engine = ENGINES[name](version_of(f"{name}@{version}"))
    return replace(engine, name=f"{name}@{version}") if version else engine


def fuses_as_a_step(workload: Workload, engine: Engine) -> bool:
    """Whether the passes for training fuse it, as they do a language model, and not its engine's own."""
    recipe = engine.recipe
    is_fused = recipe and recipe.fuses and (workload.heads or recipe.style == "megatron")
    return workload.bindings.mode == "train" and bool(is_fused)


def engine_of(workload: Workload, *, on_gpu: bool = False) -> Engine:
    """The one that `--engine` named, or else the one that usually runs such ops.

    A graph that was built by hand stands for kernels as they are. So does a file that is not `on_gpu`, since
    the fusion rules are those of GPUs; a calibration asks the runtime for its own graph.
    """
    if workload.bindings.engine:
        engine = engine_named(workload.bindings.engine)
        if fuses_as_a_step(workload, engine):
            return replace(engine, run_passes=())
        if workload.bindings.mesh:  # what is fused cannot be shared out
            return replace(engine, load_passes=(), run_passes=(*engine.load_passes, *engine.run_passes))
        # An export spells out arithmetic on constants that the model's own code does not do as it runs.
        return replace(engine, folding=fold_constants) if workload.format in _BY_FORMAT else engine
    if any(op.domain == "aten" for op in workload.graph.op_kinds[0]):
        eager = engine_named("eager")
        return eager if workload.model else replace(eager, tf32=(), on_gpu=None, evidence="")
    if not workload.model or workload.format not in _BY_FORMAT:
        return engine_named(UNFUSED)
    usual = engine_named(_BY_FORMAT[workload.format])
    return usual if on_gpu else replace(engine_named(UNFUSED), tf32=usual.tf32)
