"""A graph with a fixed batch, bound to another, is held against the graph that is traced for that batch."""

import pytest

import forerun


def vision(tf, x):
    batch = x.shape[0]
    x = tf.nn.conv2d(x, tf.ones((2, 2, 3, 8)), 2, "VALID")
    x = tf.nn.conv2d_transpose(x, tf.ones((1, 1, 8, 8)), (batch, 4, 4, 8), 1)
    windows = tf.reshape(tf.transpose(tf.reshape(x, (batch, 2, 2, 2, 2, 8)), (0, 1, 3, 2, 4, 5)), (-1, 4, 8))
    x = tf.nn.softmax(tf.matmul(windows, windows, transpose_b=True)) @ windows
    x = tf.concat([tf.tile(tf.ones((1, 1, 8)), (batch, 1, 1)), tf.reshape(x, (batch, -1, 8))], 1)
    by_time = tf.reshape(tf.transpose(x[:, :6], (1, 0, 2)), (6 * batch, 8)) @ tf.ones((8, 5))
    return tf.reduce_mean(tf.reshape(by_time, (6, batch, 5)), 0)


def recurrent(tf, x):
    steps = tf.transpose(tf.reshape(x, (x.shape[0], 8, 24)), (1, 0, 2))
    first = tf.zeros((x.shape[0], 24))
    return tf.function(lambda: tf.scan(lambda state, step: state @ tf.ones((24, 24)) + step, steps, first))()


def traced(tf, function, batch):
    spec = tf.TensorSpec((batch, 8, 8, 3))
    return tf.function(lambda x: function(tf, x), autograph=False).get_concrete_function(spec)


def costs(workload):
    found = forerun.predict(workload, "l4", costs="roofline")
    ops = [(node.op.type, node.op.work.flops, node.op.bytes, node.op.outputs) for node in workload.graph]
    return ops, found.flops, found.devices["l4"].peak_bytes, found.warnings


@pytest.mark.parametrize("function", [vision, recurrent])
def test_it_equals_a_trace_at_that_batch(tf, function):
    loaded = {batch: forerun.load(traced(tf, function, batch)) for batch in (1, 2, 3)}
    for fixed, asked in ((1, 3), (2, 3), (3, 2), (2, 2)):
        changed = forerun.load(loaded[fixed], dims={"batch": asked})
        assert costs(changed) == costs(loaded[asked])
        assert any("batch was changed" in note for note in changed.notes) == (fixed != asked)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda tf, x: x - tf.reduce_mean(x, 0), 'node "Mean": Mean mixes or picks samples'),
        (lambda tf, x: x[0], "StridedSlice mixes or picks"),
        (lambda tf, x: tf.reshape(x, (3, -1)), "Reshape mixes samples"),
        (lambda tf, x: tf.map_fn(tf.nn.relu, x), "mixes or picks"),
    ],
)
def test_what_does_not_treat_samples_alike_is_refused(tf, function, cause):
    with pytest.raises(forerun.InputError, match=f"{cause}.*export it with a dynamic batch"):
        forerun.load(traced(tf, function, 2), dims={"batch": 4})


def test_a_signature_takes_another_batch_but_is_not_run_so(tf, tmp_path):
    module = tf.Module()
    module.weight = tf.Variable(tf.ones((192, 4)))
    serve = traced(tf, lambda tf, x: tf.reshape(x, (2, -1)) @ module.weight, 2)
    tf.saved_model.save(module, str(tmp_path), signatures=serve)
    loaded = forerun.load(tmp_path, dims={"batch": 7})
    assert forerun.predict(loaded, "l4").matrix_flops == 2 * 7 * 192 * 4
    with pytest.raises(forerun.InputError, match="runs only with a batch of 2"):
        forerun.measure(loaded)
