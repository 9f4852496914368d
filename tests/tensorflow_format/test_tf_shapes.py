"""Shapes and counts against TensorFlow's own inference and real runs."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun.errors import InputError

# Expressions in `tf`, an image `x` of [2, 8, 6, 4] and a matrix `m` of [6, 4].
EXPRESSIONS = """
tf.nn.conv2d(x, tf.ones([3, 2, 4, 5]), 2, "VALID")
tf.nn.conv2d(x, tf.ones([3, 3, 4, 5]), 1, [[0, 0], [1, 2], [0, 1], [0, 0]])
tf.nn.atrous_conv2d(x, tf.ones([3, 3, 4, 2]), 2, "SAME")
tf.nn.conv2d_transpose(x, tf.ones([3, 3, 7, 4]), [2, 16, 12, 7], 2)
tf.nn.depthwise_conv2d(x, tf.ones([3, 3, 4, 2]), [1, 2, 2, 1], "SAME")
tf.nn.conv3d(x[..., None], tf.ones([2, 2, 2, 1, 3]), [1, 2, 1, 1, 1], "VALID")
tf.nn.max_pool2d(x, 3, 2, "SAME") + tf.nn.avg_pool2d(x, 2, 2, "VALID")
tf.nn.lrn(tf.nn.bias_add(x, m[0]))
tf.nn.depth_to_space(tf.nn.space_to_depth(x, 2), 4)
tf.image.resize(x, tf.cast(tf.cast(tf.shape(x)[1:3], tf.float32) * 1.5, tf.int32))
tf.image.resize(x, [3, 5], "nearest")
tf.image.extract_patches(x, [1, 3, 3, 1], [1, 2, 2, 1], [1, 1, 1, 1], "SAME")
tf.einsum("...ij,kj->...ik", x, m)
tf.matmul(x, m, transpose_b=True)
tf.tensordot(x, m, [[2, 3], [0, 1]])
tf.pad(x, [[0, 0], [1, 2], [3, 0], [0, 0]], "REFLECT")
tf.concat(tf.split(x, [1, -1, 2], 1)[::-1] + tf.split(x, 2, 1), -3)
tf.stack(tf.unstack(x, axis=2), -1)
tf.tile(tf.transpose(x, [3, 0, 2, 1]), [1, 2, 1, 3])
tf.reshape(x, [tf.shape(x)[0], -1, tf.size(m)])
tf.squeeze(tf.reduce_max(x, [1, -1], keepdims=True)) * tf.reduce_prod(m)
tf.reduce_mean(x, [1, 2]) + tf.math.reduce_std(m, 0)
tf.gather(x, [[0, 1, 1], [2, 0, 1]], axis=2, batch_dims=1)
tf.gather_nd(x, [[0, 1], [1, 2], [1, 0]])
tf.slice(x, [0, 2, 1, 0], [-1, 3, -1, 2])
tf.math.top_k(x, 3).values
tf.one_hot(tf.argmax(x, 1), 5, axis=1) * m[0, 0]
tf.where(x > 0, m, 0.0)
tf.cumsum(x, 1) * tf.range(0.0, 1.0, 0.25)
tf.math.unsorted_segment_sum(m, [0, 1, 0, 2, 2, 1], 4)
tf.scatter_nd([[1], [3]], m[:2], [9, 4])
tf.linalg.diag_part(tf.linalg.diag(m) + tf.linalg.band_part(tf.ones([4, 4]), -1, 0))
tf.nn.softmax_cross_entropy_with_logits(tf.ones_like(x), x)
tf.nn.sparse_softmax_cross_entropy_with_logits(tf.zeros([6], tf.int32), m)
tf.nn.dropout(tf.nn.gelu(tf.nn.log_softmax(x)), 0.5)
tf.abs(tf.signal.rfft(x))
tf.broadcast_to(m, [3, 6, 4]) + tf.repeat(m[:2], 3, 0)
""".strip().splitlines()


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_op_and_its_gradient_have_the_shapes_of_a_real_run(tf, expression):
    with tf.Graph().as_default() as graph:
        x, m = (tf.compat.v1.placeholder(tf.float32, shape) for shape in ([None, 8, 6, 4], [6, 4]))
        y = eval(expression)
        if "extract_patches" not in expression:  # whose gradient goes through sparse tensors
            tf.gradients(y, [x, m])
    tensors = [tensor for op in graph.get_operations() for tensor in op.outputs]
    with tf.compat.v1.Session(graph=graph) as session:
        values = session.run(tensors, {x: np.ones((2, 8, 6, 4)), m: np.ones((6, 4))})
    ours = forerun.load(graph.as_graph_def(), dims={"batch": 2}).graph
    for tensor, value in zip(tensors, values, strict=True):
        spec = ours.spec(tensor.name)
        assert (tensor.name, spec.shape, spec.dtype) == (tensor.name, np.shape(value), tensor.dtype.name)


bound = st.none() | st.integers(-9, 9)
index = st.integers(-3, 2) | st.none() | st.builds(slice, bound, bound, st.sampled_from([None, 2, -1, -3]))


@settings(max_examples=60)
@given(st.lists(index, min_size=1, max_size=3), st.integers(0, 4))
def test_strided_slices_agree_with_numpy(tf, items, ellipsis_at):
    items = (*items[:ellipsis_at], ..., *items[ellipsis_at:]) if ellipsis_at < 4 else tuple(items)
    with tf.Graph().as_default() as graph:
        result = tf.compat.v1.placeholder(tf.float32, (3, 7, 5, 4))[items]
    shape = forerun.load(graph.as_graph_def()).graph.spec(result.name).shape
    assert shape == np.empty((3, 7, 5, 4))[items].shape


def test_each_gradient_of_a_convolution_counts_what_it_does(graph_of):
    def make(v1):
        x, kernel = v1.placeholder("float32", (2, 8, 8, 6)), v1.placeholder("float32", (3, 3, 3, 4))
        v1.gradients(v1.nn.conv2d(x, kernel, 2, "SAME"), [x, kernel])

    graph = forerun.load(graph_of(make)).graph
    assert [n.op.work.matrix_flops for n in graph if "Conv2D" in n.op.type] == [2 * 2 * 16 * 4 * 27] * 3


@pytest.fixture(scope="module")
def keras_models(tf):
    from benchmarks import keras_models

    return keras_models


def small_cnn(keras):
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((12, 12, 3), name="image"),
            layers.Conv2D(4, 3),
            layers.BatchNormalization(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.1),
            layers.Dense(5, activation="softmax"),
        ]
    )


@pytest.mark.parametrize("family", ["cnn", "transformer", "recurrent"])
def test_a_training_step_has_tensorflows_shapes(keras_models, family):
    keras = keras_models.keras
    make = {"cnn": lambda: small_cnn(keras), "transformer": lambda: keras_models.transformer(1, 8, 4)}
    model = make.get(family, keras_models.recurrent)()
    row = keras_models.compare_shapes(keras_models.training_step(model, keras.optimizers.Adam()))
    assert (row["wrong"], row["without_rule"]) == ([], [])


def test_resnet50_counts_as_its_onnx_twin(keras_models):
    row = keras_models.resnet_beside_onnx()
    assert row["matrix_flops"] == (7_715_946_496,) * 2
    assert row["parameters"] == (25_636_712,) * 2


def test_a_keras_model_counts_the_same_live_saved_and_exported(keras_models, tmp_path):
    model = small_cnn(keras_models.keras)
    model.save(tmp_path / "cnn.keras")
    model.export(tmp_path / "exported", verbose=False)
    for source in (model, tmp_path / "cnn.keras", tmp_path / "exported"):
        prediction = forerun.predict(forerun.load(source, dims={"batch": 3}), on="h100-sxm")
        assert prediction.matrix_flops == 3 * 2 * (100 * 4 * 27 + 100 * 5)
        assert prediction.parameters == model.count_params()
        assert prediction.parameter_bytes >= 4 * model.count_params()
        assert not prediction.inaccurate


def test_code_in_a_keras_file_is_not_run(keras_models, tmp_path):
    keras = keras_models.keras
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: 2 * x)]).save(tmp_path / "a.keras")
    with pytest.raises(InputError, match="without running code"):
        forerun.load(tmp_path / "a.keras")
