"""A timeline together with the prices behind it, read by node of the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from forerun.compiled import Flags, Indices, Int64s
from forerun.costs.model import CostModel
from forerun.costs.prices import BASES, Prices
from forerun.graph.engine import Engine
from forerun.graph.graph import Graph, per_op
from forerun.graph.work import Collective, Matrix, pieces
from forerun.hardware.cluster import Device
from forerun.hardware.network import Representatives
from forerun.notes import StandingNote
from forerun.passes.folding import fold_joints
from forerun.results.records import Bound
from forerun.schedule.machine import MOST_NS
from forerun.schedule.simulate import simulate_again
from forerun.schedule.timeline import Timeline
from forerun.units import format_time

BOUNDS: tuple[Bound | None, ...] = (None, "compute", "memory", "launch", "network")

_NOTABLE_SLOWDOWN = 1.05
_DOUBTFUL_WAITING = 0.2

_Scalar = TypeVar("_Scalar", bound=np.generic)


@dataclass(frozen=True, eq=False)
class Outcome:
    """Unlike a timeline's, these arrays have an entry for every node of the graph, folded ones too."""

    timeline: Timeline
    prices: Prices
    placement: Indices
    model: CostModel
    engines: Sequence[Engine]
    """By device."""
    origins: Mapping[str, Sequence[str]]

    @property
    def graph(self) -> Graph:
        return self.timeline.program.graph

    @property
    def is_runtimes_own(self) -> bool:
        """Whether the graph is the one that a real runtime made, and not one that forerun fused."""
        return bool(self.origins) and any(engine.folding is fold_joints for engine in self.engines)

    @property
    def copies(self) -> int:
        """How many devices each of the timeline's stands for."""
        cluster = self.timeline.program.cluster
        return cluster.copies if isinstance(cluster, Representatives) else 1

    def placed(self, table: NDArray[_Scalar]) -> NDArray[_Scalar]:
        """From a table of `prices`, each node's entry for its own device."""
        return table[self.graph.op_index, self.placement]

    def spread(self, by_step: Int64s, fill: int = 0) -> Int64s:
        """From an array over the timeline's steps, with `fill` for the nodes that do not run."""
        nodes = self.timeline.program.nodes
        by_node = np.full(len(self.graph), fill, np.int64)
        by_node[nodes] = by_step[: len(nodes)]
        return by_node

    @cached_property
    def listed(self) -> Flags:
        """Whether the model's own file has the node. To Grappler, inputs and weights are ops too."""
        everything = self.timeline.program.conventions is not None
        return per_op(self.graph, lambda op: everything or not op.implicit)

    @cached_property
    def duration_ns(self) -> Int64s:
        return self.spread(self.timeline.end_ns - self.timeline.start_ns)

    @cached_property
    def bound(self) -> Int64s:
        """An index into BOUNDS: the largest part of each node's time."""
        compute_ns, memory_ns = self.placed(self.prices.compute_ns), self.placed(self.prices.memory_ns)
        larger = np.maximum(compute_ns, memory_ns)
        bound = np.where(compute_ns >= memory_ns, 1, 2)
        bound[self.placed(self.prices.execution_ns) - larger > larger] = 3
        bound[per_op(self.graph, lambda op: isinstance(op.work, Collective))] = 4
        bound[(self.duration_ns == 0) | (self.placed(self.prices.basis) == BASES.index("given"))] = 0
        return bound

    @cached_property
    def uses_tf32(self) -> list[bool]:
        """By device."""

        def uses(index: int, device: Device) -> bool:
            if "tf32" not in device.flops or device.tf32 is False:
                return False
            kinds, (ops, op_index) = (
                (Matrix,) if device.tf32 else self.engines[index].tf32,
                self.graph.op_kinds,
            )
            used = np.flatnonzero(np.bincount(op_index[self.placement == index])).tolist()
            works = (work for op in used for work in pieces(ops[op].work))
            return any(isinstance(w, kinds) and isinstance(w, Matrix) and w.dtype == "float32" for w in works)

        return [uses(index, device) for index, device in enumerate(self.timeline.program.cluster.devices)]

    @cached_property
    def overhead_bytes(self) -> list[dict[str, int]]:
        """By device: what its runtime needs on top of the peak."""
        sizes = zip(
            self.engines,
            self.timeline.persistent_bytes.tolist(),
            self.timeline.peak_bytes.tolist(),
            strict=True,
        )
        return [engine.overhead_bytes(persistent, peak - persistent) for engine, persistent, peak in sizes]

    @cached_property
    def excess_bytes(self) -> list[int]:
        """By device. It fits if this is not above zero."""
        devices, peaks = self.timeline.program.cluster.devices, self.timeline.peak_bytes.tolist()
        return list(map(Device.excess_bytes, devices, peaks, self.overhead_bytes))

    @property
    def notes(self) -> list[str]:
        timeline, notable_ns = self.timeline, _NOTABLE_SLOWDOWN * self.without_host.makespan_ns
        if self._with_host(self.model._host_doubt).makespan_ns <= notable_ns:
            return []
        host, kernels = format_time(timeline.host_ns), format_time(self.without_host.makespan_ns)
        waits = timeline.makespan_ns > notable_ns
        note = (
            f"the GPU {'waits' if waits else 'may wait'} for its host CPU, which is assumed to need {host} "
            f"to launch kernels that run for {kernels}"
        )
        return [note if self.waiting_share >= _DOUBTFUL_WAITING else StandingNote(note)]

    @cached_property
    def without_host(self) -> Timeline:
        return self._with_host(0)

    def _with_host(self, factor: float) -> Timeline:
        """The run with the host's times scaled."""
        timeline, host_ns = self.timeline, self.timeline.program.host_ns
        if host_ns is None or timeline.rule is None or not timeline.host_ns:
            return timeline
        scaled_ns = np.minimum(factor * host_ns.astype(np.float64), MOST_NS).round().astype(np.int64)
        return simulate_again(timeline, timeline.rule, host_ns=scaled_ns)

    @property
    def waiting_share(self) -> float:
        """Of the latency, what would go if nothing waited for the host."""
        latency_ns = self.timeline.makespan_ns
        return max(latency_ns - self.without_host.makespan_ns, 0) / (latency_ns or 1)

    def shares(
        self, label: NDArray[np.integer], names: Sequence[str | None], waiting: str
    ) -> dict[str, float]:
        """Waiting for the host has its share of the latency, and the nodes divide the rest by label."""
        rest = 1 - self.waiting_share
        shares = {name: rest * self.share(label == index) for index, name in enumerate(names) if name}
        shares[waiting] = shares.get(waiting, 0) + self.waiting_share
        return {name: share for name, share in shares.items() if share}

    def share(self, chosen: Flags) -> float:
        """Of the time of all nodes."""
        total = self.duration_ns.sum(dtype=np.float64)
        return float(self.duration_ns[chosen].sum(dtype=np.float64) / total) if total else 0.0

    def relative_range(self) -> tuple[float, float] | None:
        devices = self.timeline.program.cluster.devices
        nodes = np.flatnonzero(self.placed(self.prices.basis) != BASES.index("given"))
        if not len(nodes):
            return None
        time_ns = np.zeros(self.prices.basis.shape, np.int64)
        np.add.at(time_ns, (self.graph.op_index[nodes], self.placement[nodes]), self.duration_ns[nodes])
        priced = np.argwhere(time_ns).tolist()
        times = [(self.graph.ops[op], devices[device], int(time_ns[op, device])) for op, device in priced]
        factors = self.model.relative_range(times) if times else None
        if not factors or not self.timeline.host_ns:
            return factors
        # Scaling all but the host is the same as scaling everything, and the host back.
        low, high = (
            factor * self._with_host(doubt / factor).makespan_ns / self.timeline.makespan_ns
            if factor
            else 0.0
            for factor, doubt in zip(
                factors, (1 / self.model._host_doubt, self.model._host_doubt), strict=True
            )
        )
        return min(low, 1.0), max(high, 1.0)

    def step_name(self, step: int) -> str:
        program = self.timeline.program
        if (transfer := step - len(program.nodes)) < 0:
            return program.names[step]
        return program.transfer_names(self.timeline.run, slice(transfer, transfer + 1))[0]

    @cached_property
    def step_names(self) -> list[str]:
        program = self.timeline.program
        return program.names + program.transfer_names(self.timeline.run, slice(0, self.timeline.transfers))

    @cached_property
    def step_listed(self) -> Flags:
        return np.concatenate(
            (self.listed[self.timeline.program.nodes], np.ones(self.timeline.transfers, np.bool_))
        )
