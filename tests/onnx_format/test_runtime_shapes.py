"""Shapes against those of real runs in ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from forerun.errors import InputError
from tests.onnx_format.small_models import (
    assert_shapes_as_run,
    bind,
    matrix_flops,
    one_node,
    parse,
    session,
    weights,
)

LIGHT = Path(onnx.__file__).parent / "backend/test/data/light"
SCALE, ZERO = np.float32(0.5), np.uint8(0)
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def f32(*shape):
    return np.ones(shape, np.float32)


def u8(*shape):
    return np.ones(shape, np.uint8)


def i32(*shape):
    return np.ones(shape, np.int32)


def quantised(*shape):
    return [u8(*shape), SCALE, ZERO]


CACHE = (1, 2, 5, 8)
CONTRIB = [
    ("Attention", [(2, 3, 8), f32(8, 24), f32(24)], 1, {"num_heads": 2}),
    ("Attention", [(2, 3, 8), f32(8, 20), f32(20)], 1, {"num_heads": 2, "qkv_hidden_sizes": [4, 4, 12]}),
    ("Attention", [(1, 3, 8), f32(8, 24), f32(24), None, (2, 1, 2, 5, 4)], 2, {"num_heads": 2}),
    ("QAttention", [u8(2, 3, 8), u8(8, 24), f32(24), SCALE, SCALE], 1, {"num_heads": 2}),
    ("MultiHeadAttention", [(2, 3, 8), (2, 5, 8), (2, 5, 12)], 1, {"num_heads": 2}),
    ("MultiHeadAttention", [(1, 3, 16), CACHE, CACHE], 1, {"num_heads": 2}),
    ("MultiHeadAttention", [*[(1, 3, 16)] * 3, None, None, None, CACHE, CACHE], 3, {"num_heads": 2}),
    (
        "GroupQueryAttention",
        [(1, 1, 32), (1, 1, 16), (1, 1, 16), CACHE, CACHE, 5 * i32(1), np.int32(6)],
        3,
        {"num_heads": 4, "kv_num_heads": 2},
    ),
    (
        "GroupQueryAttention",
        [(1, 1, 64), None, None, CACHE, CACHE, 2 * i32(1), np.int32(3)],
        3,
        {"num_heads": 4, "kv_num_heads": 2},
    ),
    ("RotaryEmbedding", [(1, 2, 3, 8), np.zeros((1, 3), np.int64), f32(9, 4), f32(9, 4)], 1, {}),
    ("SkipLayerNormalization", [(2, 3, 8), (2, 3, 8), f32(8), f32(8)], 1, {}),
    ("SkipSimplifiedLayerNormalization", [(2, 3, 8), (2, 3, 8), f32(8)], 1, {}),
    ("EmbedLayerNormalization", [i32(2, 3), None, f32(9, 8), f32(5, 8), None, f32(8), f32(8)], 3, {}),
    ("FusedMatMul", [(2, 4, 3), (2, 5, 4)], 1, {"transA": 1, "transB": 1}),
    ("FusedMatMul", [(3, 2, 4), (2, 4, 5)], 1, {"transBatchA": 1}),
    ("FusedGemm", [(3, 4), f32(5, 4)], 1, {"transB": 1, "activation": "Relu"}),
    ("FusedConv", [(1, 3, 9, 9), f32(4, 3, 3, 3)], 1, {"strides": [2, 2], "activation": "Relu"}),
    ("BiasGelu", [(2, 8), f32(8)], 1, {}),
    ("QuickGelu", [(2, 8)], 1, {}),
    ("MatMulNBits", [(2, 3, 32), u8(5, 1, 16), f32(5)], 1, {"K": 32, "N": 5, "bits": 4, "block_size": 32}),
    ("GatherBlockQuantized", [u8(6, 16), i32(2, 3), f32(6, 1)], 1, {"block_size": 32}),
    ("DynamicQuantizeMatMul", [(2, 3, 4), u8(4, 5), SCALE], 1, {}),
    ("MatMulIntegerToFloat", [u8(3, 4), u8(4, 5), SCALE, SCALE], 1, {}),
    ("QGemm", [*quantised(3, 4), *quantised(4, 5)], 1, {}),
    ("QGemm", [*quantised(3, 4), *quantised(4, 5), None, SCALE, ZERO], 1, {}),
    ("QLinearAdd", [*quantised(3, 1), *quantised(4), SCALE, ZERO], 1, {}),
    ("QLinearSigmoid", [*quantised(3, 4), SCALE, ZERO], 1, {}),
    ("QLinearConcat", [SCALE, ZERO, *quantised(3, 4), *quantised(2, 4)], 1, {"axis": 0}),
    ("QLinearConv", [*quantised(1, 9, 7, 3), *quantised(4, 3, 3, 3), SCALE, ZERO], 1, {"channels_last": 1}),
    ("QLinearGlobalAveragePool", [*quantised(1, 5, 5, 3), SCALE, ZERO], 1, {"channels_last": 1}),
    ("QLinearAveragePool", [*quantised(1, 3, 5, 5), SCALE, ZERO], 1, {"kernel_shape": [2, 2]}),
    ("NhwcMaxPool", [u8(1, 6, 5, 3)], 1, {"kernel_shape": [2, 2]}),
    (
        "DynamicQuantizeLSTM",
        [(5, 2, 4), u8(1, 4, 12), u8(1, 3, 12), *[None] * 5, f32(1), u8(1), f32(1), u8(1)],
        3,
        {"hidden_size": 3},
    ),
    ("ExpandDims", [(2, 3), np.int32(-1)], 1, {}),
    ("CDist", [(2, 3), (4, 3)], 1, {"metric": "euclidean"}),
]


@pytest.mark.parametrize(("op_type", "inputs", "outputs", "attributes"), CONTRIB, ids=[c[0] for c in CONTRIB])
def test_ops_that_onnx_runtime_adds(op_type, inputs, outputs, attributes):
    assert_shapes_as_run(one_node(op_type, inputs, outputs, "com.microsoft", **attributes))


@pytest.mark.parametrize("op_type", ["SimplifiedLayerNormalization", "LayerNormalization"])
def test_ops_that_onnx_runtime_adds_to_old_opsets(op_type):
    assert_shapes_as_run(one_node(op_type, [(2, 3, 8), f32(8)], opset=14))


@pytest.mark.parametrize("name", ["squeezenet", "shufflenet", "inception_v1"])
def test_classic_cnns_as_written_and_as_optimised(name, tmp_path):
    model = onnx.load(LIGHT / f"light_{name}.onnx")
    assert_shapes_as_run(model)
    session(model, save_optimised=tmp_path / "optimised.onnx")
    assert_shapes_as_run(onnx.load(tmp_path / "optimised.onnx"))


@pytest.mark.parametrize("channels", [20, 24, 32, 36])
def test_padded_channels_of_an_optimised_convolution(channels, tmp_path):
    model = parse(
        f"g (float[1,{channels},9,9] x) => (float[1,32,7,7] y) {{ y = Conv(x, w) }}", w=(32, channels, 3, 3)
    )
    session(model, save_optimised=tmp_path / "optimised.onnx")
    assert_shapes_as_run(onnx.load(tmp_path / "optimised.onnx"))


@pytest.mark.parametrize(("name", "published"), [("bvlc_alexnet", 60_965_224), ("vgg19", 143_667_240)])
def test_weightless_cnns_have_their_published_parameters(name, published):
    assert weights(bind(LIGHT / f"light_{name}.onnx")) == (published, 4 * published)


@pytest.mark.parametrize("kind", ["QDQ", "QOperator", "dynamic"])
def test_quantising_keeps_work_and_parameters(kind, tmp_path):
    from onnxruntime import quantization

    text = """g (float[1,3,8,8] x) => (float[1,5] y) {
        c = Conv(x, w, b)  r = Relu(c)  f = Flatten(r)  p = MatMul(f, v)  y = Add(p, bias) }"""
    model = parse(text, w=(4, 3, 3, 3), b=(4,), v=(144, 5), bias=(5,))
    del model.opset_import[1:]
    original, path = bind(model), tmp_path / "quantised.onnx"
    if kind == "dynamic":
        quantization.quantize_dynamic(
            model, path, per_channel=True, weight_type=quantization.QuantType.QUInt8
        )
    else:
        samples = iter([{"x": f32(1, 3, 8, 8)}])
        reader = type("Reader", (), {"get_next": lambda self: next(samples, None)})()
        quantization.quantize_static(model, path, reader, quantization.QuantFormat[kind], per_channel=True)
    workload = assert_shapes_as_run(onnx.load(path))
    assert matrix_flops(workload) == matrix_flops(original)
    assert weights(workload)[0] == 108 + 4 + 720 + 5


@quick
@given(
    st.sampled_from(["MaxPool", "AveragePool"]),
    st.sampled_from([10, 12, 19, 22]),
    *[st.integers(1, 4)] * 2,
    st.integers(4, 12),
    st.integers(0, 3),
    st.integers(0, 1),
)
def test_pooling_windows(op_type, opset, kernel, stride, size, pad, ceil_mode):
    assume(pad < kernel)
    attributes = {"kernel_shape": [kernel], "strides": [stride], "pads": [pad, pad], "ceil_mode": ceil_mode}
    assert_shapes_as_run(one_node(op_type, [(1, 2, size)], opset=opset, **attributes))


@quick
@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=5),
    *[st.integers(-7, 7)] * 2,
    st.sampled_from([-2, -1, 1, 2]),
)
def test_sizes_that_travel_through_a_slice_of_a_shape(dims, start, end, step):
    text = f"""g (float{dims} x) => (y) {{
        s = Shape(x)  part = Slice(s, start, end, axis, step)  y = ConstantOfShape(part) }}"""
    bounds = {"start": [start], "end": [end], "axis": [0], "step": [step]}
    assert_shapes_as_run(parse(text, **bounds))


@quick
@given(
    st.integers(-9, 9),
    st.integers(-9, 9),
    st.integers(-4, 4).filter(bool),
    st.sampled_from(["Div", "Mod", "Pow"]),
)
def test_integer_arithmetic_that_sizes_a_range(a, b, delta, op_type):
    text = f"g () => (y) {{ limit = {op_type}(a, d)  y = Range(b, limit, delta) }}"
    right = abs(delta) if op_type == "Pow" else delta
    assert_shapes_as_run(parse(text, a=np.int64(a), b=np.int64(b), d=np.int64(right), delta=np.int64(delta)))


def reshaping(target, allowzero):
    text = f"g (float[batch,3,4] x) => (y) {{ y = Reshape<allowzero={allowzero}>(x, target) }}"
    return parse(text, target=np.array(target))


@pytest.mark.parametrize(("target", "allowzero"), [([0, -1], 1), ([2, 0, -1], 1), ([-1, 12], 0)])
def test_an_empty_batch_is_reshaped_as_the_runtime_does(target, allowzero):
    model = reshaping(target, allowzero)
    del model.graph.initializer[:]  # a stored target would be refused by onnx's own inference
    model.graph.input.append(onnx.helper.make_tensor_value_info("target", onnx.TensorProto.INT64, [None]))
    real = session(model).run(None, {"x": np.ones((0, 3, 4), "float32"), "target": np.array(target)})[0]
    assert bind(reshaping(target, allowzero), dims={"batch": 0}).graph.spec("y").shape == real.shape


@pytest.mark.parametrize(("target", "allowzero"), [([0, -1], 0), ([0, 5, -1], 1)])
def test_an_empty_batch_that_the_runtime_cannot_reshape_is_refused(target, allowzero):
    with pytest.raises(InputError, match="could be any size"):
        bind(reshaping(target, allowzero), dims={"batch": 0})
