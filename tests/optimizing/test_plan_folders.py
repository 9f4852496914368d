"""Writing a plan loses nothing, reading one refuses damage, and running one checks it."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import forerun
from forerun.plans import onnx_files
from forerun.plans.outputs import check_output
from tests.optimizing.networks import chain, document_of, network, pair_of_cpus, saved, tangle
from tests.samples import RESNET, node, onnx_model, task, task_text

STORED = Path(__file__).with_name("stored")
QUICK = ("--on", "2xl4", "--goal", "throughput", "--iterations", 100)


@pytest.fixture
def plan(tmp_path):
    return forerun.optimize(saved(chain(), tmp_path), pair_of_cpus(), goal="throughput", iterations=100)


@pytest.fixture
def folder(plan, tmp_path):
    plan.save(tmp_path / "plan")
    return tmp_path / "plan"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_earlier_plan_is_replaced_whole(cli, folder, tmp_path):
    assert cli("optimize", tmp_path / "model.onnx", "--on", "l4", "--iterations", 1, "-o", folder).status == 0
    assert sorted(each.name for each in folder.iterdir()) == ["model.onnx", "original", "plan.json"]
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.onnx", "plan"]


def test_a_failed_write_leaves_the_earlier_plan(plan, folder, tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    before = contents(tmp_path)
    monkeypatch.setattr(onnx_files, "_save_with_references", full)
    with pytest.raises(forerun.InputError, match="No space left"):
        plan.save(folder)
    assert contents(tmp_path) == before


def test_nothing_but_a_plan_is_written_over(cli, folder, tmp_path):
    model, other = tmp_path / "model.onnx", tmp_path / "other"
    other.mkdir()
    (other / "plan.json").write_text('{"holiday": "Rome"}')
    noted = shutil.copytree(folder, tmp_path / "noted")
    (noted / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for source, destination, message in (
        (model, model, "is an input"),
        (model, tmp_path, "is an input"),
        (folder, folder, "is an input"),
        (folder / "original/model.onnx", folder, "is an input"),
        (model, other, "not part of a plan"),
        (model, noted, "notes.txt"),
        (model, noted / "notes.txt", "it is a file"),
    ):
        assert message in cli("optimize", source, *QUICK, "-o", destination).error
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda plan: plan.update(version=2), "version 2 is not known"),
        (lambda plan: plan.pop("format"), "not a plan"),
        (lambda plan: plan.pop("placement"), '"placement" is missing'),
        (lambda plan: plan["placement"].pop("m1"), 'the placement lacks node "m1"'),
        (lambda plan: plan["placement"].update(m1="tpu"), 'unknown device "tpu"'),
        (lambda plan: plan["placement"].update(ghost="cpu:0"), 'no node is named "ghost"'),
        (lambda plan: plan["order"].reverse(), "which it needs"),
        (lambda plan: plan["order"].append("m0"), '"m0" twice'),
        (lambda plan: plan["devices"][0].update(slots=0), "slots"),
        (lambda plan: plan["links"][0].update(bandwith=1), 'did you mean "bandwidth"'),
        (lambda plan: plan["original"]["bindings"].update(dim={}), 'did you mean "dims"'),
        (lambda plan: plan["stages"][0]["session_options"].update(threads=1), 'unknown key "threads"'),
        (lambda plan: plan.update(keeps_order=False, order=plan["order"][::-1]), 'set "keeps_order" to true'),
        (lambda plan: plan.update(device_map={"": 0}), "derived from the placement"),
        (lambda plan: plan["devices"][0].update(bandwidth="fast"), "bandwidth"),
        (lambda plan: plan["original"]["bindings"].update(dims={"batch": -1}), "batch"),
        (lambda plan: plan["original"].update(file="../model.onnx"), "not a file in the plan's folder"),
        (lambda plan: plan["stages"][0].update(file="/stage.onnx"), "not a file in the plan's folder"),
        (lambda plan: plan["stages"][0]["session_options"].update(intra_op_num_threads="x"), "threads"),
    ],
)
def test_a_damaged_plan_is_refused(cli, folder, damage, message):
    damage(document := document_of(folder))
    (folder / "plan.json").write_text(json.dumps(document))
    for command in ("predict", "run"):
        assert message in cli(command, folder).error


def edited(folder, edit):
    edit(document := document_of(folder))
    (folder / "plan.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda plan: plan["order"].reverse(), "which it needs"),
        (lambda plan: plan["order"].append("e"), 'no node is named "e"'),
        (lambda plan: plan["placement"].update(cc="cpu:0"), 'did you mean "c"'),
        (lambda plan: plan["devices"][0].update(memroy=1), 'did you mean "memory"'),
        (lambda plan: plan.update(polcy="fifo"), 'did you mean "policy"'),
    ],
)
def test_a_task_plan_refuses_edits_that_it_cannot_obey(cli, tmp_path, edit, message):
    assert message in cli("predict", edited(shutil.copytree(STORED / "tasks", tmp_path / "plan"), edit)).error


def test_a_task_plan_obeys_other_edits(tmp_path):
    def edit(plan):
        plan.update(placement=dict.fromkeys("abcd", "cpu:1"), order=list("acbd"))
        plan["devices"][1].update(memory=4)

    read = forerun.predict(edited(shutil.copytree(STORED / "tasks", tmp_path / "plan"), edit))
    assert (read.latency_ns, list(read.devices["cpu:1"].order), read.fits) == (220, list("acbd"), False)


def test_stages_are_not_run_as_those_of_another_placement(cli, plan, folder):
    edited(folder, lambda plan: plan["placement"].update(m1="cpu:1", t1="cpu:1"))
    assert forerun.predict(folder).interval_ns > 1.4 * plan.after
    assert "edited after the stages were cut" in cli("run", folder).error


def test_a_plan_takes_no_file_through_a_link_out_of_it(cli, folder, tmp_path):
    (folder / "original/model.onnx").unlink()
    (folder / "original/model.onnx").symlink_to(tmp_path / "model.onnx")
    assert "link out of the plan's folder" in cli("optimize", folder, "-o", tmp_path / "again").error


def test_measuring_a_plan_says_that_it_measures_the_original(folder):
    measured = forerun.measure(folder, steps=1, threads=1)
    assert len(measured.devices) == 1
    assert any("the original model on one device, not the plan" in note for note in measured.notes)


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured only under Linux")
def test_a_run_says_whether_each_device_stayed_within_its_memory(cli, tmp_path):
    cluster, weight_bytes = pair_of_cpus(memory=17 << 20), 16 << 20  # a roofline knows of no overhead
    plan = forerun.optimize(saved(chain(2, 2048), tmp_path), cluster, iterations=100)
    plan.save(tmp_path / "plan")
    edited(tmp_path / "plan", lambda plan: plan["devices"][1].update(memory=1 << 30, reserved=1 << 29))
    finished = cli("run", tmp_path / "plan", "--steps", 1, "--must-fit", "--json")
    result = json.loads(finished.out)
    small, large = result["devices"].values()
    assert (finished.status, result["fits"], small["fits"], large["fits"]) == (1, False, False, True)
    assert weight_bytes < large["measured_bytes"] - (1 << 29) < 6 * weight_bytes
    assert "does not fit on cpu:0" in finished.err


def test_memory_that_was_not_measured_is_not_taken_to_fit(cli, tmp_path):
    assert cli("optimize", saved(chain(), tmp_path), *QUICK, "-o", tmp_path / "plan").status == 0
    finished = cli("run", tmp_path / "plan", "--steps", 1, "--must-fit")
    assert (finished.status, "not measured" in finished.out, "cannot be checked" in finished.err) == (
        1,
        True,
        True,
    )


def test_missing_and_changed_files_are_named(cli, folder, tmp_path):
    assert "not a folder with a plan.json" in cli("run", tmp_path).error
    (folder / "stage-1.onnx").write_bytes(b"\xff" * 50)
    assert "stage-1.onnx" in cli("run", folder).error
    (folder / "stage-1.onnx").unlink()
    assert "stage-1.onnx" in cli("run", folder).error
    saved(chain(width=32), folder / "original")
    assert "has changed" in cli("run", folder).error
    (folder / "plan.json").write_text((folder / "plan.json").read_text()[:300])
    assert "truncated" in cli("predict", folder).error


def test_a_plan_saved_by_an_editor_still_reads(cli, plan, folder):
    text = (folder / "plan.json").read_text().replace("\n", "\r\n")
    (folder / "plan.json").write_bytes(text.encode("utf-8-sig"))
    assert cli("predict", folder, "--json").json["interval_ns"] == plan.after


def test_a_plan_may_be_named_by_its_plan_json(cli, plan, folder, write):
    (folder / "plan.json").write_text(json.dumps(document_of(folder), sort_keys=True))
    assert cli("predict", folder / "plan.json", "--json").json["interval_ns"] == plan.after
    assert forerun.load(folder / "plan.json", dims={"batch": 3}).graph.spec("x").dims == (3, 64)
    assert cli("predict", write("plan.json", task_text(task("a", 7))), "--json").json["latency_ns"] == 7


def test_plans_of_version_1_still_open_and_run(cli):
    """These folders stand for what users have stored. Never write them anew."""
    tasks = cli("predict", STORED / "tasks", "--json").json
    assert tasks["latency_ns"] == 125
    assert [device["order"] for device in tasks["devices"].values()] == [["a", "b", "d"], ["c"]]
    stages = cli("predict", STORED / "onnx", "--dim", "batch=5", "--json").json["devices"]
    assert [device["order"] for device in stages.values()] == [["m0", "t0"], ["m1", "t1"]]
    result = cli("run", STORED / "onnx/plan.json", "--steps", 1, "--json").json
    assert (result["outputs_match"], result["stages"]) == (True, 2)


def test_a_plan_opens_without_the_nodes_of_weights_that_are_only_loaded(cli):
    """0.1.0 wrote it, and knew nothing of the branch that is not taken, with its two 16 KiB weights."""
    read = forerun.predict(STORED / "branch")
    assert read.interval_ns == document_of(STORED / "branch")["after"]
    assert [device.persistent_bytes for device in read.devices.values()] == [16 << 10, 48 << 10]
    assert cli("run", STORED / "branch", "--steps", 1, "--json").json["outputs_match"]


def test_idle_weights_lie_with_their_branch_in_a_new_plan_too(tmp_path):
    cluster = forerun.load(STORED / "branch").cluster
    plan = forerun.optimize(STORED / "branch/original/branch.onnx", cluster, goal="throughput", iterations=20)
    plan.save(tmp_path / "plan")
    for each in (plan.prediction_after, forerun.predict(tmp_path / "plan")):
        assert each.devices[plan.placement["If_1"]].persistent_bytes == 48 << 10


def test_a_run_checks_measures_and_says_that_the_devices_are_not_these(cli, plan, folder):
    finished = cli("run", folder, "--steps", 10, "--json")
    result = finished.json
    assert (result["schema"], result["unit"], result["outputs_match"]) == (1, "ns", True)
    assert (result["predicted"], result["stages"], result["comparable"]) == (plan.after, 2, False)
    assert result["measured"] > 0
    assert "ran on this machine's CPU instead" in finished.err


def test_a_tampered_stage_fails(cli, folder):
    stage = onnx.load(folder / "stage-1.onnx")
    weight = onnx.numpy_helper.to_array(stage.graph.initializer[0]).copy()
    weight[3, 5] += 0.1
    stage.graph.initializer[0].raw_data = weight.tobytes()
    saved(stage, folder, "stage-1.onnx")
    finished = cli("run", folder, "--steps", 1, "--json")
    assert (finished.status, json.loads(finished.out)["outputs_match"]) == (1, False)
    assert 'output "t3" differs' in finished.err


def test_a_latency_plan_of_many_segments_runs(cli, tmp_path):
    forerun.optimize(saved(tangle(), tmp_path), pair_of_cpus(3), iterations=2000).save(tmp_path / "plan")
    assert len(document_of(tmp_path / "plan")["stages"]) > 3
    finished = cli("run", tmp_path / "plan", "--steps", 5)
    assert (finished.status, "match" in finished.out) == (0, True)


def test_a_plan_without_its_weights_runs_on_stand_ins(cli, tmp_path):
    nodes = [node("MatMul", "x v", "a"), node("MatMul", "a w", "y")]
    path = saved(onnx_model(nodes, {"x": [1, 64]}, ["y"], dict.fromkeys("vw", (64, 64))), tmp_path)
    forerun.optimize(path, pair_of_cpus(), goal="throughput", iterations=10).save(tmp_path / "plan")
    result = forerun.run(tmp_path / "plan", steps=1)
    assert (result.outputs_match, result.stages) == (True, 2)
    assert "in 2 stages" in str(result)
    assert any("are used" in warning for warning in result.warnings)


def test_a_task_graph_is_simulated_but_not_run(cli, write, tmp_path):
    path = write("t.json", task_text(task("a", 10**6), task("b", 10**6)))
    after = cli("optimize", path, "--on", "2xl4", "-o", tmp_path / "plan", "--json").json["after"]
    assert (
        cli("predict", tmp_path / "plan/tasks.json", "--on", "2xl4", "--json").json["latency_ns"]
        == after
        == 10**6
    )
    assert "forerun predict" in cli("run", tmp_path / "plan").error


def uneven_branches(large_first):
    """Each branch holds a large tensor on the way to a small one, but one of them ends in a middling one."""
    nodes = [
        node("Tile", "x eight", "wide"),
        node("ReduceMax", "wide rows", "thin"),
        node("Tile", "x four", "kept"),
    ]
    nodes += [node("Sub", "thin kept" if large_first else "kept thin", "y")]
    nodes = nodes if large_first else [nodes[2], *nodes[:2], nodes[3]]
    return network(
        nodes, {"x": [1, 1 << 18]}, ["y"], constants={"eight": [12, 1], "four": [4, 1], "rows": [0]}
    )


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured only under Linux")
def test_a_reordered_model_has_the_lower_peak_that_was_predicted(tmp_path):
    # Whichever way the runtime walks the graph, it takes one of the two in the worse order.
    paths = [saved(uneven_branches(first), tmp_path, f"{first}.onnx") for first in (False, True)]
    plans = [forerun.optimize(path, goal="memory", iterations=1000) for path in paths]
    plan = max(plans, key=lambda plan: plan.before)
    assert (plan.before >> 20, plan.after >> 20) == (18, 14)
    plan.save(tmp_path / "plan")
    result = forerun.run(tmp_path / "plan")
    assert (result.outputs_match, result.comparable, result.predicted) == (True, True, plan.after)
    assert result.measured == pytest.approx(plan.after, rel=0.05)
    assert result.measured_before == pytest.approx(plan.before, rel=0.05)


def test_an_option_is_suggested_where_held_buffers_cost_more_than_the_order():
    nodes = [node("Sin", "x", "a"), node("ReduceMax", "a", "b"), node("Expand", "b wide", "c")]
    nodes += [node("ReduceMin", "c", "d"), node("Add", "x d", "e"), node("ReduceSum", "e", "y")]
    model = network(nodes, {"x": [1, 1 << 18]}, ["y"], constants={"wide": [2, 1 << 18]})
    plan = forerun.optimize(model, goal="memory", iterations=100)
    assert plan.after >> 20 == 4  # x, c, and the buffer of a, which waits for e
    assert [(each.option, each.peak_bytes >> 20) for each in plan.suggestions] == [
        ("enable_mem_reuse=False", 3)
    ]


@pytest.mark.parametrize(
    ("expected", "again", "found", "matches"),
    [
        ([1.0, 100], [1.0, 100], [1.001, 100], True),
        ([1.0, 100], [1.0, 100], [1.1, 100], False),
        ([1e-9, 2e-9], [1e-9, 2e-9], [2e-9, 1e-9], False),
        ([1, np.nan, np.inf], [1, np.nan, np.inf], [1, np.nan, np.inf], True),
        ([1.0, 2], [1.0, 2], [1, np.nan], False),
        ([1.0, 1], [1.0, 1], [1.0], False),
        ([0.3, 0.8], [0.5, 0.1], [0.9, 0.2], None),
    ],
)
def test_outputs_are_compared_against_their_own_scale(expected, again, found, matches):
    assert check_output("y", *map(np.float32, (expected, again, found))).matches is matches


def test_a_plan_remembers_tf32(cli, tmp_path):
    flags = (RESNET, "--on", "a40", "--json", "--iterations", "0")
    usual, slow = (
        cli("optimize", *flags).json,
        cli("optimize", *flags, "--no-tf32", "-o", tmp_path / "plan").json,
    )
    assert cli("predict", tmp_path / "plan", "--json").json["latency_ns"] == slow["after"] > usual["after"]
