import _thread
import json
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun.estimate.sources import Ready
from forerun.graph.engine import Engine, Overheads
from forerun.optimizers.interface import figure
from forerun.search import tracker
from tests.optimizing.networks import chain, pair_of_cpus, saved, tangle
from tests.samples import task, task_text, task_workload

GOALS = ("latency", "throughput", "memory")
CLUSTER = """
[[device]]
name = "cpu"
count = 2
{}
[[link]]
between = "*"
bandwidth = "1 GB/s"
"""


@pytest.fixture
def fork(write):
    tasks = task("a", 10, output_bytes=5), task("b", 100, "a"), task("c", 100, "a"), task("d", 10, "b", "c")
    return write("fork.json", task_text(*tasks)), "--on", write("two.toml", CLUSTER.format(""))


def test_latency_by_hand(cli, fork):
    result = cli("optimize", *fork, "--goal", "latency", "--iterations", 2000, "--json").json
    expected = {"schema": 1, "goal": "latency", "unit": "ns", "before": 220, "after": 125}
    assert {key: result[key] for key in expected} == expected
    assert result["placement"]["b"] != result["placement"]["c"]
    assert (result["order"][0], result["order"][-1], len(result["order"])) == ("a", "d", 4)
    assert 120 <= result["lower_bound"] <= 125


def test_throughput_by_hand(cli, fork):
    text = cli("optimize", *fork, "--goal", " Throughput", "--iterations", 2000).out
    assert "110 ns (2.00 times the throughput)" in text
    assert "optimal" in text


def test_limits_judge_the_plan_and_not_the_start(cli, fork, tmp_path):
    flags = ("optimize", *fork, "--iterations", 2000, "-o", tmp_path / "plan")
    assert cli(*flags, "--max-latency", "125ns", "--max-memory", "5B").status == 0
    for flag, limit in (("--max-latency", "124ns"), ("--max-memory", "4B")):
        finished = cli(*flags, flag, limit)
        assert (finished.status, f"is over {flag}" in finished.err) == (1, True)


@pytest.mark.parametrize("costs", ["auto", "grappler"])
@pytest.mark.parametrize(("policy", "before"), [("in-order", 220), ("priority", 120)])
def test_the_policy_is_that_of_the_start(tmp_path, policy, before, costs):
    tasks = task("long", 100, device="cpu:0"), task("short", 10, device="cpu:0")
    workload = task_workload(*tasks, task("far", 100, "short", device="cpu:1"))
    cluster = pair_of_cpus()
    plan = forerun.optimize(workload, cluster, policy=policy, costs=costs, iterations=100)
    assert plan.before == forerun.predict(workload, cluster, policy=policy, costs=costs).latency_ns
    assert costs == "grappler" or (plan.before, plan.after) == (before, 120)
    plan.save(tmp_path / "plan")
    assert forerun.predict(tmp_path / "plan").latency_ns == plan.after


def test_time_spent_compiling_does_not_end_the_search(monkeypatch):
    real = time.time
    monkeypatch.setattr(tracker, "_REPORT_SECONDS", 0)

    def compiling(progress):
        monkeypatch.setattr(time, "time", lambda: real() + 3600)

    plans = [
        forerun.optimize(crowd(), pair_of_cpus(5), time_limit=600, iterations=20_000, on_progress=hook)
        for hook in (None, compiling)
    ]
    assert plans[0].to_dict() == plans[1].to_dict()


def test_memory_by_hand(cli, write):
    wide = [task(f"wide{i}", 1, output_bytes=100) for i in range(3)]
    thin = [task(f"thin{i}", 1, f"wide{i}", output_bytes=1) for i in range(3)]
    path = write("fan.json", task_text(*wide, *thin, task("end", 1, *(each["name"] for each in thin))))
    result = cli("optimize", path, "--on", "l4", "--goal", "memory", "--iterations", 2000, "--json").json
    assert (result["unit"], result["before"], result["after"]) == ("bytes", 301, 103)


def test_a_chain_is_already_optimal(cli, tmp_path):
    finished = cli("optimize", saved(chain(), tmp_path), "--goal", "memory", "--iterations", 1000)
    assert "already optimal" in finished.out
    assert "ONNX Runtime's own order" in finished.out


def test_a_model_too_large_for_one_device_is_split(cli, write):
    layers = [task(f"l{i}", 10, *[f"l{i - 1}"][:i], persistent_bytes=100, output_bytes=30) for i in range(4)]
    path, cluster = write("t.json", task_text(*layers)), write("c.toml", CLUSTER.format("memory = 410"))
    result = cli("optimize", path, "--on", cluster, "--iterations", 2000, "--json").json
    assert (result["before"], result["after"], result["fits"]) == (40, 70, True)
    for memory, is_crowded in ((470, True), (500, False)):
        notes = forerun.optimize(path, pair_of_cpus(1, memory), iterations=0).notes
        assert any("little memory is left on cpu" in note for note in notes) == is_crowded

    tiny = write("tiny.toml", CLUSTER.format("memory = 150"))
    assert "short" in cli("optimize", path, "--on", tiny, "--iterations", 2000).error
    finished = cli("optimize", path, "--on", tiny, "--goal", "memory", "--iterations", 10)
    assert finished.status == 1
    assert "cpu:0 is 310 B short" in finished.err


def test_the_runtimes_overhead_is_left_room_for():
    class Greedy(forerun.CostModel):
        def price(self, op, device):
            return forerun.Costs(1)

    costs = Ready(Greedy(), Engine("greedy", overheads=Overheads(0, 0, loading_per_weight_byte=1)))
    layers = task_workload(*(task(f"l{i}", 10, *[f"l{i - 1}"][:i], persistent_bytes=100) for i in range(4)))
    plan = forerun.optimize(layers, pair_of_cpus(memory=450), costs=costs, iterations=2000)
    assert [device["persistent_bytes"] for device in plan.devices.values()] == [200, 200]
    attempts = json.loads(json.dumps(plan.to_dict(), allow_nan=False))["attempts"]
    assert [attempt["score"] for attempt in attempts] == [plan.after]
    with pytest.raises(forerun.InputError, match=r"400 B .* overhead 200 B.* short by 50 B"):
        forerun.optimize(layers, pair_of_cpus(memory=350), costs=costs, iterations=2000)


@pytest.mark.parametrize("goal", GOALS)
def test_every_node_of_the_file_is_placed_and_ordered(goal):
    model = tangle()
    plan = forerun.optimize(model, pair_of_cpus(), goal=goal, iterations=2000)
    own = {each.name for each in model.graph.node} - {"call"}
    assert own <= set(plan.order) == set(plan.placement)
    assert not {"x", "w"} & set(plan.order)
    assert len({plan.placement[name] for name in ("looped", "hw", "next")}) == 1


@st.composite
def task_graphs(draw, most=9):
    tasks = []
    for index in range(draw(st.integers(1, most))):
        sources = draw(st.lists(st.integers(0, index - 1), max_size=3, unique=True)) if index else []
        inputs = [draw(st.sampled_from([f"t{s}", {"task": f"t{s}", "bytes": 900}])) for s in sources]
        time_ns = draw(
            st.integers(0, 100) | st.fixed_dictionaries({"cpu:0": st.integers(1, 100), "cpu:1": st.just(30)})
        )
        rule = draw(st.sampled_from([{}, {}, {"device": "cpu:1"}, {"group": "g"}]))
        tasks.append(task(f"t{index}", time_ns, *inputs, output_bytes=draw(st.integers(0, 5000)), **rule))
    return tasks


@settings(max_examples=60)
@given(task_graphs(), st.sampled_from(GOALS), st.booleans(), st.integers(1, 2))
def test_a_plan_is_valid_no_worse_and_what_predict_says(tmp_path_factory, tasks, goal, contiguous, slots):
    workload, cluster = task_workload(*tasks), pair_of_cpus(slots=slots)
    contiguous = contiguous or goal != "throughput"
    plan = forerun.optimize(workload, cluster, goal=goal, iterations=300, contiguous=contiguous)
    assert plan.lower_bound <= plan.after <= plan.before == figure(forerun.predict(workload, cluster), goal)
    assert sorted(plan.order) == sorted(each["name"] for each in tasks)
    for each in tasks:
        sources = (source if isinstance(source, str) else source["task"] for source in each["inputs"])
        assert all(plan.order.index(source) < plan.order.index(each["name"]) for source in sources)
        assert plan.placement[each["name"]] == each.get("device", plan.placement[each["name"]])
    assert len({plan.placement[each["name"]] for each in tasks if "group" in each}) <= 1
    plan.save(folder := tmp_path_factory.mktemp("plan"))
    assert figure(forerun.predict(folder), goal) == figure(forerun.predict(plan.workload), goal) == plan.after


def crowd():
    return task_workload(
        *(
            task(f"t{i}", 50 + i * i % 37, *{f"t{i * 7 % (i - 3)}" for _ in range(i > 5)}, output_bytes=999)
            for i in range(120)
        )
    )


def test_a_seed_and_iterations_repeat_exactly():
    first, second = (forerun.optimize(crowd(), pair_of_cpus(5), seed=4, iterations=5000) for _ in range(2))
    assert json.dumps(first.to_dict()) == json.dumps(second.to_dict())


def test_ctrl_c_gives_the_best_so_far():
    reports = []

    def impatient(progress):
        if not reports:
            _thread.interrupt_main()
        reports.append(progress)

    plan = forerun.optimize(crowd(), pair_of_cpus(5), time_limit=60, on_progress=impatient)
    assert plan.interrupted
    assert plan.after < plan.before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--goal", "latancy"), 'did you mean "latency"'),
        (("--time-limit", "0"), "above 0"),
        (("--time-limit", "soon"), "soon"),
        (("--seed", 2**64), "seed"),
        (("--unrestricted",), "--goal throughput"),
        (("--portable",), "needs -o"),
        (("--policy", "fifi"), 'did you mean "fifo"'),
        (("--probe",), "calibrated"),
        (("--optimizer", "prun"), 'did you mean "prune"'),
        (("-o", "no/such/folder"), "there is no folder"),
    ],
)
def test_bad_flags_are_refused(cli, fork, flags, message):
    assert message in cli("optimize", *fork, *flags).error
