"""Any costs, on the graph and with the buffers that ONNX Runtime really uses."""

from collections.abc import Sequence
from dataclasses import replace

from forerun.costs.model import CostModel, Costs
from forerun.graph.op import Op
from forerun.graph.work import View
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster, Device


class OnRuntimeGraph(CostModel):
    """Without `recycling`, as under enable_mem_reuse=False, no dead buffer is held for a later tensor."""

    def __init__(self, costs: CostModel, *, recycling: bool = True) -> None:
        self.costs, self._recycling = costs, recycling
        self.name, self.caveat = costs.name, costs.caveat

    def for_one_workload(self) -> CostModel:
        return OnRuntimeGraph(self.costs.for_one_workload(), recycling=self._recycling)

    def settle(self, workload: Workload) -> Workload:
        return self.costs.settle(workload)

    def as_run(self, workload: Workload, cluster: Cluster) -> Workload:
        from forerun.runtimes.onnxruntime.as_run import as_run

        ran = self.costs.as_run(workload, cluster)
        self.caveat = self.costs.caveat
        ran = ran if ran.origins else as_run(ran)
        return ran if self._recycling else replace(ran, reuses=in_place_only(ran))

    def price(self, op: Op, device: Device) -> Costs:
        return self.costs.price(op, device)

    def host_ns(self, op: Op, device: Device) -> int:
        return self.costs.host_ns(op, device)

    def warnings(self, op: Op, device: Device) -> list[str]:
        return self.costs.warnings(op, device)

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        return self.costs.relative_range(times)

    def overheads(self, device: Device, persistent_bytes: int, live_bytes: int) -> dict[str, int]:
        return self.costs.overheads(device, persistent_bytes, live_bytes)


def in_place_only(workload: Workload) -> dict[str, str]:
    """Of the workload's reuses, those in which a node writes over its own input."""
    if not workload.reuses:
        return {}
    buffers: dict[str, str] = {}
    in_place: dict[str, str] = {}
    for node in workload.graph:
        if node.inputs and node.outputs and isinstance(node.op.work, View):
            buffers[node.outputs[0]] = buffers.get(node.inputs[0], node.inputs[0])
        for tensor in node.outputs:
            if buffer := workload.reuses.get(tensor):
                buffers[tensor] = buffer
                in_place.update((tensor, read) for read in node.inputs if buffers.get(read, read) == buffer)
    return in_place
