"""Predicting by simulation, without running anything."""

from collections.abc import Mapping

import numpy as np

from forerun.costs.model import CostModel
from forerun.estimate.cost_models import cost_model
from forerun.estimate.estimator import CostEstimator
from forerun.estimate.prediction import Prediction
from forerun.estimate.priced import Priced
from forerun.graph.graph import Graph
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster
from forerun.schedule.simulate import policy_named, simulate


class AnalyticalCostEstimator(CostEstimator):
    """A graph that differs from the last one in placement alone is only simulated again, not priced again.

    `priorities` serve the policy "priority": lowest first, 0 for a node left out. The default is slack.
    """

    def __init__(
        self,
        cluster: Cluster,
        *,
        costs: str | CostModel = "auto",
        policy: str | None = None,
        priorities: Mapping[str, int] | None = None,
    ) -> None:
        self._cluster = cluster
        self._costs = costs
        self._priorities = priorities
        self._policy = policy_named(policy) if policy else "priority" if priorities else None
        self._priced: Priced | None = None

    def initialize(self, workload: Workload) -> None:
        super().initialize(workload)
        self._model = cost_model(self._costs, workload, self._cluster)
        self._priced = None

    def predict_costs(self, graph: Graph) -> Prediction:
        if self._priced is None or not self._priced.serves(graph):
            self._priced = Priced.of(self.workload.with_graph(graph), self._cluster, self._model)
        priced, policy = self._priced, self._policy or self._priced.policy
        priorities = None
        if self._priorities is not None:
            for name in self._priorities:
                graph.position(name)  # refuses a name that is not there
            priorities = np.array([self._priorities.get(name, 0) for name in priced.program.names], np.int64)
        placement = priced.place(graph)
        timeline = simulate(priced.program, placement[priced.program.nodes], policy, priorities=priorities)
        return priced.prediction(timeline, placement, policy)
