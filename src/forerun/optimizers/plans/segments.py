"""Cut a placed and ordered graph into pieces that each run on one device, in one call."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple


class Piece(NamedTuple):
    """A node. Pieces are listed in a topological order."""

    device: str
    sources: Sequence[int]
    """The earlier pieces that it reads."""


def fewest_segments(pieces: Sequence[Piece]) -> list[list[int]]:
    """For a pipeline: one for each device if they form a line, or else a new one whenever data comes back."""
    feeders: dict[str, dict[str, None]] = {piece.device: {} for piece in pieces}
    for device, sources in pieces:
        feeders[device].update((pieces[s].device, None) for s in sources if pieces[s].device != device)
    try:
        line = {device: place for place, device in enumerate(TopologicalSorter(feeders).static_order())}
        levels = [line[piece.device] for piece in pieces]
    except CycleError:
        levels = []
        for device, sources in pieces:
            levels.append(max((levels[s] + (pieces[s].device != device) for s in sources), default=0))
    segments: dict[tuple[int, str], list[int]] = {}
    for index, piece in enumerate(pieces):
        segments.setdefault((levels[index], piece.device), []).append(index)
    return [segments[key] for key in sorted(segments)]


def prompt_segments(pieces: Sequence[Piece]) -> list[list[int]]:
    """For latency: a segment ends where another device needs a result, and starts where one is awaited."""
    exported = {s for device, sources in pieces for s in sources if pieces[s].device != device}
    segments: list[list[int]] = []
    segment_of: list[int] = []
    past: list[int] = []  # for each segment, as bits: itself and those that have ended before it starts
    latest: dict[str, int] = {}
    for index, (device, sources) in enumerate(pieces):
        current = latest.get(device)
        awaited = known = 0 if current is None else past[current]
        for source in sources:
            awaited |= past[segment_of[source]]
        if current is None or awaited != known or segments[current][-1] in exported:
            current = latest[device] = len(segments)
            segments.append([])
            past.append(awaited | 1 << current)
        segments[current].append(index)
        segment_of.append(current)
    return segments
