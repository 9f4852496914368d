import pytest

import forerun
from forerun import (
    AnalyticalCostEstimator,
    Cluster,
    Device,
    GraphBuilder,
    InputError,
    Link,
    TensorSpec,
    Workload,
)
from forerun.costs.roofline import Roofline
from forerun.graph.work import Given, View
from tests.samples import task, task_workload

ONE = Device("d")
BYTE_A_NANOSECOND = 1e9


def pair(contention=True, **device):
    return Cluster(
        [Device("a", **device), Device("b", **device)],
        [Link(bandwidth=BYTE_A_NANOSECOND, latency_ns=5, contention=contention)],
    )


def times(prediction):
    return {node.name: (node.start_ns, node.end_ns) for node in prediction.nodes}


def test_an_output_goes_once_to_a_device_with_two_readers():
    tasks = (
        task("x", 10, device="a", output_bytes=100),
        task("y", 1, "x", device="b"),
        task("z", 1, "x", device="b"),
    )
    prediction = forerun.predict(task_workload(*tasks), pair())
    assert times(prediction) == {"x": (0, 10), "x -> b": (10, 115), "y": (115, 116), "z": (116, 117)}
    assert prediction.interval_ns == 105


@pytest.mark.parametrize(("contention", "latency_ns", "interval_ns"), [(True, 221, 210), (False, 117, 10)])
def test_messages_queue_on_a_link_with_contention(contention, latency_ns, interval_ns):
    message = {"task": "x", "bytes": 100}
    tasks = task("x", 10, device="a"), task("y", 1, message, device="b"), task("z", 1, message, device="b")
    prediction = forerun.predict(task_workload(*tasks), pair(contention))
    assert (prediction.latency_ns, prediction.interval_ns) == (latency_ns, interval_ns)


@pytest.mark.parametrize(("transfers", "next_starts"), [("overlapped", 10), ("blocking", 115)])
def test_a_blocking_device_does_no_work_while_it_sends(transfers, next_starts):
    tasks = (
        task("x", 10, device="a", output_bytes=100),
        task("next", 7, "x", device="a"),
        task("y", 1, "x", device="b"),
    )
    assert times(forerun.predict(task_workload(*tasks), pair(transfers=transfers)))["next"][0] == next_starts


def test_slots_run_side_by_side():
    prediction = forerun.predict(task_workload(*(task(name, 10) for name in "abcde")), Device("d", slots=2))
    assert (prediction.latency_ns, prediction.interval_ns) == (30, 25)


@pytest.mark.parametrize(
    ("policy", "order"),
    [
        ("in-order", "bcad"),
        ("fifo", "badc"),
        ("lifo", "dabc"),
        ("first-ready", "abdc"),
        ("composite", "dabc"),
        ("priority", "dbca"),
    ],
)
def test_each_policy_has_its_order(policy, order):
    workload = task_workload(task("b", 2), task("c", 3, "b"), task("a", 1), task("d", 9))
    assert "".join(forerun.predict(workload, ONE, policy=policy).devices["d"].order) == order


def test_given_priorities_replace_slack():
    workload = task_workload(task("long", 9), task("short", 1))
    estimator = AnalyticalCostEstimator(Cluster([ONE]), priorities={"long": 1})
    estimator.initialize(workload)
    assert estimator.predict_costs(workload.graph).devices["d"].order == ("short", "long")


def test_a_control_edge_waits_and_moves_nothing():
    builder = GraphBuilder()
    builder.add("first", "Task", outputs=[TensorSpec((1000,))], work=Given(10), device="a")
    builder.add("second", "Task", outputs=[], work=Given(1), after=["first"], device="b")
    assert times(forerun.predict(builder.build(), pair())) == {"first": (0, 10), "second": (10, 11)}


def test_a_view_keeps_its_buffer_alive_and_takes_none():
    builder, spec = GraphBuilder(), TensorSpec((100,), "uint8")
    builder.add("made", "Task", outputs=[spec], work=Given(1))
    builder.add("view", "Reshape", ["made"], outputs=[spec], work=View())
    builder.add("other", "Task", outputs=[TensorSpec((30,), "uint8")], work=Given(1))
    builder.add("last", "Task", ["view", "other"], outputs=[TensorSpec((5,), "uint8")], work=Given(1))
    assert forerun.predict(builder.build(), ONE).devices["d"].peak_bytes == 135


def test_a_reused_buffer_is_counted_once_and_lives_on():
    tasks = (
        task("a", 1, output_bytes=100),
        task("b", 1, "a", output_bytes=100),
        task("c", 1, "b", output_bytes=7),
    )
    graph = task_workload(*tasks).graph
    assert forerun.predict(Workload(graph), ONE).devices["d"].peak_bytes == 200
    assert forerun.predict(Workload(graph, reuses={"b": "a"}), ONE).devices["d"].peak_bytes == 107


def test_fetches_prune_and_feeds_cut():
    workload = task_workload(task("a", 1), task("b", 10, "a"), task("c", 100, "b"), task("d", 1000, "a"))
    assert forerun.predict(workload, ONE, fetches=["c"]).latency_ns == 111
    assert forerun.predict(workload, ONE, fetches=["c"], feeds=["b"]).latency_ns == 100
    assert forerun.predict(workload, ONE, feeds=["b"]).latency_ns == 1101


def test_a_fetched_result_stays_to_the_end():
    workload = task_workload(task("a", 5, output_bytes=10), task("b", 1, output_bytes=10))
    assert forerun.predict(workload, ONE).devices["d"].peak_bytes == 10
    assert forerun.predict(workload, ONE, fetches=["a", "b"]).devices["d"].peak_bytes == 20


def test_a_new_placement_equals_a_fresh_prediction():
    workload = task_workload(task("x", 10, output_bytes=100), task("y", 1, "x"), task("unused"))
    workload = forerun.load(workload, fetches=["y"])
    estimator = AnalyticalCostEstimator(pair())
    estimator.initialize(workload)
    assert estimator.predict_costs(workload.graph).latency_ns == 11
    moved = workload.graph.with_devices({"y": "b"})
    assert (
        estimator.predict_costs(moved).to_dict()
        == forerun.predict(workload.with_graph(moved), pair()).to_dict()
    )
    assert estimator.predict_costs(moved).latency_ns == 116


MIXED = Cluster([Device("host", "cpu"), *Device("card", "gpu").copies(2)], [Link(bandwidth=1e9)])


@pytest.mark.parametrize(
    ("time_ns", "pin", "device", "expected_ns"),
    [
        ({"cpu": 9, "gpu": 2}, "", "card:0", 2),
        ({"cpu": 9}, "", "host", 9),
        ({"gpu": 2, "card": 3, "card:1": 4}, "card:1", "card:1", 4),
        ({"gpu": 2, "card": 3, "card:1": 4}, "card:0", "card:0", 3),
        ({"GPU": 2}, "gpu:1", "card:1", 2),
    ],
)
def test_times_by_name_or_kind_decide_where_a_task_can_run(time_ns, pin, device, expected_ns):
    (node,) = forerun.predict(task_workload(task("t", time_ns, device=pin)), MIXED).nodes
    assert (node.device, node.end_ns) == (device, expected_ns)


def test_a_group_follows_its_pinned_member():
    workload = task_workload(task("a", group="g"), task("b", group="g", device="card:1"), task("c"))
    assert {node.name: node.device for node in forerun.predict(workload, MIXED).nodes} == {
        "a": "card:1",
        "b": "card:1",
        "c": "card:0",
    }


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([task("a", group="g", device="host"), task("b", group="g", device="card:0")], 'group "g"'),
        ([task("a", {"cpu": 1}, device="card:0")], '"a" has no time for card:0'),
        ([task("a", {"npu": 1})], '"a" has no time'),
        ([task("a", device="crad:0")], 'did you mean "card:0"'),
        (
            [
                task("a", 2**61),
                task("b", 2**61, "a"),
                task("c", 2**61, "b"),
                task("d", 2**61, "c"),
                task("e", 2**61, "d"),
            ],
            "int64",
        ),
        ([task("a", 2**62 + 5)], "int64"),
        ([task("a", output_bytes=2**61), task("b", output_bytes=2**61)], "int64"),
    ],
)
def test_what_cannot_run_is_refused(tasks, message):
    with pytest.raises(InputError, match=message):
        forerun.predict(task_workload(*tasks), MIXED)


def test_a_transfer_needs_a_link_only_if_it_has_bytes():
    unlinked = Cluster([Device("a"), Device("b")])
    assert (
        forerun.predict(
            task_workload(task("x", 1, device="a"), task("y", 1, "x", device="b")), unlinked
        ).latency_ns
        == 2
    )
    with pytest.raises(InputError, match="bandwidth"):
        forerun.predict(
            task_workload(task("x", device="a", output_bytes=1), task("y", 1, "x", device="b")), unlinked
        )


def test_a_long_chain_listed_backwards_needs_no_recursion():
    tasks = [task(f"t{i}", 1, f"t{i - 1}") for i in range(20_000, 0, -1)] + [task("t0", 1)]
    assert len(forerun.predict(task_workload(*tasks), ONE).critical_path) == 20_001


@pytest.mark.parametrize("slip", ["gpuu", "gup"])
def test_a_misspelt_kind_is_pointed_out(caplog, slip):
    assert forerun.predict(task_workload(task("t", {"cpu": 9, slip: 2})), MIXED).cost_model == "given"
    assert 'did you mean "gpu"' in caplog.text


@pytest.mark.parametrize(("policy", "peak_bytes"), [("in-order", 100), ("lifo", 200)])
def test_a_buffer_is_not_reused_while_another_order_still_needs_it(policy, peak_bytes):
    tasks = (
        task("a", output_bytes=100),
        task("reader", 10, "a"),
        task("b", 10, {"task": "a", "bytes": 0}, output_bytes=100),
    )
    workload = Workload(task_workload(*tasks).graph, reuses={"b": "a"})
    assert forerun.predict(workload, ONE, policy=policy).devices["d"].peak_bytes == peak_bytes


def test_a_priority_follows_its_node_into_a_fusion():
    class Fusing(Roofline):
        def as_run(self, workload, cluster):
            return Workload(task_workload(task("ab"), task("c")).graph, origins={"ab": ("a", "b")})

    workload = task_workload(task("a"), task("b", 1, "a"), task("c"))
    estimator = AnalyticalCostEstimator(Cluster([ONE]), costs=Fusing(), priorities={"a": 5, "b": 5})
    estimator.initialize(workload)
    assert estimator.predict_costs(workload.graph).devices["d"].order == ("c", "ab")
