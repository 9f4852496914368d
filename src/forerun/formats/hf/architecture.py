"""The transformers class behind a configuration, and how to call it, for a trace or for a real run."""

import importlib
import inspect
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import huggingface_hub
import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from forerun.errors import InputError, suggest
from forerun.formats.hf.configuration import CHOSEN_CLASS, FUSED_SCANS, IN_FLOAT16, hub_backbone
from forerun.formats.hf.scans import scans_of
from forerun.formats.hf.setting import IMAGE_DIMS, Facts, Setting

_USUAL_IMAGE = 224
_MOST_MODULES = 200_000
_AUDIO_FRAMES_PER_SECOND = 100
# These can name code, or kernels and checkpoints to fetch.
_NAMING_CODE = ("auto_map", "_implementation", "checkpoint_path", CHOSEN_CLASS, IN_FLOAT16, FUSED_SCANS)
_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
_MAIN_INPUTS = ("input_ids", "pixel_values", "input_features", "input_values")

Maker = Callable[[str, tuple[Any, ...], Any], Any]
"""From a name, a shape and a dtype to a tensor."""


def build(configuration: Mapping[str, Any], dtype: str) -> Any:
    """The model with fresh weights, on the default device. Only code that transformers ships is run."""
    stated = json.loads(json.dumps(configuration), object_hook=_as_shipped)
    if (model_type := stated["model_type"]) not in transformers.CONFIG_MAPPING:
        nearest = suggest(model_type, transformers.CONFIG_MAPPING.keys(), or_list=False)
        remedy = f"upgrade transformers{nearest}"
        if "auto_map" in configuration:
            remedy = (
                "it needs its own remote code, which forerun never runs; export it to a .pt2 file yourself"
            )
        version = transformers.__version__
        raise InputError(f'transformers {version} has no model type "{model_type}": {remedy}')
    with _confined(), TemporaryDirectory() as folder:
        # Only from a file are older spellings and infinite numbers read.
        Path(folder, "config.json").write_text(json.dumps(stated), encoding="utf-8")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for part in _configs(config):
            part._attn_implementation = part._experts_implementation = None
        chosen = configuration.get(CHOSEN_CLASS)
        model_class, config = _chosen_class(config, str(chosen)) if chosen else (_class_of(config), config)
        config = next((part for part in _configs(config) if type(part) is model_class.config_class), config)
        model = model_class._from_config(config, dtype=getattr(torch, dtype))
    if stated.get("tie_word_embeddings") is False:
        _untie(model)
    for tensor in _kept_in_float32(model, in_float16=dtype == "float16" or IN_FLOAT16 in configuration):
        tensor.data = tensor.data.float()
    for part in _configs(model.config):
        part._experts_implementation = "grouped_mm"  # the one way whose shapes do not depend on the routing
    return model.eval()


def _shipped(name: object) -> Any:
    """The model class of this name in transformers, or None."""
    found = getattr(transformers, str(name), None)
    return found if inspect.isclass(found) and issubclass(found, transformers.PreTrainedModel) else None


def _as_shipped(part: dict[str, Any]) -> dict[str, Any]:
    """A configuration, or one inside it, that leads to nothing but what transformers ships."""
    if backbone := hub_backbone(part):
        raise InputError(
            f'its backbone "{backbone}" is another model, which forerun does not fetch; '
            'put that model\'s configuration under "backbone_config", in place of its name'
        )
    if "model_type" in part and part["model_type"] not in transformers.CONFIG_MAPPING:
        for named in filter(None, map(_shipped, part.get("architectures") or ())):
            part["model_type"] = named.config_class.model_type
    return {key: value for key, value in part.items() if not key.endswith(_NAMING_CODE)}


@contextmanager
def _confined() -> Iterator[None]:
    """Whatever a configuration says, building it does not call the hub, and comes to an end."""
    modules = itertools.count()

    def counted(*_: Any) -> None:
        if next(modules) > _MOST_MODULES:
            raise InputError(f"it has more than the limit of {_MOST_MODULES:,} modules")

    with (
        patch.object(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
        patch.object(huggingface_hub.HfApi, "repo_exists", return_value=False),  # so a backbone is timm's
        torch.nn.modules.module.register_module_module_registration_hook(counted),
    ):
        try:
            yield
        except ImportError as error:
            if not (needed := re.search(r"requires the (\S+) library", str(error))):
                raise
            package = {"PIL": "pillow"}.get(needed[1], needed[1].lower())
            raise InputError(f"it needs the {package} package: pip install {package}") from error


def _untie(model: Any) -> None:
    """T5's class ties its head whatever the file says, and unties it only on loading a checkpoint."""
    head = model.get_output_embeddings()
    if isinstance(head, torch.nn.Linear) and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())


def _kept_in_float32(model: Any, *, in_float16: bool) -> list[Any]:
    """The narrower weights that `from_pretrained` would load in float32. Some are so only beside float16."""
    names = [*(model._keep_in_fp32_modules_strict or ())]
    names += (model._keep_in_fp32_modules or ()) if in_float16 else ()
    pattern = re.compile("|".join(names).replace("*", ".*"))
    weights = model.state_dict(keep_vars=True) if names else {}
    narrow = (torch.float16, torch.bfloat16)
    return [tensor for name, tensor in weights.items() if tensor.dtype in narrow and pattern.search(name)]


def _configs(config: Any) -> Iterator[Any]:
    yield config
    for part in vars(config).values():
        if isinstance(part, transformers.PreTrainedConfig):
            yield from _configs(part)


def _class_of(config: Any) -> Any:
    """The class that the configuration names, or else the usual one for its type."""
    if named := next(filter(None, map(_shipped, config.architectures or ())), None):
        return named
    if config.model_type == "timm_wrapper" and config.num_labels:
        return transformers.TimmWrapperForImageClassification
    mappings = [auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, auto.MODEL_MAPPING]
    if config.is_encoder_decoder:
        mappings[:0] = (auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING)
    elif getattr(config, "is_decoder", False) or type(config) not in auto.MODEL_FOR_MASKED_LM_MAPPING:
        mappings.insert(0, auto.MODEL_FOR_CAUSAL_LM_MAPPING)
    if usual := next(filter(None, (_mapped(mapping, config) for mapping in mappings)), None):
        return usual
    raise InputError("its config.json names no transformers class; choose one with --architecture")


def _mapped(mapping: Any, config: Any) -> Any:
    found = mapping.get(type(config), None)
    return found[0] if isinstance(found, tuple) else found


def _chosen_class(config: Any, name: str) -> tuple[Any, Any]:
    """A class, which may be named by an auto class, and the part of the configuration that is for it."""
    mapping = getattr(getattr(auto, name, None), "_model_mapping", None)
    chosen = _shipped(name) if mapping is None else _mapped(mapping, config)
    for part in _configs(config):
        if chosen and isinstance(part, chosen.config_class):
            return chosen, part
    package = importlib.import_module(type(config).__module__.rpartition(".")[0])
    classes = [
        each for each in package.__all__ if re.search("Model|For[A-Z]", each) and "PreTrained" not in each
    ]
    nearest = suggest(name, ["base", *sorted(classes)])
    raise InputError(
        f'--architecture "{name}" is not a class for a model of type {config.model_type}{nearest}'
    )


def _takes(model: Any, argument: str) -> bool:
    return argument in inspect.signature(model.forward).parameters


def _inputs(model: Any) -> list[str]:
    """What the first pass is given. A model that can also look at pictures is given text alone."""
    main = model.main_input_name
    if main not in _MAIN_INPUTS:
        raise InputError(f'forerun cannot generate its input "{main}"; export it to a .pt2 file yourself')
    if model.config.is_encoder_decoder and _takes(model, "decoder_input_ids"):
        return [main, "decoder_input_ids"]
    has_both = hasattr(model.config, "vision_config") and _takes(model, "input_ids")
    paired = has_both and not model.can_generate()
    return ["input_ids", "pixel_values"] if paired else [main]


def _vision(model: Any) -> Any:
    return getattr(model.config, "vision_config", None) or getattr(model.config, "encoder", model.config)


def _timm_input(model: Any) -> Sequence[int]:
    """Channels, height and width, if timm saved the model."""
    return tuple((getattr(model.config, "pretrained_cfg", None) or {}).get("input_size", ()))


def _stretched(limit: int, rope: Mapping[str, Any]) -> int:
    """The positions that rope scaling is for. A file may state the length before it, or the one after."""
    by_layer_type = [part for part in rope.values() if isinstance(part, Mapping)]
    # With llama3's, and with linear scaling of some layers alone, the file always states the length after.
    kinds = (
        ("yarn", "longrope") if by_layer_type else ("yarn", "longrope", "linear", "dynamic", "proportional")
    )
    lengths = [
        int((part.get("factor") or 1) * (part.get("original_max_position_embeddings") or limit))
        for part in by_layer_type or [rope]
        if part.get("rope_type") in kinds
    ]
    return max([limit, *lengths])


def _default_sizes(config: Any, stated: Mapping[str, Any]) -> list[str]:
    """A misspelt key would pass unseen. Sizes in nested configurations are often left out on purpose."""
    defaults = []
    for usual in _SIZES:
        key = config.attribute_map.get(usual, usual)
        value = vars(config).get(key)
        if value and stated.keys().isdisjoint((usual, key)) and value == getattr(type(config), key, None):
            defaults.append(f"{key} {value}")
    return defaults


def facts_of(model: Any, configuration: Mapping[str, Any]) -> Facts:
    inputs, text = _inputs(model), model.config.get_text_config(decoder=True)
    tokens = [name for name in inputs if name.endswith(("input_ids", "input_values"))]
    generates = bool(model.can_generate() and tokens)
    dims = {"batch": True, "source": len(tokens) > 1, "seq": bool(tokens), "context": generates}
    image: tuple[int, ...] = ()
    if "pixel_values" in inputs:
        side = getattr(_vision(model), "image_size", None) or _USUAL_IMAGE
        side = _timm_input(model)[1:] or side
        image = (side, side) if isinstance(side, int) else tuple(side)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_target_positions", None)
    positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if limit and (skipped := getattr(positions, "padding_idx", None)) is not None:
        limit -= skipped + 1
    if isinstance(limit, int):
        limit = _stretched(limit, getattr(text, "rope_parameters", None) or {})
    warnings = []
    if defaults := _default_sizes(model.config, configuration):
        warnings.append(
            "config.json leaves out some sizes, so the defaults of transformers are used: "
            f"{', '.join(defaults)}"
        )
    return Facts(
        architecture=type(model).__name__,
        differs_in_float16=bool(_kept_in_float32(model, in_float16=True)),
        has_scans=any(scans_of(model)),
        generates=generates,
        has_encoder="decoder_input_ids" in inputs,
        dims=(*filter(dims.get, dims), *(IMAGE_DIMS if image else ())),
        image=image,
        context_limit=limit if tokens and isinstance(limit, int) and limit > 0 else None,
        vocabulary=getattr(text, "vocab_size", None) or 0,
        warnings=warnings,
        notes=list(_notes(model, configuration, generates)),
    )


def _notes(model: Any, configuration: Mapping[str, Any], generates: bool) -> Iterator[str]:
    config, inputs, name = model.config, _inputs(model), type(model).__name__
    if (stated := configuration["model_type"]) not in transformers.CONFIG_MAPPING:
        yield f'transformers has no type "{stated}", so it is read as {config.model_type}, by its class'
    if CHOSEN_CLASS in configuration and (named := configuration.get("architectures")) and name not in named:
        yield f"config.json names {named[0]}; to run that, add --architecture {named[0]}"
    elif name.endswith(("ForMaskedLM", "ForPreTraining")):
        yield "the model's head is included; for embeddings, leave it out with --architecture base"
    if generates and hasattr(config, "vision_config") and "pixel_values" not in inputs:
        yield "the input is text only; the vision weights are held in memory but not used"
    if "input_features" in inputs and hasattr(config, "max_source_positions"):
        seconds = 2 * config.max_source_positions / _AUDIO_FRAMES_PER_SECOND
        yield f"each clip is {seconds:g} s of audio, and a shorter one is padded to that"
        if generates:
            yield (
                "a clip that gives N tokens takes the time to the first token plus N - 1 steps of --mode "
                "decode"
            )


def first_inputs(model: Any, sizes: Mapping[str, Any], make: Maker) -> dict[str, Any]:
    """`sizes` are `Setting.symbols`, as numbers or as symbolic integers."""
    names, batch, config = _inputs(model), sizes["batch"], model.config
    inputs = {}
    for name in names:
        if name == "pixel_values":
            frames = [config.num_frames] if getattr(config, "num_frames", None) else []
            channels = _timm_input(model)[:1] or [getattr(_vision(model), "num_channels", 3)]
            shape = (*frames, *channels, sizes["height"], sizes["width"])
        elif name == "input_features":
            shape = (config.num_mel_bins, 2 * config.max_source_positions)  # the encoder halves the frames
        else:
            shape = (sizes["source" if name != names[-1] and "source" in sizes else "length"],)
        inputs[name] = make(name, (batch, *shape), torch.int64 if name.endswith("_ids") else model.dtype)
    return inputs | _as_in_generation(model)


def _as_in_generation(model: Any) -> dict[str, Any]:
    """What `generate` asks of each pass: a cache, and the logits of the last token alone."""
    asked = {"use_cache": True, "logits_to_keep": 1} if model.can_generate() else {"use_cache": False}
    return {name: value for name, value in asked.items() if _takes(model, name)}


def cache_in(output: Any) -> tuple[str, Any] | None:
    """The argument that takes a cache, and the cache."""
    return next((item for item in output.items() if isinstance(item[1], transformers.Cache)), None)


def next_inputs(model: Any, first_output: Any, sizes: Mapping[str, Any], make: Maker) -> dict[str, Any]:
    """For a pass that goes on from the first."""
    if not (cache := cache_in(first_output)):
        raise InputError("forerun does not know its kind of cache, so only --mode prefill and train work")
    name = _inputs(model)[-1]
    inputs = {name: make(name, (sizes["batch"], sizes["seq"]), torch.int64), cache[0]: cache[1]}
    if name == "decoder_input_ids":
        encoded = first_output.encoder_last_hidden_state
        states = make("encoder_outputs", tuple(encoded.shape), encoded.dtype)
        inputs["encoder_outputs"] = transformers.modeling_outputs.BaseModelOutput(last_hidden_state=states)
    return inputs | _as_in_generation(model) | {"use_cache": True}


def cache_tensors(cache: Any, prefix: str = "cache") -> dict[str, Any]:
    """By names such as "cache.3.keys"."""
    if isinstance(cache, transformers.EncoderDecoderCache):
        crossed = cache_tensors(cache.cross_attention_cache, "cross_cache")
        return cache_tensors(cache.self_attention_cache) | crossed
    found = {}
    for index, layer in enumerate(cache.layers):
        for name, held in vars(layer).items():
            listed = held.values() if isinstance(held, dict) else held if isinstance(held, list) else [held]
            for number, tensor in enumerate(listed):
                if isinstance(tensor, torch.Tensor) and tensor.dim() > 1:
                    found[f"{prefix}.{index}.{name}{number or ''}"] = tensor
    return found


def loss_of(model: Any, inputs: Mapping[str, Any]) -> Any:
    """A language model's own loss. For others, the means of the outputs stand in."""
    in_training = {"use_cache": False, "logits_to_keep": 0}  # 0 keeps all
    inputs = {name: in_training.get(name, value) for name, value in inputs.items()}
    tokens = inputs.get("decoder_input_ids", inputs.get("input_ids"))
    if tokens is not None and model.get_output_embeddings() is not None and _takes(model, "labels"):
        return model(**inputs, labels=tokens, return_dict=True).loss
    results = model(**inputs, return_dict=True)
    outputs = [value for value in results.values() if isinstance(value, torch.Tensor)]
    return sum(output.float().mean() for output in outputs if output.requires_grad)


def real_step(configuration: Mapping[str, Any], setting: Setting, device: str = "cpu") -> tuple[Any, Any]:
    """(model, step): the model with random weights, and a function that does what the eager trace records."""
    with torch.device(device):
        model = build(configuration, setting.compute_dtype)

    def make(name: str, shape: tuple[int, ...], dtype: Any) -> Any:
        if dtype.is_floating_point:
            return torch.randn(shape, dtype=dtype, device=device)
        return torch.randint(model.config.get_text_config(decoder=True).vocab_size, shape, device=device)

    inputs = first_inputs(model, setting.symbols, make)
    if setting.kind == "train":
        optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)

        def train() -> None:
            loss_of(model, inputs).backward()
            optimizer.step()
            optimizer.zero_grad()

        return model, train
    run = torch.inference_mode()(lambda given: model(**given, return_dict=True))
    if setting.kind == "first":
        return model, lambda: run(inputs)
    inputs = next_inputs(model, run(inputs), setting.symbols, make)
    cache = next(value for value in inputs.values() if isinstance(value, transformers.Cache))
    layers = getattr(cache, "self_attention_cache", cache).layers
    counts = [{name: value for name, value in vars(layer).items() if type(value) is int} for layer in layers]
    lengths = [layer.keys.shape[-2] if getattr(layer, "keys", None) is not None else 0 for layer in layers]

    def generate() -> Any:
        # Every step sees the same context. A second reference to the cache would double its memory.
        for layer, count, length in zip(layers, counts, lengths, strict=True):
            vars(layer).update(count)
            if length:
                layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]
        return run(inputs)

    return model, generate
