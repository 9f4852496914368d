"""Parallel sizes in sweeps and diffs, and the commands that refuse them."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

import forerun
from tests.samples import RESNET

pytestmark = pytest.mark.filterwarnings("ignore")

DIMS = {"batch": 4, "seq": 12}
SIZES = ("--dim", "batch=4", "--dim", "seq=12")
TIERS = """
[[device]]
like = "h100-sxm"
count = 4
[[tier]]
size = 2
bandwidth = "100 GB/s"
switched = false
[[tier]]
bandwidth = "1 GB/s"
latency = "30 us"
"""


def test_each_point_of_a_sweep_is_what_predict_gives(llama):
    options = {"dims": DIMS, "engine": "vllm"}
    with ThreadPoolExecutor(1) as executor:
        sweep = forerun.sweep(llama, ["2xl4", "4xl4"], tp=[1, 2, 3], pp=[1, 2], executor=executor, **options)
    assert sweep.axes == ["device", "tp", "pp", "batch", "seq"]
    assert [row["error"] is None for row in sweep.rows] == [1, 1, 1, 0, 0, 0, 1, 1, 1, 1, 0, 0]
    for row in (row for row in sweep.rows if not row["error"]):
        alone = forerun.predict(llama, row["device"], tp=row["tp"], pp=row["pp"], **options)
        assert (row["latency_ns"], row["notes"]) == (alone.latency_ns, list(alone.notes))
    assert "with the same seq beats it" in " ".join(str(sweep).split())


def test_a_title_counts_all_devices_of_a_layout(llama):
    prediction = forerun.predict(llama, "4xl4", tp=2, pp=2, dims=DIMS, engine="vllm")
    assert "on 4 x l4" in str(prediction) and "on 4 x l4 · forerun</title>" in prediction.to_html()


def test_a_sweep_on_the_command_line(mixtral, cli, tmp_path):
    command = ("sweep", mixtral, "--on", "4xl4", "--engine", "vllm", *SIZES)
    layouts = ("--data-parallel-size", "2,4", "--ep", "1", "--ep", "2")
    rows = cli(*command, *layouts, "--report", tmp_path / "sweep.html", "--json").json["rows"]
    assert [(row["dp"], row["ep"]) for row in rows] == [(2, 1), (2, 2), (4, 1), (4, 2)]
    assert rows[1]["peak_bytes"] < rows[0]["peak_bytes"]
    assert "write it like --tp 1,2,4" in cli(*command, "--tp", "two").error
    assert "at least 1" in cli(*command, "--tp", "0,1").error
    assert "is for hf: models" in cli("sweep", RESNET, "--on", "4xl4", "--tp", "1,2").error


@pytest.mark.parametrize("on", ["16xh100-sxm", "4xmi300x", "tiers.toml"])
def test_a_model_beside_a_saved_result_takes_its_layout_and_network(llama, cli, write, on):
    target, tp = (write(on, TIERS) if on.endswith(".toml") else on), 8 if on.startswith("16") else 2
    saved = cli("predict", llama, "--on", target, "--tp", tp, "--pp", 2, "--engine", "vllm", *SIZES, "--json")
    diff = forerun.diff(write("saved.json", saved.out), llama)
    assert (diff.comparable, diff.latency_ns.change, diff.peak_bytes.change) == (True, 0, 0)
    assert len(saved.json["settings"]["cluster"]["links"]) == (0 if target == on else 6)


def test_other_layouts_and_networks_are_not_comparable(llama, write):
    def result(on, tp):
        return json.loads(json.dumps(forerun.predict(llama, on, dims=DIMS, tp=tp).to_dict()))

    usual = result("4xh100-sxm", 2)
    others = result("4xh100-sxm", 4), result("2xh100-sxm", 2), result(write("tiers.toml", TIERS), 2)
    for other, word in zip(others, ("tp", "number of devices", "links"), strict=True):
        (mismatch,) = forerun.diff(usual, other).mismatches
        assert word in mismatch


@pytest.mark.parametrize("command", ["optimize --on 2xl4", "measure", "compare"])
def test_commands_that_place_or_run_a_model_refuse_a_layout(llama, cli, command):
    name, *flags = command.split()
    assert cli(name, llama, *flags, *SIZES, "--tp", 2).error.endswith("leave out --tp")


def test_a_plan_keeps_its_ports_and_refuses_a_layout(llama, cli, tmp_path):
    plan = forerun.optimize(llama, "2xl4", dims=DIMS, goal="throughput", iterations=10)
    plan.save(tmp_path / "plan")
    assert forerun.load(tmp_path / "plan").cluster.links == forerun.load_cluster("2xl4").links
    assert cli("predict", tmp_path / "plan", "--tp", 2).error.endswith("leave out --tp")


def test_collectives_are_bound_by_the_network(llama):
    found = forerun.predict(llama, "2xl4", dims=DIMS, engine="vllm", tp=2)
    assert {node.bound for node in found.nodes if node.op in ("all_reduce", "all_gather")} == {"network"}
    network_ns = sum(node.end_ns - node.start_ns for node in found.nodes if node.bound == "network")
    assert found.share_by_bound["network"] == pytest.approx(network_ns / found.latency_ns, rel=0.01)
    assert "across 2 devices: weights" in str(found)


def test_the_sizes_that_a_summary_suggests_do_fit(llama):
    found = forerun.predict(llama, "l4", dims={"batch": 2**20, "seq": 12})
    batch = int(re.search(r"try +--dim batch=(\d+)", str(found))[1])
    fits = [forerun.predict(llama, "l4", dims={"batch": n, "seq": 12}).fits for n in (batch, batch + 1)]
    assert fits == [True, False]
