"""Which layers each stage of a pipeline has, and the order in which it takes the micro-batches."""

from itertools import pairwise
from typing import NamedTuple


class Action(NamedTuple):
    is_backward: bool
    chunk: int
    """Of the model's chunks of layers, which are dealt out to the stages in turn."""
    micro_batch: int


def chunks_of(layers: int, chunks: int) -> list[range]:
    """The units of each: unit 0 comes before the layers, and the last after them.

    Where the layers do not divide evenly, the embedding and the head each count as one.
    """
    if layers % chunks:
        starts = [chunk * (layers + 2) // chunks for chunk in range(1, chunks)]
    else:
        starts = [1 + chunk * layers // chunks for chunk in range(1, chunks)]
    return [range(*ends) for ends in pairwise((0, *starts, layers + 2))]


def rounds_of(stages: int, micro_batches: int) -> int:
    """An interleaved schedule sends the micro-batches through all chunks in this many equal groups."""
    return max(micro_batches // stages, 1)


def actions_of(
    schedule: str, stage: int, stages: int, virtual_stages: int, micro_batches: int
) -> list[Action]:
    """Some forward passes, then a forward and a backward pass in turn, and then the rest."""
    group = micro_batches // rounds_of(stages, micro_batches) if schedule == "interleaved" else micro_batches
    turns = [
        (own, first + index)
        for first in range(0, micro_batches, group)
        for own in range(virtual_stages)
        for index in range(group)
    ]
    forward = [Action(False, own * stages + stage, batch) for own, batch in turns]
    backward = [Action(True, (virtual_stages - 1 - own) * stages + stage, batch) for own, batch in turns]
    later = stages - 1 - stage
    ahead = {"gpipe": len(turns), "1f1b": later, "interleaved": (virtual_stages - 1) * group + 2 * later}
    warm_up = min(ahead[schedule], len(turns))
    steady = [action for pair in zip(forward[warm_up:], backward, strict=False) for action in pair]
    return [*forward[:warm_up], *steady, *backward[len(turns) - warm_up :]]
