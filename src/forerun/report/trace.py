"""A prediction in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Any

from forerun.estimate.prediction import Prediction
from forerun.estimate.results import NodeResult
from forerun.graph.tensor import TensorSpec

Event = dict[str, Any]

# Above every process number, since a thread with its process's number is taken for the main one.
_FIRST_LANE = 100_000


def trace(prediction: Prediction) -> dict[str, Any]:
    """A process per device and link, a thread per lane, a flow per dependency, and memory counters."""
    pids = {name: pid for pid, name in enumerate([*prediction.devices, *prediction.links], start=1)}
    lanes = assign_lanes(prediction.nodes)
    tids: dict[tuple[str, int], int] = {}
    anchors: dict[str, Event] = {}
    events = [
        {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}} for name, pid in pids.items()
    ]
    for node, lane in zip(prediction.nodes, lanes, strict=True):
        if (node.device, lane) not in tids:
            tids[node.device, lane] = tid = _FIRST_LANE + len(tids)
            kind = "compute" if node.device in prediction.devices else "transfers"
            title = "takes no time" if lane < 0 else f"{kind} {lane + 1}" if lane else kind
            events.append(
                {
                    "ph": "M",
                    "name": "thread_name",
                    "pid": pids[node.device],
                    "tid": tid,
                    "args": {"name": title},
                }
            )
        anchors[node.name] = {
            "pid": pids[node.device],
            "tid": tids[node.device, lane],
            "ts": node.start_ns / 1000,
        }
        events.append(_slice(node) | anchors[node.name])
    for number, (source, target) in enumerate(_dependencies(prediction.nodes), start=1):
        flow = {"name": "input", "cat": "dependency", "id": number}
        events += [flow | {"ph": "s"} | anchors[source], flow | {"ph": "f", "bp": "e"} | anchors[target]]
    for name, device in prediction.devices.items():
        for time_ns, live in prediction.memory_over_time(name):
            sizes = {"weights": device.persistent_bytes, "activations": live}
            events.append(
                {"ph": "C", "name": "memory", "pid": pids[name], "ts": time_ns / 1000, "args": sizes}
            )
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def assign_lanes(nodes: list[NodeResult]) -> list[int]:
    """A lane on its device for each node, such that none overlap; -1 for a node that takes no time."""
    lanes = [-1] * len(nodes)
    busy: dict[str, list[tuple[int, int]]] = defaultdict(list)
    idle: dict[str, list[int]] = defaultdict(list)
    for index, node in sorted(enumerate(nodes), key=lambda item: item[1].start_ns):
        if node.end_ns > node.start_ns:
            running, free = busy[node.device], idle[node.device]
            while running and running[0][0] <= node.start_ns:
                heappush(free, heappop(running)[1])
            lanes[index] = heappop(free) if free else len(running)
            heappush(running, (node.end_ns, lanes[index]))
    return lanes


def _slice(node: NodeResult) -> Event:
    details = {key: getattr(node, key) for key in ("op", "layer", "flops", "bytes", "basis", "slack_ns")}
    details["outputs"] = ", ".join(str(TensorSpec(output.shape, output.dtype)) for output in node.outputs)
    return {
        "ph": "X",
        "name": node.name,
        "cat": node.op,
        "dur": (node.end_ns - node.start_ns) / 1000,
        "args": details,
    }


def _dependencies(nodes: list[NodeResult]) -> Iterator[tuple[str, str]]:
    """Pairs of nodes that take time. A flow cannot attach to an empty slice, so it passes over those."""
    timed: dict[str, list[str]] = {}
    for node in nodes:
        sources = list(dict.fromkeys(source for name in node.inputs for source in timed[name]))
        if node.end_ns > node.start_ns:
            yield from ((source, node.name) for source in sources)
            sources = [node.name]
        timed[node.name] = sources
