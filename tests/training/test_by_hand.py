"""Bytes, FLOPs, collectives and times that can be worked out on paper."""

from collections import Counter

import pytest

import forerun
from forerun.graph.work import pieces
from forerun.results.prediction import outcome_of

pytest.importorskip("torch")
from benchmarks.torch_training import collectives_of, cpus

HIDDEN, KEYS, INNER, LAYERS, VOCABULARY, SEQ = 64, 32, 176, 4, 256, 64
LINEARS = [*[(HIDDEN, HIDDEN), (HIDDEN, KEYS)] * 2, *[(HIDDEN, INNER)] * 3]
IN_LINEARS = LAYERS * sum(rows * columns for rows, columns in LINEARS)
IN_NORMS = (2 * LAYERS + 1) * HIDDEN
PARAMETERS = IN_LINEARS + 2 * VOCABULARY * HIDDEN + IN_NORMS
MEGATRON = {"engine": "megatron"}
ON = "8xh100-sxm"


def memory(model, on=ON, **options):
    return forerun.predict(model, on, **options).training.memory


def flops_of_a_rank(found):
    return found.training.micro_batches * sum(node.matrix_flops for node in found.micro_batch.nodes)


@pytest.mark.parametrize(
    ("options", "each"),
    [
        ({}, 2 + 2),
        ({"master_weights": True}, 4 + 4 + 4),
        ({"optim": "adamw-32bit"}, 4 + 4),
        ({"optim": "sgd"}, 2),
        ({"optim": "lion", "master_weights": True}, 4 + 4),
    ],
    ids=str,
)
def test_the_optimizers_bytes_for_each_parameter(llama, options, each):
    assert memory(llama, "l4", dp=1, **options).optimizer_bytes == each * PARAMETERS


def test_eight_bit_moments_and_adafactor(llama):
    small = IN_NORMS + LAYERS * 2 * HIDDEN * KEYS  # tensors of under 4,096 elements stay in float32
    moment = (PARAMETERS - small) * (1 + 4 / 256) + 4 * small
    assert memory(llama, "l4", dp=1, optim="paged_adamw_8bit").optimizer_bytes == 2 * moment
    factors = LAYERS * sum(map(sum, LINEARS)) + 2 * (VOCABULARY + HIDDEN) + IN_NORMS
    assert memory(llama, "l4", dp=1, optim="adafactor").optimizer_bytes == 4 * factors


@pytest.mark.parametrize(
    ("options", "weights", "gradients", "state"),
    [
        ({"zero": 0}, 2, 2, 12),
        ({"zero": 1}, 2, 2, 12 / 2),
        ({"zero": 2}, 2, 2 / 2, 12 / 2),
        ({"zero": 3}, 4 / 2, 4 / 2, 8 / 2),  # the master weights are the only ones
        (MEGATRON, 2, 4, 12 / 2),
    ],
    ids=str,
)
def test_what_each_stage_of_zero_shards(llama, options, weights, gradients, state):
    found = memory(llama, dp=2, micro_batch=2, master_weights=True, **options)
    sizes = found.weight_bytes, found.gradient_bytes, found.optimizer_bytes
    assert [size / PARAMETERS for size in sizes] == pytest.approx([weights, gradients, state], abs=0.001)


def test_lora_and_qlora(llama):
    adapters = 8 * LAYERS * sum(map(sum, LINEARS))
    plain, narrow = (forerun.predict(llama, "l4", lora=8, dtype=dtype).training for dtype in (None, "int8"))
    assert plain.trained_parameters == narrow.trained_parameters == adapters
    assert plain.memory.optimizer_bytes == 4 * adapters
    assert plain.memory.weight_bytes == pytest.approx(2 * (PARAMETERS + adapters), abs=100)
    rest = 2 * (PARAMETERS - IN_LINEARS + adapters)
    assert 1 < (narrow.memory.weight_bytes - rest) / IN_LINEARS < 1.1  # with their scales
    assert 0.5 < (memory(llama, "l4", lora=8, dtype="int4").weight_bytes - rest) / IN_LINEARS < 0.56


@pytest.mark.parametrize(
    ("options", "each_layer", "others"),
    [
        ({"sequence_parallel": False}, {"all_reduce": 4}, {"all_reduce": 2}),
        ({"sequence_parallel": False, "recompute": "full"}, {"all_reduce": 6}, {"all_reduce": 2}),
        # The backward pass gathers each saved input again.
        ({}, {"all_gather": 6, "reduce_scatter": 4}, {"all_gather": 3, "reduce_scatter": 2}),
    ],
    ids=str,
)
def test_megatrons_collectives(llama, options, each_layer, others):
    found = forerun.predict(llama, ON, tp=2, dp=1, **MEGATRON, **options)
    size = 8 * SEQ * HIDDEN * 2
    expected = {(kind, size): LAYERS * count + others[kind] for kind, count in each_layer.items()}
    assert collectives_of(found.micro_batch) == expected


def test_megatron_recomputes_whole_layers_and_torch_stops_before_the_last_product(llama):
    def added(**options):
        none, full = (
            forerun.predict(llama, ON, dp=1, recompute=each, **options) for each in ("none", "full")
        )
        assert none.matrix_flops == full.matrix_flops
        return flops_of_a_rank(full) - flops_of_a_rank(none)

    forward = 2 * 8 * SEQ * (IN_LINEARS + LAYERS * 2 * SEQ * HIDDEN)
    assert (added(**MEGATRON), added()) == (forward, forward - 2 * 8 * SEQ * LAYERS * HIDDEN * INNER)


def test_the_ranks_of_tensor_parallelism_add_up_to_the_whole(llama):
    found = forerun.predict(llama, ON, tp=4, dp=1)
    assert 4 * flops_of_a_rank(found) == found.matrix_flops
    own = (PARAMETERS - IN_NORMS) // 4 + IN_NORMS
    assert found.training.memory.optimizer_bytes == 4 * own


def test_the_ranks_of_context_parallelism_add_up_to_the_causal_whole(llama):
    def products_and_pairs(found):
        forward = (node for node in outcome_of(found.micro_batch).graph if not node.phase)
        works = [work for node in forward for work in pieces(node.op.work)]
        attended = [w.queries * (w.keys - w.queries / 2) for w in works if hasattr(w, "queries")]
        return sum(node.matrix_flops for node in found.micro_batch.nodes if node.op == "mm"), sum(attended)

    whole, part = (products_and_pairs(forerun.predict(llama, ON, cp=cp, dp=1)) for cp in (1, 4))
    assert whole == (6 * 8 * SEQ * (IN_LINEARS + VOCABULARY * HIDDEN), LAYERS * SEQ**2 / 2)
    assert whole == tuple(4 * each for each in part)


def test_the_ranks_of_expert_parallelism_add_up_to_the_whole(mixtral):
    found, experts = forerun.predict(mixtral, ON, ep=4, dp=4), 8 * 3 * HIDDEN * INNER
    assert 4 * flops_of_a_rank(found) == found.matrix_flops
    assert found.training.memory.optimizer_bytes == 4 * (found.parameters - experts * 3 // 4)
    assert collectives_of(found.micro_batch) == {("all_to_all", 2 * SEQ * 2 * HIDDEN * 2): 4}


def test_a_layout_of_one_device_holds_what_the_plain_step_holds(mixtral, module):
    for model in (mixtral, module):
        assert memory(model, "l4", dp=1).activation_bytes == pytest.approx(
            memory(model, "l4").activation_bytes, rel=0.01
        )


def test_a_collective_that_runs_beside_a_product_costs_no_more(llama):
    alone, beside = (forerun.predict(llama, cpus(2), tp=2, overlap=each) for each in ("none", "tp"))
    assert collectives_of(alone.micro_batch) == collectives_of(beside.micro_batch)
    assert beside.latency_ns < alone.latency_ns


@pytest.mark.parametrize(("schedule", "chunks"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)])
def test_the_bubble_of_equal_stages(schedule, chunks):
    import torch

    net = torch.nn.Sequential(*(torch.nn.Linear(256, 256, bias=False) for _ in range(8)))
    inputs = torch.ones(16, 512, 256, requires_grad=True)
    options = {"mode": "train", "pp": 4, "micro_batch": 2, "schedule": schedule}
    time = forerun.predict(net, cpus(4, link_bandwidth=1e15), example_inputs=inputs, **options).training.time
    assert time.bubble_ns / time.compute_ns == pytest.approx((4 - 1) / (8 * chunks), rel=0.1)


@pytest.mark.parametrize(
    ("options", "each"),
    [
        ({"tp": 1}, 34 + 5 * 8),
        ({"tp": 2}, 10 + (24 + 5 * 8) / 2),
        ({"tp": 2, "sequence_parallel": True}, (34 + 5 * 8) / 2),
        ({"tp": 2, "sequence_parallel": True, "recompute": "selective"}, 34 / 2),
        ({"tp": 2, "recompute": "full"}, 2),
    ],
    ids=str,
)
def test_a_layer_saves_what_korthikanti_et_al_count(gpt, options, each):
    """In bytes for each token and channel. With 8 heads and as many tokens as channels, 5as/h is 5 x 8."""
    from forerun.estimate.training.units import read_micro_batch

    found = forerun.predict(gpt, ON, engine="megatron@3", dp=1, **options)
    units = read_micro_batch(outcome_of(found.micro_batch).timeline).units
    assert units[2].saved_bytes / (8 * SEQ * HIDDEN) == pytest.approx(each, rel=0.03)


@pytest.mark.parametrize(
    "options",
    [
        {"lora": 4},
        {"engine": "fsdp", "micro_batch": 2, "dp": 2},
        MEGATRON | {"tp": 2, "pp": 2, "micro_batch": 2},
    ],
    ids=str,
)
def test_the_parts_add_up_and_a_run_takes_its_steps(llama, options):
    on = "l4" if "lora" in options else ON
    found = forerun.predict(llama, on, recompute="full", tokens=1e9, price=2.5, **options)
    answer, parts = found.training, Counter(vars(found.training.memory))
    assert answer.time.total_ns == found.latency_ns and min(vars(answer.time).values()) >= 0
    assert answer.time.recomputation_ns and bool(answer.time.bubble_ns) == ("pp" in options)
    held = ("weight", "gradient", "optimizer", "activation", "buffer")
    assert sum(parts[f"{name}_bytes"] for name in held) == parts["allocated_bytes"] <= parts["reserved_bytes"]
    hours = 1e9 / (8 * SEQ) * found.latency_ns / 3600e9
    devices = 1 if on == "l4" else options.get("dp", 8)
    assert (answer.hours, answer.cost) == pytest.approx((hours, hours * 2.5 * devices))


def test_virtual_stages_divide_the_layers_by_default():
    import torch

    net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6)))
    options = {"mode": "train", "pp": 2, "schedule": "interleaved"}
    assert (
        forerun.predict(net, cpus(2), example_inputs=torch.ones(4, 8), **options).training.virtual_stages == 3
    )


def test_mfu_is_of_the_rate_at_which_the_step_multiplies():
    import torch

    net, rates = torch.nn.Linear(4096, 4096, device="meta"), forerun.load_cluster("l4").devices[0].flops
    for dtype in ("float32", "bfloat16"):
        inputs = torch.empty(512, 4096, device="meta")
        step = forerun.predict(net, "l4", example_inputs=inputs, mode="train", dtype=dtype)
        flops = 2 * 2 * 512 * 4096**2  # the input needs no gradient
        assert step.training.mfu == pytest.approx(flops / rates[dtype] / (step.latency_ns / 1e9))
