"""When eager PyTorch takes memory for a tensor, and when it gives it back."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from forerun.graph.graph import Node
from forerun.graph.work import View
from forerun.graph.workload import Workload


class Buffer(NamedTuple):
    """It is in use from node `first` to node `last`, by position."""

    bytes: int
    first: int
    last: int


def buffers(workload: Workload) -> tuple[list[Node], list[Buffer]]:
    """The nodes that run, and the memory that they take. What is there before the run has a `first` of -1."""
    graph, fetches, _ = workload.cut()
    nodes = list(graph)
    home: dict[str, str] = {}
    found: dict[str, Buffer] = {}
    for position, node in enumerate(nodes):
        for port, (tensor, spec) in enumerate(zip(node.outputs, node.op.outputs, strict=True)):
            shared = workload.reuses.get(tensor)
            if isinstance(node.op.work, View) and port < len(node.inputs):
                shared = node.inputs[port] if node.op.work.pairwise or not port else None
            home[tensor] = home.get(shared or "", tensor)
            if home[tensor] == tensor:
                stored = node.op.implicit and not node.inputs
                found[tensor] = Buffer(spec.bytes, *((-1, len(nodes)) if stored else (position, position)))
        _keep(found, [home[tensor] for tensor in node.inputs], position)
    _keep(found, [home[name] for name in map(graph.tensor_name, fetches) if name in home], len(nodes))
    return nodes, list(found.values())


def _keep(found: dict[str, Buffer], tensors: Sequence[str], until: int) -> None:
    for tensor in tensors:
        found[tensor] = found[tensor]._replace(last=max(found[tensor].last, until))


def peak_bytes(workload: Workload) -> int:
    changes: dict[int, int] = defaultdict(int)
    for size, first, last in buffers(workload)[1]:
        changes[first] += size
        changes[last + 1] -= size
    return max(accumulate(changes[position] for position in sorted(changes)), default=0)
