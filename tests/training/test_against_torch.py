"""Memory, collectives and schedules, held against real steps of torch, DDP and FSDP2."""

from collections import Counter
from itertools import product

import pytest

import forerun
from forerun.estimate.training.schedules import actions_of, rounds_of

torch = pytest.importorskip("torch")
from benchmarks import torch_training as real  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
FSDP = {"engine": "fsdp"}


def assert_alike(found, step):
    assert found.training.memory.allocated_bytes == pytest.approx(step.peak_bytes, rel=0.02)
    assert real.collectives_of(found) == Counter(step.collectives)
    assert found.training.trained_parameters == step.trained_parameters


@pytest.mark.parametrize(
    ("devices", "seq", "options"),
    [
        (1, 64, {"lora": 8, "lora_dropout": 0.1}),
        (1, 64, {"lora": 8, "lora_targets": ["q_proj", "down_proj"], "recompute": "selective"}),
        (1, 64, {"freeze": ["embed_tokens", "layers.0"], "recompute": "none,full,selective,full"}),
        (2, 8, {"dp": 2, "micro_batch": 2, "dtype": "float32"}),
        (4, 64, FSDP | {"recompute": "full"}),
        (4, 2, FSDP | {"lora": 8, "master_weights": False}),
        (3, 2, FSDP | {"zero": 2, "gradient_dtype": "bfloat16"}),
        (128, 8, FSDP | {"shard_size": 4, "micro_batch": 2}),
    ],
    ids=str,
)
def test_a_language_model(llama, devices, seq, options):
    options, batch = {"dtype": "bfloat16", **options}, 4 * devices
    step = real.real_step(*real.language_model(llama.name[3:], seq), batch, devices, **options)
    assert_alike(
        forerun.predict(llama, real.cpus(devices), dims={"batch": batch, "seq": seq}, **options), step
    )


@pytest.mark.parametrize(
    ("devices", "options"),
    [
        (1, {"lora": 4}),
        (1, {"recompute": "full", "micro_batch": 4}),
        (2, {"dp": 2}),
        (2, FSDP | {"micro_batch": 2}),
    ],
    ids=str,
)
def test_a_module(build_module, module, devices, options):
    step = real.real_step(
        build_module, lambda net, size: net(torch.ones(size, 64, 48)), 8, devices, **options
    )
    assert_alike(forerun.predict(module, real.cpus(devices), **options), step)


def test_ddp_fills_a_small_bucket_and_then_large_ones():
    def build(dtype=None):
        return torch.nn.Sequential(*(torch.nn.Linear(width, 1024) for width in (1024,) * 9)).to(dtype)

    step = real.real_step(build, lambda net, size: net(torch.ones(size, 1024)).mean(), 4, 2)
    found = forerun.predict(build(), real.cpus(2), example_inputs=torch.ones(4, 1024), mode="train", dp=2)
    assert len(step.collectives) == 3
    assert_alike(found, step)


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved"])
def test_micro_batches_come_in_the_order_of_torchs_schedules(schedule):
    chunks = (2, 3) if schedule == "interleaved" else (1,)
    for stages, virtual, count in product((2, 3, 4), chunks, (1, 3, 4, 6, 8, 9)):
        is_refused = count % rounds_of(stages, count) if virtual > 1 else count < stages
        for stage in () if is_refused else range(stages):
            sizes = stage, stages, virtual, count
            assert actions_of(schedule, *sizes) == real.pipeline_order(schedule, *sizes), sizes
