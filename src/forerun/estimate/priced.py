"""A workload that has been cut, counted, priced and lowered: all that placement and order do not change."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from forerun.compiled import Flags, Indices
from forerun.costs.model import CostModel
from forerun.costs.prices import BASES, Prices, price_graph
from forerun.estimate.outcome import Outcome
from forerun.estimate.prediction import Prediction
from forerun.estimate.results import Totals
from forerun.estimate.totals import count
from forerun.graph.graph import Graph
from forerun.graph.workload import Cut, Workload
from forerun.hardware.cluster import Cluster
from forerun.hardware.placer import Placer
from forerun.schedule.program import Program, lower
from forerun.schedule.timeline import Timeline


@dataclass(frozen=True, eq=False)
class Priced:
    workload: Workload
    cut: Cut
    totals: Totals
    model: CostModel
    prices: Prices
    program: Program
    placer: Placer

    @classmethod
    def of(cls, workload: Workload, cluster: Cluster, model: CostModel) -> "Priced":
        cut = workload.cut()
        prices = price_graph(cut.graph, cluster, model)
        program = lower(cut.graph, cut.fetches, cluster, prices.durations())
        return cls(workload, cut, count(cut.graph), model, prices, program, Placer(cluster))

    def serves(self, graph: Graph) -> bool:
        """Whether a graph differs from the workload's in placement alone."""
        return graph.structure is self.workload.graph.structure and self.cut.positions is not None

    @cached_property
    def can_run(self) -> Flags:
        """By [node of the cut graph, device]."""
        able: Flags = (self.prices.execution_ns >= 0)[self.cut.graph.op_index]
        return able

    def place(self, graph: Graph) -> Indices:
        """A device for each node of the cut graph, as `graph` asks: the workload's, or one that it serves."""
        requests = self.cut.graph
        if self.cut.positions is not None:
            requests = requests.placed(graph.device_index[self.cut.positions], graph.device_names)
        if not self.prices.refusals:
            return self.placer.place(requests, self.can_run)
        # A device that lacks a rate is an error to report, not a reason to move the node elsewhere.
        priceable = self.prices.execution_ns >= 0
        priceable[tuple(np.array(list(self.prices.refusals)).T)] = True
        placement = self.placer.place(requests, priceable[requests.op_index])
        nodes = self.program.nodes
        for node in nodes[~self.can_run[nodes, placement[nodes]]][:1].tolist():
            raise self.prices.refusals[requests.op_index[node], placement[node]]
        return placement

    def prediction(self, timeline: Timeline, placement: Indices, policy: str) -> Prediction:
        outcome = Outcome(timeline, self.prices, placement)
        graph, devices = self.cut.graph, self.program.cluster.devices
        used = np.zeros_like(self.prices.inaccurate)
        used[graph.op_index, placement] = True
        doubts = [
            warning
            for op, device in np.argwhere(used & self.prices.inaccurate).tolist()
            for warning in self.model.warnings(graph.ops[op], devices[device])
        ]
        notes = list(self.workload.notes)
        if self.model.caveat and (self.prices.basis[used] != BASES.index("given")).any():
            notes.append(self.model.caveat)
        if len(devices) > 1 and np.count_nonzero(np.bincount(timeline.run.placement)) == 1:
            notes.append(
                f"every node is on {devices[timeline.run.placement[0]].name}; the other devices are idle"
            )
        return Prediction(
            model=self.workload.name,
            cost_model=self.model.name,
            policy=policy,
            latency_ns=timeline.makespan_ns,
            notes=notes,
            _totals=self.totals,
            _outcome=outcome,
            _warnings=[*self.workload.warnings, *self.placer.warnings, *doubts],
        )
