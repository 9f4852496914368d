"""A prediction in the Trace Event format, which Perfetto and chrome://tracing open."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from heapq import heappop, heappush
from typing import Any, NamedTuple

from forerun.graph.tensor import TensorSpec
from forerun.report.events import FIRST_LANE, Event, naming
from forerun.report.schedule_trace import schedule_events
from forerun.results.prediction import Prediction, outcome_of
from forerun.results.records import NodeResult
from forerun.results.stepped import SteppedPrediction


class Lanes(NamedTuple):
    of_node: list[int]
    """A lane of its device or link, such that none overlap; -1 for a node that takes no time."""
    titles: dict[tuple[str, int], str]
    """By place and lane."""


def trace(prediction: Prediction) -> dict[str, Any]:
    """A process per device, link and host, a thread per lane, a flow per dependency, and memory counters."""
    if isinstance(prediction, SteppedPrediction):
        return {"traceEvents": list(schedule_events(prediction)), "displayTimeUnit": "ms"}
    nodes, (lanes, titles) = prediction.nodes, assign_lanes(prediction)
    pids = {name: pid for pid, name in enumerate([*prediction.devices, *prediction.links], start=1)}
    tracks = [(node.device, lane) for node, lane in zip(nodes, lanes, strict=True)]
    tids = {track: tid for tid, track in enumerate(dict.fromkeys(tracks), start=FIRST_LANE)}
    starts = {
        node.name: {"pid": pids[node.device], "tid": tids[track], "ts": node.start_ns / 1000}
        for node, track in zip(nodes, tracks, strict=True)
    }
    events = [naming("process", name, pid=pid) for name, pid in pids.items()]
    for (place, lane), tid in tids.items():
        title = titles.get((place, lane), "takes no time")
        events.append(naming("thread", title, pid=pids[place], tid=tid))
    events += (_slice(node) | starts[node.name] for node in nodes)
    for number, (source, target) in enumerate(_dependencies(nodes), start=1):
        flow = {"name": "input", "cat": "dependency", "id": number}
        events += [flow | {"ph": "s"} | starts[source], flow | {"ph": "f", "bp": "e"} | starts[target]]
    for name in prediction.devices:
        for time_ns, live in prediction.memory_over_time(name):
            sizes = {"weights": prediction.devices[name].persistent_bytes, "activations": live}
            events.append(
                {"ph": "C", "name": "memory", "pid": pids[name], "ts": time_ns / 1000, "args": sizes}
            )
    events += _host(prediction, lanes, len(pids) + 1, FIRST_LANE + len(tids))
    return {"traceEvents": events, "displayTimeUnit": "ns"}


def _host(prediction: Prediction, lanes: list[int], pid: int, tid: int) -> Iterator[Event]:
    """A slice for queueing each node, with how long the node's lane stood idle for it."""
    if not (queued_ns := _queued_ns(prediction)):
        return
    yield from (naming("process", "host", pid=pid), naming("thread", "queues the ops", pid=pid, tid=tid))
    waits = {prediction.nodes[index].name: ns for index, ns in host_waits(prediction, lanes).items()}
    start_ns = 0
    for name, end_ns in sorted(queued_ns.items(), key=lambda item: item[1]):
        if end_ns > start_ns:
            span = {"pid": pid, "tid": tid, "ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
            details = {"basis": "assumed", "device_waits_ns": waits.get(name, 0)}
            yield {"ph": "X", "name": f"queue {name}", "cat": "host", "args": details} | span
            start_ns = end_ns


def _queued_ns(prediction: Prediction) -> dict[str, int]:
    timeline = outcome_of(prediction).timeline
    names = timeline.program.names
    return dict(zip(names, timeline.run.queued_ns.tolist(), strict=True)) if timeline.host_ns else {}


def host_waits(prediction: Prediction, lanes: list[int]) -> dict[int, int]:
    """By position in `prediction.nodes`: how long a node had its lane and inputs, but was not queued."""
    if not (queued_ns := _queued_ns(prediction)):
        return {}
    nodes = prediction.nodes
    end_ns = {node.name: node.end_ns for node in nodes}
    waits, free_ns = {}, dict[tuple[str, int], int]()
    for index, node in _timed_by_start(nodes):
        track = node.device, lanes[index]
        able_ns = max([free_ns.get(track, 0), *(end_ns[name] for name in node.inputs)])
        if queued_ns.get(node.name, 0) > able_ns:
            waits[index] = queued_ns[node.name] - able_ns
        free_ns[track] = node.end_ns
    return waits


def _timed_by_start(nodes: list[NodeResult]) -> list[tuple[int, NodeResult]]:
    timed = ((index, node) for index, node in enumerate(nodes) if node.end_ns > node.start_ns)
    return sorted(timed, key=lambda item: item[1].start_ns)


def assign_lanes(prediction: Prediction) -> Lanes:
    """Each stream has lanes of its own."""
    program, by_queue = outcome_of(prediction).timeline.program, defaultdict(list)
    stream_of = dict(zip(program.names, program.wiring.stream.tolist(), strict=True))
    for index, node in _timed_by_start(prediction.nodes):
        by_queue[node.device, stream_of.get(node.name, 0)].append((index, node))
    lanes, taken = Lanes([-1] * len(prediction.nodes), {}), Counter[str]()
    for (place, stream), members in sorted(by_queue.items()):
        title = (program.streams[stream] or "compute") if place in prediction.devices else "transfers"
        running, free = list[tuple[int, int]](), list[int]()
        for index, node in members:
            while running and running[0][0] <= node.start_ns:
                heappush(free, heappop(running)[1])
            if not free:
                free.append(taken[place])
                lanes.titles[place, taken[place]] = f"{title} {len(running) + 1}" if running else title
                taken[place] += 1
            lanes.of_node[index] = heappop(free)
            heappush(running, (node.end_ns, lanes.of_node[index]))
    return lanes


def _slice(node: NodeResult) -> Event:
    details = {key: getattr(node, key) for key in ("op", "layer", "flops", "bytes", "basis", "slack_ns")}
    details["outputs"] = ", ".join(str(TensorSpec(output.shape, output.dtype)) for output in node.outputs)
    duration_us = (node.end_ns - node.start_ns) / 1000
    return {"ph": "X", "name": node.name, "cat": node.op, "dur": duration_us, "args": details}


def _dependencies(nodes: list[NodeResult]) -> Iterator[tuple[str, str]]:
    """Pairs of nodes that take time. A flow cannot attach to an empty slice, so it passes over those."""
    timed: dict[str, list[str]] = {}
    for node in nodes:
        sources = list(dict.fromkeys(source for name in node.inputs for source in timed[name]))
        if node.end_ns > node.start_ns:
            yield from ((source, node.name) for source in sources)
            sources = [node.name]
        timed[node.name] = sources
