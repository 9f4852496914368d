"""Slack analysis, and the list schedulers that rest on it.

`times` gives each node's time for one run, as nanoseconds or `Costs`, or is a `Prediction`. Data between
devices takes `delay_ns` if that is given, else what the cluster's link takes, else no time. A Merge waits
for all the inputs that it has: a branch that is not taken is not in the graph.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from forerun.compiled import Indices, Int64s
from forerun.costs.model import Costs
from forerun.errors import InputError, some_of
from forerun.graph.graph import Graph
from forerun.graph.workload import Workload
from forerun.grappler.given import as_costs, as_priorities, as_workload, whole_number
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.placer import Placer
from forerun.hardware.targets import load_cluster
from forerun.passes.branches import take_branches
from forerun.results.outcome import Outcome
from forerun.results.prediction import Prediction, outcome_of
from forerun.schedule.machine import MOST_NS
from forerun.schedule.program import Program, lower
from forerun.schedule.simulate import simulate
from forerun.schedule.slack import find_slack

Times = Mapping[str, int | Costs] | Prediction


class ScheduledNode(NamedTuple):
    device: str
    ready_ns: int
    start_ns: int
    end_ns: int


class Timeline(Mapping[str, ScheduledNode]):
    """Where and when each node runs, by name, in the order in which they start."""

    def __init__(self, nodes: Mapping[str, ScheduledNode]) -> None:
        self._nodes = nodes
        self.makespan_ns = max((node.end_ns for node in nodes.values()), default=0)

    def __getitem__(self, name: str) -> ScheduledNode:
        return self._nodes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        return f"<Timeline of {len(self):,} nodes in {self.makespan_ns:,} ns>"


class SlackAnalysis:
    """How early and how late each node can start, if devices run any number of nodes at once.

    Without a cluster, nodes share a device if they ask for the same one.

    Given a `Graph`, every node runs, and given a `Workload`, what its fetches need. `times` maps names to
    nanoseconds or `Costs`, or is a whole `Prediction`. Data between devices takes `delay_ns`, or else the
    time of the cluster's link, and control edges take none.

    Grappler has `delay_ns=10_000` and `slots=2`, counts whole microseconds, and gives a node at least one.
    With times so rounded, its `asap` and its makespan are ours plus 1, its `alap` is ours less our makespan,
    and slack is equal.
    """

    def __init__(
        self,
        graph: Graph | Workload,
        times: Times,
        cluster: Cluster | None = None,
        *,
        delay_ns: int | None = None,
    ) -> None:
        program, placement = _lowered(graph, times, cluster, delay_ns)
        self._names = program.names
        self._slack = find_slack(program.wiring, program.machine, placement, program.durations(placement))

    @property
    def makespan_ns(self) -> int:
        return self._slack.makespan_ns

    def asap(self) -> dict[str, int]:
        """The earliest start of each node."""
        return self._by_name(self._slack.earliest_ns)

    def alap(self) -> dict[str, int]:
        """The latest start of each node that does not lengthen the makespan."""
        return self._by_name(self._slack.latest_ns)

    def slack(self) -> dict[str, int]:
        return self._by_name(self._slack.slack_ns)

    def critical_path(self) -> list[str]:
        return [self._names[node] for node in self._slack.critical_path()]

    def _by_name(self, times_ns: Int64s) -> dict[str, int]:
        return dict(zip(self._names, times_ns.tolist(), strict=True))


class GreedyScheduler:
    """Gives each free slot the ready node with the lowest priority. Ties go to the one that was ready first.

    A node left out of `priorities` has 0. `slots` sets every device's, in place of `Device.slots`.
    """

    def __init__(
        self,
        graph: Graph | Workload,
        times: Times,
        cluster: Cluster,
        priorities: Mapping[str, int],
        *,
        slots: int | None = None,
        delay_ns: int | None = None,
    ) -> None:
        self._program, self._placement = _lowered(graph, times, cluster, delay_ns, slots)
        names, priorities = self._program.names, as_priorities(priorities)
        for name in priorities.keys() - set(names):
            as_workload(graph).graph.position(name)  # refuses a name that is not there
        self._priorities = np.array([priorities.get(name, 0) for name in names], np.int64)

    def compute_schedule(self) -> Timeline:
        return _schedule(self._program, self._placement, self._priorities)


class PriorityScheduler:
    """The greedy scheduler with slack as the priority, so that the critical path goes first."""

    def __init__(
        self,
        graph: Graph | Workload,
        times: Times,
        cluster: Cluster,
        *,
        slots: int | None = None,
        delay_ns: int | None = None,
    ) -> None:
        self._program, self._placement = _lowered(graph, times, cluster, delay_ns, slots)

    def compute_schedule(self) -> Timeline:
        return _schedule(self._program, self._placement, None)

    def assign_priorities(self) -> dict[str, int]:
        """Each node's start in the schedule, as priorities for another scheduler or an estimator."""
        return {name: node.start_ns for name, node in self.compute_schedule().items()}


def _schedule(program: Program, placement: Indices, priorities: Int64s | None) -> Timeline:
    simulated = simulate(program, placement, "priority", priorities=priorities)
    run, names, devices = simulated.run, program.names, program.cluster.names
    nodes = simulated.order[simulated.order < len(names)]
    rows = np.stack((nodes, placement[nodes], run.ready_ns[nodes], run.start_ns[nodes], run.end_ns[nodes]), 1)
    return Timeline(
        {names[node]: ScheduledNode(devices[device], *times) for node, device, *times in rows.tolist()}
    )


def _lowered(
    source: Graph | Workload,
    times: Times,
    cluster: Cluster | None,
    delay_ns: int | None,
    slots: int | None = None,
) -> tuple[Program, Indices]:
    """Every node runs, weights and inputs too. Of a workload, only what its fetches need."""
    workload = as_workload(source)
    whole, graph = workload.graph, take_branches(workload).cut().graph
    cluster = None if cluster is None else load_cluster(cluster)
    if isinstance(times, Prediction):
        outcome = outcome_of(times)
        duration_ns = _predicted_ns(graph, outcome)
        predicted = outcome.timeline.program
        cluster = cluster or predicted.cluster
        if cluster.names == predicted.cluster.names:
            graph = _placed_as_predicted(graph, outcome)
        if delay_ns is None and predicted.conventions:
            delay_ns = 2 * predicted.conventions.transfer_ns
        placement = _place(graph, outcome.model.placer(cluster))
    elif cluster:
        duration_ns, placement = _given_ns(graph, whole, times), _place(graph, Placer(cluster))
    else:  # each name that nodes ask for is a device
        duration_ns = _given_ns(graph, whole, times)
        asked = np.unique(graph.device_index)
        placement = np.searchsorted(asked, graph.device_index).astype(np.int32)
        cluster = Cluster(Device("device").copies(len(asked)))
    if slots is not None:
        slots = whole_number(slots, "slots", 1)
        cluster = Cluster([replace(device, slots=slots) for device in cluster.devices], cluster.links)
    by_device = np.broadcast_to(duration_ns[:, None], (len(graph), len(cluster.devices)))
    return _with_delay(lower(graph, [], cluster, by_device), delay_ns), placement


def _place(graph: Graph, placer: Placer) -> Indices:
    return placer.place(graph, np.ones((len(graph), len(placer.cluster.devices)), np.bool_))


def _with_delay(program: Program, delay_ns: int | None) -> Program:
    """A stated delay stands for all links, and occupies nothing. Devices without a link have none."""
    machine, wiring = program.machine, program.wiring
    if delay_ns is None:
        machine = machine._replace(bandwidth=np.where(machine.bandwidth > 0, machine.bandwidth, np.inf))
    else:
        machine = machine._replace(
            latency_ns=np.full_like(machine.latency_ns, whole_number(delay_ns, "delay_ns")),
            bandwidth=np.full_like(machine.bandwidth, np.inf),
            contention=np.zeros_like(machine.contention),
            blocking=np.zeros_like(machine.blocking),
        )
    if not machine.latency_ns.any() and np.isinf(machine.bandwidth).all():
        # Even a transfer of no time would let a worse node start first.
        wiring = wiring._replace(tensor_travels=np.zeros_like(wiring.tensor_travels))
    return replace(program, machine=machine, wiring=wiring)


def _given_ns(graph: Graph, whole: Graph, times: Mapping[str, int | Costs]) -> Int64s:
    if not isinstance(times, Mapping):
        raise InputError(f"times must map node names to ns, or be a Prediction, not a {type(times).__name__}")
    for name in times.keys() - set(graph.names):
        whole.position(name)  # refuses a name that is not there
    missing = [
        name for i, name in enumerate(graph.names) if name not in times and not graph.op_at(i).implicit
    ]
    if missing:
        raise InputError(f"times has no entry for {some_of(missing)}")
    duration_ns = [
        int(as_costs(times.get(name, 0), name).execution_ns) * repeats
        for name, repeats in zip(graph.names, graph.repeats.tolist(), strict=True)
    ]
    if sum(duration_ns) >= MOST_NS:
        raise InputError("the total time is beyond the range of int64 nanoseconds (the limit is 146 years)")
    return np.array(duration_ns, np.int64)


def _predicted_ns(graph: Graph, outcome: Outcome) -> Int64s:
    """What did not run takes no time. A fused node's time goes to the last node that it stands for."""
    duration_ns = np.zeros(len(graph), np.int64)
    for name, time_ns in zip(outcome.graph.names, outcome.duration_ns.tolist(), strict=True):
        own = [graph.position(origin) for origin in outcome.origins.get(name) or [name] if origin in graph]
        if own:
            duration_ns[max(own)] += time_ns
        elif time_ns:
            raise InputError(f'the prediction is of another graph: it has a node "{name}", and this has none')
    return duration_ns


def _placed_as_predicted(graph: Graph, outcome: Outcome) -> Graph:
    """Nodes that leave the choice of device open go where they went in the prediction."""
    devices = outcome.timeline.program.cluster.names
    unplaced = {
        name for name, i in zip(graph.names, graph.device_index, strict=True) if not graph.device_names[i]
    }
    chosen = zip(outcome.graph.names, outcome.placement.tolist(), strict=True)
    return graph.with_devices({name: devices[device] for name, device in chosen if name in unplaced})
