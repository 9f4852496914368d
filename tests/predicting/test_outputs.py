"""Nothing that a command reads is overwritten, and a run that is killed leaves nothing behind."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import forerun
from forerun.files import home, write_atomically
from tests.samples import node, onnx_model, task, task_text

TESTS = Path(__file__).parents[1]
posix_only = pytest.mark.skipif(os.name != "posix", reason="signals, links and modes")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def folder(tmp_path, monkeypatch, write):
    """A model with external weights, a plan, a SavedModel, and a cluster that names a calibration."""
    monkeypatch.chdir(tmp_path)
    model = onnx_model([node("MatMul", "x w", "y")], {"x": [4, 8]}, ["y"], {"w": [8, 8]})
    model.graph.initializer[0].external_data[0].value = "weights.bin"
    onnx.save(model, "m.onnx")
    write("weights.bin", bytes(256))
    shutil.copytree(TESTS / "optimizing/stored/onnx", "plan")
    shutil.copy(TESTS / "calibration/stored/calibration-1.json", "cal.json")
    write("c.toml", '[[device]]\nlike = "local"\ncalibration = "cal.json"')
    Path("saved/variables").mkdir(parents=True)
    write("saved/variables/variables.index", "index")
    write("saved/saved_model.pbtxt", 'meta_graphs { graph_def { node { name: "x" op: "NoOp" } } }')
    np.savez("x.npz", x=np.ones((4, 8), np.float32))
    Path("link").symlink_to("weights.bin")
    Path("hard").hardlink_to("weights.bin")
    return tmp_path


@posix_only
@pytest.mark.parametrize(
    "command",
    [
        "predict m.onnx --on l4 --report weights.bin",
        "predict m.onnx --on l4 --report new.html --trace link",
        "predict m.onnx --on l4 --run-metadata hard",
        "predict m.onnx --on l4 --trace plan/../weights.bin",
        "predict m.onnx --on c.toml --report new.html --trace cal.json",
        "predict m.onnx --on c.toml --trace c.toml",
        "predict saved --on l4 --trace saved/variables/variables.index",
        "predict saved/saved_model.pbtxt --on l4 --trace saved/variables/variables.index",
        "sweep m.onnx --on c.toml -o cal.json",
        "measure m.onnx --inputs x.npz -o x.npz",
        "compare m.onnx --report weights.bin",
        "optimize m.onnx --on c.toml --iterations 1 -o new --report cal.json",
    ],
)
def test_an_input_is_never_written_over(cli, folder, command):
    before = contents(folder)
    assert "is an input" in cli(*command.split()).error
    assert contents(folder) == before


@posix_only
def test_no_file_of_a_plan_is_written_over(cli, folder, write):
    for path in contents(folder / "plan"):
        assert "is an input" in cli("predict", "plan", "--trace", path).error
    optimize = ("optimize", "m.onnx", "--iterations", 1, "-o", "plan")
    for report in ("plan/plan.json", "plan/original/report.html"):
        assert "the folder that -o replaces" in cli(*optimize, "--on", "l4", "--report", report).error
    assert cli(*optimize, "--on", "c.toml").status == 0
    write("c.toml", '[[device]]\nlike = "local"\ncalibration = "plan/calibration-0.json"')
    assert "is an input" in cli(*optimize, "--on", "c.toml").error
    with pytest.raises(forerun.InputError, match="is an input"):
        forerun.optimize("m.onnx", "c.toml", iterations=1).save("plan")


@posix_only
def test_a_measurement_is_not_saved_over_its_inputs(folder):
    measurement = forerun.measure("m.onnx", inputs="x.npz", steps=1, must_fit=True)
    for name in ("m.onnx", "link", "x.npz"):
        with pytest.raises(forerun.InputError, match="is an input"):
            measurement.save(name)
    for _ in range(2):  # though the last one was read in between
        measurement.save("profile.json")
        forerun.predict("m.onnx", costs="profile.json")


@posix_only
def test_a_file_keeps_its_mode(cli, write):
    (trace := write("trace.json", "")).chmod(0o600)
    assert cli("predict", write("t.json", task_text(task("a"))), "--on", "l4", "--trace", trace).status == 0
    assert (trace.stat().st_mode & 0o777, trace.read_text()[0]) == (0o600, "{")


@posix_only
def test_a_tilde_is_the_home_folder(cli, write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FORERUN_HOME", "~/x")
    assert home() == tmp_path / "x"
    write("t.json", task_text(task("a")))
    assert cli("predict", "~/t.json", "--on", "l4", "--trace=~/trace.json").status == 0
    assert (tmp_path / "trace.json").exists()


@posix_only
@pytest.mark.parametrize(
    "command",
    [
        *("predict X", "predict hf:X", "predict T --on X", "predict T --on l4 --costs X", "diff X T"),
        *("predict T --trace X", "run X", "optimize T -o X", "measure T --inputs X", "calibrate -o X"),
    ],
)
def test_an_unknown_user_is_one_line(cli, write, command):
    tasks = str(write("t.json", task_text(task("a"))))
    words = [tasks if word == "T" else word.replace("X", "~nouser/m.toml") for word in command.split()]
    assert "write ~/nouser/m.toml" in cli(*words).error


# A command that signals itself in the middle of a write.
KILLED = """
import os, pathlib, signal, sys
from forerun.cli import main
from forerun.files import write_atomically

pathlib.Path.replace = lambda *_: os.kill(os.getpid(), getattr(signal, sys.argv[1]))
main.run = lambda _: write_atomically(pathlib.Path(sys.argv[2]), "text")
main.main()
"""


@posix_only
def test_a_killed_write_leaves_nothing_for_long(tmp_path):
    def killed(how):
        return subprocess.run([sys.executable, "-c", KILLED, how, tmp_path / "out"]).returncode

    assert (killed("SIGTERM"), [*tmp_path.iterdir()]) == (143, [])
    killed("SIGKILL")
    (left,) = tmp_path.iterdir()
    _, pid, _ = left.name.split("-")
    running = left.with_name(left.name.replace(f"-{pid}-", f"-{os.getpid()}-"))
    recent, old = tmp_path / ".0123456789ab.partial", tmp_path / ".ba9876543210.partial"
    for path in (running, recent, old):
        (path / "model").mkdir(parents=True)
    os.utime(old, (0, time.time() - 8 * 86_400))
    write_atomically(tmp_path / "out", "text")
    assert {*tmp_path.iterdir()} == {tmp_path / "out", running, recent}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs a device that is full")
@pytest.mark.parametrize(
    ("rest", "status", "said"),
    [
        ("--version > /dev/full", 2, "error: cannot write to standard output: No space left on device\n"),
        (
            "devices --json > /dev/full",
            2,
            "error: cannot write to standard output: No space left on device\n",
        ),
        ("--version >&-", 0, ""),
        ("nonsense 2> /dev/full", 2, ""),
        ("predict m --trace out > out", 2, "error: standard output and --trace both go to out\n"),
    ],
)
def test_a_stream_that_fails_is_no_failed_limit(tmp_path, rest, status, said):
    command = ["sh", "-c", f'"$0" -m forerun {rest}', sys.executable]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (status, said)
