"""Small models and task graphs for tests."""

import json
from pathlib import Path

import onnx
from onnx import TensorProto, helper

import forerun
from forerun.formats.tasks import task_graph

RESNET = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"


def task_document(*tasks):
    return {"format": "forerun-tasks", "version": 1, "tasks": list(tasks)}


def task_text(*tasks):
    return json.dumps(task_document(*tasks), indent=1)


def task(name, time_ns=10, *inputs, **more):
    return {"name": name, "time_ns": time_ns, "inputs": list(inputs), **more}


def task_workload(*tasks):
    return forerun.Workload(task_graph(task_document(*tasks)), policy="priority")


def onnx_model(nodes, inputs, outputs, weights=None, dtype=TensorProto.FLOAT):
    """`inputs` and `weights` map names to shapes. The weights' data is in a file that is not there."""
    stored = []
    for name, shape in (weights or {}).items():
        stored.append(TensorProto(name=name, dims=shape, data_type=dtype, data_location=TensorProto.EXTERNAL))
        stored[-1].external_data.add(key="location", value="missing.bin")
    graph = helper.make_graph(
        nodes,
        "sample",
        [helper.make_tensor_value_info(name, dtype, shape) for name, shape in inputs.items()],
        [helper.make_tensor_value_info(name, dtype, None) for name in outputs],
        stored,
    )
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("com.example", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def node(op_type, inputs, output, **attributes):
    """A node named as its output."""
    return helper.make_node(op_type, inputs.split(), [output], name=output, **attributes)
