from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun import Cluster, Link
from forerun.costs.model import CostModel, Costs
from forerun.hardware.targets import load_cluster
from tests.html_report.results import device, scoped_model, two_devices
from tests.samples import RESNET, node, onnx_model, task, task_text, task_workload


def latencies(prediction):
    return {row.description: row.latency_ns for row in prediction.what_would_help}


def test_gains_by_hand():
    """The product: 32,768 FLOPs, 8,192 bytes. The Relu: 1,024 FLOPs, 8,192 bytes. Each launch: 100 ns."""
    nodes = [node("MatMul", "x w", "y"), node("Relu", "y", "z")]
    model = onnx_model(nodes, {"x": [32, 16]}, ["z"], {"w": [16, 32]})
    prediction = forerun.predict(model, on=Cluster([device()]))
    assert prediction.latency_ns == 37_064
    assert list(latencies(prediction).items()) == [
        ("MatMul made free", 4_196),
        ("twice the compute", 20_680),
        ("Relu made free", 32_868),
        ("twice the memory bandwidth", 35_016),
        ("no launch overhead", 36_864),
    ]
    assert prediction.what_would_help[0].saving == pytest.approx(32_868 / 37_064)
    assert {row.caveat for row in prediction.what_would_help} == {""}


@pytest.mark.parametrize("policy", ["in-order", "fifo", "lifo", "first-ready", "composite", "priority"])
@settings(max_examples=8)
@given(flops=st.floats(1e8, 1e11), bandwidth=st.floats(1e8, 1e11), link=st.floats(1e7, 1e10))
def test_each_gain_is_what_predict_says_of_the_changed_cluster(policy, flops, bandwidth, link):
    workload = scoped_model()

    def predict(flops=flops, bandwidth=bandwidth, link=link, launch_ns=100):
        cluster = two_devices(link, flops={"float32": flops}, launch_ns=launch_ns)
        cluster = Cluster([replace(each, bandwidth=bandwidth) for each in cluster.devices], cluster.links)
        return forerun.predict(workload, on=cluster, policy=policy)

    rows = {row.change: row for row in predict().what_would_help}
    for change, changed in [
        ("compute", predict(flops=2 * flops)),
        ("bandwidth", predict(bandwidth=2 * bandwidth)),
        ("link", predict(link=2 * link)),
        ("launch", predict(launch_ns=0)),
    ]:
        assert (rows[change].latency_ns, rows[change].interval_ns) == (
            changed.latency_ns,
            changed.interval_ns,
        )


@pytest.mark.parametrize("costs", ["auto", "roofline", "grappler"])
def test_gains_on_a_catalogue_gpu_follow_its_own_cost_model(costs):
    (gpu,) = load_cluster("a100-sxm-80gb").devices
    faster = replace(gpu, bandwidth=2 * gpu.bandwidth)
    now, then = (forerun.predict(RESNET, on=Cluster([each]), costs=costs) for each in (gpu, faster))
    assert latencies(now)["twice the memory bandwidth"] == then.latency_ns < now.latency_ns


def test_a_faster_gpu_is_no_help_while_it_waits_for_python():
    torch = pytest.importorskip("torch")
    layers = [torch.nn.Linear(1024, 1024), *(torch.nn.ReLU() for _ in range(40))]
    model = forerun.load(torch.nn.Sequential(*layers), example_inputs=(torch.zeros(1024, 1024),))
    prediction = forerun.predict(model, on="a100-sxm-80gb")
    savings = {row.change: row.saving for row in prediction.what_would_help}
    assert max(savings["compute"], savings["bandwidth"], savings["launch"]) < 0.005
    assert savings["host"] > 0.3
    caveats = {row.change: row.caveat for row in prediction.what_would_help}
    assert "waits for the host" in caveats["compute"] and not caveats["host"]


class Curves(CostModel):
    """Like a calibration, it knows nothing of the device's rates. Products were timed, if `measured`."""

    def __init__(self, measured_ns=None):
        self.measured_ns = measured_ns

    def price(self, op, device):
        if op.implicit:
            return Costs(0, basis="calibrated")
        if self.measured_ns and op.type == "MatMul":
            return Costs(self.measured_ns, self.measured_ns, basis="measured")
        return Costs(1000, 600, 300, basis="calibrated")


def test_calibrated_times_are_scaled_by_part_and_called_rough():
    prediction = forerun.predict(scoped_model(split=False), on=Cluster([device()]), costs=Curves())
    rows = {row.change: row for row in prediction.what_would_help}
    assert [rows[change].latency_ns for change in ("compute", "bandwidth", "launch")] == [4200, 5100, 5400]
    assert rows["compute"].caveat.startswith("rough")


def test_a_few_measured_times_stay_as_they_are():
    prediction = forerun.predict(scoped_model(split=False), on=Cluster([device()]), costs=Curves(500))
    (row,) = (row for row in prediction.what_would_help if row.change == "compute")
    assert row.latency_ns == 2 * 500 + 4 * 700
    assert "20% of the time does not follow the device's rates" in row.caveat


def test_nothing_is_promised_of_a_faster_device_if_most_times_are_measured():
    prediction = forerun.predict(scoped_model(split=False), on=Cluster([device()]), costs=Curves(5000))
    assert {row.change for row in prediction.what_would_help} == {"op", "parallel"}
    assert latencies(prediction)["MatMul made free"] == 4000


def test_given_times_leave_only_links_and_branches():
    workload = task_workload(
        task("a", 100, output_bytes=1000, device="left"),
        task("b", 100, "a", device="right"),
        task("c", 50, "a", device="right"),
    )
    assert latencies(forerun.predict(workload, on=two_devices())) == {
        "transfers made free": 250,
        "twice the link bandwidth": 1250,
        "all branches at once": 1700,
    }


def test_the_callers_own_priorities_are_kept():
    """By slack "long" would go first and hide "short"; these priorities make it wait."""
    workload = task_workload(
        task("short", 100, device="left"),
        task("long", 100, output_bytes=1000, device="left"),
        task("end", 100, "long", device="right"),
    )
    cluster = Cluster(two_devices().devices, [Link(bandwidth=1e9)])
    estimator = forerun.AnalyticalCostEstimator(cluster, priorities={"short": 0, "long": 1})
    estimator.initialize(workload)
    prediction = estimator.predict_costs(workload.graph)
    assert (prediction.latency_ns, latencies(prediction)["twice the link bandwidth"]) == (1300, 800)


def test_a_graph_that_takes_no_time_has_nothing_to_gain():
    assert forerun.predict(task_workload(task("a", 0))).what_would_help == []


def test_the_summary_and_the_json_have_them(cli, write):
    rows = cli("predict", RESNET, "--on", "t4", "--json").json["what_would_help"]
    assert set(rows[0]) == {"change", "description", "latency_ns", "interval_ns", "saving", "caveat"}
    text = cli("predict", RESNET, "--on", "t4").out
    assert rows[0]["description"] == "Conv made free"
    assert f"if Conv ops took no time, the latency would fall by {rows[0]['saving']:.0%}\n" in text
    assert text.count("took no time") == 1
    assert "speed-ups" not in cli("predict", write("one.json", task_text(task("a")))).out
