"""Keras models and training steps: every shape beside TensorFlow's, and ResNet-50 beside its ONNX twin.

    python benchmarks/keras_models.py [--json] [--only NAME ...]

The graphs are read without the shapes that TensorFlow records, so all are forerun's own inference.
"""

import argparse
import json
import sys
import time

import keras
import numpy as np
import onnx
import tensorflow as tf

import forerun
from forerun.formats.tensorflow.live import self_contained
from forerun.graph.registry import lacks_rule

BATCH = 2
APPLICATIONS = (
    *("ResNet50", "MobileNetV2", "MobileNetV3Small", "EfficientNetB0", "EfficientNetV2B0", "DenseNet121"),
    *("InceptionV3", "Xception", "VGG16", "ConvNeXtTiny", "NASNetMobile"),
)


def compare_shapes(function) -> dict:
    """`wrong` has each tensor of a concrete function that TensorFlow knows better, or differently."""
    graph_def = self_contained(function)
    for node in (*graph_def.node, *(n for each in graph_def.library.function for n in each.node_def)):
        if "_output_shapes" in node.attr:
            del node.attr["_output_shapes"]
    started = time.perf_counter()
    graph = forerun.load(graph_def).graph
    seconds = time.perf_counter() - started
    tensors = [tensor for op in function.graph.get_operations() for tensor in op.outputs]
    wrong = [
        f"{tensor.name} ({tensor.op.type}): {spec}, not {tensor.shape}"
        for tensor in tensors
        if not tf.TensorShape((spec := graph.spec(tensor.name)).shape).is_subtype_of(tensor.shape)
        or spec.dtype != tensor.dtype.name
    ]
    return {
        "tensors": len(tensors),
        "wrong": wrong,
        "open": sorted({op.type for op in graph.ops if not all(spec.known for spec in op.outputs)}),
        "without_rule": sorted({op.type for op in graph.ops if lacks_rule(op)}),
        "seconds": round(seconds, 3),
    }


def input_spec(model):
    return tf.TensorSpec((BATCH, *model.inputs[0].shape[1:]), model.inputs[0].dtype)


def forward(model):
    return tf.function(lambda x: model(x, training=False)).get_concrete_function(input_spec(model))


def training_step(model, optimizer):
    optimizer.build(model.trainable_variables)

    @tf.function
    def step(x, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(
                keras.losses.sparse_categorical_crossentropy(labels, model(x, training=True))
            )
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    return step.get_concrete_function(input_spec(model), tf.TensorSpec((BATCH,), tf.int32))


def transformer(layers=4, width=128, length=64):
    tokens = keras.Input((length,), dtype="int32")
    x = keras.layers.Embedding(1000, width)(tokens)
    for _ in range(layers):
        attended = keras.layers.MultiHeadAttention(4, width // 4, dropout=0.1)(x, x, use_causal_mask=True)
        x = keras.layers.LayerNormalization()(x + attended)
        x = x + keras.layers.Dense(width)(keras.layers.Dense(4 * width, activation="gelu")(x))
    pooled = keras.layers.GlobalAveragePooling1D()(x)
    return keras.Model(tokens, keras.layers.Dense(10, activation="softmax")(pooled))


def recurrent():
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((12,), dtype="int32"),
            layers.Embedding(100, 8, mask_zero=True),
            layers.Bidirectional(layers.LSTM(6, return_sequences=True)),
            layers.GRU(5),
            layers.Dense(3, activation="softmax"),
        ]
    )


def onnx_resnet50() -> onnx.ModelProto:
    """As Keras builds it, with the stride of each stage in its first 1×1. Only the matrix work is there."""
    nodes, weights = [], []

    def add(op_type, *inputs, **attributes):
        nodes.append(onnx.helper.make_node(op_type, inputs, [f"t{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def weight(*shape):
        weights.append(onnx.numpy_helper.from_array(np.zeros(shape, np.float32), f"w{len(weights)}"))
        return weights[-1].name

    def conv(x, inputs, outputs, size, stride=1):
        return add("Conv", x, weight(outputs, inputs, size, size), strides=[stride] * 2, pads=[size // 2] * 4)

    x = add("MaxPool", conv("image", 3, 64, 7, 2), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            shortcut = x if block else conv(x, channels, 4 * width, 1, stride)
            x = conv(conv(conv(x, channels, width, 1, stride), width, width, 3), width, 4 * width, 1)
            x, channels = add("Add", x, shortcut), 4 * width
    x = add("MatMul", add("Flatten", add("GlobalAveragePool", x)), weight(channels, 1000))
    image, scores = (
        onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
        for name, shape in (("image", (1, 3, 224, 224)), (x, (1, 1000)))
    )
    return onnx.helper.make_model(onnx.helper.make_graph(nodes, "resnet50", [image], [scores], weights))


def resnet_beside_onnx() -> dict:
    model = keras.applications.ResNet50(weights=None)
    ours, theirs = (forerun.predict(each, on="h100-sxm") for each in (model, onnx_resnet50()))
    figures = {
        "matrix_flops": (ours.matrix_flops, theirs.matrix_flops),
        "parameters": (ours.parameters, model.count_params()),
    }
    return {**figures, "wrong": [name for name, (a, b) in figures.items() if a != b]}


def application(name):
    side = 299 if "ception" in name else 224
    return getattr(keras.applications, name)(weights=None, input_shape=(side, side, 3))


INSTANCES = {
    **{name: lambda name=name: compare_shapes(forward(application(name))) for name in APPLICATIONS},
    "transformer": lambda: compare_shapes(forward(transformer())),
    "recurrent": lambda: compare_shapes(forward(recurrent())),
    "train/MobileNetV3Small": lambda: compare_shapes(
        training_step(application("MobileNetV3Small"), keras.optimizers.SGD(momentum=0.9))
    ),
    "train/transformer": lambda: compare_shapes(training_step(transformer(), keras.optimizers.Adam())),
    "train/recurrent": lambda: compare_shapes(training_step(recurrent(), keras.optimizers.RMSprop())),
    "ResNet50/onnx": resnet_beside_onnx,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--only", nargs="+", choices=INSTANCES, default=list(INSTANCES))
    options, failed = parser.parse_args(), False
    for name in options.only:
        row = INSTANCES[name]()
        failed |= bool(row["wrong"])
        brief = ", ".join(
            f"{key} {value[:6] if isinstance(value, list) else value}" for key, value in row.items()
        )
        print(json.dumps({"instance": name, **row}) if options.json else f"{name:24} {brief}", flush=True)
        keras.backend.clear_session()
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
