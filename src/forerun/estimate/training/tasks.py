"""Collects the tasks of a step, each queue in its own order, into a graph."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from forerun.graph.graph import CONTROL, Graph, Phase, Port, Role
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.tensor import TensorSpec
from forerun.graph.walks import offsets
from forerun.graph.work import Constant, Work

Queue = tuple[int, str]
"""A device and a stream."""


class Tasks:
    def __init__(self) -> None:
        self._ops: dict[tuple[str, Work, tuple[int, ...]], int] = {}
        self._rows: list[tuple[Any, ...]] = []
        self._edges: list[list[Port]] = []
        self._last: dict[Queue, int] = {}
        self._groups: dict[int, str] = {}

    def add(
        self,
        name: str,
        op_type: str,
        work: Work,
        queue: Queue,
        inputs: Sequence[Port] = (),
        outputs: Sequence[int] = (),
        *,
        phase: Phase = "",
        roles: Sequence[Role] = (),
        repeats: int = 1,
    ) -> int:
        """It comes after all that its queue has so far. `outputs` are sizes in bytes."""
        node, op = len(self._rows), self._ops.setdefault((op_type, work, tuple(outputs)), len(self._ops))
        self._rows.append((name, op, *queue, phase, roles, repeats))
        self._edges.append(list(inputs))
        if not isinstance(work, Constant):
            self._edges[node] += self.after(queue)
            self._last[queue] = node
        return node

    def after(self, queue: Queue) -> list[Port]:
        """What a task has to wait for, to start once all that this queue has so far is over."""
        return [Port(self._last[queue], CONTROL)] if queue in self._last else []

    def connect(self, tensor: Port, reader: int) -> None:
        self._edges[reader].append(tensor)

    def group(self, nodes: Sequence[int], label: str) -> None:
        self._groups.update(dict.fromkeys(nodes, label))

    def graph(self, devices: Sequence[str]) -> Graph:
        names, op_index, device, streams, phases, roles, repeats = zip(*self._rows, strict=True)
        edges = np.array([edge for row in self._edges for edge in row], np.int32).reshape(-1, 2)
        starts = offsets(list(map(len, self._edges)))
        reader = np.repeat(np.arange(len(names)), np.diff(starts))
        edges = edges[np.lexsort((edges[:, 1] == CONTROL, reader))]
        ops = [
            Op(
                op_type,
                outputs=tuple(TensorSpec((size,), "uint8") for size in sizes),
                work=work,
                domain=OWN_DOMAIN,
                stateful=not isinstance(work, Constant),
                implicit=op_type in ("hold", "state"),
            )
            for op_type, work, sizes in self._ops
        ]
        layer_of = cache(lambda stage, op: f"stage {stage}/{ops[op].type}")
        return Graph(
            names=names,
            ops=ops,
            op_index=np.array(op_index, np.int32),
            input_start=starts,
            input_node=edges[:, 0].copy(),
            input_port=edges[:, 1].copy(),
            repeats=np.array(repeats, np.int64),
            device_index=np.array(device, np.int32),
            device_names=devices,
            groups=[self._groups.get(node, "") for node in range(len(names))],
            layers=list(map(layer_of, device, op_index)),
            streams=streams,
            phases=phases,
            roles=roles,
        ).sorted()
