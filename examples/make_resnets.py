"""Writes the two ONNX files that the manual's examples read.

They are ResNet-50 as it was first published (v1), and as it is usually run (v1.5), which takes the stride of
a block in its 3x3 convolution. Each weight is filled in when the file is loaded, so the files are tiny.
"""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

STAGES = ((64, 3), (128, 4), (256, 6), (512, 3))  # the width and the number of blocks


def resnet50(strides_in_3x3: bool) -> onnx.ModelProto:
    nodes, shapes = [], {}

    def add(op_type, name, *inputs, **attributes):
        nodes.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def weight(name, *shape):
        """Each has a value of its own, or ONNX Runtime would merge those of one shape."""
        stated = "x".join(map(str, shape))
        shapes[stated] = numpy_helper.from_array(np.array(shape), stated)
        value = np.array([(1 + 1e-5 * len(nodes)) / math.prod(shape[1:])], np.float32)
        return add("ConstantOfShape", name, stated, value=numpy_helper.from_array(value))

    def conv(name, x, inputs, outputs, size, stride=1):
        kernel, bias = weight(f"{name}/weight", outputs, inputs, size, size), weight(f"{name}/bias", outputs)
        return add("Conv", f"{name}/conv", x, kernel, bias, strides=[stride] * 2, pads=[size // 2] * 4)

    def block(name, x, inputs, width, stride):
        first, second = (1, stride) if strides_in_3x3 else (stride, 1)
        y = add("Relu", f"{name}/conv1/relu", conv(f"{name}/conv1", x, inputs, width, 1, first))
        y = add("Relu", f"{name}/conv2/relu", conv(f"{name}/conv2", y, width, width, 3, second))
        y = conv(f"{name}/conv3", y, width, 4 * width, 1)
        if inputs != 4 * width:
            x = conv(f"{name}/shortcut", x, inputs, 4 * width, 1, stride)
        return add("Relu", f"{name}/relu", add("Add", f"{name}/add", x, y))

    x, channels = add("Relu", "stem/relu", conv("stem", "image", 3, 64, 7, 2)), 64
    x = add("MaxPool", "stem/pool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, (width, blocks) in enumerate(STAGES, 1):
        for number in range(blocks):
            x = block(f"layer{stage}.{number}", x, channels, width, 2 if stage > 1 and number == 0 else 1)
            channels = 4 * width
    x = add("Flatten", "head/flatten", add("GlobalAveragePool", "head/pool", x))
    x = add("Gemm", "head/fc", x, weight("head/weight", 1000, channels), weight("head/bias", 1000), transB=1)
    image = helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 224, 224])
    logits = helper.make_tensor_value_info(x, onnx.TensorProto.FLOAT, [1, 1000])
    graph = helper.make_graph(nodes, "resnet50", [image], [logits], list(shapes.values()))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


if __name__ == "__main__":
    onnx.save(resnet50(strides_in_3x3=True), Path(__file__).with_name("resnet50.onnx"))
    onnx.save(resnet50(strides_in_3x3=False), Path(__file__).with_name("resnet50-v1.onnx"))
