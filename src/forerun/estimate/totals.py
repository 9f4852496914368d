"""Counting a model as it is written."""

import numpy as np

from forerun.estimate.results import Totals
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.work import Weight


def count(graph: Graph) -> Totals:
    """In Python integers, since a training run's FLOPs pass int64."""
    nodes = np.bincount(graph.op_index, minlength=len(graph.ops)).tolist()
    runs = list(nodes)
    for node in np.flatnonzero(graph.repeats > 1).tolist():
        runs[graph.op_index[node]] += int(graph.repeats[node]) - 1
    ops = flops = matrix_flops = parameters = parameter_bytes = 0
    for op, node_count, run_count in zip(graph.ops, nodes, runs, strict=True):
        ops += 0 if op.implicit else node_count
        flops += op.work.flops * run_count
        matrix_flops += op.work.matrix_flops * run_count
        if isinstance(op.work, Weight):
            parameters += op.work.parameters * node_count
            parameter_bytes += stored_bytes(op) * node_count
    return Totals(ops, flops, matrix_flops, parameters, parameter_bytes)


def stored_bytes(op: Op) -> int:
    return op.work.handle_bytes + sum(spec.bytes for spec in op.outputs) if isinstance(op.work, Weight) else 0
