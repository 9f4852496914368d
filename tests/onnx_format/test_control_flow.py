import numpy as np
import pytest

import forerun
from forerun.errors import InputError
from forerun.formats.onnx.facts import Fact, Members
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Unknown
from tests.onnx_format.small_models import assert_shapes_as_run, bind, matrix_flops, parse, weights

PRODUCT = 2 * 4 * 8 * 8
IF = """g (float[4,8] x, bool flag) => (y) {{
    {before}
    [choice] y = If({condition}) <
        then_branch = a () => (float[4,8] small) {{ small = MatMul(x, w) }},
        else_branch = b () => (float[4,8] large) {{ half = MatMul(x, w)  large = MatMul(half, w) }}>
}}"""


def branching(condition="flag", before=""):
    return parse(IF.format(condition=condition, before=before), w=(8, 8), four=np.int64(4), zero=np.int64(0))


def looping(limit="n", condition="yes", goes_on="Identity(go)", inputs="", **stored):
    text = f"""g (float[4,8] x {inputs}) => (y, each) {{
        [loop] y, count, each = Loop({limit}, {condition}, x, zero)
        <body = b (int64 i, bool go, h, k) => (on, out, k1, row) {{
            [product] out = MatMul(h, w)
            k1 = Add(k, one)
            on = {goes_on}
            row = Relu(out)
        }}>
    }}"""
    constants = {"yes": np.bool_(True), "zero": np.int64(0), "one": np.int64(1)}
    return parse(text, w=(8, 8), **constants, **stored)


def is_inaccurate(workload):
    return any(isinstance(node.op.work, Unknown) for node in workload.cut().graph)


def test_an_open_condition_costs_the_costlier_branch_and_says_so():
    workload = bind(branching())
    assert matrix_flops(workload) == 2 * PRODUCT
    assert "else branch" in workload.warnings[0]
    assert "--branch choice=then" in workload.warnings[0]
    assert is_inaccurate(workload)


@pytest.mark.parametrize(("taken", "products"), [(True, 1), (False, 2)])
def test_the_user_chooses_a_branch(taken, products):
    workload = assert_shapes_as_run(branching(), {"flag": np.array(taken)}, branches={"choice": taken})
    assert matrix_flops(workload) == products * PRODUCT
    assert not workload.warnings
    assert not is_inaccurate(workload)


def test_a_condition_that_follows_from_a_shape_is_used():
    workload = bind(branching("is4", "s = Shape(x)  rows = Gather(s, zero)  is4 = Equal(rows, four)"))
    assert matrix_flops(workload) == PRODUCT
    assert workload.notes == ('If "choice" takes its then branch',)


def test_a_branch_waits_for_its_condition():
    graph = bind(branching()).graph
    (gate,) = graph.node_at(graph.port("half").node).after
    assert graph[gate].inputs == ("flag",)


def test_a_branch_that_cannot_take_the_sizes_is_not_chosen():
    text = """g (float[4,7] x, bool flag) => (y) { y = If(flag) <
        then_branch = a () => (p) { p = MatMul(x, w) }, else_branch = b () => (q) { q = Relu(x) }> }"""
    assert bind(parse(text, w=(8, 8))).graph.spec("y").shape == (4, 7)


@pytest.mark.parametrize("trips", [1, 10, 1000])
def test_a_loop_costs_its_body_on_every_trip(trips):
    workload = assert_shapes_as_run(looping(n=np.int64(trips)))
    assert matrix_flops(workload) == trips * PRODUCT
    assert weights(workload) == (64, 256)
    assert f"runs {trips:,} trip" in workload.notes[0]
    assert not is_inaccurate(workload)


def test_a_long_loop_is_not_followed():
    assert matrix_flops(bind(looping(n=np.int64(10**9)))) == 10**9 * PRODUCT


@pytest.mark.parametrize(
    "stored", [{"n": np.int64(0), "no": np.bool_(True)}, {"n": np.int64(5), "no": np.bool_(False)}]
)
def test_a_loop_without_trips_hands_its_inputs_on(stored):
    workload = bind(looping(condition="no", **stored))
    assert matrix_flops(workload) == 0
    assert [workload.graph.spec(name).shape for name in ("y", "each")] == [(4, 8), (0, 4, 8)]


@pytest.mark.parametrize(("limit", "trips"), [(2**63 - 1, 7), (3, 3)])
def test_a_while_loop_on_a_counter_is_counted(limit, trips):
    workload = assert_shapes_as_run(looping(goes_on="Less(k1, end)", n=np.int64(limit), end=np.int64(7)))
    assert matrix_flops(workload) == trips * PRODUCT
    assert not workload.warnings


def test_an_open_trip_count_is_one_with_a_warning_until_it_is_given():
    model = looping(inputs=", int64 n")
    workload = bind(model)
    assert matrix_flops(workload) == PRODUCT
    assert "--trips loop=N" in workload.warnings[0]
    assert is_inaccurate(workload)
    given = assert_shapes_as_run(model, {"n": np.array(6)}, trips={"loop": 6})
    assert matrix_flops(given) == 6 * PRODUCT
    assert not is_inaccurate(given)


def test_a_loop_that_may_stop_early_is_taken_to_its_limit():
    workload = bind(looping(goes_on="Less(k1, end)", inputs=", int64 end", n=np.int64(9)))
    assert matrix_flops(workload) == 9 * PRODUCT
    assert "(its limit) by assumption" in workload.warnings[0]


def test_an_endless_loop_is_an_assumption(monkeypatch):
    monkeypatch.setattr("forerun.formats.onnx.loops.MAX_FOLLOWED_STEPS", 400)
    workload = bind(looping(goes_on="Greater(k1, zero)", n=np.int64(2**63 - 1)))
    assert "runs 1 trip by assumption" in workload.warnings[0]


def test_carried_values_are_not_taken_as_constant():
    graph = bind(looping(n=np.int64(3))).graph
    adding = graph.op_at(graph.port("k1").node)
    assert adding.constant_inputs == {1}
    assert set(adding.values) == {1}
    assert graph.op_at(graph.port("k").node).stateful


def test_nested_loops_multiply():
    text = """g (float[4,8] x) => (y) {
        y = Loop(three, yes, x) <body = outer (int64 i, bool go, float[4,8] h) => (go, z) {
            z = Loop(five, yes, h)
                <body = inner (int64 j, bool on, float[4,8] k) => (on, out) { out = MatMul(k, w) }>
        }>
    }"""
    model = parse(text, w=(8, 8), three=np.int64(3), five=np.int64(5), yes=np.bool_(True))
    assert matrix_flops(bind(model)) == 15 * PRODUCT


def test_a_growing_tensor_ends_at_its_real_size():
    text = """g (float[1,8] x) => (y) {
        y = Loop(n, yes, x) <body = b (int64 i, bool go, float[?,8] h) => (on, out) {
            on = Identity(go)  p = MatMul(h, w)  out = Concat<axis=0>(p, x)
        }>
    }"""
    workload = assert_shapes_as_run(parse(text, w=(8, 8), n=np.int64(5), yes=np.bool_(True)))
    assert matrix_flops(workload) == (1 + 2 + 3 + 4 + 5) * 2 * 8 * 8
    assert "differ in size" in workload.warnings[0]


def test_a_loop_that_gathers_a_sequence():
    text = """g (float[6,8] x) => (y) {
        empty = SequenceEmpty()
        all = Loop(n, yes, empty) <body = b (int64 i, bool go, seq(float) s) => (on, seq(float) more) {
            on = Identity(go)  row = Gather(x, i)  p = MatMul(row, w)  more = SequenceInsert(s, p)
        }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all)
    }"""
    workload = assert_shapes_as_run(parse(text, w=(8, 3), n=np.int64(6), yes=np.bool_(True)))
    assert matrix_flops(workload) == 6 * 2 * 8 * 3
    assert not workload.warnings


def test_scan_runs_once_per_slice():
    text = """g (float[4,8] h0, float[4,steps,8] xs) => (h, ys) {
        h, ys = Scan(h0, xs) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[-1],
            body = b (float[4,8] h_in, float[4,8] x) => (h_out, y) {
                p = MatMul(x, w)  h_out = Add(p, h_in)  y = Relu(p) }>
    }"""
    assert matrix_flops(assert_shapes_as_run(parse(text, w=(8, 8)), dims={"steps": 5})) == 5 * PRODUCT


def test_choices_for_unknown_nodes_are_refused():
    with pytest.raises(InputError, match='did you mean "choice"'):
        bind(branching(), branches={"choise": True})
    with pytest.raises(InputError, match="the model runs none"):
        bind(branching(), trips={"choice": 2})
    with pytest.raises(InputError, match="not negative"):
        forerun.load(looping(n=np.int64(1)), trips={"loop": -1})


def test_sequences_that_grow_from_one_stay_apart():
    text = """g (float[2] a, float[3] b, float[5] c) => (ab, ac, ca, bc, ab2) {
        s = SequenceConstruct(a)  s1 = SequenceInsert(s, b)  s2 = SequenceInsert(s, c)
        s3 = SequenceInsert(s, c, zero)  less = SequenceErase(s1)  s4 = SequenceInsert(less, b)
        rest = SequenceErase(s1, zero)  s5 = SequenceInsert(rest, c)
        ab = ConcatFromSequence<axis=0>(s1)  ac = ConcatFromSequence<axis=0>(s2)  ca = SequenceAt(s3, zero)
        bc = ConcatFromSequence<axis=0>(s5)  ab2 = SequenceAt(s4, last) }"""
    assert_shapes_as_run(parse(text, zero=np.int64(0), last=np.int64(-1)))


def test_a_chain_of_insertions_shares_one_list():
    first = second = Members.of([])
    for _ in range(100):
        second = second.inserted(len(second), Fact(TensorSpec((3,))))
    assert second.shared is first.shared and (len(first), len(second), second.elements) == (0, 100, 300)
