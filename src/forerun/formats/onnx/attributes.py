"""Node attributes as plain, hashable values."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import AttributeProto

from forerun.formats.onnx.tensors import Stored, is_small, stored, text
from forerun.graph.tensor import TensorSpec

_PLAIN: dict[int, Callable[[AttributeProto], Any]] = {
    AttributeProto.INT: lambda attribute: attribute.i,
    AttributeProto.FLOAT: lambda attribute: attribute.f,
    AttributeProto.STRING: lambda attribute: text(attribute.s),
    AttributeProto.INTS: lambda attribute: tuple(attribute.ints),
    AttributeProto.FLOATS: lambda attribute: tuple(attribute.floats),
    AttributeProto.STRINGS: lambda attribute: tuple(map(text, attribute.strings)),
}
_LITERAL_DTYPES = {"value_int": "int64", "value_float": "float32", "value_string": "string"}


def plain_attributes(attributes: Mapping[str, AttributeProto], source: Path | None) -> dict[str, Any]:
    """A tensor NAME gives NAME_dtype and, if it is small, its elements as NAME. Graphs are left out."""
    plain = {}
    for name, attribute in attributes.items():
        if attribute.type in _PLAIN:
            plain[name] = _PLAIN[attribute.type](attribute)
        elif attribute.type == AttributeProto.TENSOR:
            spec, value = stored(attribute.t, source)
            plain[f"{name}_dtype"] = spec.dtype
            if value is not None:
                plain[name] = tuple(value.ravel().tolist())
    return plain


def constant_value(attributes: Mapping[str, AttributeProto], source: Path | None) -> Stored | None:
    """What a `Constant` node holds, in whichever of its attributes."""
    for name, attribute in attributes.items():
        if name in ("value", "sparse_value"):
            return stored(attribute.t if name == "value" else attribute.sparse_tensor, source)
        if (dtype := _LITERAL_DTYPES.get(name.removesuffix("s"))) and attribute.type in _PLAIN:
            literal = _PLAIN[attribute.type](attribute)
            spec = TensorSpec((len(literal),) if isinstance(literal, tuple) else (), dtype)
            numeric = attribute.type not in (AttributeProto.STRING, AttributeProto.STRINGS)
            return Stored(spec, np.array(literal).astype(dtype) if numeric and is_small(spec) else None)
    return None
