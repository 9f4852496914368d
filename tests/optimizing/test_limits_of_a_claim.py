"""A plan says no more than is true."""

import forerun
from tests.samples import RESNET, task, task_text, task_workload


def test_a_plans_order_holds_under_grapplers_costs(cli, tmp_path):
    flags = ("--on", "2xl4", "--costs", "grappler", "--iterations", 50, "-o", tmp_path / "plan", "--json")
    plan = cli("optimize", RESNET, *flags).json
    assert cli("predict", tmp_path / "plan", "--json").json["latency_ns"] == plan["after"]


def test_optimising_a_plan_says_that_its_devices_were_kept(cli, write, tmp_path):
    tasks = write("t.json", task_text(task("a"), task("b")))
    assert cli("optimize", tasks, "--on", "2xl4", "--iterations", 0, "-o", tmp_path / "plan").status == 0
    assert "own devices" in cli("optimize", tmp_path / "plan", "--iterations", 0, "--json").json["scope"]


def test_optimising_a_plan_keeps_its_costs(tmp_path):
    first = forerun.optimize(RESNET, "2xl4", costs="roofline", iterations=0)
    first.save(tmp_path / "first")
    for source in (first.workload, tmp_path / "first"):
        second = forerun.optimize(source, iterations=0)
        second.save(tmp_path / "second")
        assert (second.before, second.after) == (first.after, forerun.predict(tmp_path / "second").latency_ns)


def test_moving_a_pinned_node_is_pointed_out(caplog):
    class Mover(forerun.GraphOptimizer):
        name = "mover"

        def optimize(self, cluster, workload):
            return workload.graph.with_devices({"b": "l4:1"})

    workload = task_workload(task("a", device="l4:0"), task("b", device="l4:0"))
    assert forerun.run_optimizers([Mover()], "2xl4", workload).after.latency_ns == 10
    assert "moved pinned nodes: b" in caplog.text
