import json
from collections import defaultdict
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

import forerun
from forerun.report.trace import trace
from tests.samples import task, task_text, task_workload
from tests.simulator.strategies import clusters, placed_tasks


def of_phase(document, phase):
    return [event for event in document["traceEvents"] if event["ph"] == phase]


def test_a_transfer_has_its_own_track_and_flows_through_it(cli, write, tmp_path):
    tasks = write(
        "t.json", task_text(task("a", 1500, output_bytes=31_000), task("b", 2000, "a", device="l4:1"))
    )
    cluster = write(
        "c.toml", '[device]\nname = "l4"\ncount = 2\n[link]\nbetween = "*"\nbandwidth = 31e9\nlatency = 5e-6'
    )
    assert cli("predict", tasks, "--on", cluster, "--trace", tmp_path / "trace.json").status == 0
    document = json.loads((tmp_path / "trace.json").read_text())
    process = {event["pid"]: event["args"]["name"] for event in of_phase(document, "M") if "tid" not in event}
    assert [(process[event["pid"]], event["ts"], event["dur"]) for event in of_phase(document, "X")] == [
        ("l4:0", 0, 1.5),
        ("l4:0 -> l4:1", 1.5, 6),
        ("l4:1", 7.5, 2),
    ]
    assert [event["ts"] for event in of_phase(document, "s") + of_phase(document, "f")] == [0, 1.5, 1.5, 7.5]
    counters = [
        (event["ts"], event["args"]["activations"]) for event in of_phase(document, "C") if event["pid"] == 2
    ]
    assert counters == [(0, 0), (1.5, 31_000), (9.5, 0)]


@given(data=st.data())
def test_slices_never_overlap_and_flows_start_with_a_slice(data):
    cluster = data.draw(clusters())
    prediction = forerun.predict(task_workload(*data.draw(placed_tasks(cluster))), cluster)
    document, tracks = trace(prediction), defaultdict(list)
    assert len(of_phase(document, "X")) == len(prediction.nodes)
    for event in of_phase(document, "X"):
        start_ns = round(event["ts"] * 1000)
        tracks[event["pid"], event["tid"]].append((start_ns, start_ns + round(event["dur"] * 1000)))
    assert all(a[1] <= b[0] for spans in tracks.values() for a, b in pairwise(sorted(spans)))
    for event in of_phase(document, "s") + of_phase(document, "f"):
        assert any(
            start == round(event["ts"] * 1000) < end for start, end in tracks[event["pid"], event["tid"]]
        )
