"""From the mode, types, layout and engine that were asked for to the passes that make a model so."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from forerun.errors import InputError
from forerun.graph.engine import Pass
from forerun.graph.mesh import AXES
from forerun.graph.quantisation import QUANTISED, Quantisation, usual_scheme
from forerun.graph.tensor import FLOATS, plain_dtype
from forerun.graph.workload import Bindings, Model, Workload
from forerun.passes.converting import autocast, convert_floats
from forerun.passes.engines import engine_named, engine_of, plain_engine
from forerun.passes.layouts import use_channels_last
from forerun.passes.training.choices import plain_training, training_refusals

_CACHE_TYPES = (*FLOATS, "float8", "int8", "int4")


def changes_the_model(bindings: Bindings) -> str | None:
    """The flag, if any, under which a model file is predicted as other than it is."""
    names = ("dtype", "autocast", "channels_last")
    return next((f"--{name.replace('_', '-')}" for name in names if getattr(bindings, name)), None)


def plain_bindings(model: Model, bindings: Bindings) -> Bindings:
    """With each choice in its one spelling. Refuses what the model does not take."""
    kv_dtype = None if (bindings.kv_dtype or "").strip().lower() == "auto" else bindings.kv_dtype
    bindings = replace(
        plain_training(bindings),
        mode=bindings.mode and bindings.mode.strip().lower(),
        engine=bindings.engine and plain_engine(bindings.engine),
        dtype=bindings.dtype and plain_dtype("dtype", bindings.dtype, (*FLOATS, *QUANTISED)),
        autocast=bindings.autocast and plain_dtype("autocast", bindings.autocast, FLOATS[1:]),
        kv_dtype=kv_dtype and plain_dtype("kv-dtype", kv_dtype, _CACHE_TYPES),
    )
    if refusal := next(_refusals(model, bindings), None):
        raise InputError(refusal)
    return bindings


def _refusals(model: Model, bindings: Bindings) -> Iterator[str]:
    mode, engine = bindings.mode, (bindings.engine or "eager").partition("@")[0]
    if model.format == "tasks" and (bindings.engine or changes_the_model(bindings)):
        yield "a task graph states its own times, so it takes no engine, type or layout"
    if mode == "train" and not model.can_train:
        yield (
            "--mode train is for hf: models and torch modules, since a model file holds no backward pass; "
            'in Python, call forerun.predict(module, example_inputs=..., mode="train")'
        )
    if not model.is_architecture:
        if mode and mode != "train":
            yield "--mode is for hf: models, or is train for a torch module; leave it out"
        for option in ("architecture", "kv_dtype", *(("tp", "cp", "ep") if mode == "train" else AXES)):
            if getattr(bindings, option):
                yield f"--{option.replace('_', '-')} is for hf: models; give hf:ORG/NAME or hf:FOLDER"
    recipe = engine_named(bindings.engine or "eager").recipe
    if mode == "train" and not recipe:
        yield (
            "--mode train needs --engine eager, compiled, fsdp, megatron or nemo, "
            f"since --engine {engine} only infers"
        )
    if mode != "train" and recipe and recipe.style != "torch":
        yield f"--engine {engine} is for training; add --mode train"
    yield from training_refusals(bindings)
    if mode == "train" and bindings.dtype in QUANTISED[1:] and not bindings.lora:
        yield (
            f"{bindings.dtype} weights cannot be trained; "
            "add --lora 16 to train adapters beside them (QLoRA), "
            "or give a --dtype of float32, bfloat16, float16 or float8"
        )
    if bindings.dtype not in QUANTISED and (bindings.dtype or not model.quantisation):
        for option in ("quantize_activations", "block_scales", "experts_only"):
            if getattr(bindings, option):
                yield f"--{option.replace('_', '-')} needs a --dtype of {', '.join(QUANTISED)}"
        if bindings.quantize_activations is False:
            yield f"--weights-only needs a --dtype of {', '.join(QUANTISED)}"
    if bindings.autocast and bindings.dtype not in (None, "float32"):
        yield f"--autocast keeps float32 weights, and --dtype {bindings.dtype} does not; give one of them"


def quantisation_of(model: Model, bindings: Bindings) -> Quantisation | None:
    """A checkpoint's own, unless another was asked for."""
    dtype, activations, own = bindings.dtype, bindings.quantize_activations, model.quantisation
    if bindings.mode == "train":  # only frozen weights are quantised, and products widen them again
        if not bindings.lora:
            return None
        activations = False if dtype else None
    if own and own.main_scheme and dtype in (None, own.main_scheme.dtype):
        if activations is None and not (bindings.block_scales or bindings.experts_only):
            return own
        dtype = own.main_scheme.dtype
    if dtype not in QUANTISED:
        return None
    assert dtype
    if activations is None and dtype == "int8" and not model.is_architecture:
        activations = True  # as the quantisers of ONNX Runtime and TensorRT do
    scheme = usual_scheme(dtype, block_scales=bindings.block_scales, activations=activations)
    convolutions = not model.is_architecture or scheme.activations == "int8"
    return Quantisation(scheme, experts_only=bindings.experts_only, convolutions=convolutions)


def load_passes(workload: Workload) -> Iterator[Pass]:
    """Those for the type and the layout, the engine's, and those for the mode."""
    bindings, model = workload.bindings, workload.model
    assert model
    if bindings.dtype and not model.is_architecture:  # which is bound in that type
        yield partial(convert_floats, dtype=bindings.dtype if bindings.dtype in FLOATS else "float16")
    if bindings.channels_last:
        yield use_channels_last
    yield from (engine := engine_of(workload)).load_passes
    if bindings.mode == "train":
        from forerun.passes.training.driver import what_trains

        yield from what_trains(bindings)
    if quantisation := quantisation_of(model, bindings):
        from forerun.passes.quantising import quantise_weights

        yield partial(quantise_weights, quantisation=quantisation)
    if bindings.autocast:
        yield partial(autocast, dtype=bindings.autocast, casts_once=not engine.name.startswith("eager"))
    if bindings.kv_dtype:
        from forerun.passes.quantising import quantise_cache

        yield partial(quantise_cache, dtype=bindings.kv_dtype)
