"""Hand-worked counts and bytes of ops that are not matrix work."""

import pytest

from forerun.errors import InputError
from forerun.graph.work import Constant, Copy, Elementwise, Reduction, Transpose, Unknown, View
from tests.onnx_format.work_ops import ints, make_op, spec, work

TABLE, X = (1000, 64), (2, 3, 4)


def test_an_unknown_op_still_moves_its_bytes():
    op = make_op("example.Custom", [(1000,)], (1000,))
    assert (op.work, op.bytes) == (Unknown(), 8_000)


@pytest.mark.parametrize(
    ("name", "inputs", "output", "expected"),
    [
        ("Gather", [TABLE, ints(8)], (8, 64), 2_048 + 64 + 2_048),
        ("Gather", [(2, 64), ints(8)], (8, 64), 512 + 64 + 2_048),
        ("GatherND", [TABLE, ints(8, 1)], (8, 64), 2_048 + 64 + 2_048),
        ("GatherElements", [TABLE, ints(2, 2)], (2, 2), 16 + 32 + 16),
        ("Slice", [TABLE, ints(1), ints(1)], (8, 64), 2_048 + 16 + 2_048),
        ("Pad", [(2, 2), ints(4)], (4, 4), 16 + 32 + 64),
        ("Expand", [(64,), ints(2)], (8, 64), 256 + 16 + 2_048),
        ("Resize", [(1, 1, 100, 100)], (1, 1, 2, 2), 16 + 16),
        ("TensorScatter", [(1, 1000, 64), (1, 1, 64), ints(1)], (1, 1000, 64), 256 + 8 + 256),
        ("RandomUniformLike", [TABLE], TABLE, 256_000),
        ("CastLike", [(8,), spec(TABLE, "float16")], spec((8,), "float16"), 32 + 16),
        ("NegativeLogLikelihoodLoss", [TABLE, ints(1000)], (), 4_000 + 8_000 + 4),
        ("ms.EmbedLayerNormalization", [ints(1, 8), None, TABLE, TABLE], (1, 8, 64), 64 + 3 * 2_048),
        ("ms.RotaryEmbedding", [(1, 8, 128), ints(1), TABLE, TABLE], (1, 8, 128), 2 * 4_096 + 8 + 2 * 2_048),
        (
            "ms.GatherBlockQuantized",
            [spec(TABLE, "int4"), ints(8), (1000, 2)],
            (8, 64),
            256 + 64 + 64 + 2_048,
        ),
        ("ms.GatherBlockQuantized", [spec((1000, 32), "uint8"), ints(8), (1000, 2)], (8, 64), 2_432),
        ("Cast", [spec((1024, 1024), "int4")], spec((1024, 1024), "float16"), 524_288 + 2_097_152),
        ("Cast", [spec((5,), "int4")], spec((5,), "int8"), 3 + 5),
    ],
)
def test_only_what_is_touched_is_charged(name, inputs, output, expected):
    assert make_op(name, inputs, output).bytes == expected


@pytest.mark.parametrize(
    "name", ["Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Dropout", "Cast"]
)
def test_views_are_free(name):
    op = make_op(name, [TABLE], TABLE)
    assert (op.work, op.bytes) == (View(), 0)


def test_shapes_are_constants():
    assert work("Shape", [TABLE], ints(2)) == work("Size", [TABLE], ints()) == Constant()


def test_dropout_works_only_in_training():
    inputs = [X, (), spec((), "bool")]
    assert work("Dropout", inputs, X, values={2: False}) == View()
    assert work("Dropout", inputs, X, values={2: True}).flops == work("Dropout", inputs, X).flops == 72


def test_moving_an_axis_of_one_keeps_the_order():
    assert work("Transpose", [(1, 1, 8, 64)], (1, 8, 1, 64), perm=(0, 2, 1, 3)) == Copy()
    assert work("Transpose", [(8, 64)], (64, 8)) == Transpose()


@pytest.mark.parametrize(
    ("name", "inputs", "output", "attributes", "expected"),
    [
        ("Add", [(4, 1), (8,)], (4, 8), {}, Elementwise(32)),
        ("Sum", [X, X, X], X, {}, Elementwise(24, 2)),
        ("Gelu", [X], X, {"approximate": "tanh"}, Elementwise(24, 8)),
        ("ms.BiasGelu", [X, (4,)], X, {}, Elementwise(24, 6)),
        ("ReduceSum", [X], (2, 4), {}, Reduction(8, 3)),
        ("ReduceMax", [(0, 3)], (0,), {}, Reduction(0, 0)),
        ("Softmax", [X], X, {"opset": 13}, Reduction(6, 4, 5)),
        ("Softmax", [X], X, {"opset": 13, "axis": 1}, Reduction(8, 3, 5)),
        ("Softmax", [X], X, {"opset": 11}, Reduction(2, 12, 5)),
        ("LayerNormalization", [X, (3, 4), (3, 4)], X, {"axis": 1}, Reduction(2, 12, 7)),
        ("SimplifiedLayerNormalization", [X, (4,)], X, {}, Reduction(6, 4, 4)),
        ("ms.SkipLayerNormalization", [X, X, (4,), (4,), (4,)], X, {}, Reduction(6, 4, 9)),
        ("ms.GatedRMSNorm", [X, (2,), X], X, {}, Reduction(12, 2, 7)),
        ("BatchNormalization", [X] + [(3,)] * 4, X, {}, Elementwise(24, 2)),
        ("GroupNormalization", [(2, 6, 4), (6,), (6,)], (2, 6, 4), {"num_groups": 3}, Reduction(6, 8, 7)),
        ("MaxPool", [(1, 2, 8, 8)], (1, 2, 4, 4), {"kernel_shape": (2, 2)}, Reduction(32, 4)),
        ("AveragePool", [(1, 2, 7, 7)], (1, 2, 1, 1), {"kernel_shape": (1000, 1000)}, Reduction(2, 49)),
        ("MaxPool", [(1, 1, 5)], (1, 1, 1), {"kernel_shape": (9,), "dilations": (2,)}, Reduction(1, 3)),
        ("ms.NhwcMaxPool", [(1, 8, 8, 2)], (1, 2, 2, 2), {"kernel_shape": (4, 4)}, Reduction(8, 16)),
        ("TopK", [(3, 100), ints(1)], (3, 8), {}, Reduction(3, 100, 3)),
        ("DFT", [(2, 1024, 1)], (2, 513, 2), {}, Reduction(2, 1024, 50)),
        ("STFT", [(1, 4096, 1), ints(), (256,)], (1, 16, 129, 2), {}, Reduction(16, 256, 40)),
        ("Det", [(2, 3, 3)], (2,), {}, Elementwise(2, 18)),
    ],
)
def test_vector_work(name, inputs, output, attributes, expected):
    assert work(name, inputs, output, **attributes) == expected


@pytest.mark.parametrize(("mode", "flops"), [("nearest", 0), ("linear", 512), ("cubic", 2_048)])
def test_resizing_interpolates_along_the_axes_that_change(mode, flops):
    assert work("Resize", [(1, 1, 4, 4)], (1, 1, 8, 8), mode=mode).flops == flops


def test_an_op_that_lacks_an_attribute_is_refused_in_one_line():
    with pytest.raises(InputError, match=r"Attention cannot take .* heads is missing"):
        work("Attention", [(1, 16, 16)] * 3, (1, 16, 16))
