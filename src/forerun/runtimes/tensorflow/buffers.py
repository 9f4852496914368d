"""What TensorFlow's CPU kernels do with memory, which they take from the C library one tensor at a time."""

from collections import Counter
from collections.abc import Mapping, Sequence

from forerun.graph.graph import Node
from forerun.graph.work import Elementwise, Free
from forerun.runtimes.heap import ALWAYS_MAPPED, LEAST_MAPPED

_FRAGMENTATION = 1.25
_LEAST_GROWTH = 1 << 20  # smaller steps are gathered, or each would pay for a mapping of its own


def in_place(nodes: Sequence[Node], fetches: Sequence[str]) -> dict[str, str]:
    """An elementwise kernel writes over an input that it alone reads."""
    readers = Counter([*fetches, *(tensor for node in nodes for tensor in node.inputs)])
    made = {node.outputs[0]: node.op.outputs[0] for node in nodes if _allocates(node)}
    return {
        node.outputs[0]: tensor
        for node in nodes
        if isinstance(node.op.work, Elementwise) and node.outputs
        for tensor in reversed(node.inputs)
        if readers[tensor] == 1 and made.get(tensor) == node.op.outputs[0]
    }


def _allocates(node: Node) -> bool:
    return bool(node.outputs) and not isinstance(node.op.work, Free)


def fresh_bytes(nodes: Sequence[Node], reuses: Mapping[str, str]) -> dict[str, int]:
    """By node. A model whose heap is given back after each run pays for its pages as it grows again."""
    sizes = (spec.bytes for node in nodes for spec in node.op.outputs)
    largest = max((size for size in sizes if size < ALWAYS_MAPPED), default=0)
    last_reader = {tensor: node.name for node in nodes for tensor in node.inputs}
    mapped, growth, held = {}, {}, dict[str, int]()
    live = peak = 0
    for node in nodes:
        if _allocates(node):
            tensor, size = node.outputs[0], node.op.outputs[0].bytes
            if tensor in reuses:
                held[tensor] = held.pop(reuses[tensor], 0)
            elif size >= ALWAYS_MAPPED:
                mapped[node.name] = size
            else:
                held[tensor], live = size, live + size
        if live >= peak + _LEAST_GROWTH:
            growth[node.name], peak = live - peak, live
        live -= sum(held.pop(tensor, 0) for tensor in node.inputs if last_reader[tensor] == node.name)
    return mapped | growth if peak * _FRAGMENTATION > 2 * max(largest, LEAST_MAPPED) else mapped
