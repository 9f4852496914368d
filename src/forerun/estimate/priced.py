"""The one way from a workload to a prediction: run passes, price, lower, place, simulate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from typing import NamedTuple

import numpy as np

from forerun.compiled import Flags, Indices, Int64s
from forerun.costs.collectives import WithCollectives
from forerun.costs.gpu.parts import scale_by_part
from forerun.costs.mixed import MixedCosts
from forerun.costs.model import CostModel
from forerun.costs.prices import BASES, Prices, price_graph
from forerun.costs.roofline import Roofline
from forerun.estimate.options import PlannedWorkload
from forerun.estimate.parallel import as_trained, in_stages, one_rank
from forerun.estimate.pricing import Pricing
from forerun.estimate.sources import CostSource
from forerun.graph.engine import Engine
from forerun.graph.graph import Graph
from forerun.graph.walks import first
from forerun.graph.work import Free
from forerun.graph.workload import Cut, Policy, Workload
from forerun.hardware.cluster import Cluster
from forerun.hardware.network import Representatives
from forerun.hardware.placer import Placer
from forerun.passes.branches import take_branches
from forerun.passes.buffers import hold_idle_weights
from forerun.passes.driver import run_passes
from forerun.results.outcome import Outcome
from forerun.results.prediction import Prediction
from forerun.results.records import Totals
from forerun.results.shares import count
from forerun.schedule.program import Program, lower
from forerun.schedule.simulate import simulate
from forerun.schedule.timeline import Timeline

_NOT_FROM_RATES = [BASES.index(basis) for basis in ("measured", "calibrated", "given")]


class _AsRun(NamedTuple):
    """What one source of prices makes of a workload."""

    engine: Engine
    workload: Workload
    model: CostModel


@dataclass(frozen=True, eq=False)
class Priced:
    """A workload that is cut, counted, priced and lowered: all that placement and order do not change."""

    written: Graph
    workload: Workload
    """As it runs."""
    cut: Cut
    totals: Totals
    engines: Sequence[Engine]
    """By device."""
    policy: Policy
    """The default."""
    model: CostModel
    prices: Prices
    program: Program
    placer: Placer

    @classmethod
    def of(cls, given: Workload, cluster: Cluster, pricing: Pricing) -> "Priced":
        sources = list(dict.fromkeys(pricing.sources))
        workload = run_passes(
            given, [take_branches, *(p for source in sources for p in source.before_counting())]
        )
        cut = workload.cut()
        totals, counted = count(cut.graph), workload.graph
        if is_training := workload.bindings.mode == "train":
            workload = as_trained(workload)
        elif isinstance(cluster, Representatives):
            workload = one_rank(workload)
        runs = {source: _as_run(workload, cluster, pricing, source) for source in sources}
        by_device = [runs[source] for source in pricing.sources]
        engine, as_run, model = by_device[0] if len(sources) == 1 else _mixed(workload, cluster, by_device)
        if as_run.loaded and not model.conventions:  # Grappler knows only what the fetches need
            as_run = run_passes(as_run, [hold_idle_weights])
        if isinstance(cluster, Representatives):
            # After the engine's passes, which then serve all pipelines. A norm takes its residual along.
            as_run = run_passes(as_run, [partial(in_stages, names=cluster.names)])
            model = WithCollectives(
                model,
                cluster.fleet.tiers,
                engine.library,
                scale_by_part(engine.scales, cluster.devices[0])["collectives"],
            )
        if is_training:
            as_run, model = _in_training(as_run, cluster, engine, model)
        if as_run.graph is not counted:
            cut = as_run.cut()
        if engine.folding:
            cut = cut._replace(graph=engine.folding(as_run.with_graph(cut.graph)).graph)
        prices = price_graph(cut.graph, cluster, model)
        program = lower(
            cut.graph,
            cut.fetches,
            cluster,
            prices.durations(),
            conventions=model.conventions,
            host_ns=prices.host_durations(),
            reuses=as_run.reuses,
        )
        is_planned = given.keeps_order or isinstance(
            given, PlannedWorkload
        )  # its order holds under any costs
        policy = (None if is_planned else engine.policy) or as_run.policy
        engines, placer = [run.engine for run in by_device], model.placer(cluster)
        return cls(given.graph, as_run, cut, totals, engines, policy, model, prices, program, placer)

    def serves(self, graph: Graph) -> bool:
        """Whether this is the graph that was priced, or differs from it in placement alone."""
        return graph is self.written or (self._follows_written and graph.structure is self.written.structure)

    @property
    def _follows_written(self) -> bool:
        return self.workload.graph is self.written and self.cut.positions is not None

    @cached_property
    def can_run(self) -> Flags:
        """By [node of the cut graph, device]."""
        able: Flags = (self.prices.execution_ns >= 0)[self.cut.graph.op_index]
        return able

    def splits_layers(self, graph: Graph) -> bool:
        """Layers that ask for no device are spread over all of them, as a pipeline."""
        is_open = not graph.is_placed and not isinstance(self.program.cluster, Representatives)
        return self.workload.is_architecture and len(self.engines) > 1 and is_open

    def run(
        self, graph: Graph, policy: Policy, priorities: Int64s | None = None, *, for_speed: bool = True
    ) -> Outcome:
        """Place and simulate a graph that it serves.

        Layers are split for speed if that is asked for and fits, and otherwise to fill the devices evenly.
        """

        def under(placement: Indices) -> Outcome:
            timeline = simulate(self.program, placement[self.program.nodes], policy, priorities=priorities)
            return self.outcome(timeline, placement)

        if not self.splits_layers(graph):
            return under(self._as_requested(graph))
        from forerun.estimate.stages import LayerSplitter

        splitter = LayerSplitter(self.program, self.prices)
        fastest = splitter.by_time() if for_speed else None
        if fastest is not None and max((outcome := under(fastest)).excess_bytes) <= 0:
            return outcome
        return under(splitter.by_memory())

    def _as_requested(self, graph: Graph) -> Indices:
        """A device for each node of the cut graph."""
        requests = self.cut.graph
        if self._follows_written:
            requests = requests.placed(graph.device_index[self.cut.positions], graph.device_names)
        if not self.prices.refusals:
            return self.placer.place(requests, self.can_run)
        # A device that lacks a rate is an error to report, not a reason to move the node elsewhere.
        priceable = self.prices.execution_ns >= 0
        priceable[tuple(np.array(list(self.prices.refusals)).T)] = True
        placement = self.placer.place(requests, priceable[requests.op_index])
        nodes = self.program.nodes
        if (at := first(~self.can_run[nodes, placement[nodes]])) is not None:
            raise self.prices.refusals[requests.op_index[nodes[at]], placement[nodes[at]]]
        return placement

    def outcome(self, timeline: Timeline, placement: Indices) -> Outcome:
        return Outcome(timeline, self.prices, placement, self.model, self.engines, self.workload.origins)

    def prediction(self, outcome: Outcome, policy: str) -> Prediction:
        graph, devices, timeline = self.cut.graph, self.program.cluster.devices, outcome.timeline
        used = np.zeros_like(self.prices.inaccurate)
        used[graph.op_index, outcome.placement] = True
        doubts = [
            warning
            for op, device in np.argwhere(used & self.prices.inaccurate).tolist()
            for warning in self.model.warnings(graph.ops[op], devices[device])
        ]
        from_rates = (used & ~np.isin(self.prices.basis, _NOT_FROM_RATES)).any(axis=0)
        doubts += [device.doubt for device in compress(devices, np.ravel(from_rates)) if device.doubt]
        notes = list(self.workload.notes)
        is_priced = (self.prices.basis[used] != BASES.index("given")).any()
        if self.model.caveat and is_priced:
            notes.append(self.model.caveat)
            if any(device.slots > 1 for device in devices):
                notes.append("each slot of a device is assumed to run at the device's full rates")
        notes += outcome.notes
        working = np.count_nonzero(np.bincount(timeline.run.placement))
        if 1 == working < len(devices):
            notes.append(
                f"every node is on {devices[timeline.run.placement[0]].name}; the other devices are idle"
            )
        if working < len(devices) and any(d.memory for d in devices) and max(outcome.excess_bytes) > 0:
            notes.append(
                "the model does not fit while some devices are idle; `forerun optimize` looks for a split "
                "that fits"
            )
        return Prediction(
            model=self.workload.name,
            cost_model="given" if isinstance(self.model, Roofline) and not is_priced else self.model.name,
            policy=policy,
            latency_ns=timeline.makespan_ns,
            notes=notes,
            _totals=self.totals,
            _outcome=outcome,
            _bindings=self.workload.bindings,
            _doubts=self.workload.doubts,
            _warnings=[*self.workload.warnings, *self.model.doubts, *self.placer.warnings, *doubts],
        )


def _as_run(workload: Workload, cluster: Cluster, pricing: Pricing, source: CostSource) -> _AsRun:
    devices = [device for device, own in zip(cluster.devices, pricing.sources, strict=True) if own is source]
    served = cluster if len(devices) == len(cluster.devices) else Cluster(devices)
    engine = source.engine(workload, served)
    if pricing.runtime_graph:
        from forerun.runtimes.onnxruntime.engine import on_runtime_graph

        engine = on_runtime_graph(engine, recycling=pricing.recycling)
    as_run = run_passes(workload, engine.run_passes)
    return _AsRun(engine, as_run, source.costs(as_run, served, engine))


def _in_training(
    as_run: Workload, cluster: Cluster, engine: Engine, model: CostModel
) -> tuple[Workload, CostModel]:
    """With its collectives on their streams. A language model on GPUs has the prices of whole runs."""
    from forerun.costs.gpu.training import TrainingCosts
    from forerun.passes.training.choices import recipe_of
    from forerun.passes.training.overlapping import overlap_collectives

    is_fitted = bool(model.name == "gpu" and engine.recipe and engine.evidence and as_run.heads)
    recipe = recipe_of(as_run.bindings)
    as_run = run_passes(as_run, [partial(overlap_collectives, recipe=recipe, contends=is_fitted)])
    if is_fitted:
        model = TrainingCosts(
            model, engine, cluster.fleet.server if isinstance(cluster, Representatives) else 1
        )
    return as_run, model


def _mixed(workload: Workload, cluster: Cluster, by_device: Sequence[_AsRun]) -> _AsRun:
    """One graph serves all devices: that of the source whose devices are given the most work."""
    graph = workload.graph
    placement = Placer(cluster).place(graph, np.ones((len(graph), len(cluster.devices)), np.bool_))
    kinds, kind_index = graph.op_kinds
    work = np.array([0.0 if isinstance(op.work, Free) else 1.0 + op.work.flops for op in kinds])
    loads = np.bincount(placement, work[kind_index], len(cluster.devices))
    engine, as_run, _ = max(by_device, key=lambda run: loads[[run is other for other in by_device]].sum())
    warnings = tuple(dict.fromkeys(warning for run in by_device for warning in run.workload.warnings))
    model = MixedCosts({name: run.model for name, run in zip(cluster.names, by_device, strict=True)})
    return _AsRun(engine, replace(as_run, warnings=warnings), model)
