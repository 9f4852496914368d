"""The interface of all estimators, and the one that predicts by simulation."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from os import PathLike, fspath

import numpy as np

from forerun.checks import checked
from forerun.compiled import Int64s
from forerun.errors import InputError
from forerun.estimate.options import Options
from forerun.estimate.parallel import layout_notes, representatives, usual_mesh
from forerun.estimate.priced import Priced
from forerun.estimate.pricing import Pricing, PricingChoice, choose_pricing
from forerun.graph.graph import Graph
from forerun.graph.workload import Policy, Workload
from forerun.hardware.cluster import Cluster
from forerun.hardware.network import Fleet
from forerun.hardware.targets import Target, load_cluster
from forerun.passes.driver import for_processor
from forerun.passes.training.choices import is_laid_out
from forerun.results.outcome import Outcome
from forerun.results.prediction import Prediction
from forerun.schedule.simulate import policy_named


class CostEstimator(ABC):
    """Estimates graphs. Initialize it with a workload, then ask about that graph or any rewrite of it."""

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


class AnalyticalCostEstimator(CostEstimator):
    """Predicts graphs without running them. A graph that differs from the previous one only in placement is
    simulated again, but not priced again.

    Without `static_shapes`, the model is run once to learn the shapes that depend on data.
    `priorities` serve the policy "priority": lowest first, 0 for a node left out. The default is slack.
    """

    @checked
    def __init__(
        self,
        cluster: Target,
        *,
        costs: PricingChoice = "auto",
        policy: str | None = None,
        static_shapes: bool = True,
        probe: bool = False,
        priorities: Mapping[str, int] | None = None,
    ) -> None:
        self._cluster = self._whole = load_cluster(cluster)
        self._costs, self._probe = costs, probe
        self._static_shapes = static_shapes
        self._priorities = priorities
        self._policy = policy_named(policy) if policy else "priority" if priorities else None
        if priorities and self._policy != "priority":
            raise InputError(
                f'priorities apply only to the policy "priority", and "{policy}" does not use them'
            )
        self._priced: Priced | None = None

    @checked
    def initialize(self, workload: Workload) -> None:
        self._given = workload.graph
        self._cluster = representatives(workload, self._whole)
        workload = for_cluster(workload, self._cluster)
        if not self._static_shapes:
            from forerun.runtimes.shapes import with_real_shapes

            workload = with_real_shapes(workload)
        super().initialize(workload)
        self._pricing = choose_pricing(self._costs, workload, self._cluster, probe=self._probe)
        self._priced = None

    @checked
    def predict_costs(self, graph: Graph) -> Prediction:
        graph = self._as_initialized(graph)
        if self.workload.bindings.mode != "train":
            return self._op_by_op(graph)
        from forerun.estimate.training.predicting import predict_training

        return predict_training(
            self.workload.with_graph(graph), self._whole, self._pricing, self._with_policies
        )

    def _with_policies(self, workload: Workload) -> Prediction:
        """A training step without a layout, which may recompute otherwise than it was asked to."""
        if workload.bindings is self.workload.bindings:
            return self._op_by_op(workload.graph)
        other = copy(self)
        other._workload, other._priced = workload, None
        return other._op_by_op(workload.graph)

    def _op_by_op(self, graph: Graph) -> Prediction:
        priced, policy = self.priced(graph)
        prediction = priced.prediction(priced.run(graph, policy, self._ranked(graph, priced)), policy)
        prediction = replace(prediction, _cluster=self._whole)
        if not self.workload.is_architecture:
            return prediction
        prediction = replace(prediction, notes=[*layout_notes(self.workload, self._whole), *prediction.notes])
        from forerun.language.answer import with_language_answer

        # Probing would time ops anew at each size that is tried.
        at_other_size = partial(_run, self._cluster, self._pricing.without_probes(), policy)
        workload = self.workload.with_graph(graph)
        return with_language_answer(prediction, workload, at_other_size, is_split=priced.splits_layers(graph))

    def priced(self, graph: Graph) -> tuple[Priced, Policy]:
        if self._priced is None or not self._priced.serves(graph):
            self._priced = Priced.of(self.workload.with_graph(graph), self._cluster, self._pricing)
        return self._priced, self._policy or self._priced.policy

    def has_priced(self, graph: Graph) -> bool:
        return self._priced is not None and self._priced.written is graph

    def _as_initialized(self, graph: Graph) -> Graph:
        """The model may have been bound again, while callers go on passing the graph that they loaded."""
        own = self.workload.graph
        if own is self._given or graph.structure is not self._given.structure:
            return graph
        if graph is self._given:
            return own
        return own.with_devices({node.name: node.device for node in graph if node.name in own})

    def _ranked(self, graph: Graph, priced: Priced) -> Int64s | None:
        """A fused node is as urgent as the most urgent of the user's nodes in it."""
        if (priorities := self._priorities) is None:
            return None
        for name in priorities:
            graph.position(name)  # refuses a name that is not there
        parts = (priced.workload.origins.get(name) or (name,) for name in priced.program.names)
        return np.array([min(priorities.get(name, 0) for name in names) for names in parts], np.int64)


def estimate(workload: Workload, cluster: Cluster, options: Options) -> Prediction:
    """What `predict`, sweeps and plans all call, for every kind of model."""
    costs, policy = options.pricing(workload, representatives(workload, cluster)), options.policy
    estimator = AnalyticalCostEstimator(
        cluster, costs=costs, policy=policy, static_shapes=options.static_shapes
    )
    estimator.initialize(workload)
    named = fspath(options.costs) if isinstance(options.costs, str | PathLike) else "auto"
    pricing = {
        "costs": named,
        "policy": policy,
        "probe": options.probe,
        "runtime_graph": options.runtime_graph,
    }
    stated = {key: value for key, value in pricing.items() if value and value != "auto"}
    return replace(estimator.predict_costs(workload.graph), _bindings=workload.bindings, _pricing=stated)


def with_usual_layout(prediction: Prediction, workload: Workload, cluster: Cluster) -> Prediction:
    """Where layers were split for want of a layout, a note names the usual one."""
    bindings, is_gpu = workload.bindings, cluster.devices[0].kind == "gpu"
    is_split = workload.is_architecture and len(cluster.devices) > 1 and not workload.graph.is_placed
    if not (workload.model and is_split and is_gpu) or bindings.mesh or is_laid_out(bindings):
        return prediction
    if bindings.mode == "train":
        note = "the usual layout gives each device a part of the batch; add --engine fsdp to predict it"
        return replace(prediction, notes=[*prediction.notes, note])
    with suppress(InputError):
        mesh = usual_mesh(workload, Fleet.of(cluster))
        note = f"tensor parallelism is more usual on these devices; add {mesh.flags} to predict it"
        return replace(prediction, notes=[*prediction.notes, note]) if mesh.tp > 1 else prediction
    return prediction


def for_cluster(workload: Workload, cluster: Cluster) -> Workload:
    return for_processor(workload, on_cpu=is_all_cpus(cluster))


def is_all_cpus(cluster: Cluster) -> bool:
    return all(device.kind == "cpu" for device in cluster.devices)


def _run(cluster: Cluster, pricing: Pricing, policy: Policy, workload: Workload, for_speed: bool) -> Outcome:
    return Priced.of(workload, cluster, pricing).run(workload.graph, policy, for_speed=for_speed)
