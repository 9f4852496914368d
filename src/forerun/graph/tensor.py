"""Element types and tensor shapes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod

from forerun.errors import InputError, suggest

_TYPES_BY_BITS = {
    # These have no fixed size, or stand for something other than an array of numbers.
    0: "string resource variant unknown",
    2: "int2 uint2",
    4: "int4 uint4 float4e2m1",
    6: "float6e2m3 float6e3m2",
    8: "bool int8 uint8 float8e4m3fn float8e4m3fnuz float8e5m2 float8e5m2fnuz float8e8m0",
    16: "int16 uint16 float16 bfloat16",
    32: "int32 uint32 float32",
    64: "int64 uint64 float64 complex64",
    128: "complex128",
}
BITS = {dtype: bits for bits, dtypes in _TYPES_BY_BITS.items() for dtype in dtypes.split()}

FLOATS = ("float32", "bfloat16", "float16")
"""The types that a whole model can be converted to."""

IMMEDIATE_BYTES = 512
"""Shapes, axes and scalars this small are arguments of kernels rather than tensors in device memory."""

Shape = tuple[int | None, ...]


_SPELLINGS = {
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "w4a16": "int4",
    "w8a16": "int8",
    **dict.fromkeys(("fp8", "fp8e4m3", "fp8e5m2", "float8e4m3fn", "float8e4m3", "float8e5m2"), "float8"),
}


def plain_dtype(flag: str, text: str, choices: Sequence[str]) -> str:
    """The type that a user named, in its one spelling."""
    name = str(text).strip().lower().removeprefix("torch.").replace("_", "")
    if (name := _SPELLINGS.get(name, name)) not in choices:
        raise InputError(f'unknown --{flag} "{text}"; the choices are {", ".join(choices)}')
    return name


def is_float(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


@dataclass(frozen=True, slots=True)
class TensorSpec:
    """A tensor without its data. An unknown dimension is None, and so is a shape of unknown rank."""

    shape: Shape | None
    dtype: str = "float32"
    size: int = field(init=False, repr=False, compare=False)
    """The number of elements, counting unknown dimensions as 1."""
    bytes: int = field(init=False, repr=False, compare=False)
    """The size in bytes. Types narrower than a byte are packed."""

    def __post_init__(self) -> None:
        if not isinstance(self.dtype, str) or self.dtype not in BITS:
            object.__setattr__(self, "dtype", _dtype_name(self.dtype))
        if self.dtype not in BITS:
            raise InputError(f'unknown element type "{self.dtype}"{suggest(self.dtype, BITS)}')
        if self.shape is not None:
            shape = _extents(self.shape)
            if any(extent is not None and extent < 0 for extent in shape):
                raise InputError(f"shape {list(shape)} has a negative dimension")
            object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "size", prod(self.dims))
        object.__setattr__(self, "bytes", (self.size * BITS[self.dtype] + 7) // 8)

    @property
    def known(self) -> bool:
        return self.shape is not None and None not in self.shape

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape with unknown dimensions as 1. Whoever uses it on an unknown shape must say so."""
        return tuple(1 if extent is None else extent for extent in self.shape or ())

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        return f"{self.dtype}[{','.join('?' if extent is None else str(extent) for extent in self.shape)}]"


def _dtype_name(dtype: object) -> str:
    """Of a name in any letter case, or a type of numpy's, torch's or TensorFlow's."""
    name = getattr(
        dtype, "name", dtype.__name__ if hasattr(dtype, "itemsize") and isinstance(dtype, type) else dtype
    )
    return str(name).strip().lower().removeprefix("torch.")


def _extents(shape: Shape) -> Shape:
    """As Python integers, since products of numpy's would wrap around."""
    try:
        given = tuple(shape)
        if (extents := tuple(None if extent is None else int(extent) for extent in given)) == given:
            return extents
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"a shape is a list of whole numbers, with None for one that is unknown, not {shape!r}")


def broadcast_dims(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...]:
    extra = len(first) - len(second)
    return tuple(map(max, (*[1] * -extra, *first), (*[1] * extra, *second)))
