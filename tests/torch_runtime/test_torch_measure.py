"""Real runs. Each child process imports torch, so most sessions are opened in this one."""

import json
import pickle
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import forerun
from forerun.errors import InputError
from forerun.graph.builder import graph_of
from forerun.passes.driver import run_passes
from forerun.runtimes.inputs import make_inputs
from forerun.runtimes.runtime import Setup
from forerun.runtimes.torch.engine import torch_engine
from forerun.runtimes.torch.measuring import RUNTIME

torch = pytest.importorskip("torch")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(256, 2048), torch.nn.Linear(2048, 8)

    def forward(self, x, *, scale=1):
        return self.down(self.up(x).relu_()) * scale


class Picking(torch.nn.Module):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, torch.sin, lambda t: t.exp().neg(), (x,))
        return y[x < 0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("programs") / "net.pt2"
    rows = {"x": {0: torch.export.Dim("rows")}}
    torch.export.save(torch.export.export(Net(), (torch.ones(4, 256),), dynamic_shapes=rows), path)
    return path


@pytest.fixture
def opened(tmp_path):
    def open_session(workload, given=None):
        setup = Setup(torch.get_num_threads(), allow_pickle=True)
        workload = RUNTIME.checked(workload, setup)
        inputs = make_inputs(workload, RUNTIME.examples(workload) | (given or {}))
        return RUNTIME.open(RUNTIME.prepare(workload, inputs, setup, tmp_path), "time")

    return open_session


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("llama")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 4096, **sizes}))
    return f"hf:{folder}"


def test_a_file_is_measured_at_the_size_asked_for(cli, saved):
    result = cli("measure", saved, "--shape", "x=512,256", "--allow-pickle", "--steps", 3, "--json").json
    times = {node["name"]: node["end_ns"] - node["start_ns"] for node in result["nodes"]}
    assert (result["runtime"], len(result["samples_ns"])) == ("torch", 3)
    assert times.keys() == {"linear", "relu_", "linear_1", "mul"}
    assert max(times, key=times.get) == "linear"
    if result["memory_measured"]:  # the input, and one hidden tensor of 4 MiB
        device = result["devices"]["local"]
        assert device["peak_bytes"] - device["persistent_bytes"] == pytest.approx(4.5 * 2**20, rel=0.1)


class Marker:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("command", ["measure", "compare"])
def test_nothing_is_unpickled_without_the_flag(cli, saved, tmp_path, command):
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(tmp_path / "marked.pt2", "w") as marked:
        assert any("sample_inputs" in name for name in source.namelist())
        for name in source.namelist():
            marker = pickle.dumps(Marker(tmp_path / "ran"))
            marked.writestr(name, marker if "sample_inputs" in name else source.read(name))
    assert "--allow-pickle" in cli(command, tmp_path / "marked.pt2", "--shape", "x=4,256").error
    assert not (tmp_path / "ran").exists()


def test_a_module_runs_itself_on_its_examples(opened):
    net, x = Net(), torch.randn(4, 256)
    session = opened(forerun.load(net, example_inputs={"x": x, "scale": 3}))
    assert torch.equal(session.run(), net(x, scale=3))
    assert [kernel.name for kernel in session.profile(1)[0]] == ["linear", "relu_", "linear_1", "mul"]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_layers_that_torch_fuses_are_profiled_spelled_out(opened):
    encoder = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
    inputs = {"src": torch.ones(2, 4, 16), "src_key_padding_mask": torch.arange(8).view(2, 4) > 5}
    workload = forerun.load(encoder.eval(), example_inputs=inputs)
    products = {node.name for node in workload.graph if node.op.work.matrix_flops}
    session = opened(workload)
    assert len(products) == 5
    assert products <= {kernel.name for kernel in session.profile(1)[0]}
    assert not session.run()[1, 2:].any()  # the timed run is the fused one, which leaves padding at zero
    assert any(
        "padded tokens" in warning
        for warning in run_passes(workload, torch_engine(workload).run_passes).warnings
    )


def test_a_cut_program_runs_only_its_part(opened):
    net, hidden = Net(), np.full((4, 2048), 0.5, np.float32)
    workload = forerun.load(net, example_inputs=torch.ones(4, 256), feeds=["relu_"], fetches=["linear_1"])
    session = opened(workload, {"relu_": hidden})
    assert torch.equal(session.run()[0], net.down(torch.tensor(hidden)))
    assert [kernel.name for kernel in session.profile(1)[0]] == ["linear_1"]


def test_a_program_without_weights_gets_stand_ins(opened):
    with torch.device("meta"):
        exported = torch.export.export(Net().bfloat16(), (torch.ones(4, 256, dtype=torch.bfloat16),))
    (result,) = opened(forerun.load(exported)).run()
    assert (result.shape, result.dtype, bool(result.isfinite().all())) == ((4, 8), torch.bfloat16, True)


def test_a_run_shows_the_branch_and_the_size_that_data_decide(opened):
    workload = forerun.load(torch.export.export(Picking(), (torch.tensor([-5.0, -1, 2, -3]),)))
    session = opened(workload)
    seen = session.watched().seen
    assert (seen.branches, seen.shapes["index"]) == ({"cond": False}, (3,))
    assert {"cond/exp", "cond/neg"} <= {kernel.name for kernel in session.profile(1)[0]}


@pytest.mark.parametrize(("mode", "dims"), [("decode", {"context": 9}), ("train", {"seq": 9})])
def test_each_product_of_a_language_model_is_found_in_its_run(opened, llama, mode, dims):
    workload = RUNTIME.checked(forerun.load(llama, mode=mode, dims=dims), Setup(1))
    heavy = {
        node.name for node in workload.cut().graph if node.op.work.matrix_flops or node.op.type == "adamw"
    }
    for run in opened(workload).profile(2):
        assert len(heavy) >= 9
        assert heavy <= {kernel.name for kernel in run}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--dim batch=100000 --dim seq=2000", "would run out of memory: it needs"),
        ("--dim seq=4 --engine serving", "--engine serving can only be predicted"),
        ("--dim seq=4 --dtype int4", "--dtype int4 can only be predicted"),
        ("--dim seq=4 --provider tpu", "the choices are cpu, cuda"),
        ("--dim context=4 --mode decode --concurrency 2", "leave out --concurrency"),
        ("--dim seq=4 --runtime tensorflow", "a model for torch"),
    ],
)
def test_refusals(cli, llama, flags, words):
    assert words in cli("measure", llama, *flags.split()).error


def test_a_gpu_that_is_not_there_is_named(saved, tmp_path):
    workload, setup = forerun.load(saved, shapes={"x": (4, 256)}), Setup(1, 1, "CUDA:99", allow_pickle=True)
    job = RUNTIME.prepare(workload, {}, replace(setup, threads=torch.get_num_threads()), tmp_path)
    with pytest.raises(InputError, match="cannot run on cuda:99"):
        RUNTIME.open(job, "time")


def test_a_rewritten_graph_is_refused(saved):
    workload = forerun.load(saved, shapes={"x": (4, 256)})
    nodes = (
        replace(node, inputs=("linear_1",) * 2) if node.name == "mul" else node for node in workload.graph
    )
    with pytest.raises(InputError, match="has been rewritten"):
        RUNTIME.checked(workload.with_graph(graph_of(nodes)), Setup(1, allow_pickle=True))
