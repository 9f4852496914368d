"""Regenerate what forerun stores of TensorFlow: its message schemas and its op signatures.

Run `python scripts/tensorflow_schema.py` with the TensorFlow release to follow installed.
"""

import gzip
from importlib import import_module
from pathlib import Path

import tensorflow as tf
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tensorflow.core.framework.op_def_pb2 import OpList
from tensorflow.python.client import pywrap_tf_session

FOLDER = Path(__file__).parents[1] / "src/forerun/formats/tensorflow/schema"
ROOTS = ("protobuf.saved_model", "protobuf.config", "grappler.costs.op_performance_data")
NOTICE = """\
messages.binpb.gz and ops.binpb.gz are derived from TensorFlow {version}: the descriptors of its protocol
buffer schemas, and the signatures of its ops without their documentation.
scripts/tensorflow_schema.py writes them, and this notice.

Copyright 2015 The TensorFlow Authors. All Rights Reserved.

They are used under the Apache License, Version 2.0, of which forerun's LICENSE file is a copy
(also at http://www.apache.org/licenses/LICENSE-2.0), and come without warranties or conditions of any kind.
"""


def message_schemas() -> FileDescriptorSet:
    """Each file comes after those that it imports."""
    schemas = FileDescriptorSet()

    def add(file) -> None:
        if all(file.name != added.name for added in schemas.file):
            for dependency in file.dependencies:
                add(dependency)
            file.CopyToProto(schemas.file.add())

    for root in ROOTS:
        add(import_module(f"tensorflow.core.{root}_pb2").DESCRIPTOR)
    return schemas


def op_signatures() -> OpList:
    registered = OpList.FromString(pywrap_tf_session.TF_GetBuffer(pywrap_tf_session.TF_GetAllOpList()))
    kept = OpList()
    for op in sorted(registered.op, key=lambda op: op.name):
        signature = kept.op.add(name=op.name, is_stateful=op.is_stateful)
        for side in ("input_arg", "output_arg"):
            for argument in getattr(op, side):
                argument.ClearField("description")
                argument.ClearField("experimental_full_type")
                getattr(signature, side).append(argument)
        for attribute in op.attr:
            default = attribute.default_value if attribute.HasField("default_value") else None
            signature.attr.add(name=attribute.name, type=attribute.type, default_value=default)
    return kept


if __name__ == "__main__":
    for name, message in (("messages", message_schemas()), ("ops", op_signatures())):
        packed = gzip.compress(message.SerializeToString(deterministic=True), mtime=0)
        (FOLDER / f"{name}.binpb.gz").write_bytes(packed)
    (FOLDER / "NOTICE").write_text(NOTICE.format(version=tf.__version__))
