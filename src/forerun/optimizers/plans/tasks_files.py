"""The task graph of a plan."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from forerun.errors import InputError
from forerun.formats.tasks import FORMAT
from forerun.graph.graph import CONTROL, Graph
from forerun.graph.work import Given
from forerun.graph.workload import Bindings, Workload
from forerun.optimizers.plans.files import ModelFiles


class TaskFiles(ModelFiles):
    suffix = ".json"
    to_carry_out = "its tasks.json lists the tasks in order, each with its device"

    def write(self, workload: Workload, path: Path) -> Bindings:
        tasks = ",\n".join(map(json.dumps, _tasks(workload.graph)))
        path.write_text(f'{{"format": "{FORMAT}", "version": 1, "tasks": [\n{tasks}\n]}}\n', encoding="utf-8")
        return Bindings(feeds=workload.feeds, fetches=workload.fetches)


def _tasks(graph: Graph) -> Iterator[dict[str, Any]]:
    """From the graph's columns, which is several times faster than node by node."""
    names, ops = graph.names, [graph.ops[index] for index in graph.op_index.tolist()]
    inputs = [
        {"task": names[node], "bytes": 0 if port == CONTROL else ops[node].outputs[port].bytes}
        if port
        else names[node]
        for node, port in zip(graph.input_node.tolist(), graph.input_port.tolist(), strict=True)
    ]
    starts, devices = graph.input_start.tolist(), graph.device_index.tolist()
    for node, (name, op) in enumerate(zip(names, ops, strict=True)):
        if not isinstance(op.work, Given):
            raise InputError(f'"{name}" has no time of its own, so it cannot be written as a task')
        optional = {
            "inputs": inputs[starts[node] : starts[node + 1]],
            "output_bytes": op.outputs and op.outputs[0].bytes,
            "persistent_bytes": op.persistent_bytes,
            "device": graph.device_names[devices[node]],
            "group": graph.groups and graph.groups[node],
        }
        time_ns = dict(op.work.time_ns) if isinstance(op.work.time_ns, Mapping) else op.work.time_ns
        yield {"name": name, "time_ns": time_ns} | {key: value for key, value in optional.items() if value}
