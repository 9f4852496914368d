import subprocess
import sys

import pytest

import forerun
from tests.samples import RESNET, node, onnx_model, task, task_text

ON = ("--on", "h100-sxm")


@pytest.fixture
def dynamic(write):
    model = onnx_model(
        [node("MatMul", "x w", "y"), node("Relu", "y", "z")],
        {"x": ["batch", "seq", 8]},
        ["z"],
        {"w": [8, 16]},
    )
    return write("dynamic.onnx", model.SerializeToString())


def test_json_has_the_promised_keys_and_equals_the_library(cli):
    document = cli("predict", RESNET, *ON, "--json").json
    assert document == forerun.predict(RESNET, on="h100-sxm").to_dict()
    promised = (
        "schema latency_ns latency_range_ns interval_ns ops flops matrix_flops parameters parameter_bytes"
    )
    promised += " inaccurate ops_with_unknown_shapes unknown_ops warnings devices critical_path nodes"
    assert set(promised.split()) <= set(document)
    assert {"busy_ns", "peak_bytes", "persistent_bytes", "fits"} <= set(document["devices"]["h100-sxm"])
    assert {"name", "op", "device", "start_ns", "end_ns", "slack_ns", "flops", "bytes", "basis"} <= set(
        document["nodes"][0]
    )


def test_the_summary_fits_one_screen(cli):
    text = cli("predict", RESNET, *ON).out
    assert len(text.splitlines()) <= 30
    assert all(
        part in text for part in ("25.6 M parameters", "of 79.1 GiB: fits", "Conv", "likely", "bound by")
    )


@pytest.mark.parametrize(
    "flags",
    [
        ("--dim", "batch=2", "--dim", " seq = 2"),
        ("--shape", "x=2,2,8"),
        ("--shape", "x=[2, 2, 8]"),
        ("--shape", "x=2x2x8"),
    ],
)
def test_dimensions_bind_by_name_or_by_shape(cli, dynamic, flags):
    assert cli("predict", dynamic, *ON, *flags, "--json").json["matrix_flops"] == 1024


def test_an_assumed_batch_is_said_on_standard_error(cli, dynamic):
    finished = cli("predict", dynamic, *ON, "--dim", "seq=4", "--json")
    assert finished.json["matrix_flops"] == 1024
    assert "batch" in finished.err


def test_a_workload_binds_again_without_its_file(dynamic):
    workload = forerun.load(dynamic, dims={"batch": 1, "seq": 4})
    dynamic.unlink()
    assert forerun.predict(workload, "l4", dims={"batch": 3}).matrix_flops == 3072


def test_feeds_and_fetches_cut_a_model(cli, dynamic):
    sizes = ("--shape", "x=1,4,8", "--json")
    assert cli("predict", dynamic, *ON, *sizes, "--fetch", "y").json["flops"] == 1024
    fed = cli("predict", dynamic, *ON, *sizes, "--feed", "y").json
    assert (fed["flops"], fed["parameters"], fed["ops"]) == (64, 0, 1)


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        (("--max-latency", "5us"), 0),
        (("--max-latency", "4999 ns"), 1),
        (("--max-memory", "2KiB"), 0),
        (("--max-memory", "2kB"), 1),
    ],
)
def test_limits_set_the_exit_status(cli, write, flags, status):
    finished = cli("predict", write("t.json", task_text(task("a", 5000, output_bytes=2048))), *ON, *flags)
    assert (finished.status, flags[0] in finished.err, "latency" in finished.out) == (
        status,
        bool(status),
        True,
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "--dim seq="),
        (("--dim", "sqe=4"), 'did you mean "seq"'),
        (("--dim", "seq"), "write it like --dim seq=128"),
        (("--dim", "seq=4,batch=2"), "repeat the flag for each name"),
        (("--dim", "seq=-4"), "not negative"),
        (("--dim", "seq=4", "--dim", "seq=5"), "two values"),
        (("--dim", "seq=4", "--fetch", "zz"), 'did you mean "z"'),
        (("--dim", "seq=4", "--on", "h100-smx"), 'did you mean "h100-sxm"'),
        (("--dim", "seq=4", "--on", "h100"), "h100-pcie or h100-sxm"),
        (("--dim", "seq=4", "--on", "0xl4"), "from 1 to 256"),
        (("--dim", "seq=4", "--on", "nowhere.toml"), "nowhere.toml: No such file"),
        (("--dim", "seq=4", "--policy", "fifi"), 'did you mean "fifo"'),
        (("--dim", "seq=4", "--costs", "rooflin"), 'did you mean "roofline"'),
        (("--dim", "seq=4", "--max-latency", "5 apples"), 'such as "5 ms"'),
        (("--dim", "seq=4", "--trace", "no/such/folder/t.json"), "there is no folder"),
        (("--dims", "seq=4"), "--dim"),
        (("--on",), "requires an argument"),
    ],
)
def test_a_bad_flag_gets_one_line_with_the_cause(cli, dynamic, flags, message):
    assert message in cli("predict", dynamic, *ON, *flags).error


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "git lfs pull"),
        ("m.onnx", RESNET.read_bytes()[:20_000], "truncated"),
        ("m.onnx", b"\x89PNG\r\n\x1a\n" + bytes(range(256)), "ONNX"),
        ("m.docx", b"text", "not a format that forerun reads"),
    ],
    ids=["empty", "lfs", "truncated", "foreign", "suffix"],
)
def test_a_bad_file_gets_one_line_with_the_cause(cli, write, name, content, message):
    line = cli("predict", write(name, content), *ON).error
    assert message in line
    assert name in line


def test_a_missing_file_suggests_its_neighbour(cli, dynamic):
    assert 'did you mean "dynamic.onnx"' in cli("predict", dynamic.with_name("dinamic.onnx"), *ON).error


def test_an_output_never_replaces_an_input(cli, write):
    path = write("t.json", task_text(task("a")))
    assert "is an input" in cli("predict", path, *ON, "--trace", path).error
    assert path.read_text() == task_text(task("a"))


def test_names_stay_text_in_the_terminal(cli, write):
    text = cli("predict", write("t.json", task_text(task("[red]x"), task("a\x1b[2J:smile:\n."))), *ON).out
    assert "[red]x" in text
    assert "a\\x1b[2J:smile:\\n." in text


def test_help_and_import_load_nothing_heavy():
    script = "import sys; from forerun.cli.main import run; run(['predict', '--help']); print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "--max-latency" in loaded
    assert not {"numpy", "numba", "onnx", "tensorflow", "torch"} & set(loaded[loaded.index("builtins") :])


@pytest.mark.parametrize(("flag", "meant"), [("--batch_size", "--dim batch=N"), ("--gpu", "--on TARGET")])
def test_a_flag_of_other_tools_is_translated(cli, flag, meant):
    result = cli("predict", RESNET, flag, "4")
    assert (result.status, result.err) == (2, f"error: there is no {flag}; write {meant}\n")


@pytest.mark.parametrize(("limit", "status"), [("1s", 0), ("1ns", 1)])
def test_a_reader_that_stops_early_leaves_the_exit_status(limit, status):
    command = [
        sys.executable,
        "-m",
        "forerun",
        "predict",
        RESNET,
        "--on",
        "l4",
        "--json",
        "--max-latency",
        limit,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        child.stdout.close()
        assert "Traceback" not in child.stderr.read()
    assert child.returncode == status


def test_a_second_value_for_a_flag_that_takes_one_is_pointed_out(cli):
    finished = cli("predict", RESNET, "--on", "l4", "--on", "t4", "--json", "--json")
    assert list(finished.json["devices"]) == ["t4"]
    assert "warning: --on takes one value but" in finished.err and "--json" not in finished.err


def test_a_dimension_of_0_that_empties_the_outputs_is_pointed_out():
    model = onnx_model([node("Relu", "x", "y")], {"x": ["batch", 4]}, ["y"])
    assert forerun.load(model, dims={"batch": 0}).warnings == ("every output is empty, since batch is 0",)


def test_devices_shows_the_links_of_a_cluster(cli, write):
    text = (
        '[[device]]\nname = "d"\ncount = 2\n[[link]]\nbetween = "*"\nbandwidth = "8 Gbit/s"\nlatency = "3 us"'
    )
    path = write("c.toml", text)
    link = {"between": ["*", "*"], "bandwidth": 1e9, "latency_ns": 3000, "contention": True}
    assert cli("devices", path, "--json").json["links"] == [link | {"port": "", "switched": True}]
    assert "1 GB/s" in cli("devices", path).out
