"""TensorFlow's message classes, made from stored schemas. They are not its own, so exchange bytes with it."""

import gzip
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from forerun.graph.tensor import BITS


def stored(name: str) -> bytes:
    return gzip.decompress(files(__package__).joinpath("schema", f"{name}.binpb.gz").read_bytes())


POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(stored("messages")).file:
    POOL.Add(_file)


def message_class(name: str) -> Any:
    return message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"tensorflow.{name}"))


AttrValue = message_class("AttrValue")
CostGraphDef = message_class("CostGraphDef")
FunctionDef = message_class("FunctionDef")
GraphDef = message_class("GraphDef")
MetaGraphDef = message_class("MetaGraphDef")
NodeDef = message_class("NodeDef")
OpDef = message_class("OpDef")
OpList = message_class("OpList")
RunMetadata = message_class("RunMetadata")
SavedModel = message_class("SavedModel")
StepStats = message_class("StepStats")
TensorProto = message_class("TensorProto")

_SPELLINGS = {"float": "float32", "double": "float64", "half": "float16"}
_SPELLINGS |= {f"q{name}": name for name in ("int8", "uint8", "int16", "uint16", "int32")}


def _dtype_name(enum_name: str) -> str:
    name = enum_name.removeprefix("DT_").removesuffix("_REF").lower().replace("_", "")
    name = _SPELLINGS.get(name, name).replace("b11", "").replace("e2m1fn", "e2m1")
    return name if name in BITS else "unknown"


DTYPES: dict[int, str] = {
    value.number: _dtype_name(value.name) for value in POOL.FindEnumTypeByName("tensorflow.DataType").values
}
"""forerun's element type for each DataType. Quantised and reference types are their plain ones."""

DTYPE_NUMBERS: dict[str, int] = {name: number for number, name in sorted(DTYPES.items(), reverse=True)}
DTYPE_NUMBERS |= {"uint16": 17}  # its quantised form has the lower number
