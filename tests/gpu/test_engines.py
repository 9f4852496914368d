"""Engines, types and layouts on model files, held against hand calculation and against converted files."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

import forerun
from forerun.hardware.catalogue import entries
from tests.samples import RESNET, node, onnx_model

ENGINES = ("eager", "compiled", "onnxruntime", "tensorrt", "tensorflow", "serving")
STORED = Path(__file__).with_name("stored")


def block(dtype=TensorProto.FLOAT):
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("Relu", "c", "r"), node("Add", "r x", "y")]
    return onnx_model(nodes, {"x": [32, 256, 56, 56]}, ["y"], {"w": [256, 256, 3, 3]}, dtype)


def linear(dtype=TensorProto.FLOAT, rows=4096):
    return onnx_model([node("MatMul", "x w", "y")], {"x": [rows, 4096]}, ["y"], {"w": [4096, 4096]}, dtype)


def kernels(prediction):
    return [each.origins or (each.name,) for each in prediction.nodes if each.end_ns > each.start_ns]


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ("eager", [("c",), ("r",), ("y",)]),
        ("compiled", [("c",), ("r", "y")]),
        ("onnxruntime", [("c", "r"), ("y",)]),
        ("tensorrt", [("c", "r", "y")]),
    ],
)
def test_each_engine_fuses_by_its_own_rules(engine, expected):
    prediction = forerun.predict(block(), "l4", engine=engine)
    assert (kernels(prediction), prediction.engine) == (expected, engine)


@st.composite
def random_models(draw):
    names, nodes, weights = ["x"], [], {}
    for index in range(draw(st.integers(1, 12))):
        kind = draw(st.sampled_from(["MatMul", "Relu", "Add", "Mul", "Softmax", "Transpose", "Scores"]))
        one, other, name = draw(st.sampled_from(names)), draw(st.sampled_from(names)), f"n{index}"
        if kind == "MatMul":
            weights[other := f"w{index}"] = [64, 64]
        is_binary = kind in ("MatMul", "Add", "Mul", "Scores")
        nodes.append(node(kind.replace("Scores", "MatMul"), f"{one} {other}" if is_binary else one, name))
        names.append(name)
    results = draw(st.sets(st.sampled_from(names[1:]), max_size=2)) | {names[-1]}
    return onnx_model(nodes, {"x": [64, 64]}, sorted(results), weights)


@settings(max_examples=60)
@given(random_models(), st.sampled_from(ENGINES))
def test_fusing_loses_no_work_and_does_none_twice(model, engine):
    plain, fused = (forerun.predict(model, "a100-sxm-80gb", engine=name) for name in ("unfused", engine))
    assert (fused.matrix_flops, fused.parameter_bytes) == (plain.matrix_flops, plain.parameter_bytes)
    assert sum(each.flops for each in fused.nodes) == plain.flops
    assert len(kernels(fused)) <= len(kernels(plain))


def test_spelled_out_attention_stores_no_scores_once_it_is_fused():
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    shapes = {"q": [8, 4096, 64], "k": [8, 64, 4096], "v": [8, 4096, 64]}
    model, scores = onnx_model(nodes, shapes, ["y"], dtype=TensorProto.FLOAT16), 8 * 4096 * 4096 * 2

    def peak(engine):
        return forerun.predict(model, "l4", engine=engine).devices["l4"].peak_bytes

    assert peak("tensorrt") == peak("compiled") == 4 * 8 * 4096 * 64 * 2
    assert min(peak("eager"), peak("onnxruntime@1.9")) > scores


@pytest.mark.parametrize(
    ("model", "engine", "expected"),
    [(linear, None, True), (linear, "eager", False), (block, "eager", True), (linear, "eager@1.10", True)],
)
def test_tf32_follows_the_runtime_unless_a_flag_says_otherwise(model, engine, expected):
    usual, on, off = (
        forerun.predict(model(), "a100-sxm-80gb", engine=engine, tf32=t) for t in (None, True, False)
    )
    assert (usual.tf32, on.tf32, off.tf32) == (expected, True, False)
    assert usual.latency_ns == (on if expected else off).latency_ns
    assert off.latency_ns > 2.5 * on.latency_ns


def test_a_cluster_files_own_tf32_wins_over_the_runtimes(cli, write):
    cluster = write(
        "one.toml", 'version = 1\n[[device]]\nname = "gpu"\nlike = "a100-sxm-80gb"\ntf32 = false\n'
    )
    flags = ("predict", write("m.onnx", linear().SerializeToString()), "--json", "--on")
    assert [cli(*flags, *more).json["tf32"] for more in ([cluster], [cluster, "--tf32"])] == [False, True]
    assert [cli(*flags, "l4", *more).json["tf32"] for more in ([], ["--no-tf32"])] == [True, False]


@pytest.mark.parametrize("engine", ENGINES)
def test_a_type_that_is_asked_for_predicts_as_the_converted_file(engine):
    asked = forerun.predict(block(), "t4", engine=engine, dtype="FP16")
    converted = forerun.predict(block(TensorProto.FLOAT16), "t4", engine=engine)
    assert (asked.latency_ns, asked.parameter_bytes) == (converted.latency_ns, converted.parameter_bytes)
    assert asked.devices["t4"].peak_bytes == converted.devices["t4"].peak_bytes


@pytest.mark.parametrize(
    ("options", "bits"),
    [
        ({"dtype": "int8"}, 8 + 16 / 4096),
        ({"dtype": "int8", "block_scales": True}, 8 + 16 / 128),
        ({"dtype": "int4"}, 4 + 16 / 128),
        ({"dtype": "float8", "block_scales": True}, 8 + 32 / 128**2),
        ({"dtype": "nvfp4"}, 4.5),
        ({"dtype": "mxfp4"}, 4.25),
    ],
)
def test_quantised_weights_take_their_bits_and_their_scales(options, bits):
    quantised, half = (forerun.predict(linear(rows=1), "l4", **each) for each in (options, {"dtype": "half"}))
    assert (quantised.parameters, quantised.parameter_bytes) == (4096**2, 4096**2 * bits / 8)
    assert quantised.latency_ns < 0.8 * half.latency_ns


def test_only_quantised_activations_multiply_faster():
    def compute_ns(on="h100-sxm", **options):
        return forerun.predict(linear(), on, costs="roofline", **options).costs.compute_ns

    half = compute_ns(dtype="float16")
    assert compute_ns(dtype="int8", quantize_activations=False) == compute_ns(dtype="int4") == half
    assert compute_ns(dtype="int8") == compute_ns(dtype="float8") == pytest.approx(half / 2, rel=0.01)
    old = forerun.predict(linear(), "a100-sxm-80gb", dtype="float8")
    assert (old.inaccurate, "only the weights are quantised" in old.warnings[0]) == (False, True)


@pytest.mark.parametrize("dtype", ["int8", "float8", "nvfp4"])
def test_every_gpu_of_the_catalogue_takes_every_narrow_type(dtype):
    model = forerun.load(block(), engine="tensorrt", dtype=dtype)
    assert all(forerun.predict(model, gpu).latency_ns > 0 for gpu in entries())


def test_autocast_keeps_the_weights_and_casts_what_a_product_reads():
    prediction = forerun.predict(linear(), "l4", engine="eager", autocast="bf16")
    assert [each.op for each in prediction.nodes] == ["cast", "cast", "MatMul"]
    assert (prediction.parameter_bytes, prediction.nodes[-1].bytes) == (4 * 4096**2, 3 * 2 * 4096**2)


def test_channels_last_spares_a_convolution_its_transposes():
    first, last = (
        forerun.predict(block(TensorProto.FLOAT16), "rtx-4090", engine="eager", channels_last=choice).nodes[0]
        for choice in (False, True)
    )
    assert first.bytes - last.bytes == 4 * 32 * 256 * 56 * 56 * 2


def test_an_engine_reserves_memory_beyond_the_live_tensors():
    assert forerun.predict(block(), "l4").devices["l4"].overhead_bytes["arena"] > 32 * 2**20


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--engine", "tensort"), 'did you mean "tensorrt"'),
        (("--engine", "eager@new"), "needs a version number"),
        (("--engine", "compiled@1.13"), "came with torch 2.0"),
        (("--dtype", "int3"), "the choices are"),
        (("--experts-only",), "needs a --dtype"),
        (("--weights-only",), "needs a --dtype"),
        (("--kv-dtype", "fp8"), "is for hf: models"),
        (("--dtype", "float16", "--autocast", "float16"), "give one of them"),
    ],
)
def test_a_choice_that_cannot_be_is_one_line(cli, flags, cause):
    assert cause in cli("predict", RESNET, "--on", "l4", *flags).error


@pytest.mark.parametrize("flags", [("--dtype", "float16"), ("--engine", "tensorrt"), ("--channels-last",)])
def test_what_is_only_predicted_is_not_measured(cli, flags):
    assert "can only be predicted" in cli("measure", RESNET, *flags).error


def test_a_plan_is_not_saved_for_a_type_that_its_file_lacks(cli, tmp_path):
    flags = ("--on", "2xl4", "--dtype", "float16", "--iterations", "5", "-o", tmp_path / "plan")
    assert "convert the file" in cli("optimize", RESNET, *flags).error
    assert not list(tmp_path.iterdir())


def test_the_summary_names_the_engine_and_tf32(cli):
    assert "as ONNX Runtime runs it, with TF32" in cli("predict", RESNET, "--on", "l4").out
    assert "as TensorRT 10.3 runs it" in cli("predict", RESNET, "--on", "t4", "--engine", " TRT@v10.3").out


def test_what_the_first_release_stored_keeps_its_engine_and_tf32():
    plan = forerun.predict(STORED / "plan")
    assert (plan.engine, plan.tf32, len(kernels(plan))) == ("unfused", False, 3)
    diff = forerun.diff(STORED / "result.json", STORED / "plan/original/model.onnx")
    assert diff.comparable
    assert [layer.status for layer in diff.layers if layer.status != "changed"] == []


@pytest.mark.parametrize("engine", [None, "tensorrt"])
def test_a_plan_and_a_result_keep_the_engine_that_they_were_made_with(tmp_path, write, engine):
    plan = forerun.optimize(
        RESNET, "2xl4", goal="throughput", iterations=20, engine=engine, dims={"batch": 16}
    )
    plan.save(tmp_path / "plan")
    assert forerun.predict(tmp_path / "plan").interval_ns == plan.after < 0.7 * plan.before
    result = write("result.json", json.dumps(forerun.predict(RESNET, "l4", engine=engine).to_dict()))
    assert forerun.diff(result, RESNET).layers == []


# From NVIDIA's DeepLearningExamples (Apache-2.0 and BSD): ResNet-50's time for a batch, in milliseconds.
@pytest.mark.parametrize(
    ("gpu", "options", "batch", "milliseconds"),
    [
        ("a100-sxm-80gb", {"engine": "tensorrt"}, 128, 15.17),
        ("a100-sxm-80gb", {"engine": "tensorrt", "dtype": "float16"}, 1, 0.76),
        ("a100-sxm-80gb", {"engine": "tensorrt", "dtype": "float16"}, 128, 7.81),
        ("a100-sxm-80gb", {"engine": "tensorrt", "dtype": "int8"}, 128, 4.97),
        ("a10", {"engine": "tensorrt", "dtype": "float16"}, 128, 24.32),
        ("t4", {"engine": "eager@1.9"}, 1, 10.204),
        ("t4", {"engine": "eager@1.9", "autocast": "float16"}, 128, 107.563),
        ("v100-sxm-16gb", {"engine": "eager@1.9", "autocast": "float16"}, 128, 39.397),
    ],
)
def test_the_shipped_constants_stay_near_measured_runs(gpu, options, batch, milliseconds):
    prediction = forerun.predict(RESNET, gpu, dims={"batch": batch}, **options)
    assert prediction.latency_ns / 1e6 == pytest.approx(milliseconds, rel=0.2)
