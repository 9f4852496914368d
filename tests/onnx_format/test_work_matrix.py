"""Hand-worked counts of products, convolutions and recurrent layers."""

import pytest

from forerun.graph.work import MatrixProduct, Transpose, View, pieces
from tests.onnx_format.work_ops import ints, macs, make_op, spec, work


def test_a_multiply_add_is_two_flops_and_a_bias_one_per_output():
    assert work("MatMul", [(4, 8), (8, 16)], (4, 16)).flops == 1_024
    biased = work("Gemm", [(4, 8), (8, 16), (16,)], (4, 16))
    assert (biased.matrix_flops, biased.flops) == (1_024, 1_088)
    assert work("Gemm", [(4, 8), (8, 16), (16,)], (4, 16), beta=0.0).flops == 1_024
    assert work("Gemm", [(4, 8), (8, 16), None], (4, 16), alpha=0.5).flops == 1_088


@pytest.mark.parametrize(
    ("name", "left", "right", "attributes", "m_n_k_batch"),
    [
        ("MatMul", (8,), (8,), {}, (1, 1, 8, 1)),
        ("MatMul", (8,), (3, 8, 5), {}, (1, 5, 8, 3)),
        ("MatMul", (3, 4, 8), (8,), {}, (12, 1, 8, 1)),
        ("MatMul", (2, 3, 4, 8), (8, 5), {}, (24, 5, 8, 1)),
        ("MatMul", (2, 1, 4, 8), (3, 8, 5), {}, (4, 5, 8, 6)),
        ("MatMul", (0, 4, 8), (1, 8, 5), {}, (0, 5, 8, 1)),
        ("Gemm", (8, 4), (5, 8), {"transA": 1, "transB": 1}, (4, 5, 8, 1)),
        ("ms.FusedMatMul", (2, 4, 8), (2, 5, 8), {"transB": 1}, (4, 5, 8, 2)),
        ("ms.FusedMatMul", (4, 2, 3, 8), (2, 3, 8, 5), {"transBatchA": 1}, (4, 5, 8, 6)),
        ("ms.FusedMatMul", (2, 4, 8), (5, 2, 8), {"transBatchB": 1, "transB": 1}, (4, 5, 8, 2)),
    ],
)
def test_product_dimensions(name, left, right, attributes, m_n_k_batch):
    assert work(name, [left, right], (1,), **attributes) == MatrixProduct(*m_n_k_batch)


def test_counts_do_not_overflow():
    assert work("MatMul", [(2048, 2048), (2048, 512)], (2048, 512)).flops == 4_294_967_296
    side = 2**22 + 1
    assert macs("MatMul", [(side, side), (side, side)], (side, side)) == 73_787_029_071_408_922_625


BYTES, SIGNED, ONE = spec((4, 8), "uint8"), spec((8, 16), "int8"), ()


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("MatMulInteger", [BYTES, SIGNED]),
        ("QLinearMatMul", [BYTES, ONE, ONE, SIGNED, ONE, ONE, ONE, ONE]),
        ("ms.QGemm", [BYTES, ONE, ONE, SIGNED, ONE, ONE]),
        ("ms.MatMulIntegerToFloat", [BYTES, SIGNED, ONE, ONE]),
        ("ms.DynamicQuantizeMatMul", [(4, 8), SIGNED, ONE]),
    ],
)
def test_integer_products_multiply_in_int8(name, inputs):
    product = work(name, inputs, (4, 16))
    assert (product.matrix_flops, product.dtype) == (1_024, "int8")


def test_packed_weights_are_read_packed_and_multiplied_in_the_activation_type():
    inputs = [(1, 1024), spec((1024, 32, 16), "uint8"), (1024, 32)]
    op = make_op("ms.MatMulNBits", inputs, (1, 1024), dtype="float16", K=1024, N=1024, bits=4, block_size=32)
    assert op.work == MatrixProduct(1, 1024, 1024, dtype="float16")
    assert op.bytes == 589_824 + 2 * 2_048


def test_fused_packed_projections():
    assert macs("ms.MatMulNBitsMlp", [(4, 8)], (4, 16), N=16, activation="silu") == 1_024
    assert macs("ms.MatMulNBitsQkv", [(4, 8), None, (8,)], (4, 16), (4, 2), (4, 2), Nq=16, Nkv=2) == 640


def test_a_token_visits_only_its_experts():
    inputs = [(1, 16), (1, 8), (8, 32, 16), None, (8, 16, 32)]
    op = make_op("ms.MoE", inputs, (1, 16), k=2)
    assert op.work.matrix_flops == 4_096
    assert op.bytes == 64 + 32 + 2 * 2 * 2_048 + 64
    crowd = make_op("ms.MoE", [(100, 16), (100, 8), *inputs[2:]], (100, 16), k=2)
    assert crowd.bytes == 6_400 + 3_200 + 8 * 2 * 2_048 + 6_400
    packed = [(1, 16), (1, 8), spec((8, 32, 8), "uint8"), (8, 32), None, spec((8, 16, 16), "uint8"), (8, 16)]
    assert work("ms.QMoE", packed, (1, 16), k=2).matrix_flops == 4_096
    grouped = make_op("GroupedMatMul", [(1, 16), (8, 16, 32), ints(1, 2)], (1, 2, 32))
    assert (grouped.work.matrix_flops, grouped.bytes) == (2_048, 64 + 4_096 + 16 + 256)


def test_the_weight_of_a_grouped_convolution_already_holds_the_division():
    assert macs("Conv", [(1, 8, 10, 10), (16, 2, 3, 3)], (1, 16, 10, 10), group=4) == 28_800
    assert macs("Conv", [(2, 8, 10), (8, 1, 3)], (2, 8, 4), group=8, strides=(2,)) == 192
    assert macs("CausalConvWithState", [(2, 8, 4), (8, 1, 3)], (2, 8, 4), (2, 8, 2)) == 192


def test_transposed_convolution_works_once_per_input_position():
    biased = work("ConvTranspose", [(1, 4, 5, 5), (4, 6, 2, 2), (6,)], (1, 6, 10, 10), strides=(2, 2))
    assert (biased.matrix_flops, biased.vector_flops) == (4_800, 600)
    assert macs("ConvTranspose", [(1, 4, 5, 5), (4, 1, 2, 2)], (1, 4, 10, 10), group=4) == 400


def test_fused_and_quantised_convolutions_count_the_same_product():
    x, w, y = (1, 8, 10, 10), (16, 8, 3, 3), (1, 16, 10, 10)
    fused = work("ms.nchwc.Conv", [x, w, (16,), y], y, activation="Relu")
    assert (fused.matrix_flops, fused.vector_flops) == (230_400, 4_800)
    integer = work("ConvInteger", [x, w, ONE, ONE], y, dtype="uint8")
    assert (integer.flops, integer.dtype) == (230_400, "int8")
    last = work("ms.QLinearConv", [(1, 10, 10, 8), ONE, ONE, w], (1, 10, 10, 16), channels_last=1)
    assert (last.matrix_flops, last.output_grid) == (230_400, (10, 10))
    assert macs("ms.NhwcConv", [(1, 10, 10, 8), (16, 3, 3, 8)], (1, 10, 10, 16)) == 115_200


@pytest.mark.parametrize(
    ("name", "gates", "expected"), [("RNN", 1, 2_100), ("GRU", 3, 6_300), ("LSTM", 4, 8_400)]
)
def test_recurrent_layers(name, gates, expected):
    weights = [(2, gates * 5, 10), (2, gates * 5, 5)]
    assert macs(name, [(7, 2, 10), *weights], (7, 2, 2, 5)) == expected
    batch_first = work(name, [(2, 7, 10), *weights], (2, 7, 2, 5), layout=1)
    assert (batch_first.steps, batch_first.batch) == (7, 2)


def test_a_quantised_lstm_stores_its_weights_transposed():
    lstm = work("ms.DynamicQuantizeLSTM", [(7, 2, 10), (2, 10, 20), (2, 5, 20)], (7, 2, 2, 5))
    assert (lstm.matrix_flops, lstm.dtype) == (16_800, "int8")


@pytest.mark.parametrize(
    ("equation", "shapes", "matrix_flops", "vector_flops"),
    [
        ("ik,kj->ij", [(4, 8), (8, 16)], 1_024, 0),
        (" ik , kj ", [(4, 8), (8, 16)], 1_024, 0),
        ("...ik,...kj", [(3, 1, 4, 8), (2, 8, 16)], 6_144, 0),
        ("bhqd,bhkd->bhqk", [(1, 2, 16, 8), (1, 2, 16, 8)], 8_192, 0),
        ("ab,bc,cd->ad", [(2, 3), (3, 4), (4, 5)], 48 + 80, 0),
        ("i,i", [(8,), (8,)], 16, 0),
        ("i,j->ij", [(4,), (8,)], 0, 32),
        ("ij,ij->ij", [(4, 8), (4, 8)], 0, 32),
        ("ij->i", [(4, 8)], 0, 32),
        ("ii", [(4, 4)], 0, 4),
        ("ikx,kj->ij", [(4, 8, 3), (8, 16)], 1_024, 96),
        ("ik,kj->ij", [(4, 1), (8, 16)], 0, 128 + 64),
    ],
)
def test_einsum(equation, shapes, matrix_flops, vector_flops):
    counted = work("Einsum", shapes, (1,), equation=equation)
    assert (counted.matrix_flops, counted.vector_flops) == (matrix_flops, vector_flops)


def test_einsum_that_only_moves_data():
    assert work("Einsum", [(4, 8)], (4, 8), equation="ij") == View()
    assert work("Einsum", [(4, 8)], (8, 4), equation="ji") == Transpose()
    assert make_op("Einsum", [(4, 4)], (4,), equation="ii->i").bytes == 32


def test_linear_models_are_products():
    assert macs("ai.onnx.ml.LinearClassifier", [(5, 4)], ints(5), (5, 3), coefficients=(0.0,) * 12) == 60
    svm = work(
        "ai.onnx.ml.SVMRegressor", [(5, 4)], (5, 1), coefficients=(0.0,) * 7, support_vectors=(0.0,) * 28
    )
    assert pieces(svm)[0] == MatrixProduct(5, 7, 4)
