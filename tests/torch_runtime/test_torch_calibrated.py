"""Kernel classes, memory as eager PyTorch holds it, and a calibration from end to end."""

from itertools import accumulate

import pytest
from hypothesis import given
from hypothesis import strategies as st

import forerun
from forerun.costs.calibrated.torch import layouts
from forerun.costs.calibrated.torch.kernels import kernels
from forerun.graph.op import Op
from forerun.graph.tensor import TensorSpec
from forerun.passes.buffers import in_order
from forerun.passes.driver import run_passes
from forerun.passes.folding import fold_weight_views
from forerun.runtimes.torch.engine import torch_engine

torch = pytest.importorskip("torch")
nn = torch.nn


def as_run(workload):
    return run_passes(workload, torch_engine(workload).run_passes)


def peak_bytes(workload):
    return in_order(workload, fold_weight_views).peak_bytes[0]


def blocks():
    inner = [nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256), nn.Tanh()) for _ in range(2)]
    return nn.Sequential(nn.ReLU(), *inner), torch.ones(512, 256)


def pictures():
    layers = nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    return nn.Sequential(*layers).eval(), torch.ones(1, 16, 96, 96)


def sequences():
    return nn.LSTM(64, 256, 2, bidirectional=True), torch.ones(64, 4, 64)


def gated():
    return nn.GRU(128, 128), torch.ones(50, 16, 128)


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    path = tmp_path_factory.mktemp("calibration") / "torch.json"
    forerun.calibrate("torch", threads=1, duration=1, output=path)
    return path


def test_a_sharded_training_step_takes_calibrated_costs(calibration):
    module, inputs = blocks()
    options = {"mode": "train", "engine": "fsdp", "costs": calibration, "threads": 1}
    assert forerun.predict(module, example_inputs=inputs, **options).cost_model == "calibrated"


@given(st.lists(st.integers(1, 3), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_layouts_agree_with_torch(dims, random):
    x = torch.arange(torch.Size(dims).numel()).view(dims).permute(random.sample(range(len(dims)), len(dims)))
    op = Op("clone", (TensorSpec(tuple(x.shape)),), attributes={"strides": (x.stride(),)})
    assert layouts.is_contiguous(op) == x.is_contiguous()
    run, strided = layouts.copying_loop(op)
    steps = x.reshape(-1, run).diff().unique().tolist()
    assert len(steps) <= 1
    assert strided == (steps not in ([], [1]))


@pytest.mark.parametrize("make", [blocks, pictures, sequences, gated])
def test_live_memory_is_that_which_torch_allocates(make):
    module, x = make()
    with torch.inference_mode(), torch.profiler.profile(profile_memory=True) as profile:
        module(x)
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    true_bytes = max(accumulate(event.nbytes() for event in sorted(events, key=lambda each: each.start_ns())))
    before = x.nbytes + sum(tensor.nbytes for tensor in module.state_dict().values())
    assert peak_bytes(as_run(forerun.load(module, example_inputs=x))) - before == pytest.approx(
        true_bytes, rel=0.1
    )


def test_a_module_holds_its_arguments_and_its_export_does_not():
    module, x = blocks()
    eager, exported = forerun.load(module, example_inputs=x), forerun.load(torch.export.export(module, (x,)))
    assert peak_bytes(as_run(eager)) - peak_bytes(as_run(exported)) == x.nbytes


def test_a_huge_result_is_mapped_anew_and_a_small_one_is_not():
    def fresh(rows):
        workload = forerun.load(nn.ReLU(), example_inputs=torch.empty(rows, 1024, device="meta"))
        return as_run(workload).graph["relu"].op.facts.fresh_bytes

    assert (fresh(256), fresh(16384)) == (0, 64 << 20)


def test_causal_attention_skips_the_keys_past_each_block():
    class Attending(nn.Module):
        def forward(self, x):
            return nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)

    graph = forerun.load(Attending(), example_inputs=torch.ones(1, 1, 128, 8)).graph
    (kernel,) = kernels(graph["scaled_dot_product_attention"].op)
    assert kernel.terms["scores"] == 32 * (32 + 64 + 96 + 128)


@pytest.mark.parametrize("make", [blocks, pictures, gated])
def test_a_calibration_has_a_curve_for_every_usual_op(calibration, make):
    module, x = make()
    one, eight = (
        forerun.predict(module, example_inputs=torch.cat([x] * count), costs=calibration, threads=1)
        for count in (1, 8)
    )
    assert {node.basis for node in one.nodes} == {"calibrated"}
    assert 2 < eight.latency_ns / one.latency_ns < 32


def test_an_op_without_a_curve_is_a_guess_and_can_be_timed_alone(calibration):
    from forerun.runtimes.torch.probing import time_alone

    class Summing(nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    workload = forerun.load(Summing(), example_inputs=torch.ones(64, 512))
    prediction = forerun.predict(workload, costs=calibration, threads=1)
    assert [node.basis for node in prediction.nodes] == ["guess"]
    assert any("--probe" in warning for warning in prediction.warnings)
    assert time_alone(workload.graph["cumsum"].op, torch.get_num_threads()) > 1000
