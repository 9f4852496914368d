import numpy as np
import pytest

from forerun.errors import InputError, UnknownNameError
from forerun.formats.onnx import read
from forerun.graph.builder import GraphBuilder
from forerun.graph.registry import shape_rule
from forerun.graph.tensor import TensorSpec
from forerun.graph.workload import Bindings
from tests.onnx_format.small_models import assert_shapes_as_run, bind, matrix_flops, parse

PRODUCT = "g (float[batch,8] x) => (y) { [product] y = MatMul(x, w) }"
SELECT = """g (float[10,8] x, bool[10] keep) => (float[kept,4] y) {
    [find] at = NonZero(keep)  flat = Squeeze(at, first)  rows = Gather(x, flat)
    s = Shape(rows)  same = Reshape(rows, s)  y = MatMul(same, w) }"""


def test_one_reading_serves_many_bindings_and_leaves_the_proto_alone():
    proto = parse(PRODUCT, w=(8, 16))
    before, model = proto.SerializeToString(), read(proto)
    assert [matrix_flops(model.bind(Bindings(dims={"batch": n}))) for n in (4, 1, 0)] == [1024, 256, 0]
    assert proto.SerializeToString() == before


@pytest.mark.parametrize(("dim", "advice"), [("batch", "--dim batch=N"), ("?", "--shape x=N,8")])
def test_an_open_batch_is_one_with_a_warning(dim, advice):
    workload = bind(parse(PRODUCT.replace("batch", dim), w=(8, 16)))
    assert matrix_flops(workload) == 256
    assert advice in workload.warnings[0]


def test_all_missing_flags_are_shown_at_once():
    model = parse('g (float[b,seq] x, float[b,"past + 1"] m, float[2,?] z) => (x, m, z) {}')
    with pytest.raises(InputError, match=r"add --dim seq=N --dim past=N --shape z=2,N$"):
        bind(model)
    for dims in ({"past": 4}, {"past + 1": 5}):
        workload = bind(model, dims={"seq": 3, **dims}, shapes={"z": (2, 2)})
        assert workload.graph.spec("m").shape == (1, 5)
    assert bind(model, unknown_as_one=True).graph.spec("x").shape == (None, None)


def test_a_shape_binds_the_names_in_it():
    model = parse("g (float[b,seq] x, float[b,seq] m) => (y) { y = Add(x, m) }")
    workload = bind(model, shapes={"x": (2, 7)})
    assert workload.graph.spec("m").shape == (2, 7)
    assert not workload.warnings


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ({"dims": {"bacth": 2}}, 'did you mean "batch"'),
        ({"dims": {"batch": -1}}, "out of range"),
        ({"shapes": {"X": (2, 8)}}, 'did you mean "x"'),
        ({"shapes": {"x": (2, 9)}}, r"contradicts the model, where it is \[batch, 8\]"),
        ({"shapes": {"x": (2,)}}, "contradicts the model"),
        ({"shapes": {"y": (1, 17)}}, "contradicts the model"),
        ({"shapes": {"w": (8, 17)}}, "contradicts the model"),
        ({"shapes": {"x": (2, 8)}, "dims": {"batch": 3}}, "contradicts --dim batch=3"),
        ({"fetches": ["Y"]}, 'did you mean "y"'),
    ],
)
def test_bindings_that_do_not_fit_are_refused(bindings, message):
    with pytest.raises(InputError, match=message):
        bind(parse(PRODUCT, w=(8, 16)), **bindings)


@pytest.mark.parametrize(
    ("call", "weight"),
    [
        ("MatMul(x, w)", (8, 4)),
        ("Add(x, w)", (8,)),
        ("Reshape(x, w)", np.array([2, 8])),
        ("Conv(x, w)", (4, 3, 1)),
        ("Conv(x, w)", (4, 2, 9)),
    ],
)
def test_a_size_that_the_model_cannot_take_names_the_node(call, weight):
    with pytest.raises(InputError, match=r'^node "clash": [^\n]*$'):
        bind(parse(f"g (float[1,2,n] x) => (y) {{ [clash] y = {call} }}", w=weight), dims={"n": 5})


def test_an_attribute_of_the_wrong_type_names_the_node():
    with pytest.raises(InputError, match=r'node "soft".*axis has the wrong type'):
        bind(parse('g (float[4] x) => (y) { [soft] y = Softmax<axis="last">(x) }'))


def test_sizes_travel_through_shape_gather_concat_reshape():
    text = """g (float[batch,seq,8] x) => (y) {
        s = Shape(x)  lead = Gather(s, both)  target = Concat<axis=0>(lead, heads)
        y = Reshape(x, target) }"""
    assert_shapes_as_run(parse(text, both=[0, 1], heads=[2, -1]), dims={"batch": 3, "seq": 5})


def test_only_the_root_cause_of_an_unknown_size_is_named():
    workload = bind(parse(SELECT, w=(8, 4), first=[0]))
    (warning,) = workload.warnings
    assert "depends on data" in warning
    assert "--shape at=1,N" in warning
    assert workload.graph.spec("y").shape == (None, 4)


def test_inference_carries_on_from_a_given_shape():
    feeds = {"keep": np.arange(10) < 3}
    workload = assert_shapes_as_run(parse(SELECT, w=(8, 4), first=[0]), feeds, shapes={"at": (1, 3)})
    assert not workload.warnings


def test_stale_declarations_do_not_override_inference():
    text = "g (float[batch,8] x) => (float[1,16] y) <float[1,8] r> { r = Relu(x)  y = MatMul(r, w) }"
    assert bind(parse(text, w=(8, 16)), dims={"batch": 4}).graph.spec("y").shape == (4, 16)
    traced = parse("g (bool[9] x) => (int64[1,3] y) { y = NonZero(x) }")
    assert bind(traced).graph.spec("y").shape == (1, None)


def test_what_is_not_needed_needs_no_binding():
    text = """g (float[1,n] a, float[2,8] b) => (y, z) {
        at = NonZero(a)  [first] h = MatMul(a, w)  y = MatMul(h, w)  z = MatMul(b, w) }"""
    model = parse(text, w=(8, 8))
    assert not bind(model, fetches=["z"]).warnings
    assert matrix_flops(bind(model, fetches=["z"], dims={"n": 3})) == 256
    assert matrix_flops(bind(model, fetches=["y"], feeds=["h"])) == 128
    assert matrix_flops(bind(model, fetches=["y"], feeds=["first"], shapes={"h": (5, 8)})) == 640


def test_a_fed_tensor_is_not_known_or_constant():
    model = parse("g (float[2,8] x) => (y) { y = Reshape(x, target) }", target=[4, 4])
    assert bind(model, feeds=["target"]).graph.spec("y").shape == (None, None)
    with pytest.raises(InputError, match="--shape y=N,N"):
        bind(model, feeds=["target", "y"])


def test_an_unknown_op_takes_the_declared_shape_or_asks_for_one():
    text = "g (float[batch,1000] x) => (z) {} {{ y = custom.Odd(x)  z = Relu(y) }}"
    declared = bind(parse(text.format("<float16[batch,10] y>")), dims={"batch": 2})
    assert declared.graph.spec("z") == TensorSpec((2, 10), "float16")
    (warning,) = bind(parse(text.format("")), dims={"batch": 2}).warnings
    assert "no shape rule" in warning
    assert "--shape y=" in warning
    assert bind(parse(text.format("")), shapes={"y": (7,)}).graph.spec("z") == TensorSpec((7,))


def test_a_users_shape_rule_is_honoured():
    @shape_rule("Doubling", domain="custom")
    def doubling(op):
        return [TensorSpec((op.input(0).size * op.attribute("times"),))]

    model = parse("g (float[3] x) => (float[1] y) { y = custom.Doubling<times=2>(x) }")
    assert bind(model).graph.spec("y").shape == (6,)


def test_the_builder_infers_standard_ops():
    builder = GraphBuilder()
    y = builder.add("y", "MatMul", [builder.input("x", (4, 8)), builder.weight("w", (8, 16))])
    builder.add("top", "TopK", [y, builder.constant("k", [3])])
    assert builder.build().spec("top:1") == TensorSpec((4, 3), "int64")


def test_equal_layers_share_an_op_and_random_ones_are_stateful():
    text = """g (float[4,8] x) => (d, e) {
        [one] a = MatMul(x, v)  [two] b = MatMul(a, w)  [noise] c = RandomNormalLike(w)
        [train] d = Dropout(b, half, yes)  [infer] e = Dropout(c, half) }"""
    graph = bind(parse(text, v=(8, 8), w=(8, 8), half=np.float32(0.5), yes=np.bool_(True))).graph
    assert graph["one"].op is graph["two"].op
    assert graph["one"].op.constant_inputs == {1}
    assert [node.name for node in graph if node.op.stateful] == ["noise", "train"]
    assert graph["infer"].op.constant_inputs == {1}


def test_huge_tensors_are_not_evaluated():
    text = (
        "g () => (y) { a = Range(zero, many, one)  s = Shape(a)  b = ConstantOfShape(s)  y = Tile(b, two) }"
    )
    model = parse(text, zero=np.int64(0), one=np.int64(1), many=np.int64(10**15), two=[2])
    assert bind(model).graph.spec("y").shape == (2 * 10**15,)
    empty = parse("g () => (y) { y = Tile(a, times) }", a=[[1]], times=[10**12, 0])
    assert bind(empty).graph.spec("y").shape == (10**12, 0)


@pytest.mark.parametrize(
    "given", [{"dims": {"ghost": 1}}, {"shapes": {"ghost": [1]}}, {"fetches": ["ghost"]}]
)
def test_an_unknown_name_is_told_from_other_bad_input(given):
    with pytest.raises(UnknownNameError) as raised:
        read(parse(PRODUCT, w=(8, 16))).bind(Bindings(**given))
    assert raised.value.name == "ghost"


@pytest.mark.parametrize(("dim", "size"), [("Max(1, n//2)", 5), ("floor(n/4) + 1", 3)])
def test_a_dimension_may_be_an_expression_as_sympy_writes_it(dim, size):
    model = parse("g (float[n] x, float[m] z) => (y) { y = Concat<axis=0>(x, z) }")
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = dim
    assert bind(model, dims={"n": 10}).graph.spec("z").shape == (size,)
