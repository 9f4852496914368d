"""The costs of all of a graph's ops on all of a cluster's devices."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from forerun.checks import conformed
from forerun.compiled import Flags, Int64s
from forerun.costs.model import Basis, CostModel, Costs
from forerun.errors import InputError
from forerun.graph.graph import Graph
from forerun.graph.task_ops import DeviceKeys, TaskOps, TimeTable
from forerun.graph.walks import first
from forerun.graph.work import Given
from forerun.hardware.cluster import Cluster

BASES: tuple[Basis, ...] = get_args(Basis)
_MOST_NS = 2**62 - 1


@dataclass(frozen=True, eq=False)
class Prices:
    """Arrays by [op of the graph, device], for one repeat. `execution_ns` is -1 where an op cannot run."""

    graph: Graph
    execution_ns: Int64s
    host_ns: Int64s
    """What the host takes to queue the op."""
    compute_ns: Int64s
    memory_ns: Int64s
    basis: NDArray[np.int8]
    """An index into BASES."""
    inaccurate: Flags
    unknown_shapes: Flags
    no_rule: Flags
    refusals: dict[tuple[int, int], InputError]
    """Why the cost model could not price an op on a device. It matters only if the op is placed there."""

    @classmethod
    def blank(cls, graph: Graph, devices: int) -> "Prices":
        shape = (len(graph.ops), devices)
        times = np.zeros((4, *shape), np.int64)
        inaccurate, unknown_shapes, no_rule = np.zeros((3, *shape), np.bool_)
        basis = np.full(shape, BASES.index("given"), np.int8)
        return cls(
            graph, times[0], times[1], times[2], times[3], basis, inaccurate, unknown_shapes, no_rule, {}
        )

    def enter(self, op: int, devices: list[int], costs: Costs, host_ns: int = 0) -> None:
        if not (0 <= costs.execution_ns < _MOST_NS and 0 <= host_ns < _MOST_NS):
            raise self.out_of_range(op)
        for device in devices:
            cell = op, device
            self.execution_ns[cell], self.host_ns[cell] = costs.execution_ns, host_ns
            self.compute_ns[cell], self.memory_ns[cell] = costs.compute_ns, costs.memory_ns
            self.basis[cell], self.inaccurate[cell] = BASES.index(costs.basis), costs.inaccurate
            self.unknown_shapes[cell], self.no_rule[cell] = (
                costs.ops_with_unknown_shapes,
                costs.ops_without_rule,
            )

    def durations(self) -> Int64s:
        """By [node, device], all repeats included."""
        return self._repeated(self.execution_ns)

    def host_durations(self) -> Int64s | None:
        """By [node, device], all repeats included; None if no host queues anything."""
        return self._repeated(self.host_ns) if self.host_ns.any() else None

    def _repeated(self, table_ns: Int64s) -> Int64s:
        graph = self.graph
        duration_ns: Int64s = table_ns[graph.op_index]
        looped = np.flatnonzero(graph.repeats > 1)
        once, repeats = duration_ns[looped], graph.repeats[looped, None]
        if (row := first((once >= _MOST_NS / repeats).any(axis=1))) is not None:
            raise self.out_of_range(graph.op_index[looped[row]])
        duration_ns[looped] = np.where(once < 0, once, once * repeats)
        return duration_ns

    def out_of_range(self, op: int) -> InputError:
        node = self.graph.names[int((self.graph.op_index == op).argmax())]
        return InputError(f'the time of "{node}" is negative or beyond int64 nanoseconds (at most 146 years)')


def price_graph(graph: Graph, cluster: Cluster, model: CostModel) -> Prices:
    prices, alike = Prices.blank(graph, len(cluster.devices)), _alike(cluster)
    given: dict[int, int | Mapping[str, int]] = {}
    for index, op in enumerate(() if isinstance(graph.ops, TaskOps) else graph.ops):
        if isinstance(op.work, Given):
            given[index] = op.work.time_ns
            continue
        for devices in alike:
            try:
                costs = model.price(op, cluster.devices[devices[0]])
            except InputError as refusal:
                prices.execution_ns[index, devices] = -1
                prices.refusals.update({(index, device): refusal for device in devices})
            else:
                host_ns = model.host_ns(op, cluster.devices[devices[0]])
                if type(costs) is not Costs or type(host_ns) is not int:
                    conformed(costs, Costs, f"what {type(model).__name__}.price gives")
                    conformed(host_ns, float, f"what {type(model).__name__}.host_ns gives")
                prices.enter(index, devices, costs, host_ns)
    for table in graph.ops.time_tables() if isinstance(graph.ops, TaskOps) else _time_tables(given):
        _enter_given(prices, table, cluster)
    return prices


def _time_tables(given: Mapping[int, int | Mapping[str, int]]) -> Iterator[TimeTable]:
    """Ops that name the same devices are entered together."""
    tables: dict[DeviceKeys, dict[int, tuple[int, ...]]] = defaultdict(dict)
    for op, time_ns in given.items():
        if isinstance(time_ns, (int, float, np.number)):
            tables[None][op] = (time_ns,)
        else:
            tables[tuple(time_ns)][op] = tuple(time_ns.values())
    for keys, rows in tables.items():
        yield TimeTable(keys, np.array(list(rows)), np.array(list(rows.values()), object))


def _enter_given(prices: Prices, table: TimeTable, cluster: Cluster) -> None:
    keys, ops, times = table
    if (row := first(~((times >= 0) & (times < _MOST_NS)).all(axis=1))) is not None:
        raise prices.out_of_range(ops[row])
    if keys is None:
        prices.execution_ns[ops] = times.astype(np.int64)
        return
    for device, key in enumerate(_key_by_device(keys, cluster)):
        prices.execution_ns[ops, device] = -1 if key is None else times[:, keys.index(key)]


def _alike(cluster: Cluster) -> list[list[int]]:
    """Devices that differ in name alone are priced together."""
    classes: dict[str, list[int]] = {}
    for index, device in enumerate(cluster.devices):
        classes.setdefault(repr(replace(device, name="")), []).append(index)
    return list(classes.values())


def _key_by_device(keys: tuple[str, ...], cluster: Cluster) -> list[str | None]:
    """The key that each device takes its time from: its name, else its set of copies, else its kind."""
    chosen: list[str | None] = []
    for index, device in enumerate(cluster.devices):
        fitting = [key for key in keys if index in cluster.matching(key) or _is(key, device.kind)]
        fitting.sort(key=lambda key: (not _is(key, device.name), _is(key, device.kind)))
        chosen.append(fitting[0] if fitting else None)
    left_out = [device for device, key in zip(cluster.devices, chosen, strict=True) if key is None]
    labels = [
        label for device in left_out for label in (device.kind, device.name.rpartition(":")[0] or device.name)
    ]
    for key in (key for key in keys if not cluster.matching(key)):
        # "cpu" and "gpu" are alike, but no slip: one graph serves several clusters.
        anagrams = [label for label in labels if sorted(label.casefold()) == sorted(key.casefold())]
        if near := anagrams or get_close_matches(key, labels, n=1, cutoff=0.8):
            logging.getLogger("forerun").warning(
                'a time is given for "%s", but no device has that name; did you mean "%s"?', key, near[0]
            )
    return chosen


def _is(key: str, label: str) -> bool:
    return key.strip().casefold() == label.casefold()
