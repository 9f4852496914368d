"""What a model can be asked, and what it was asked: mode, engine, element type and dimensions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from forerun.errors import InputError, UnknownNameError, suggest
from forerun.formats import messages
from forerun.formats.hf.checkpoint import Checkpoint
from forerun.formats.messages import flag
from forerun.graph.tensor import FLOATS
from forerun.graph.workload import Bindings

TRACED_DTYPE = "bfloat16"
"""Traces are made in this type, and serve every other, since it stands nowhere else in a model."""
IMAGE_DIMS = ("height", "width")

_MOST_ABSORBED = 128
"""With more new tokens than about this, expanding a latent cache is less work than attending to it."""
_MODES = ("prefill", "decode", "train")

Kind = Literal["first", "next", "train"]
"""A pass with no cache yet, one that adds to a cache, and a training step."""
Variant = Kind | Literal["train-on-cpu"]


class Facts(NamedTuple):
    architecture: str
    """The class in transformers."""
    differs_in_float16: bool
    """Whether it then keeps weights in float32 that it does not keep so beside bfloat16."""
    has_scans: bool
    """Whether it has recurrent layers, for which engines have kernels."""
    generates: bool
    has_encoder: bool
    dims: Sequence[str]
    image: Sequence[int]
    """The usual height and width, if it takes pictures."""
    context_limit: int | None
    vocabulary: int
    warnings: Sequence[str]
    notes: Sequence[str]


class Setting(NamedTuple):
    mode: str
    engine: str
    dtype: str
    """Of the weights of products."""
    compute_dtype: str
    dims: Mapping[str, int]

    @property
    def kind(self) -> Kind:
        return "train" if self.mode == "train" else "next" if self.dims.get("context") else "first"

    @property
    def trace(self) -> str:
        """An engine that fuses starts from a trace with attention as one op, and no Python variables."""
        if self.mode == "train" or self.engine.startswith(("eager", "unfused")):
            return "eager"
        return "absorbed" if self.kind == "next" and self.dims["seq"] <= _MOST_ABSORBED else "serving"

    @property
    def symbols(self) -> dict[str, int]:
        """A trace's names for the dimensions. `length` is the first pass's, whose cache the next reads."""
        symbols = {name: size for name, size in self.dims.items() if name not in ("seq", "context")}
        if self.kind == "next":
            return symbols | {"length": self.dims["context"], "seq": self.dims["seq"]}
        return symbols | ({"length": self.dims["seq"]} if "seq" in self.dims else {})


def _choice(option: str, given: str | None, choices: Sequence[str]) -> str:
    if (name := (given or choices[0]).strip().lower()) not in choices:
        raise InputError(f'unknown --{option} "{given}"; the choices are {", ".join(choices)}')
    return name


def setting_of(name: str, facts: Facts, stored: Checkpoint, bindings: Bindings) -> tuple[Setting, list[str]]:
    """The setting, and warnings."""
    for option, given in ("shape", bindings.shapes), ("branch", bindings.branches), ("trips", bindings.trips):
        if given:
            problem = f"--{option} is not for hf: models; {name} has --dim {', '.join(facts.dims)}"
            raise UnknownNameError(problem, next(iter(given)))
    mode, engine = _choice("mode", bindings.mode, _MODES), bindings.engine or "eager"
    if mode == "decode" and not facts.generates:
        raise InputError(
            f"{name} is a {facts.architecture}, which generates no tokens; leave out --mode decode"
        )
    dims, warnings = _dims(name, facts, mode, bindings.dims)
    warnings += _doubts(name, facts, mode, dims)
    scheme = stored.quantisation and stored.quantisation.main_scheme
    if scheme and mode == "train" and not (bindings.dtype or bindings.lora):
        scheme = None
        warnings.append(f"the checkpoint is quantised, but a training step is predicted in {stored.dtype}")
    dtype = bindings.dtype or (scheme.dtype if scheme else stored.dtype or "float32")
    if not (bindings.dtype or stored.dtype):
        warnings.append(
            "config.json states no dtype, so float32 is a guess; give the checkpoint's with --dtype"
        )
    if dtype in FLOATS:
        compute_dtype = dtype
    elif scheme and scheme.dtype == dtype and stored.dtype:
        compute_dtype = stored.dtype
        warnings += stored.warnings
    elif mode == "train" and stored.dtype == "bfloat16":  # training in float16 would need a scaled loss
        compute_dtype = stored.dtype
    else:  # every GPU has float16, and kernels for integer weights use it
        compute_dtype = "float16" if dtype.startswith("int") or stored.dtype == "float16" else "bfloat16"
    return Setting(mode, engine, dtype, compute_dtype, dims), [*facts.warnings, *warnings]


def _doubts(name: str, facts: Facts, mode: str, dims: Mapping[str, int]) -> Iterator[str]:
    """Sizes that can be predicted, but are seldom what was meant."""
    new = dims.get("seq", 0)
    tokens = new + dims.get("context", 0)
    if facts.context_limit and tokens > facts.context_limit:
        yield f"{tokens:,} tokens are more than the {facts.context_limit:,} that {name} supports"
    if new > 1 and mode == "decode":
        yield (
            f"each step processes {new:,} new tokens at once; for ordinary generation, leave seq at 1 and "
            "set context"
        )
    if new > 1 and mode == "prefill" and facts.has_encoder and facts.generates:
        remedy = "give source alone" if "source" in dims else "leave out seq"
        yield f"the decoder takes {new:,} tokens at once; for the start of generation, {remedy}"


def _dims(name: str, facts: Facts, mode: str, given: Mapping[str, int]) -> tuple[dict[str, int], list[str]]:
    for dim, size in given.items():
        if dim not in facts.dims:
            raise UnknownNameError(f'{name} has no dimension named "{dim}"{suggest(dim, facts.dims)}', dim)
        if size < 1 and (dim != "context" or mode == "decode"):
            raise InputError(f"{flag('dim', dim, size)} must be at least 1")
    if mode == "train" and given.get("context"):
        raise InputError("a training step has no cache, so it takes no context; its length is seq")
    length, meaning = "seq", "length of the input"
    if mode == "decode":
        length, meaning = "context", "tokens in the cache"
    elif mode == "prefill" and facts.has_encoder and facts.generates and "seq" not in given:
        length = "source"  # the decoder starts from one token
    if length in facts.dims and length not in given:
        raise InputError(f"{mode} of {name} needs the {meaning}; add {flag('dim', length, 'N')}")
    assumed = {"batch": 1, "source": given.get(length, 1)}
    usual = {"seq": 1, **dict(zip(IMAGE_DIMS, facts.image, strict=False))}
    warnings = [
        messages.taken_as(dim, size)
        for dim, size in assumed.items()
        if dim in facts.dims and dim not in given
    ]
    dims = {**assumed, **usual, **given}
    return {dim: dims[dim] for dim in facts.dims if dims.get(dim)}, warnings
