"""One prediction as the report's scripts read it: a list per field, with what repeats stored once."""

from collections.abc import Hashable
from contextlib import suppress
from itertools import pairwise
from typing import Any

from forerun.costs.roofline import matrix_type, vector_rate, with_default_tf32
from forerun.errors import InputError
from forerun.graph.engine import Engine
from forerun.graph.op import Op
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Matrix, pieces
from forerun.hardware.cluster import Device
from forerun.report import wording
from forerun.report.terminal import printable
from forerun.report.trace import assign_lanes, host_waits
from forerun.results.prediction import Prediction, layers_of, outcome_of
from forerun.results.records import NodeResult

_MOST_LIVE_TENSORS = 50
_MOST_OPERANDS = 16
_FIGURES = ("flops", "bytes", "formula", "repeats", "basis", "bound", "folded")


def run_data(label: str, prediction: Prediction) -> dict[str, Any]:
    """Nodes refer to each other, and to kinds, layers and places, by position."""
    nodes, graph = prediction.nodes, outcome_of(prediction).graph
    position = {node.name: index for index, node in enumerate(nodes)}
    places = {name: index for index, name in enumerate([*prediction.devices, *prediction.links])}
    op_of = dict(zip(graph.names, map(graph.ops.__getitem__, graph.op_index.tolist()), strict=True))
    numbering, layers, kind_of = dict[Hashable, int](), dict[str, int](), []
    kinds: list[dict[str, Any]] = []
    for node in nodes:
        op = op_of.get(node.name)
        kind_of.append(numbering.setdefault(_signature(node, op), len(numbering)))
        if len(numbering) > len(kinds):
            kinds.append(_kind(node, op))
    lanes = assign_lanes(prediction).of_node
    streams = zip(graph.names, graph.streams or (), strict=False)
    return {
        "label": label,
        "latency": prediction.latency_ns,
        "name": [printable(node.name) for node in nodes],
        "kind": kind_of,
        "layer": [layers.setdefault(node.layer, len(layers)) for node in nodes],
        "place": [places[node.device] for node in nodes],
        "lane": lanes,
        "stream": {
            position[name]: printable(stream) for name, stream in streams if stream and name in position
        },
        "hostWait": host_waits(prediction, lanes),
        "start": [node.start_ns for node in nodes],
        "duration": [node.end_ns - node.start_ns for node in nodes],
        "waited": [node.start_ns - node.ready_ns for node in nodes],
        "slack": [node.slack_ns for node in nodes],
        "inputs": [[position[name] for name in node.inputs] for node in nodes],
        "origins": {
            index: list(map(printable, node.origins))
            for index, node in enumerate(nodes)
            if node.origins not in ((), (node.name,))
        },
        "transfers": [index for index, node in enumerate(nodes) if node.name not in graph],
        "critical": _critical(prediction, position),
        "kinds": kinds,
        "layers": list(map(printable, layers)),
        "divided": list(map(printable, layers_of(prediction).divided)),
        "places": list(map(printable, places)),
        "devices": _devices(prediction, position),
        "stored": _stored(prediction),
        "fullest": places[wording.fullest(prediction)],
    }


def _stored(prediction: Prediction) -> str:
    """What the persistent bytes are."""
    answer = prediction.language_model
    if answer and answer.memory.optimizer_bytes:
        return "weights and optimizer state"
    return "weights and cache" if answer and answer.mode == "decode" else "weights"


def _signature(node: NodeResult, op: Op | None) -> Hashable:
    """Tasks and measured nodes each have an `Op` of their own, so it is not enough to go by that."""
    outputs = tuple((output.shape, output.dtype) for output in node.outputs)
    return node.op, op and op.inputs, outputs, *(getattr(node, key) for key in _FIGURES)


def _kind(node: NodeResult, op: Op | None) -> dict[str, Any]:
    return {
        "op": printable(node.op),
        "inputs": _listed([spec for spec in op.inputs if spec] if op else []),
        "outputs": _listed([TensorSpec(output.shape, output.dtype) for output in node.outputs]),
        **{key: getattr(node, key) for key in _FIGURES},
    }


def _listed(specs: list[TensorSpec]) -> list[str]:
    rest = len(specs) - _MOST_OPERANDS
    shown = [str(spec) for spec in specs[:_MOST_OPERANDS]]
    return [*shown, f"and {rest:,} more"] if rest > 0 else shown


def _critical(prediction: Prediction, position: dict[str, int]) -> list[int]:
    """The critical path, with the transfers between its nodes."""
    path, graph = prediction.critical_path, outcome_of(prediction).graph
    if not prediction.links:
        return [position[name] for name in path]

    def inputs(name: str) -> tuple[str, ...]:
        return prediction.nodes[position[name]].inputs

    def transfers(source: str, reader: str) -> list[str]:
        """A transfer, or a send and its receive."""
        for last in (name for name in inputs(reader) if name not in graph):
            chain = [*(name for name in inputs(last) if name not in graph), last]
            if source in inputs(chain[0]):
                return chain
        return []

    marked = path[:1]
    for earlier, later in pairwise(path):
        marked += [*transfers(earlier, later), later]
    return [position[name] for name in marked]


def _makers(prediction: Prediction) -> dict[str, tuple[int, str]]:
    """The node and the shape of each tensor that is listed at a peak. A node comes before its transfers."""
    devices = prediction.devices.values()
    listed = {tensor.name for device in devices for tensor in device.live_at_peak[:_MOST_LIVE_TENSORS]}
    makers: dict[str, tuple[int, str]] = {}
    for index, node in enumerate(prediction.nodes):
        for output in node.outputs:
            if output.name in listed:
                makers.setdefault(output.name, (index, str(TensorSpec(output.shape, output.dtype))))
    return makers


def _devices(prediction: Prediction, position: dict[str, int]) -> list[dict[str, Any]]:
    outcome = outcome_of(prediction)
    makers = _makers(prediction)
    devices = []
    for index, hardware in enumerate(outcome.timeline.program.cluster.devices):
        device = prediction.devices[hardware.name]
        times, live = zip(*prediction.memory_over_time(hardware.name), strict=True)
        tensors = device.live_at_peak
        here = set(outcome.graph.op_index[(outcome.placement == index) & (outcome.duration_ns > 0)].tolist())
        ops = [outcome.graph.ops[op] for op in sorted(here)]
        devices.append(
            {
                "times": times,
                "live": live,
                "persistent": device.persistent_bytes,
                "peak": device.peak_bytes,
                "beside": device.beside_peak_bytes,
                "capacity": device.capacity_bytes,
                "peakNode": position.get(device.peak_node or ""),
                "atPeak": [
                    (printable(tensor.name), tensor.bytes, *makers.get(tensor.name, (None, None)))
                    for tensor in tensors[:_MOST_LIVE_TENSORS]
                ],
                "restAtPeak": [tensor.bytes for tensor in tensors[_MOST_LIVE_TENSORS:]],
                "bandwidth": hardware.bandwidth,
                "roofs": _roofs(hardware, outcome.engines[index], ops),
            }
        )
    return devices


def _roofs(device: Device, engine: Engine, ops: list[Op]) -> list[tuple[str, float]]:
    """The peak rates that bound these ops, highest first. Grappler's devices state none."""
    types: dict[float, str] = {}
    with suppress(InputError):
        for op in ops:
            for work in pieces(op.work):
                if isinstance(work, Matrix):
                    dtype = matrix_type(with_default_tf32(device, op, engine.tf32), work.dtype)
                    types[device.flops[dtype]] = dtype
            if op.work.vector_flops:
                types.setdefault(vector_rate(device, op), "vector")
    return [(types[rate], rate) for rate in sorted(types, reverse=True)]
