"""Where a run is cut between devices: what each device runs, and the tensors that cross."""

from collections import defaultdict
from typing import NamedTuple

from forerun.graph.tensor import TensorSpec
from forerun.results.prediction import Prediction, outcome_of

_MOST_CROSSINGS = 50


class Part(NamedTuple):
    """The ops that take time on one device. Nodes are positions in `Prediction.nodes`."""

    device: str
    ops: int
    first: int
    last: int


class Crossing(NamedTuple):
    transfer: int
    tensor: str
    spec: str
    maker: int | None
    """None for an input of the model."""
    readers: list[int]


class Cut(NamedTuple):
    parts: list[Part]
    crossings: list[Crossing]
    """The largest, in the order in which they are sent."""
    tensors: int
    bytes: int


def cut_of(prediction: Prediction) -> Cut | None:
    """None if nothing crosses between devices."""
    if not prediction.links:
        return None
    nodes, graph = prediction.nodes, outcome_of(prediction).graph
    position = {node.name: index for index, node in enumerate(nodes)}
    by_start = sorted(range(len(nodes)), key=lambda index: nodes[index].start_ns)
    timed, readers = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for index in by_start:
        if (node := nodes[index]).name in graph and node.end_ns > node.start_ns:
            timed[node.device].append(index)
        for name in node.inputs:
            if name not in graph:
                readers[name].append(index)

    def crossing(index: int) -> Crossing:
        node = nodes[index]
        (output,), reading = node.outputs, readers[node.name]
        if reading and (receive := nodes[reading[0]].name) not in graph:  # by Grappler's rules
            reading = readers[receive]
        maker = position[node.inputs[0]] if node.inputs else None
        return Crossing(index, output.name, str(TensorSpec(output.shape, output.dtype)), maker, reading)

    sent = [index for index in by_start if nodes[index].device in prediction.links and nodes[index].outputs]
    largest = set(sorted(sent, key=lambda index: -nodes[index].bytes)[:_MOST_CROSSINGS])
    return Cut(
        parts=[Part(device, len(own), own[0], own[-1]) for device, own in timed.items()],
        crossings=[crossing(index) for index in sent if index in largest],
        tensors=len(sent),
        bytes=sum(nodes[index].bytes for index in sent),
    )
