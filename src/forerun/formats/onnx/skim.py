"""Parse an ONNX file without its weights, by seeking past them in protobuf's wire format."""

from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from forerun.errors import InputError
from forerun.graph.graph import check_node_count

MAX_NESTING = 30
"""Of subgraphs. Protobuf parses 100 levels of messages, and each subgraph takes three."""

_KEPT_BYTES = 10_240  # 1,024 integers at their longest, so that every shape constant survives
_VARINT, _FIXED64, _DELIMITED, _FIXED32 = 0, 1, 2, 5

# The fields, by number, through which each kind of message can hold a tensor.
_HOLDERS = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {},
}
_DATA_FIELDS = frozenset({4, 5, 6, 7, 9, 10, 11})
_FOREIGN = "it is not an ONNX model, or it is damaged"


def skim(path: Path) -> onnx.ModelProto:
    """The model in the file, in which large tensors keep their name, type and shape alone."""
    try:
        with path.open("rb") as stream:
            skimmed = _without_data(stream, path.stat().st_size, "model", 0, _KEPT_BYTES)
        return onnx.ModelProto.FromString(skimmed)
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    except DecodeError:
        # Protobuf gives no cause. Walking into every message finds it, if it is the nesting.
        _without_data(BytesIO(skimmed), len(skimmed), "model", 0, 0)
        raise InputError(_FOREIGN) from None


def too_deep() -> InputError:
    return InputError(f"its subgraphs are nested more than {MAX_NESTING} deep, which is the limit")


def _without_data(stream: BinaryIO, size: int, kind: str, depth: int, most: int) -> bytes:
    """The next `size` bytes, which are one message, less its data of more than `most` bytes."""
    if depth > 3 * MAX_NESTING + 6:
        raise too_deep()
    kept = bytearray()
    end = stream.tell() + size
    nodes = 0
    while stream.tell() < end:
        tag = _read_varint(stream)
        field, wire_type = divmod(tag, 8)
        if not field or wire_type not in (_VARINT, _FIXED64, _DELIMITED, _FIXED32):
            raise InputError(_FOREIGN)
        is_data = kind == "tensor" and field in _DATA_FIELDS
        if wire_type != _DELIMITED:
            if wire_type == _VARINT:
                number = _varint(_read_varint(stream))
            else:
                number = stream.read(4 if wire_type == _FIXED32 else 8)
            kept += b"" if is_data else _varint(tag) + number
            continue
        length = _read_varint(stream)
        inner = _HOLDERS[kind].get(field)
        if (missing := stream.tell() + length - end) > 0:
            cut_short = kind == "model" and kept.startswith(b"\x08")  # ir_version comes first
            raise InputError(f"it is truncated: {missing:,} bytes are missing" if cut_short else _FOREIGN)
        if inner == "node":
            check_node_count(nodes := nodes + 1)
        if is_data and (length > most or field == onnx.TensorProto.STRING_DATA_FIELD_NUMBER):
            stream.seek(length, 1)
            continue
        if inner and length > most:
            content = _without_data(stream, length, inner, depth + 1, most)
        else:
            content = stream.read(length)
        kept += _varint(tag) + _varint(len(content)) + content
    return bytes(kept)


def _read_varint(stream: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            raise InputError("it is truncated, or is not an ONNX model")
        number |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return number
    raise InputError(_FOREIGN)


def _varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
