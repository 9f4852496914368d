"""Another batch for a file that fixes one, against runs of the rewritten model in ONNX Runtime."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import forerun
from forerun.formats.onnx.write import Writer
from forerun.runtimes.onnxruntime.engine import as_run
from tests.onnx_format.small_models import bind, matrix_flops, parse, session

RESNET = Path(onnx.__file__).parent / "backend/test/data/light/light_resnet50.onnx"


def classifier(b):
    text = f"""g (float[{b},3,4,4] x) => (float[{b},5] y) {{
        big = Resize(x, "", "", sizes)  c = Conv(big, k)  flat = Reshape(c, target)  y = MatMul(flat, w) }}"""
    return parse(text, sizes=[b, 3, 8, 8], target=[b, -1], k=(2, 3, 1, 1), w=(128, 5))


def attention(b):
    """As torch's MultiheadAttention is traced: the length comes first, and axes merge with the batch."""
    text = f"""g (float[{b},5,8] x) => (y) {{
        token = Expand(first, spread)  all = Concat<axis=1>(token, x)  t = Transpose<perm=[1,0,2]>(all)
        split = Reshape(t, four)  rows = Reshape(split, tall)  p = MatMul(rows, w)
        back = Reshape(p, whole)  h = Reshape(back, heads)
        q = Transpose<perm=[1,0,2]>(h)  k = Transpose<perm=[1,2,0]>(h)
        s = MatMul(q, k)  y = Reshape(s, apart) }}"""
    shapes = {"spread": [b, 1, 8], "tall": [6 * b, 8], "whole": [6, b, 8], "heads": [6, 2 * b, 4]}
    return parse(text, first=(1, 1, 8), w=(8, 8), apart=[b, 2, 6, 6], four=[6, b, 2, 4], **shapes)


def recurrent(b):
    text = f"""g (float[{b},5,8] x) => (y) {{
        t = Transpose<perm=[1,0,2]>(x)  zero = ConstantOfShape(state)
        all, last = GRU<hidden_size=4>(t, w, r, "", "", zero)
        s = Shape<end=1>(x)  target = Concat<axis=0>(s, rest)  y = Reshape(last, target) }}"""
    return parse(text, w=(1, 12, 8), r=(1, 12, 4), state=[1, b, 4], rest=[4])


@pytest.mark.parametrize("build", [classifier, attention, recurrent])
@pytest.mark.parametrize(("old", "new"), [(1, 3), (2, 6), (4, 1)])
def test_it_is_the_model_that_was_built_at_the_other_batch(build, old, new):
    workload, direct = bind(build(old), dims={"batch": new}), bind(build(new))
    assert [node.op.outputs for node in workload.graph] == [node.op.outputs for node in direct.graph]
    assert f"the file has a batch of {old}; this prediction is for {new}" in workload.notes[0]
    feeds = {"x": np.random.default_rng(0).random(direct.graph.spec("x").shape, np.float32)}
    ours, theirs = (session(model).run(None, feeds)[0] for model in (Writer(workload).build(), build(new)))
    np.testing.assert_array_equal(ours, theirs)


def test_resnet_50():
    one, eight = bind(RESNET, dims={"batch": 1}), bind(RESNET, dims={"batch": 8})
    assert matrix_flops(eight) == 8 * matrix_flops(one)
    assert eight.graph.spec(eight.fetches[0]).shape == (8, 1000)
    assert not one.notes and not eight.warnings


def test_the_runtimes_own_graph_is_for_each_batch(tmp_path):
    onnx.save(classifier(1), tmp_path / "model.onnx")
    for batch in (2, 3):
        workload = as_run(forerun.load(tmp_path / "model.onnx", dims={"batch": batch}))
        assert workload.origins and workload.graph.spec("y").shape == (batch, 5)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[it] y = Concat<axis=1>(x, row)", 'Concat node "it" fixes it'),
        ("[it] y = Squeeze(x, zero)", 'Squeeze node "it" fixes it'),
        ("[it] y = Gather(x, zero)", 'Gather node "it" fixes it .its output does not grow'),
        (
            "t = Transpose(x)  [it] y = MatMul(x, t)",
            r'"it" fixes it .float32\[1,1\] would become float32\[2,2\]',
        ),
        ("y = Relu(row)", "no output grows"),
    ],
)
def test_a_graph_that_fixes_its_batch_is_refused_by_the_node(text, cause):
    with pytest.raises(forerun.InputError, match=cause):
        bind(parse(f"g (float[1,4] x) => (y) {{ {text} }}", row=(1, 4), zero=[0]), dims={"batch": 2})


def test_inputs_that_differ_in_their_first_dimension_have_no_batch():
    with pytest.raises(forerun.InputError, match='no dimension is named "batch"'):
        bind(parse("g (float[1,4] x, float[4,2] w) => (y) { y = MatMul(x, w) }"), dims={"batch": 2})
