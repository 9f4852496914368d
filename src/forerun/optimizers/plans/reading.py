"""Read a plan's folder back as a placed and ordered workload."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forerun.costs.model import CostModel
from forerun.errors import InputError, suggest
from forerun.estimate.cost_models import cost_model
from forerun.files import about
from forerun.formats.open import open_model
from forerun.graph.graph import Graph
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster
from forerun.optimizers.plans.document import PlanFile, Source, inside, read_document
from forerun.optimizers.plans.location import PLAN_FILE, plan_folder
from forerun.optimizers.projection import arranged, own_nodes
from forerun.optimizers.runtime_graph import OnRuntimeGraph


@dataclass(frozen=True, eq=False)
class Stored:
    """What `Workload.planned` holds for a plan that was read."""

    folder: Path
    document: PlanFile
    cluster: Cluster

    def costs(self, workload: Workload, cluster: Cluster) -> CostModel:
        document = self.document
        chosen = self.folder / document.costs_file if document.costs_file else document.costs
        try:
            model = cost_model(chosen, workload, cluster)
        except InputError as error:
            raise InputError(
                f"the plan's costs cannot be had ({error}); choose others with --costs"
            ) from None
        return OnRuntimeGraph(model) if document.runtime_graph else model

    def applied_to(self, workload: Workload, *, exact: bool = False) -> Workload:
        """The plan's model, at any size, placed and ordered as planned."""
        document = self.document
        with about(self.folder / PLAN_FILE):
            graph = _arranged(workload.graph, document, self.cluster, exact=exact)
        return replace(
            workload,
            graph=graph,
            name=document.model,
            policy=document.policy,
            keeps_order=document.keeps_order,
            planned=self,
        )


def load_plan(path: Path, given: Mapping[str, Any]) -> Workload:
    """`given` are bindings that replace the plan's, to ask how it does at another size."""
    folder = plan_folder(path)
    document = read_document(folder)
    source = document.rewritten or document.original
    workload = load_source(folder, source, given)
    with about(folder / PLAN_FILE):
        devices = [
            replace(each, calibration=each.calibration and folder / inside(str(each.calibration)))
            for each in document.devices
        ]
        cluster = Cluster(devices, document.links)
    return Stored(folder, document, cluster).applied_to(workload, exact=source.as_read and not given)


def load_source(folder: Path, source: Source, given: Mapping[str, Any]) -> Workload:
    if not (location := source.reference or (source.file and folder / source.file)):
        raise InputError(f"{folder / PLAN_FILE}: it names no model")
    merged: dict[str, Any] = {
        key: {**getattr(source.bindings, key), **value} if isinstance(value, Mapping) else value
        for key, value in given.items()
    }
    return open_model(location).bind(replace(source.bindings, **merged))


def _arranged(graph: Graph, document: PlanFile, cluster: Cluster, *, exact: bool) -> Graph:
    """Unless `exact`, the plan may have nodes that this graph lacks."""
    named = {*document.placement.values(), *(stage.device for stage in document.stages)}
    for device in sorted(named.difference(cluster.names))[:1]:
        raise InputError(f'it names an unknown device "{device}"{suggest(device, cluster.names)}')
    placement = {name: device for name, device in document.placement.items() if exact or name in graph}
    order = [name for name in document.order if exact or name in graph]
    if len(set(order)) < len(order):
        raise InputError(f'the order has "{Counter(order).most_common(1)[0][0]}" twice')
    own = {graph.names[node] for node in own_nodes(graph)}
    for part, names in (("placement", placement), ("order", order)):
        for name in sorted(own.difference(names))[:1]:
            raise InputError(f'the {part} lacks node "{name}"')
    graph = arranged(graph, placement, order if document.keeps_order else None)
    if document.keeps_order:
        listed = set(order)
        for found, wanted in zip((name for name in graph.names if name in listed), order, strict=True):
            if found != wanted and exact:
                raise InputError(f'the order has "{wanted}" before "{found}", which it needs')
    return graph
