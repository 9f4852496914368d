"""ONNX Runtime's other builds and providers, none at all, and a machine that is busy or full."""

import os
import sys
from types import SimpleNamespace

import onnxruntime
import pytest

import forerun
from forerun.errors import InputError
from forerun.hardware import resources
from forerun.runtimes import child, installed
from forerun.runtimes.onnxruntime import session
from tests.calibration.test_calibrated import STORED
from tests.measuring import gpu_build
from tests.measuring.models import saved, two_layers


@pytest.fixture
def model(tmp_path):
    return saved(two_layers(1), tmp_path)


@pytest.fixture
def children(monkeypatch):
    """Gives every child a statement to start with."""

    def start_with(statement):
        monkeypatch.setattr(child, "_START", child._START.replace("; serve(", f"; {statement}; serve("))

    return start_with


@pytest.fixture
def with_gpus(monkeypatch, children):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: gpu_build.PROVIDERS)
    children(f"import {gpu_build.__name__} as build; build.install()")


@pytest.mark.parametrize("provider", ["cuda:1", "OpenVINO"])
def test_another_provider_gives_a_latency_and_no_times_of_ops(cli, model, with_gpus, tmp_path, provider):
    profile = tmp_path / "profile.json"
    result = cli("measure", model, "--provider", provider, "--steps", 1, "--threads", 1, "-o", profile)
    assert (result.status, result.err.count("warning")) == (0, 0)
    text = " ".join(result.out.split())
    assert "does not time individual ops" in text and "copying the inputs" in text
    assert "MatMul" not in text and "scaled to the latency" not in text
    assert "no op times" in cli("predict", model, "--costs", profile).error
    assert cli("diff", profile, profile).status == 0


@pytest.mark.parametrize(
    ("provider", "message"),
    [
        ("cuda", "could not start CUDAExecutionProvider; Failed to load library with error: libcudnn.so.9"),
        ("cuda:first", "write cuda or cuda:N"),
        ("cpu:1", "write cpu"),
    ],
)
def test_a_provider_that_cannot_start_says_why(cli, model, with_gpus, provider, message):
    assert message in cli("measure", model, "--provider", provider).error


@pytest.mark.parametrize(
    ("builds", "remedy"),
    [
        (["onnxruntime"], "install onnxruntime-gpu"),
        (["onnxruntime", "onnxruntime-gpu"], "overwrite each other"),
    ],
)
def test_a_missing_provider_names_the_build_to_install(monkeypatch, builds, remedy):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [session.CPU])
    monkeypatch.setattr(
        installed, "distributions", lambda name: [SimpleNamespace(version="1")] * (name in builds)
    )
    with pytest.raises(InputError, match=remedy):
        session.provider_named("cuda")


def test_without_onnx_runtime_predictions_work_and_runs_say_what_to_install(
    cli, model, children, monkeypatch, tmp_path
):
    children("sys.modules['onnxruntime'] = None")
    forerun.load_cluster("local")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    installed.runtime_version.cache_clear()
    plan, calibration = tmp_path / "plan", STORED / "calibration-1.json"
    assert cli("predict", model, "--json").json["cost_model"] == "roofline"
    assert cli("optimize", model, "--goal", "memory", "--iterations", 0, "-o", plan).status == 0
    assert cli("predict", plan).status == 0
    for command in ("measure", model), ("compare", model), ("run", plan), ("calibrate",):
        assert "pip install 'forerun[onnxruntime]'" in cli(*command).error
    assert "forerun[onnxruntime]" in cli("predict", model, "--costs", calibration).error


def test_a_child_reads_its_requests_from_no_standard_handle():
    """On Windows, a pending read of standard input would hold up the loading of numpy."""
    with child.Child("looking") as process:
        assert os.path.samestat(process.call(os.fstat, 0), os.stat(os.devnull))  # noqa: PTH116
        assert process.call(os.read, 0, 1) == b""


def test_a_steady_load_is_warned_of_whenever_the_profile_is_used(cli, model, children, monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "LEAST_CPU_SHARE", 0.85)
    children("import time; time.process_time = lambda: time.perf_counter() / 4")
    measured = forerun.measure(model, steps=200, threads=1)
    assert measured.noisy and "% of the CPU time" in measured.warnings[0]
    measured.save(profile := tmp_path / "profile.json")
    assert "noisy" in forerun.predict(model, costs=profile, threads=1).warnings[0]
    assert "noisy" in cli("diff", profile, profile).err
    cli("optimize", model, "--threads", 1, "--iterations", 0, "-o", tmp_path / "plan")
    assert "% of the CPU time" in cli("run", tmp_path / "plan", "--steps", 1).err


def test_a_profile_that_was_cut_short_blames_the_disk(write):
    cut = SimpleNamespace(end_profiling=lambda: write("profile.json", '[{"cat": "Node", '))
    with pytest.raises(OSError, match="disk is full"):
        session.end_profiling(cut)
