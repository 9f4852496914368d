"""What every reader says of sizes that are open, unknown or wrongly given, and the flags that set them."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from urllib.parse import unquote

from forerun.errors import InputError, UnknownNameError, some_of, suggest
from forerun.graph.tensor import Shape


def flag(option: str, name: str, value: object) -> str:
    """As it must be typed in a shell."""
    return f"--{option} {shlex.quote(f'{name}={value}')}"


def shape_flag(tensor: str, shape: Shape | None) -> str:
    dims = "N,N,..." if shape is None else ",".join("N" if dim is None else str(dim) for dim in shape)
    return flag("shape", tensor, dims)


def matches_shape(given: Sequence[int | None], shape: Sequence[int | str | None] | None) -> bool:
    """Whether a given shape has the rank, and the fixed dimensions, of another."""
    return shape is None or (
        len(given) == len(shape)
        and all(a == b for a, b in zip(given, shape, strict=True) if isinstance(b, int))
    )


def check_extents(what: str, extents: Sequence[int]) -> None:
    if not all(0 <= extent < 2**63 for extent in extents):
        raise InputError(f"{what} is out of range: a size is from 0 to 2^63 - 1")


HOW_TO_EXPORT = 'save it with torch.export.save(torch.export.export(module, inputs), "model.pt2")'
FOR_GGUF = (
    "forerun does not read GGUF; name the model that it was made from as hf:ORG/NAME, "
    "with --engine serving and --dtype int4 or int8"
)
_MOST_OPEN_TENSORS = 8
_HUB_ADDRESS = re.compile(
    r"(?:https?:/+)?(?:www\.)?(?:huggingface|hf)\.co/(?P<name>[\w.-]+(?:/(?!(?:tree|blob|resolve)/)[\w.-]+)?)"
    r"(?:/(?:tree|blob|resolve|raw|commit)/(?P<revision>refs/\w+/[\w.-]+|[\w.-]+))?(?:[/?#].*)?"
)


def hub_name_in(address: str) -> str | None:
    """ORG/NAME or ORG/NAME@REVISION, if this is the address of a model's page on the Hugging Face hub."""
    if not (found := _HUB_ADDRESS.fullmatch(unquote(address))):
        return None
    return found["name"] if found["revision"] in (None, "main") else f"{found['name']}@{found['revision']}"


def unknown_dimension(name: str, hint: str) -> InputError:
    return UnknownNameError(f'no dimension is named "{name}"{hint}', name)


def unknown_tensor(name: str, known: Iterable[str]) -> InputError:
    return UnknownNameError(f'no tensor is named "{name}"{suggest(name, known)}', name)


def contradiction(tensor: str, given: Sequence[int | None], found: object) -> str:
    return f"{shape_flag(tensor, tuple(given))} contradicts the model, where it is {found}"


def open_inputs(inputs: Sequence[str], first_shape: object, flags: Iterable[str]) -> InputError:
    others = f" (and {len(inputs) - 1} more)" if len(inputs) > 1 else ""
    to_add = some_of(dict.fromkeys(flags), 64).replace(", --", " --")
    described = f'input "{inputs[0]}"{others} has shape {first_shape}'
    return InputError(f"{described}, with dimensions that have no value; add {to_add}")


def open_feed(tensor: str, shape: Shape | None) -> InputError:
    return InputError(f'the shape of fed tensor "{tensor}" is not known; add {shape_flag(tensor, shape)}')


def taken_as(dimension: str, size: int) -> str:
    return f'dimension "{dimension}" is taken as {size:,}; set it with {flag("dim", dimension, "N")}'


def batch_changed(fixed: int, batch: int) -> str:
    return f"the batch was changed from the model's fixed {fixed:,} to {batch:,}"


def counted_as_one(inputs: Iterable[str]) -> str:
    return f"the size of input {some_of(inputs)} is not known, so its unknown dimensions count as 1"


def open_sizes(tensors: Sequence[tuple[str, Shape | None, str]]) -> Iterator[str]:
    """Warnings for the tensors at which shapes stop being known, each with its shape so far and the cause."""
    for tensor, shape, cause in tensors[:_MOST_OPEN_TENSORS]:
        yield f'the size of "{tensor}" {cause}; give it with {shape_flag(tensor, shape)}'
    if rest := tensors[_MOST_OPEN_TENSORS:]:
        yield f"more tensors need --shape: {some_of(tensor for tensor, _, _ in rest)}"
