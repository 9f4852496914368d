"""The data of an ONNX model's tensors: finding it, standing in for it, and saving a model with it."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path

import onnx
from google.protobuf.message import Message
from onnx import TensorProto

from forerun.errors import some_of
from forerun.formats.onnx.tensors import locate, spec_of, text
from forerun.formats.stand_ins import real_stand_in, seeded_by
from forerun.graph.tensor import is_float

MOST_INLINE_BYTES = 1_800_000_000
"""Of weights in the model's own file, which protobuf limits to 2 GiB."""

_HOLDERS = ("FunctionProto", "GraphProto", "NodeProto", "AttributeProto", "SparseTensorProto", "TensorProto")
_SMALL_BYTES = 8192  # runtimes read sizes and axes from the model itself, so these stay in it
_ALIGNMENT = 4096  # lets a runtime map the data


def tensors_of(message: Message) -> Iterator[TensorProto]:
    """Every stored tensor of a model: initializers and attributes, in subgraphs and functions too."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name in _HOLDERS:
            for inner in (value,) if isinstance(value, Message) else value:
                yield from tensors_of(inner)


def _is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def absent_weights(model: onnx.ModelProto, source: Path | None) -> list[str]:
    """The tensors whose external data cannot be had. `source` is the file that the model came from."""
    return [text(t.name) for t in tensors_of(model) if _is_external(t) and not locate(t, source)]


def stand_in_warnings(absent: list[str]) -> list[str]:
    cause = f"the data of {some_of(absent, 3)} is not in the model's folder"
    return (
        [f"{cause}, so random weights are used: the times are valid, but the outputs mean nothing"]
        if absent
        else []
    )


def stand_in(tensor: TensorProto) -> bytes:
    name, spec = text(tensor.name), spec_of(tensor)
    if spec.dtype in ("float16", "bfloat16", "float32", "float64"):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        return real_stand_in(name, spec).astype(dtype, copy=False).tobytes()
    if spec.bytes <= spec.size and spec.dtype != "bool" and not is_float(spec.dtype):
        return seeded_by(name).bytes(spec.bytes)
    return bytes(spec.bytes)  # zero is a valid index into anything


def _data(tensor: TensorProto, source: Path | None) -> bytes:
    if not _is_external(tensor):
        return tensor.raw_data
    if not (found := locate(tensor, source)):
        return stand_in(tensor)
    with found[0].open("rb") as file:
        file.seek(found[1])
        return file.read(spec_of(tensor).bytes)


def save(model: onnx.ModelProto, path: Path, source: Path | None = None) -> None:
    """Write a model that needs nothing from `source`. Large weights go to PATH.data. Alters the model."""
    tensors, beside = list(tensors_of(model)), path.with_name(f"{path.name}.data")
    too_large = sum(spec_of(tensor).bytes for tensor in tensors) > MOST_INLINE_BYTES
    with beside.open("wb") if too_large else nullcontext() as file:
        for tensor in tensors:
            if not (_is_external(tensor) or (file and tensor.HasField("raw_data"))):
                continue
            data = _data(tensor, source)
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
            if file and len(data) > _SMALL_BYTES:
                tensor.raw_data, offset = b"", file.seek(-file.tell() % _ALIGNMENT, 1)
                onnx.external_data_helper.set_external_data(tensor, beside.name, offset, file.write(data))
                tensor.ClearField("raw_data")
            else:
                tensor.raw_data = data
    path.write_bytes(model.SerializeToString())
