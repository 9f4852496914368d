"""The task graph of a plan."""

import json
from collections.abc import Mapping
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

    def write(self, workload: Workload, path: Path) -> Bindings:
        graph = workload.graph
        tasks = ",\n".join(json.dumps(_task(graph, position)) for position in range(len(graph)))
        path.write_text(f'{{"format": "{FORMAT}", "version": 1, "tasks": [\n{tasks}\n]}}\n', encoding="utf-8")
        return Bindings(feeds=workload.feeds, fetches=workload.fetches)


def _task(graph: Graph, position: int) -> dict[str, Any]:
    name, op = graph.names[position], graph.op_at(position)
    if not isinstance(op.work, Given):
        raise InputError(f'"{name}" has no time of its own, so it cannot be written as a task')
    inputs = [
        {"task": graph.names[node], "bytes": 0 if port == CONTROL else graph.op_at(node).outputs[port].bytes}
        if port
        else graph.names[node]
        for node, port in graph.inputs_at(position)
    ]
    optional = {
        "inputs": inputs,
        "output_bytes": sum(spec.bytes for spec in op.outputs[:1]),
        "persistent_bytes": op.persistent_bytes,
        "device": graph.device_names[graph.device_index[position]],
        "group": graph.groups and graph.groups[position],
    }
    time_ns = dict(op.work.time_ns) if isinstance(op.work.time_ns, Mapping) else op.work.time_ns
    return {"name": name, "time_ns": time_ns} | {key: value for key, value in optional.items() if value}
