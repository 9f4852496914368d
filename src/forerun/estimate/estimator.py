"""The interface of all estimators."""

from abc import ABC, abstractmethod

from forerun.estimate.prediction import Prediction
from forerun.graph.graph import Graph
from forerun.graph.workload import Workload


class CostEstimator(ABC):
    """Give it a workload once, then ask about that workload's graph or any rewriting of it."""

    _workload: Workload | None = None

    def initialize(self, workload: Workload) -> None:
        """Keep the feeds and fetches for later predictions."""
        self._workload = workload

    @property
    def workload(self) -> Workload:
        if self._workload is None:
            raise RuntimeError("call initialize(workload) before predict_costs(graph)")
        return self._workload

    @abstractmethod
    def predict_costs(self, graph: Graph) -> Prediction: ...
