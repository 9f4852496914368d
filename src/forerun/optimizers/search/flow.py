"""Minimum cuts, by Dinic's algorithm on int64 capacities."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from forerun.compiled import Flags, Indices, Int64s, inlined, kernel
from forerun.graph.walks import offsets
from forerun.optimizers.search.arrays import Integers

UNCUTTABLE = 2**62 - 1
_MOST_STEPS = 3_000_000


class _Arcs(NamedTuple):
    """Sorted by the vertex that they leave. Each has a twin that runs the other way."""

    start: Indices
    head: Indices
    twin: Indices


class Network:
    def __init__(self, vertices: int, arcs: Sequence[tuple[Integers, Integers, Int64s | int]]) -> None:
        """`arcs` holds batches of (tails, heads, capacities)."""
        tails, heads = (np.concatenate([batch[end] for batch in arcs]) for end in (0, 1))
        room = np.concatenate([np.broadcast_to(batch[2], len(batch[0])) for batch in arcs]).astype(np.int64)
        both_tails = np.concatenate((tails, heads))
        order = np.argsort(both_tails, kind="stable")
        twin = np.roll(np.argsort(order), len(tails))[order]
        self._vertices = vertices
        self._room = np.concatenate((room, np.zeros_like(room)))[order]
        self._arcs = _Arcs(
            offsets(np.bincount(both_tails, minlength=vertices)),
            np.concatenate((heads, tails))[order].astype(np.int32),
            twin.astype(np.int32),
        )

    def least_cut(self, sources: Integers, sinks: Integers) -> int:
        """The minimum cut, or on a huge network something lower: the flow found within a fixed effort."""
        is_sink = np.zeros(self._vertices, np.bool_)
        is_sink[sinks] = True
        level, queue, cursor = np.empty((3, self._vertices), np.int32)
        return _push(
            self._arcs, self._room.copy(), np.unique(sources).astype(np.int32), is_sink, level, queue, cursor
        )


@inlined
def _find_levels(arcs: _Arcs, room: Int64s, sources: Indices, level: Indices, queue: Indices) -> None:
    for vertex in range(len(level)):
        level[vertex] = -1
    for index in range(len(sources)):
        queue[index], level[sources[index]] = sources[index], 0
    done, queued = 0, len(sources)
    while done < queued:
        vertex = queue[done]
        done += 1
        for arc in range(arcs.start[vertex], arcs.start[vertex + 1]):
            if room[arc] and level[arcs.head[arc]] < 0:
                level[arcs.head[arc]], queue[queued] = level[vertex] + 1, arcs.head[arc]
                queued += 1


@kernel
def _push(
    arcs: _Arcs,
    room: Int64s,
    sources: Indices,
    is_sink: Flags,
    level: Indices,
    path: Indices,
    cursor: Indices,
) -> int:
    flow, before, steps = 0, -1, 0
    while flow > before and steps < _MOST_STEPS:
        before = flow
        _find_levels(arcs, room, sources, level, path)
        steps += len(room)
        for vertex in range(len(level)):
            cursor[vertex] = arcs.start[vertex]
        for source in sources:
            depth = 0
            while steps < 2 * _MOST_STEPS + len(room):
                vertex = arcs.head[path[depth - 1]] if depth else source
                arc = cursor[vertex]
                if is_sink[vertex]:
                    amount = UNCUTTABLE - flow
                    for index in range(depth):
                        amount = min(amount, room[path[index]])
                    for index in range(depth):
                        room[path[index]] -= amount
                        room[arcs.twin[path[index]]] += amount
                    flow, steps, depth = flow + amount, steps + depth + 1, 0
                elif arc == arcs.start[vertex + 1]:
                    if depth == 0:
                        break
                    level[vertex] = -1
                    depth -= 1
                elif room[arc] and level[arcs.head[arc]] == level[vertex] + 1:
                    path[depth] = arc
                    depth += 1
                else:
                    cursor[vertex] += 1
    return flow
