"""Hand-worked runs with a host that queues the nodes, and with several streams on a device."""

import pytest

import forerun
from forerun import Cluster, CostModel, Costs, Device, GraphBuilder, InputError, Link, TensorSpec, Workload
from forerun.report.html.columns import run_data
from forerun.report.trace import trace
from forerun.results.prediction import outcome_of
from forerun.schedule.simulate import POLICIES
from forerun.search import Budget, Problem, solve
from tests.samples import task, task_workload

ONE = Cluster([Device("d")])
TWO = Cluster(Device("d").copies(2), [Link(bandwidth=1e9)])


class Queued(CostModel):
    """Kernels of 1 us, each of which the host takes 4 us to queue."""

    def price(self, op, device):
        return Costs(1000, 1000, basis="fitted")

    def host_ns(self, op, device):
        return 4000

    def relative_range(self, times):
        return 0.5, 2.0


def two_chains(devices=("", ""), length=5):
    builder = GraphBuilder()
    ends = [builder.input(f"x{chain}", [1], device=device) for chain, device in enumerate(devices)]
    for step in range(length):
        for chain, device in enumerate(devices):
            name, outputs = f"n{chain}.{step}", [TensorSpec((1,))]
            ends[chain] = builder.add(name, "Relu", [ends[chain]], outputs=outputs, device=device)
    return Workload(builder.build())


@pytest.fixture(scope="module")
def waiting():
    return forerun.predict(two_chains(), ONE, costs=Queued())


def test_kernels_keep_their_time_and_the_waiting_is_gaps(waiting):
    spans = [(node.start_ns, node.end_ns, node.basis) for node in waiting.nodes]
    assert spans == [(4000 * count, 4000 * count + 1000, "fitted") for count in range(1, 11)]
    assert (waiting.latency_ns, waiting.interval_ns, waiting.devices["d"].busy_ns) == (41_000, 40_000, 10_000)
    assert waiting.share_by_basis == pytest.approx({"fitted": 10 / 41, "assumed": 31 / 41})
    assert waiting.share_by_bound == pytest.approx({"compute": 10 / 41, "host": 31 / 41})
    assert waiting.costs.basis == "assumed"
    assert "76% assumed host time, 24% fitted" in str(waiting)


def test_the_range_the_note_and_the_what_ifs_follow_the_host(waiting):
    assert waiting.latency_range_ns == pytest.approx((40_000 / 1.7 + 500, 40_000 * 1.7 + 2000), abs=5)
    assert "assumed to need 40 us to launch kernels that run for 10 us" in " ".join(waiting.notes)
    rows = {row.change: row for row in waiting.what_would_help}
    assert (rows["host"].latency_ns, rows["host"].interval_ns) == (10_000, 10_000)
    assert rows["compute"].latency_ns == 40_500
    assert "parallel" not in rows


def test_the_trace_and_the_report_show_each_wait(waiting):
    slices = [event for event in trace(waiting)["traceEvents"] if event.get("cat") == "host"]
    assert [(event["ts"], event["dur"]) for event in slices] == [(4 * count, 4) for count in range(10)]
    waits = [4000] + [3000] * 9
    assert [event["args"] for event in slices] == [
        {"basis": "assumed", "device_waits_ns": ns} for ns in waits
    ]
    assert run_data("", waiting)["hostWait"] == dict(enumerate(waits))


@pytest.mark.parametrize("policy", POLICIES)
def test_a_second_device_does_not_bring_a_second_host(policy):
    prediction = forerun.predict(two_chains(TWO.names), TWO, costs=Queued(), policy=policy)
    assert (prediction.latency_ns, prediction.interval_ns) == (41_000, 40_000)


@pytest.mark.parametrize(("goal", "least_ns"), [("latency", 401_000), ("throughput", 400_000)])
def test_a_search_proves_that_nothing_beats_the_host(goal, least_ns):
    program = outcome_of(forerun.predict(two_chains(length=50), TWO, costs=Queued())).timeline.program
    solution = solve(Problem(program, goal), Budget(iterations=100, workers=1))
    assert solution.value == solution.lower_bound == least_ns


def test_eager_pytorch_needs_2_ms_for_100_tiny_ops_on_one_gpu_and_on_two():
    torch = pytest.importorskip("torch")

    class Chains(torch.nn.Module):
        def forward(self, x, y):
            for _ in range(50):
                x, y = x.sin(), y.cos()
            return x, y

    model = forerun.load(Chains(), example_inputs=(torch.zeros(8), torch.zeros(8)))
    apart = model.graph.with_devices({node.name: "l4:1" for node in model.graph if "cos" in node.name})
    one, two = forerun.predict(model, "l4"), forerun.predict(Workload(apart), "2xl4")
    assert all(device.busy_ns for device in two.devices.values())
    assert [one.latency_ns, two.latency_ns] == pytest.approx([2e6, 2e6], rel=0.005)


def overlapping():
    return task_workload(
        task("a", 10, output_bytes=100),
        task("send", 30, "a", stream="network", output_bytes=7),
        task("b", 20, "a", output_bytes=50),
        task("c", 5, "b", "send"),
    )


@pytest.mark.parametrize("policy", POLICIES)
def test_streams_run_side_by_side_and_share_the_memory(policy):
    prediction = forerun.predict(overlapping(), ONE, policy=policy)
    assert {node.name: node.start_ns for node in prediction.nodes} == {"a": 0, "send": 10, "b": 10, "c": 40}
    device = prediction.devices["d"]
    assert (prediction.latency_ns, prediction.interval_ns, device.busy_ns) == (45, 35, 45)
    assert (device.peak_bytes, prediction.links) == (157, {})


def test_each_stream_has_its_lane():
    events = trace(forerun.predict(overlapping(), ONE))["traceEvents"]
    titles = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    lanes = {event["name"]: titles[event["tid"]] for event in events if event["ph"] == "X"}
    assert lanes == {"a": "compute", "send": "network", "b": "compute", "c": "compute"}


def test_too_many_streams_are_refused():
    with pytest.raises(InputError, match="65 streams, and the limit is 64"):
        forerun.predict(task_workload(*(task(f"t{i}", stream=f"s{i}") for i in range(65))), ONE)
