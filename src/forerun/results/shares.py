"""Sums over nodes: the totals of a model, and where the time goes by op type and by layer."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from itertools import count as counter
from typing import NamedTuple

import numpy as np

from forerun.compiled import Int64s
from forerun.graph.graph import Graph
from forerun.graph.work import Given, Weight
from forerun.results.outcome import BOUNDS, Outcome
from forerun.results.records import Share, Totals


def count(graph: Graph) -> Totals:
    """In Python integers, since a training run's FLOPs pass int64."""
    kinds, kind_index = graph.op_kinds
    nodes = np.bincount(kind_index, minlength=len(kinds)).tolist()
    runs = list(nodes)
    for node in np.flatnonzero(graph.repeats > 1).tolist():
        runs[kind_index[node]] += int(graph.repeats[node]) - 1
    ops = flops = matrix_flops = parameters = parameter_bytes = 0
    for op, node_count, run_count in zip(kinds, nodes, runs, strict=True):
        ops += 0 if op.implicit else node_count
        flops += op.work.flops * run_count
        matrix_flops += op.work.matrix_flops * run_count
        if isinstance(op.work, Weight):
            parameters += op.work.parameters * node_count
            parameter_bytes += op.stored_bytes * node_count
    return Totals(ops, flops, matrix_flops, parameters, parameter_bytes)


_MOST_LAYERS = 20


class Layers(NamedTuple):
    """The terminal, the JSON and the page all take their layers from this."""

    costliest: list[Share]
    """Name scopes, none inside another. A node that is in none of them stands for itself."""
    nodes: dict[str, int]
    """By the name of its row, the position of each node that stands for itself."""
    divided: list[str]
    """The scopes whose parts are listed in their place, outermost first."""


def by_op_type(outcome: Outcome) -> list[Share]:
    (kinds, kind_index), timed = outcome.graph.op_kinds, np.flatnonzero(outcome.duration_ns)
    used, first_use = np.unique(kind_index[timed], return_index=True)
    types = defaultdict(list)
    for kind in used[np.argsort(first_use)].tolist():
        types[kinds[kind].type].append(kind)
    return _Parts(outcome, timed, kind_index[timed].astype(np.int64)).largest(types, len(types))


def by_layer(outcome: Outcome) -> Layers:
    graph, timed = outcome.graph, np.flatnonzero(outcome.duration_ns)
    numbers: dict[str, int] = defaultdict(counter(1).__next__, {"": 0})
    part, duration_ns = np.zeros(len(timed), np.int64), outcome.duration_ns[timed]
    if graph.layers or "/" in "".join(graph.names):
        part[:] = [numbers[graph.layer_at(node)] for node in timed.tolist()]
    whole, divided = _divide(list(numbers), _Parts(outcome, timed, part))
    loose = np.flatnonzero(np.isin(part, [numbers.get(scope, 0) for scope in ("", *divided)]))
    alone = loose[np.argsort(-duration_ns[loose], kind="stable")[:_MOST_LAYERS]]
    part[alone] = len(numbers) + np.arange(len(alone))
    nodes = {_alone(graph, node, whole): node for node in timed[alone].tolist()}
    rows = {name: [number] for number, name in enumerate(nodes, len(numbers))} | whole
    return Layers(_Parts(outcome, timed, part).largest(rows, _MOST_LAYERS), nodes, divided)


def _divide(scopes: list[str], parts: "_Parts") -> tuple[dict[str, list[int]], list[str]]:
    """The scopes to list, each with the numbers of those in it, and the scopes that were divided for that.

    A scope with over half of the time says little, so its parts take its place. But it stays whole if a
    smaller scope, which has parts too, would then be named the slowest only for not being divided.
    """

    def inside(parent: str, members: Iterable[int]) -> dict[str, list[int]]:
        children = defaultdict(list)
        for number in members:
            if (scope := scopes[number]) != parent:
                end = scope.find("/", len(parent) + 1)
                children[scope[:end] if end > 0 else scope].append(number)
        return children

    whole, divided, total_ns = inside("", range(len(scopes))), list[str](), sum(parts.time_ns)
    while slowest := next((name for name in whole if 2 * parts.time_of(whole[name]) > total_ns), None):
        children = inside(slowest, whole[slowest])
        rivals = (members for name, members in whole.items() if name != slowest and len(members) > 1)
        rival_ns = max(map(parts.time_of, rivals), default=0)
        if not any(parts.time_of(members) >= rival_ns for members in children.values()):
            break
        del whole[slowest]
        whole |= children
        divided.append(slowest)
    return whole, divided


def _alone(graph: Graph, node: int, scopes: Container[str]) -> str:
    """A name such as n7 says little without the op and its size."""
    op, name = graph.op_at(node), graph.names[node]
    if isinstance(op.work, Given) and op.domain == "forerun":
        return f"{name} (task)" if name in scopes else name
    return f"{name} ({op.type} to {op.outputs[0]})" if op.outputs else f"{name} ({op.type})"


class _Parts:
    """Nodes divided into numbered parts, so that shares can be put together without visiting each node."""

    def __init__(self, outcome: Outcome, nodes: Int64s, part: Int64s) -> None:
        self._outcome, self._nodes, self._part = outcome, nodes, part
        kinds, self._kind = outcome.graph.op_kinds
        self._flops = [op.work.flops for op in kinds]
        self._has_flops = np.array([flops != 0 for flops in self._flops])
        duration_ns = outcome.duration_ns[nodes]
        # Several devices together can pass int64.
        time_ns = np.zeros(
            part.max(initial=0) + 1, object if duration_ns.sum(dtype=float) > 2**62 else np.int64
        )
        np.add.at(time_ns, part, duration_ns.astype(time_ns.dtype))
        self.time_ns: list[int] = time_ns.tolist()

    def time_of(self, parts: Iterable[int]) -> int:
        return sum(map(self.time_ns.__getitem__, parts))

    def largest(self, groups: Mapping[str, list[int]], most: int) -> list[Share]:
        """Of named groups of parts."""
        ranked = sorted(groups.items(), key=lambda group: -self.time_of(group[1]))[:most]
        rank = np.full(len(self.time_ns), -1, np.int32)
        for place, (_, parts) in enumerate(ranked):
            rank[parts] = place
        rank = rank[self._part]
        return [
            self._share(name, self._nodes[rank == place], self.time_of(parts))
            for place, (name, parts) in enumerate(ranked)
        ]

    def _share(self, name: str, nodes: Int64s, time_ns: int) -> Share:
        outcome, working = self._outcome, nodes[self._has_flops[self._kind[nodes]]]
        applied = zip(self._kind[working].tolist(), outcome.graph.repeats[working].tolist(), strict=True)
        flops = sum(self._flops[kind] * repeats for kind, repeats in applied)
        bound = BOUNDS[np.bincount(outcome.bound[nodes], outcome.duration_ns[nodes]).argmax()]
        return Share(name, len(nodes), time_ns, flops, bound)
