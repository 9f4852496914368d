"""Files, good and bad. None of this needs TensorFlow."""

import subprocess
import sys
import tracemalloc
import zipfile

import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import forerun
from forerun.errors import InputError, UnknownNameError
from forerun.formats.tensorflow import protos
from forerun.formats.tensorflow.keras_files import read_archive
from forerun.graph.work import Weight

FLOAT = "attr { key: 'T' value { type: DT_FLOAT } }"


def source(name, op, *dims):
    shape = " ".join(f"dim {{ size: {extent} }}" for extent in dims)
    return (
        f"node {{ name: '{name}' op: '{op}' attr {{ key: 'dtype' value {{ type: DT_FLOAT }} }}\n"
        f"  attr {{ key: 'shape' value {{ shape {{ {shape} }} }} }} }}\n"
    )


def node(name, op, *inputs, more=""):
    return f"node {{ name: '{name}' op: '{op}' input: {list(inputs)} {FLOAT} {more} }}\n"


def function(name, body, result):
    return (
        f"library {{ function {{ signature {{ name: '{name}' input_arg {{ name: 'a' type: DT_FLOAT }} "
        f"output_arg {{ name: 'b' type: DT_FLOAT }} }} {body.replace('node {', 'node_def {')} "
        f"ret {{ key: 'b' value: '{result}' }} }} }}\n"
    )


def message(*texts):
    graph = protos.GraphDef()
    for text in texts:
        text_format.Merge(text, graph)
    return graph


DENSE = source("x", "Placeholder", -1, 4) + source("w", "VariableV2", 4, 3) + node("y", "MatMul", "x", "w")


def predict(model, **options):
    return forerun.predict(forerun.load(model, **options), on="h100-sxm")


def saved_model():
    saved = protos.message_class("SavedModel")(saved_model_schema_version=1)
    meta = saved.meta_graphs.add(graph_def=message(DENSE, node("z", "Relu", "y")))
    meta.meta_info_def.tags.append("serve")
    for name, output in (("serving_default", "y:0"), ("rectified", "z:0")):
        meta.signature_def[name].inputs["features"].name = "x:0"
        meta.signature_def[name].outputs["scores"].name = output
    return saved


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.pbtxt", DENSE),
        ("a.PBTXT", "\ufeff# saved on Windows\r\n" + DENSE.replace("\n", "\r\n")),
        ("a.pb", message(DENSE).SerializeToString()),
        ("saved_model.pb", saved_model().SerializeToString()),
        ("saved_model.pbtxt", str(saved_model())),
        ("meta.pb", saved_model().meta_graphs[0].SerializeToString()),
        ("model.ckpt.meta", saved_model().meta_graphs[0].SerializeToString()),
        ("meta.pbtxt", str(saved_model().meta_graphs[0])),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) and "{" not in value else "",
)
def test_every_form_of_a_graph_counts_the_same(write, name, content):
    prediction = predict(write(name, content), dims={"batch": 5})
    assert (prediction.matrix_flops, prediction.parameters, prediction.ops) == (120, 12, 3)


def test_reading_imports_neither_tensorflow_nor_onnx(write):
    code = "import sys, forerun; forerun.load(sys.argv[1]); print({'tensorflow', 'onnx'} & set(sys.modules))"
    command = [sys.executable, "-c", code, write("a.pbtxt", DENSE)]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"


def test_signatures_name_inputs_and_outputs(write):
    folder = write("saved_model.pb", saved_model().SerializeToString()).parent
    workload = forerun.load(folder, signature="rectified", shapes={"features": (7, 4)}, fetches=["scores"])
    assert workload.fetches == ("z:0",)
    assert workload.graph.spec("z").shape == (7, 3)
    with pytest.raises(InputError, match='did you mean "rectified"'):
        forerun.load(folder, signature="rectify")


def test_an_open_batch_is_one_and_other_open_dimensions_are_refused():
    assert "--dim batch=N" in forerun.load(message(DENSE)).warnings[0]
    sequence = message(source("x", "Placeholder", -1, -1, 4), node("y", "Relu", "x"))
    with pytest.raises(InputError, match="--shape x=1,N,4"):
        forerun.load(sequence)
    assert forerun.load(sequence, unknown_as_one=True).graph.spec("y").shape == (None, None, 4)
    with pytest.raises(InputError, match="contradicts the model"):
        forerun.load(sequence, shapes={"x": (2, 3, 5)})


def test_an_empty_shape_in_an_old_graph_is_not_a_scalar():
    graph = message(source("x", "Placeholder"), node("y", "Relu", "x"), "versions { producer: 21 }")
    assert forerun.load(graph, unknown_as_one=True).graph.spec("y").shape is None
    graph.versions.producer = 22
    assert forerun.load(graph).graph.spec("y").shape == ()


def test_a_feed_cuts_off_an_input_that_has_no_shape():
    graph = message(source("x", "Placeholder", -1, -1), node("y", "Relu", "x"), node("z", "Tanh", "y"))
    assert predict(graph, feeds=["y"], shapes={"y": (2, 8)}).flops == 16


def test_an_unknown_op_is_a_guess_with_its_recorded_shape():
    recorded = "attr { key: '_output_shapes' value { list { shape { dim { size: 9 } } } } }"
    workload = forerun.load(message(DENSE, node("z", "Novel", "y", more=recorded), node("out", "Relu", "z")))
    prediction = forerun.predict(workload, on="h100-sxm")
    assert workload.graph.spec("out").shape == (9,)
    assert prediction.inaccurate
    assert list(prediction.unknown_ops) == ["Novel"]


def test_a_size_that_depends_on_data_can_be_given():
    graph = message(source("x", "Placeholder", 6), node("at", "Where", "x"))
    assert "--shape at=N,1" in forerun.load(graph).warnings[0]
    assert not forerun.load(graph, shapes={"at": (3, 1)}).warnings


def test_devices_control_inputs_groups_and_defaults_are_kept():
    more = "device: '/cpu:0' attr { key: '_class' value { list { s: 'loc:@w' } } }"
    graph = forerun.load(message(node("z", "AddV2", "y", "y:0", "^x", more=more), DENSE)).graph
    assert (graph["z"].inputs, graph["z"].after, graph["z"].device) == (("y", "y"), ("x",), "/cpu:0")
    assert graph["z"].group == graph["w"].group != graph["y"].group
    assert graph["y"].op.attributes["transpose_a"] is False


@pytest.mark.parametrize("rows", [2, 200, 20_000])
def test_literal_weights_are_counted_whatever_their_size(rows):
    graph = protos.GraphDef()
    for name, columns in (("a", 3), ("b", 5)):
        tensor = graph.node.add(name=name, op="Const").attr["value"].tensor
        tensor.dtype, tensor.tensor_content = 1, bytes(4 * rows * columns)
        tensor.tensor_shape.dim.add(size=rows)
        tensor.tensor_shape.dim.add(size=columns)
    assert [each.op.work for each in forerun.load(graph).graph] == [Weight(3 * rows), Weight(5 * rows)]


def nested(depth, calls):
    texts = [source("x", "Placeholder", 2), node("y", f"f{depth}", "x")]
    texts.append(function("f0", node("r", "Relu", "a"), "r:activations:0"))
    for level in range(1, depth + 1):
        body = "".join(node(f"c{i}", f"f{level - 1}", f"c{i - 1}:b:0" if i else "a") for i in range(calls))
        texts.append(function(f"f{level}", body, f"c{calls - 1}:b:0"))
    return str(message(*texts))


def test_nested_calls_are_all_counted(write):
    assert predict(write("a.pbtxt", nested(3, 2))).flops == 2 * 2**3


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (DENSE + node("y", "Relu", "x"), 'two nodes are named "y"'),
        (DENSE + node("z", "Relu", "v"), 'node "z" reads "v"'),
        (DENSE + node("z", "Relu", "y:1"), 'node "z" reads "y:1"'),
        (node("a", "Relu", "b") + node("b", "Relu", "a"), "cycle: b -> a -> b"),
        (DENSE + "node { nmae: 'z' }", "line 6"),
        (DENSE + "node { name: 'z' ", "line 6"),
        (DENSE + node("z", "MatMul", "y", "w"), 'node "z": MatMul cannot take'),
        (DENSE + node("z", "f", "y") + function("f", node("c", "f", "a"), "c:b:0"), '"f" calls itself'),
        (nested(70, 1), "nested more than 64 deep"),
        (nested(30, 2), "more than 5,000,000 nodes"),
        ("# nothing\n", "no nodes"),
        (message(DENSE).SerializeToString()[:-3], "cut short"),
        (b"\x89PNG\r\n\x1a\n" + bytes(64), "not a TensorFlow graph"),
        (b"\x08\x08\x12\x07pytorch\x3a\x00", "not a TensorFlow graph"),
    ],
    ids=range(14),
)
def test_bad_input_is_one_line_that_names_the_cause(cli, write, content, cause):
    path = write("bad.pb" if isinstance(content, bytes) else "bad.pbtxt", content)
    assert cause in cli("predict", path, "--on", "h100-sxm").error


def test_a_missing_fetch_is_named():
    with pytest.raises(InputError, match='named "yy"; did you mean "y"'):
        forerun.load(message(DENSE), fetches=["yy"])


@given(st.lists(st.tuples(st.integers(0, 10_000), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, changes):
    data = bytearray(
        message(nested(1, 2), DENSE.replace("'x'", "'u'").replace("'y'", "'v'")).SerializeToString()
    )
    for position, byte in changes:
        data[position % len(data)] = byte
    path = tmp_path_factory.mktemp("damaged") / "a.pb"
    path.write_bytes(data)
    try:
        assert len(forerun.load(path).graph)
    except InputError as error:
        assert str(error)


def test_the_builder_infers_shapes_of_tensorflow_ops():
    builder = forerun.GraphBuilder("tensorflow")
    image, kernel = builder.input("image", (1, 28, 28, 1)), builder.weight("kernel", (3, 3, 1, 32))
    builder.add("conv", "Conv2D", [image, kernel], attributes={"strides": (1, 2, 2, 1), "padding": "SAME"})
    builder.add("flat", "Reshape", ["conv", builder.constant("shape", [1, -1], "int32")])
    builder.add("done", "NoOp", after=["flat"])
    graph = builder.build()
    assert str(graph.spec("flat")) == "float32[1,6272]"
    assert graph["conv"].op.work.matrix_flops == 2 * 14 * 14 * 32 * 9


def test_a_fused_op_counts_its_steps():
    builder = forerun.GraphBuilder("tensorflow")
    inputs = [builder.input("x", (5, 4)), builder.weight("w", (4, 3)), builder.weight("b", (3,))]
    for op_type in ("_FusedMatMul", "_MklNativeFusedMatMul"):
        builder.add(op_type, op_type, inputs, attributes={"fused_ops": ("BiasAdd", "Relu")})
        assert builder.build()[op_type].op.work.flops == 120 + 2 * 15


@pytest.mark.parametrize(
    "given", [{"dims": {"ghost": 1}}, {"shapes": {"ghost": [1]}}, {"fetches": ["ghost"]}]
)
def test_an_unknown_name_is_told_from_other_bad_input(given):
    with pytest.raises(UnknownNameError) as raised:
        forerun.load(message(DENSE), **given)
    assert raised.value.name == "ghost"


def tagged(*graphs):
    """Each graph is (tags, signature, rows of its input)."""
    saved = protos.message_class("SavedModel")(saved_model_schema_version=1)
    for tags, signature, rows in graphs:
        meta = saved.meta_graphs.add(graph_def=message(DENSE.replace("size: -1", f"size: {rows}")))
        meta.meta_info_def.tags.extend(tags.split())
        meta.signature_def[signature].outputs["y"].name = "y:0"
    return saved.SerializeToString()


def test_tags_match_as_a_whole(cli, write):
    path = write("saved_model.pb", tagged(("serve gpu", "s", 3), ("serve", "s", 1)))
    default = predict(path)
    assert (default.matrix_flops, default.warnings) == (24, [])
    assert any("tagged serve is used" in note for note in default.notes)
    assert forerun.predict(forerun.load(path), "l4", tags=["gpu", "serve"]).matrix_flops == 72
    assert predict(path, tags="serve,gpu").matrix_flops == 72
    assert "serve,gpu; serve" in cli("predict", path, "--on", "l4", "--tags", "gpu").error


def test_without_a_serving_graph_the_choice_is_warned_of(write):
    path = write("saved_model.pb", tagged(("train", "step", 3), ("eval", "eval", 1)))
    assert "--tags" in predict(path).warnings[0]
    chosen = predict(path, signature="eval")
    assert (chosen.matrix_flops, chosen.warnings) == (24, [])


@pytest.mark.parametrize("op_type", ["MatMul", "BatchMatMulV2", "Einsum"])
def test_a_complex_multiply_add_is_four_real_ones(op_type):
    builder = forerun.GraphBuilder("tensorflow")
    inputs = [builder.input("a", (2, 3), "complex64"), builder.input("b", (3, 5), "complex64")]
    builder.add("c", op_type, inputs, attributes={"equation": "ij,jk->ik"})
    assert builder.build()["c"].op.work.matrix_flops == 8 * 2 * 3 * 5


def archive(path, config, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as written:
        written.writestr("config.json", config)
    return path


def test_bad_keras_files_are_refused_in_one_line(cli, tmp_path):
    deep = archive(tmp_path / "deep.keras", "[" * 100_000)
    other = archive(tmp_path / "bzip2.keras", "{}", zipfile.ZIP_BZIP2)
    damaged = archive(tmp_path / "damaged.keras", "{}" * 100)
    data = bytearray(damaged.read_bytes())
    data[30 + len("config.json")] = 0b111  # a deflate block of no known type
    damaged.write_bytes(data)
    for path in (deep, other, damaged):
        assert "config.json" in cli("predict", path, "--on", "l4").error


def test_no_more_is_unpacked_than_a_header_states(tmp_path):
    path = archive(tmp_path / "a.keras", b" " * (32 << 20))
    path.write_bytes(path.read_bytes().replace((32 << 20).to_bytes(4, "little"), (10).to_bytes(4, "little")))
    tracemalloc.start()
    with pytest.raises(InputError, match="whole config"):
        read_archive(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
