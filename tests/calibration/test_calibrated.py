"""`calibrate`, and `predict` with what it writes."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import forerun
from forerun.costs.calibrated.fitting import Timings
from forerun.costs.calibrated.onnxruntime import RUN_CALL, SMALL_OP
from forerun.hardware import resources
from forerun.runtimes.calibration import calibrator
from forerun.runtimes.onnxruntime.engine import OnnxRuntimeCalibrator
from tests.onnx_format.small_models import parse

STORED = Path(__file__).with_name("stored")
DEFAULT = "home/calibrations/onnxruntime.json"


@pytest.fixture
def model(tmp_path):
    text = "g (float[64,256] x) => (float[64,256] y) { [first] h = MatMul (x, w)  [second] y = Tanh (h) }"
    onnx.save(parse(text, w=(256, 256)), tmp_path / "layer.onnx")
    return tmp_path / "layer.onnx"


@pytest.fixture
def quick(monkeypatch):
    """Stands in for the minute of probes."""

    def time_probes(self, threads, seconds, on_progress):
        on_progress(1)
        return {count: Timings([forerun.Op(SMALL_OP)], np.full((3, 1), 900.0 / count)) for count in threads}

    monkeypatch.setattr(OnnxRuntimeCalibrator, "time_probes", time_probes)


def predict(model, **options):
    return forerun.predict(model, **{"threads": 1} | options)


def width(prediction):
    low, high = prediction.latency_range_ns
    assert low < prediction.latency_ns < high
    return high / low


def test_the_file_is_small_and_records_its_conditions(calibrated):
    import onnxruntime

    made = json.loads(calibrated.read_bytes())
    assert (made["format"], made["version"], list(made["threads"])) == ("forerun-calibration", 1, ["1"])
    assert made["runtime_version"] == onnxruntime.__version__
    assert made["channel_block"] in (1, 8, 16)
    assert calibrated.stat().st_size < 200_000


def test_predict_says_how_to_calibrate_and_then_uses_it(cli, model, home, altered):
    before = cli("predict", model, "--threads", 1, "--json").json
    assert (before["cost_model"], before["latency_range_ns"]) == ("roofline", None)
    assert "`forerun calibrate`" in before["notes"][0]
    assert "forerun calibrate" not in cli("predict", model, "--on", "l4").out
    assert "run `forerun calibrate`" in cli("predict", model, "--costs", "calibrated").error
    altered(DEFAULT)
    after = cli("predict", model, "--threads", 1, "--json").json
    assert {node["basis"] for node in after["nodes"]} == {"calibrated"}
    assert (after["warnings"], after["inaccurate"], after["flops"]) == ([], False, before["flops"])
    assert set(after["devices"]["local"]["overhead_bytes"]) == {"arena", "loading"}


def test_calibrating_again_keeps_the_other_thread_counts(cli, home, quick):
    assert "predict uses it" in cli("calibrate", "--threads", 1).out
    finished = cli("calibrate", "--threads", 2, "--json")
    assert list(finished.json["threads"]) == ["1", "2"]
    assert finished.json["threads"]["2"]["curves"][SMALL_OP]["ns_per"]["call"] == 450
    assert "calibrating: 100%" in finished.err


def test_an_output_file_leaves_the_default_alone(cli, home, quick, tmp_path):
    assert cli("calibrate", "-o", tmp_path / "mine.json").status == 0
    assert (tmp_path / "mine.json").exists()
    assert not (home / "calibrations").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-o", "no/such/folder.json"], "there is no folder"),
        (["--runtime", "onnxrutime"], 'did you mean "onnxruntime"'),
        (["--threads", "100000"], "threads must be from 1 to"),
        (["--duration", "nan"], "a number and a unit"),
        (["--duration", "2h"], "at most 3600 seconds"),
        (["--provider", "cuda"], "only on the CPU"),
        (["--runtime", "PyTorch", "--provider", "cuda", "--threads", "2"], "leave out --threads"),
    ],
)
def test_bad_flags_are_refused_before_the_work(cli, home, monkeypatch, flags, cause):
    monkeypatch.setattr(OnnxRuntimeCalibrator, "time_probes", None)
    assert cause in cli("calibrate", *flags).error


def test_carried_to_another_machine_it_predicts_for_the_first(model, altered):
    here = predict(model, costs=altered())
    there = forerun.predict(model, costs=altered(processor="Other 9000", cores=1))
    assert (there.latency_ns, there.latency_range_ns) == (here.latency_ns, here.latency_range_ns)
    assert there.warnings == [
        "the times are for the calibrated machine (Other 9000, 1 cores), not for this one"
    ]


@pytest.mark.parametrize(
    ("fields", "threads", "words"),
    [
        ({"runtime_version": "1.2.3"}, 1, "ONNX Runtime 1.2.3"),
        ({"channel_block": 64}, 1, "blocks of 64"),
        ({"processor": "Other 9000"}, 1, "another machine"),
        ({}, 3, "--threads 3"),
    ],
)
def test_a_mismatch_is_a_warning_and_a_wider_range(model, home, altered, fields, threads, words):
    altered(DEFAULT)
    matched = predict(model)
    altered(DEFAULT, **fields)
    mismatched = predict(model, threads=threads)
    assert [words in warning for warning in mismatched.warnings] == [True]
    assert width(mismatched) > 1.2 * width(matched)


def test_devices_without_a_calibration_keep_their_own_model(model, altered, write):
    altered("server.json")
    devices = """version = 1
        [[device]]
        name = "server"
        kind = "cpu"
        calibration = "server.json"
        [[device]]
        name = "npu"
        flops = { float32 = "1 TFLOP/s" }
        bandwidth = "1 GB/s"
        [[link]]
        between = ["server", "npu"]
        bandwidth = "1 GB/s"
    """
    workload = forerun.load(model)
    placed = workload.with_graph(workload.graph.with_devices({"first": "server", "second": "npu"}))
    nodes = {node.name: node for node in forerun.predict(placed, on=write("two.toml", devices)).nodes}
    assert (nodes["first"].device, nodes["first"].basis) == ("server", "calibrated")
    assert (nodes["second"].basis, nodes["second"].end_ns - nodes["second"].start_ns) == ("roofline", 131_072)


def test_an_op_without_a_curve_is_a_guess_until_it_is_probed(home, altered, monkeypatch):
    model, costs = parse("g (float[300,300] x) => (float[300,300] y) { y = Atan (x) }"), altered()
    guessed = predict(model, costs=costs)
    assert (guessed.nodes[0].basis, guessed.inaccurate) == ("guess", True)
    assert "--probe" in guessed.warnings[0]
    probed = predict(model, costs=costs, probe=True)
    assert (probed.nodes[0].basis, probed.inaccurate, probed.warnings) == ("measured", False, [])
    assert width(probed) < width(guessed) / 4
    monkeypatch.setattr(OnnxRuntimeCalibrator, "time_alone", None)
    assert predict(model, costs=costs, probe=True).latency_ns == probed.latency_ns


def test_a_calibration_under_a_steady_load_keeps_its_warning(cli, home, monkeypatch):
    """Its passes agree, so only the CPU time tells."""
    relu = forerun.load(parse("g (float[300] x) => (float[300] y) { y = Relu (x) }"))
    ops = [forerun.Op(RUN_CALL), *(node.op for node in relu.graph if node.op.type == "Relu")]
    timings = Timings(ops, np.full((3, 2), 900.0), cpu_share=0.22)
    monkeypatch.setattr(OnnxRuntimeCalibrator, "time_probes", lambda *_: {1: timings})
    monkeypatch.setattr(resources, "LEAST_CPU_SHARE", 0.85)
    made = cli("calibrate", "--threads", 1)
    assert "only 22% of the CPU time" in made.err and "78% (poor)" in made.out
    assert any("only 22% of the CPU time" in warning for warning in predict(relu).warnings)


def test_an_op_that_was_probed_under_load_keeps_its_warning(home, altered, monkeypatch):
    model = parse("g (float[300,300] x) => (float[300,300] y) { y = Atan (x) }")
    monkeypatch.setattr(calibrator, "_times_ns", lambda *_: [1000.0])
    monkeypatch.setattr(resources, "LEAST_CPU_SHARE", 0.85)
    for share in 0.3, 1:
        monkeypatch.setattr(calibrator, "cpu_share", lambda threads, share=share: share)
        assert "only 30% of the CPU time" in predict(model, costs=altered(), probe=True).warnings[0]


def test_an_op_that_cannot_run_alone_stays_a_guess(home, altered):
    text = "g (float[300] x) => (float[300] z) { y = Atan (x)  z = custom.Mystery (y) }"
    assert [node.basis for node in predict(parse(text), costs=altered(), probe=True).nodes] == [
        "measured",
        "guess",
    ]


def test_the_price_of_a_search_follows_what_it_finds(altered):
    model = parse("g (bool[300,300] x) => (int64[2,?] y) { y = NonZero (x) }")
    none, most = (predict(model, costs=altered(), shapes={"y": (2, found)}) for found in (0, 90_000))
    assert {none.nodes[0].basis, most.nodes[0].basis} == {"calibrated"}
    assert most.latency_ns > 1.5 * none.latency_ns


def test_an_unknown_size_leaves_no_range(altered):
    model = parse("g (float[300] x) => (int64[1,?] y) { y = NonZero (x) }")
    assert predict(model, costs=altered()).latency_range_ns is None


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "not a calibration"),
        (lambda text: "[1, 2]", "not a calibration"),
        (lambda text: "[" * 100_000, "not a calibration"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "version 2 is not known"),
        (lambda text: text.replace('"gpu": null', '"gpu": "L4"'), '"gpu" must be null'),
        (lambda text: text.replace('"call": ', '"call": -1, "x": '), "call"),
        (lambda text: text.replace('"call": ', '"call": NaN, "x": '), "call"),
        (lambda text: text.replace('"cores"', '"kores"'), '"cores" is missing'),
        (lambda text: text.replace('"onnxruntime"', '"tvm"'), 'runtime "tvm"'),
    ],
)
def test_a_bad_file_gets_one_line(cli, model, calibrated, write, change, cause):
    error = cli("predict", model, "--costs", write("bad.json", change(calibrated.read_text()))).error
    assert "bad.json" in error
    assert cause in error


def test_a_file_saved_by_a_windows_editor_reads_the_same(model, calibrated, write):
    saved = write("saved.json", "\ufeff" + calibrated.read_text().replace("\n", "\r\n"))
    assert predict(model, costs=saved).latency_ns == predict(model, costs=calibrated).latency_ns


def test_files_of_version_1_keep_opening(model):
    """They are never made anew. The calibration lacks most classes, as an old one lacks later ones."""
    calibrated = predict(model, costs=STORED / "calibration-1.json")
    assert [node.basis for node in calibrated.nodes] == ["calibrated", "guess"]
    assert predict(model, costs=STORED / "profile-1.json").latency_ns == 141_822 + 10_505


def test_a_profile_of_another_size_names_the_difference(cli, tmp_path):
    text = "g (double[8,8] a) => (double[8,8] y) { [first] h = MatMul (a, a)  [second] y = Tanh (h) }"
    onnx.save(parse(text), tmp_path / "wide.onnx")
    error = cli("predict", tmp_path / "wide.onnx", "--costs", STORED / "profile-1.json").error
    assert '"first" gave float32[64,256], and here float64[8,8]' in error


def test_a_damaged_default_is_passed_over_with_a_warning(cli, model, home, altered):
    altered(DEFAULT).write_text("{")
    finished = cli("predict", model, "--json")
    assert finished.json["cost_model"] == "roofline"
    assert "truncated" in finished.err


def test_a_calibration_is_refused_where_it_cannot_apply(cli, model, calibrated):
    assert "calibration of a CPU" in cli("predict", model, "--on", "l4", "--costs", calibrated).error
    assert "--probe" in cli("predict", model, "--costs", "roofline", "--probe").error
    assert "No such file" in cli("predict", model, "--costs", "absent.json").error
