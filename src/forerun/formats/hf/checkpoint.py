"""How a configuration says that its weights are stored. None of that changes a trace."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from forerun.errors import InputError
from forerun.graph.quantisation import BLOCK, WHOLE, Quantisation, Rule, Scheme, usual_scheme
from forerun.graph.tensor import FLOATS

QUANTISATION = "quantization_config"
SIDE_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")
"""Where ModelOpt, GPTQ and AWQ may keep it instead."""

_DTYPE_KEYS = ("dtype", "torch_dtype")
_OF_STORAGE = (*_DTYPE_KEYS, QUANTISATION, "compression_config", "quantization", "expert_dtype")
_OF_SAVING = ("_name_or_path", "transformers_version")
_SPARED = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules", "exclude")
_MOST_PATTERN = 500
_NESTED_REPEAT = re.compile(r"[*+}]\)+[*+{]")  # which can take for ever to match

Stated = Mapping[str, Any]


class Checkpoint(NamedTuple):
    dtype: str | None
    """Of what is not quantised."""
    quantisation: Quantisation | None = None
    kv_dtype: str | None = None
    warnings: tuple[str, ...] = ()
    doubts: tuple[str, ...] = ()
    """Warnings that also make a prediction inaccurate."""


def without_storage(configuration: Stated) -> dict[str, Any]:
    return {
        key: without_storage(value) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in configuration.items()
        if key not in (*_OF_STORAGE, *_OF_SAVING)
    }


def checkpoint_of(configuration: Stated) -> Checkpoint:
    parts = [part for part in (configuration, configuration.get("text_config")) if isinstance(part, dict)]
    dtypes = (str(part.get(key)).removeprefix("torch.") for part in parts for key in _DTYPE_KEYS)
    dtype = next((dtype for dtype in dtypes if dtype in FLOATS), None)
    found = (part.get(key) for key in _OF_STORAGE[2:5] for part in parts)
    if not (stated := next(filter(None, found), None)):
        return Checkpoint(dtype)
    try:
        stated = {
            "expert_dtype": configuration.get("expert_dtype"),
            **stated,
            **stated.get("quantization", {}),
        }
        return _quantised(stated, dtype)
    except InputError as error:
        raise InputError(f"its {QUANTISATION} {error}") from None
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise InputError(
            f"its {QUANTISATION} is not in the form that its quantisation method writes ({error!r})"
        ) from None


def _quantised(stated: Stated, dtype: str | None) -> Checkpoint:
    method = _method(stated)
    read = next((read for names, read in _METHODS.items() if method in names.split()), None)
    doubts = []
    if not (quantisation := read and read(stated)):
        named = stated.get("quant_algo") or method or "a method that it does not name"
        if isinstance(bits := stated.get("bits") or stated.get("nbits"), int):
            quantisation = Quantisation(_integers(bits, stated.get("group_size", BLOCK), 32))
        taken = f"as {bits}-bit integers" if quantisation else "unquantised; give the nearest with --dtype"
        doubts.append(
            f"the checkpoint is quantised by {named}, which forerun does not know, so it is predicted {taken}"
        )
    if (stated.get("sparsity_config") or {}).get("format", "dense") != "dense":
        doubts.append("the checkpoint is also sparse, but is predicted dense")
    if not quantisation or not (scheme := quantisation.main_scheme):
        return Checkpoint(dtype, None, _cache_type(stated), doubts=tuple(doubts))
    spared = [Rule(name, None) for key in _SPARED for name in _names(stated.get(key))]
    quantisation = quantisation._replace(rules=(*spared, *quantisation.rules))
    for rule in quantisation.rules:
        _check_pattern(rule.pattern)
    warnings = ["bitsandbytes' kernels are slower than the fused kernels that this prediction assumes"] * (
        read is _bitsandbytes
    )
    dtype = dtype or ("float16" if scheme.dtype.startswith("int") else "bfloat16")
    return Checkpoint(dtype, quantisation, _cache_type(stated), tuple(warnings), tuple(doubts))


def _method(stated: Stated) -> str:
    """Older files do not name it."""
    if method := stated.get("quant_method"):
        return str(method).strip().lower().replace("_", "-")
    marks = {
        "config_groups": "compressed-tensors",
        "quant_algo": "modelopt",
        "w_bit": "awq",
        "desc_act": "gptq",
    }
    marks |= dict.fromkeys(("load_in_4bit", "load_in_8bit"), "bitsandbytes")
    return next((method for key, method in marks.items() if key in stated), "")


def _names(listed: Any) -> list[str]:
    return [listed] if isinstance(listed, str) else [str(name) for name in listed or ()]


def _check_pattern(pattern: str) -> None:
    if len(pattern) > _MOST_PATTERN or _NESTED_REPEAT.search(pattern) or pattern.count("*") > 6:
        raise InputError(f'has a pattern that is too complex to match: "{pattern[:60]}"')
    try:
        re.compile(pattern[3:] if pattern.startswith("re:") else "")
    except re.error as error:
        raise InputError(f'has "{pattern}", which is not a regular expression ({error})') from None


def _cache_type(stated: Stated) -> str | None:
    cache = stated.get("kv_cache_scheme") or stated.get("kv_cache_quant_algo")
    if isinstance(cache, dict):
        cache = f"{cache.get('type')}{cache.get('num_bits')}"
    return {"fp8": "float8", "float8": "float8", "int8": "int8"}.get(str(cache).lower())


def _extent(size: Any) -> int:
    """Of a block. Without one, or with -1, it is the whole axis."""
    return WHOLE if int(size or -1) < 0 else int(size)


def _integers(bits: Any, group: Any, scale_bits: float, column_bits: int = 0) -> Scheme:
    if not 2 <= (bits := int(bits)) <= 8:
        raise InputError(f"has weights of {bits} bits, and only 2 to 8 are supported")
    return Scheme("int4" if bits <= 4 else "int8", bits, 1, _extent(group), scale_bits, column_bits)


def _awq(stated: Stated) -> Quantisation:
    bits = int(stated.get("bits") or stated.get("w_bit") or 4)
    return Quantisation(
        _integers(bits, stated.get("group_size", stated.get("q_group_size", BLOCK)), 16 + bits)
    )


def _gptq(stated: Stated) -> Quantisation:
    """Zero points and each column's group are stored, even where they say nothing."""

    def scheme(own: Stated) -> Scheme:
        bits = int(own.get("bits", stated.get("bits", 4)))
        return _integers(bits, own.get("group_size", stated.get("group_size", BLOCK)), 16 + bits, 32)

    rules = [
        Rule(
            f"re:{pattern.removeprefix('+:').removeprefix('-:')}", None if pattern[0] == "-" else scheme(own)
        )
        for pattern, own in (stated.get("dynamic") or {}).items()
    ]
    rules += [
        Rule(name, scheme(own) if own.get("bits", 0) < 16 else None)
        for name, own in (stated.get("extra_config") or {}).items()
    ]
    chosen = [name for names in stated.get("modules_in_block_to_quantize") or () for name in _names(names)]
    rules += [Rule(name, scheme({})) for name in chosen]
    return Quantisation(None if chosen else scheme({}), tuple(rules), head=bool(stated.get("lm_head")))


def _float8(stated: Stated) -> Quantisation:
    rows, columns = map(_extent, stated.get("weight_block_size") or (-1, -1))
    experts = [Rule("experts", usual_scheme("mxfp4"))] * ("fp4" in str(stated.get("expert_dtype")))
    return Quantisation(usual_scheme("float8")._replace(rows=rows, columns=columns), tuple(experts))


def _bitsandbytes(stated: Stated) -> Quantisation:
    """A list of modules to skip replaces the usual one, which has the head."""
    if stated.get("load_in_4bit") or stated.get("_load_in_4bit"):
        scheme = _integers(4, 64, 8 + 32 / 256 if stated.get("bnb_4bit_use_double_quant") else 32)
    else:
        scheme = _integers(8, -1, 32)._replace(activations="int8")
    skipped = stated.get("llm_int8_skip_modules")
    return Quantisation(scheme, tuple(Rule(name, None) for name in _names(skipped)), head=skipped is not None)


def _compressed_tensors(stated: Stated) -> Quantisation:
    """A group that names modules comes before one that names their class."""
    usual, rules = None, []
    for group in (stated.get("config_groups") or {}).values():
        scheme = group.get("weights") and _compressed(group["weights"], group.get("input_activations") or {})
        for target in _names(group.get("targets") or "Linear"):
            if target == "Linear":
                usual = scheme
            elif not target[0].isupper():
                rules.append(Rule(target, scheme))
    return Quantisation(usual, tuple(rules), head=True)


def _compressed(weights: Stated, activations: Stated) -> Scheme:
    bits, group = int(weights.get("num_bits", 8)), weights.get("group_size")
    strategy = weights.get("strategy") or ("tensor" if not group else "group")
    block: dict[str, Any] = {
        "tensor": (-1, -1),
        "channel": (1, -1),
        "block": weights.get("block_structure", ()),
    }
    rows, columns = map(_extent, block.get(strategy, (1, group)))
    if weights.get("type", "int") == "int":
        zero_bits = 0 if weights.get("symmetric", True) else bits
        scheme = _integers(bits, -1, 16 + zero_bits, 32 * (weights.get("actorder") in ("group", True)))
    elif bits == 4:
        scheme = usual_scheme("mxfp4" if group == 32 else "nvfp4")
    else:
        scheme = Scheme("float8", 8, scale_bits=8 if group == 32 else 16)
    multiplied = f"{activations.get('type', 'int')}{activations.get('num_bits', 8)}" if activations else ""
    is_narrow = multiplied in ("int8", "float8", "float4")
    return scheme._replace(rows=rows, columns=columns, activations=multiplied if is_narrow else "")


def _named_scheme(algorithm: object, group: Any = None) -> Scheme | None:
    """By ModelOpt's names."""
    float8, awq = usual_scheme("float8"), _integers(4, group or BLOCK, 32)
    return {
        "FP8": float8,
        "FP8_PER_CHANNEL_PER_TOKEN": float8._replace(rows=1),
        "FP8_PB_WO": usual_scheme("float8", block_scales=True),
        "FP8_BLOCK_SCALES": usual_scheme("float8", block_scales=True),
        "MXFP8": float8._replace(rows=1, columns=32, scale_bits=8),
        "NVFP4": usual_scheme("nvfp4"),
        "NVFP4_AWQ": usual_scheme("nvfp4"),
        "W4A16_NVFP4": usual_scheme("nvfp4", activations=False),
        "W4A8_NVFP4_FP8": usual_scheme("nvfp4")._replace(activations="float8"),
        "MXFP4": usual_scheme("mxfp4"),
        "W4A8_MXFP4_FP8": usual_scheme("mxfp4")._replace(activations="float8"),
        "W4A16_AWQ": awq,
        "W4A8_AWQ": awq._replace(activations="float8"),
        "W8A16": usual_scheme("int8"),
        "W8A8_SQ_PER_CHANNEL": usual_scheme("int8", activations=True),
    }.get(str(algorithm).upper())


def _modelopt(stated: Stated) -> Quantisation | None:
    if layers := stated.get("quantized_layers"):
        rules = [
            Rule(name, _named_scheme(own["quant_algo"], own.get("group_size")))
            for name, own in layers.items()
        ]
        return Quantisation(None, tuple(rules), head=True) if all(rule.scheme for rule in rules) else None
    scheme = _named_scheme(stated.get("quant_algo"), stated.get("group_size"))
    return scheme and Quantisation(scheme)


def _quark(stated: Stated) -> Quantisation:
    def described(part: Stated) -> Iterator[tuple[str, Any]]:
        kind, bits = re.findall(r"(fp|int)(\d)", part["dtype"])[0]
        yield from {"type": "int" if kind == "int" else "float", "num_bits": bits}.items()
        yield "strategy", str(part.get("qscheme")).removeprefix("per_")
        yield "group_size", part.get("group_size")

    own = stated["global_quant_config"]
    activations = dict(described(own["input_tensors"])) if own.get("input_tensors") else {}
    return Quantisation(_compressed(dict(described(own["weight"])), activations), head=True)


_METHODS: dict[str, Callable[[Stated], Quantisation | None]] = {
    "awq awq-marlin": _awq,
    "gptq gptq-marlin auto-round": _gptq,
    "fp8": _float8,
    "fbgemm-fp8": lambda _: Quantisation(usual_scheme("float8")._replace(rows=1)),
    "eetq": lambda _: Quantisation(usual_scheme("int8")),
    "mxfp4": lambda _: Quantisation(usual_scheme("mxfp4"), experts_only=True),
    "nvfp4 mxfp8": lambda stated: Quantisation(_named_scheme(stated["quant_method"])),
    "bitsandbytes bitsandbytes-4bit bitsandbytes-8bit": _bitsandbytes,
    "compressed-tensors": _compressed_tensors,
    "modelopt modelopt-fp4 modelopt-fp8 modelopt-mixed": _modelopt,
    "quark": _quark,
}
