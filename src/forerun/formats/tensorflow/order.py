"""Put a body in topological order, setting aside the edges that close its loops."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from forerun.formats.tensorflow import kinds
from forerun.formats.tensorflow.body import Body
from forerun.graph.graph import CONTROL, cycle_error
from forerun.graph.walks import offsets, owners, topological_order


def in_order(body: Body) -> Body:
    """Each Exit also comes after its loop's NextIterations, so that the loop is known by then."""
    body = _data_first(_with_edges(body, _rendezvous(body)))
    if not body.of_types(kinds.NEXT_ITERATIONS):
        return _sorted(body, body)
    body = _without_back_edges(body)
    body = _sorted(body, body)
    ends = defaultdict(list)
    for merge, end in body.back_edges.items():
        ends[loop_of(body, merge)].append(end)
    waits = [(node, end) for node in body.of_types(kinds.EXITS) for end in ends[loop_of(body, node)]]
    return _sorted(body, _with_edges(body, waits))


def loop_of(body: Body, node: int) -> str:
    """The frame of a loop's own Merge, Switch or Exit."""
    through = kinds.IDENTITIES | kinds.SWITCHES | kinds.MERGES
    for source in body.data_at(node)[:1]:
        return str(body.kind_at(body.origin(source, through).node).attributes.get("frame_name", ""))
    return ""


def _sorted(body: Body, constraints: Body) -> Body:
    if (constraints.input_node < owners(constraints.input_start)).all():
        return body
    order, acyclic = topological_order(constraints.input_start, constraints.input_node)
    if not acyclic:
        raise cycle_error([body.names[node] for node in order.tolist()])
    return body.take(order)


def _rendezvous(body: Body) -> list[tuple[int, int]]:
    """A receive that is already in the graph waits for the send of the same tensor."""
    sends = {body.kind_at(n).attributes.get("tensor_name"): n for n in body.of_types({"_Send", "_HostSend"})}
    wanted = {n: body.kind_at(n).attributes.get("tensor_name") for n in body.of_types({"_Recv", "_HostRecv"})}
    return [(node, sends[tensor]) for node, tensor in wanted.items() if tensor in sends]


def _with_edges(body: Body, waits: list[tuple[int, int]]) -> Body:
    if not waits:
        return body
    readers, sources = np.array(sorted(waits), np.int32).T
    places = body.input_start[readers + 1]
    return replace(
        body,
        input_start=offsets(np.diff(body.input_start) + np.bincount(readers, minlength=len(body))),
        input_node=np.insert(body.input_node, places, sources),
        input_port=np.insert(body.input_port, places, CONTROL),
    )


def _data_first(body: Body) -> Body:
    rank = 2 * owners(body.input_start) + (body.input_port == CONTROL)
    if (rank[1:] >= rank[:-1]).all():
        return body
    order = np.argsort(rank, kind="stable")
    return replace(body, input_node=body.input_node[order], input_port=body.input_port[order])


def _without_back_edges(body: Body) -> Body:
    readers = owners(body.input_start)
    back = np.isin(readers, body.of_types(kinds.MERGES))
    back &= np.isin(body.input_node, body.of_types(kinds.NEXT_ITERATIONS))
    return replace(
        body,
        input_start=offsets(np.bincount(readers[~back], minlength=len(body))),
        input_node=body.input_node[~back],
        input_port=body.input_port[~back],
        back_edges=dict(zip(readers[back].tolist(), body.input_node[back].tolist(), strict=True)),
    )
