"""The sharding pass, held against a real run on two processes and against counts made by hand."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import forerun

pytestmark = pytest.mark.filterwarnings("ignore")

BATCH, SEQ, LAYERS, HIDDEN, HEAD = 4, 12, 2, 64, 8
TOKENS = BATCH * SEQ
SIZES = ("--dim", f"batch={BATCH}", "--dim", f"seq={SEQ}")


def predict(model, on="8xh100-sxm", **options):
    return forerun.predict(model, on, **{"dims": {"batch": BATCH, "seq": SEQ}} | options)


def collectives(prediction):
    found = (
        (node, re.fullmatch(r"(\d+) bytes among \d+ devices", node.formula)) for node in prediction.nodes
    )
    return [[node.op, int(size[1])] for node, size in sorted(found, key=lambda f: f[0].start_ns) if size]


def over_all_ranks(prediction):
    devices = prediction.devices
    return sum(node.matrix_flops * devices[node.device].stands_for for node in prediction.nodes if node.flops)


@pytest.fixture(scope="module")
def real(llama):
    if not hasattr(os, "fork"):
        pytest.skip("the second rank is a fork")
    script = Path(__file__).with_name("two_ranks.py")
    command = [sys.executable, script, llama.removeprefix("hf:"), str(BATCH), str(SEQ)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("engine", ["eager", "compiled", "vllm"])
def test_collectives_and_bytes_equal_those_of_two_processes_on_gloo(llama, real, engine):
    prediction = predict(llama, tp=2, engine=engine)
    assert len(real["collectives"]) == 2 * LAYERS + 2
    assert collectives(prediction) == real["collectives"]
    memory = prediction.language_model.memory
    assert memory.cache_bytes == 2 * real["cache_bytes"]
    assert memory.weight_bytes == pytest.approx(2 * real["weight_bytes"], abs=128)  # the rotary buffers


@pytest.mark.parametrize("engine", ["eager", "vllm"])
@pytest.mark.parametrize(
    "layout", [{"tp": 2}, {"pp": 2}, {"dp": 4}, {"tp": 2, "pp": 2, "dp": 2}, {"tp": 4}, {"tp": 8}], ids=str
)
def test_flops_over_all_ranks_are_the_whole_models_but_for_copied_keys(llama, layout, engine):
    further_heads = max(layout.get("tp", 1) - 2, 0)
    copied = LAYERS * 2 * further_heads * (2 * TOKENS * HIDDEN * HEAD)
    whole = predict(llama, "h100-sxm", engine=engine).matrix_flops
    sharded = predict(llama, engine=engine, **layout)
    assert (sharded.matrix_flops, over_all_ranks(sharded)) == (whole, whole + copied)


def test_the_cache_is_copied_with_the_heads_of_keys(llama):
    decode = {"engine": "vllm", "mode": "decode", "dims": {"batch": BATCH, "context": 31}}
    sizes = [predict(llama, tp=tp, **decode).language_model.memory.cache_bytes for tp in (1, 2, 8)]
    assert sizes == [LAYERS * 2 * heads * BATCH * 32 * HEAD * 4 for heads in (2, 2, 8)]


@pytest.mark.parametrize("engine", ["eager", "vllm"])
def test_sliced_experts_copy_only_the_router(mixtral, engine):
    sharded = predict(mixtral, tp=2, engine=engine)
    assert over_all_ranks(sharded) == sharded.matrix_flops + LAYERS * 2 * TOKENS * HIDDEN * 4
    assert collectives(sharded)[:-1] == [["all_reduce", TOKENS * HIDDEN * 4]] * (2 * LAYERS + 1)


@pytest.mark.parametrize("layout", [{"tp": 2}, {"dp": 2}], ids=str)
def test_whole_experts_do_the_same_work_but_for_the_busiest_ranks_excess(mixtral, layout):
    """The larger of two halves of n fair draws exceeds n/2 by about sqrt(n / 2 pi)."""
    sliced, spread = (predict(mixtral, engine="vllm", **layout, ep=ep) for ep in (1, 2))
    excess_rows = (2 * TOKENS / (2 * 3.1416)) ** 0.5
    expected = 2 * LAYERS * excess_rows * 3 * 2 * HIDDEN * 160
    assert over_all_ranks(spread) - over_all_ranks(sliced) == pytest.approx(expected, rel=0.3)


def test_copies_that_share_experts_exchange_their_tokens(mixtral):
    alone, shared = (predict(mixtral, engine="vllm", dp=2, ep=ep) for ep in (1, 2))
    size = TOKENS * HIDDEN * 4
    assert collectives(alone) == []
    assert collectives(shared) == [["all_gather", size], ["reduce_scatter", size]] * LAYERS
    saved = alone.language_model.memory.weight_bytes - shared.language_model.memory.weight_bytes
    assert saved == LAYERS * 4 * 3 * HIDDEN * 160 * 4


def test_collectives_are_in_the_timeline(llama, cli, tmp_path):
    trace = tmp_path / "trace.json"
    flags = ("--on", "4xh100-sxm", "--tensor-parallel-size", 4, "--engine", "vllm", *SIZES)
    result = cli("predict", llama, *flags, "--trace", trace, "--json").json
    assert [device["stands_for"] for device in result["devices"].values()] == [4]
    nodes = {node["name"]: node for node in result["nodes"]}
    sums = [node for node in nodes.values() if node["op"] == "all_reduce"]
    assert len(sums) == 2 * LAYERS + 1
    for node in sums:
        assert nodes[node["inputs"][0]]["end_ns"] <= node["start_ns"] < node["end_ns"]
        readers = [each for each in nodes.values() if node["name"] in each["inputs"]]
        assert min(each["start_ns"] for each in readers) >= node["end_ns"]
    events = json.loads(trace.read_text())["traceEvents"]
    assert {node["name"] for node in sums} <= {event.get("name") for event in events}


def test_the_output_names_the_network_and_what_is_left_over(llama):
    notes = "; ".join(predict(llama, "32xh100-sxm", tp=8, dp=3).notes)
    assert "4 servers of 8 on NVLink, joined by 400 Gbit/s InfiniBand" in notes
    assert "8 of the 32 devices idle" in notes
    assert "--dp 3 does not divide the batch of 4" in notes
    assert "add --tp 4 to predict it" in "; ".join(predict(llama, "4xl4").notes)


def test_collectives_across_servers_are_slower_and_less_sure(llama, write):
    text = '[[device]]\nlike = "h100-sxm"\ncount = 4\n[[tier]]\nbandwidth = "50 GB/s"\nlatency = "16 us"\n'
    pairs = write("pairs.toml", text + '[[tier]]\nsize = 2\nbandwidth = "360 GB/s"')
    within, across = (predict(llama, on, tp=4, engine="vllm") for on in ("4xh100-sxm", pairs))
    assert across.latency_ns > within.latency_ns + 6 * 16_000
    assert across.latency_range_ns[1] / across.latency_ns > 2 > within.latency_range_ns[1] / within.latency_ns
    assert ["cross servers" in str(each.notes) for each in (within, across)] == [False, True]


@pytest.mark.parametrize(
    ("model", "flags", "advice"),
    [
        ("llama", "--on 8xl4 --tp 3", "--tp 2"),
        ("llama", "--on 16xl4 --tp 16", "--tp 8"),
        ("llama", "--on 8xl4 --pp 4", "--pp 2"),
        ("llama", "--on 2xl4 --tp 2 --dp 2", "--on 4xl4"),
        ("mixtral", "--on 8xl4 --tp 8 --ep 8", "--ep 4"),
        ("mixtral", "--on 8xl4 --dp 6 --ep 3", "--ep 2"),
        ("mixtral", "--on 8xl4 --ep 2", "--dp 2 --ep 2"),
        ("mixtral", "--on 8xl4 --tp 4 --ep 3", "--tp 4 --ep 2"),
    ],
)
def test_a_layout_that_cannot_be_gets_the_nearest_that_can(model, flags, advice, cli, request):
    command = ("predict", request.getfixturevalue(model), "--engine", "vllm", *SIZES, *flags.split())
    assert advice in cli(*command).error.rpartition(";")[2]
    assert cli(*command, *advice.split()).status == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tp 2 --ep 2 --engine vllm", "needs routed experts"),
        ("--tp 0", "--tp"),
        ("--tp 8 --dp 64", "the limit is 256"),
        ("--cp 2", "add --mode train"),
    ],
)
def test_other_refusals(llama, cli, flags, cause):
    assert cause in cli("predict", llama, "--on", "8xl4", *SIZES, *flags.split()).error
