"""What a cost model is, and what it answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from forerun.checks import check_fields, conformed
from forerun.graph.conventions import GrapplerConventions
from forerun.graph.op import Op
from forerun.graph.workload import Policy, Workload
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.placer import Placer

Basis = Literal[
    "measured", "calibrated", "fitted", "borrowed", "roofline", "grappler", "given", "guess", "assumed"
]
_BASES = get_args(Basis)


@dataclass(frozen=True, slots=True)
class Costs:
    """The time of one op, or of many together."""

    execution_ns: int
    compute_ns: int = 0
    memory_ns: int = 0
    basis: Basis = "given"
    inaccurate: bool = False
    ops: int = 1
    ops_with_unknown_shapes: int = 0
    ops_without_rule: int = 0

    def __post_init__(self) -> None:
        if self.basis not in _BASES:
            check_fields(self, "basis")
        if not type(self.execution_ns) is type(self.compute_ns) is type(self.memory_ns) is int:
            for name in ("execution_ns", "compute_ns", "memory_ns"):
                conformed(getattr(self, name), float, f"Costs: {name}")


class CostModel(ABC):
    """Gives the time of an op on a device. It is asked once for each distinct pair, and must not change."""

    name = "custom"
    caveat = ""
    """One sentence on how far its times can be trusted."""
    doubts: Sequence[str] = ()
    """Warnings about all of its times."""
    conventions: GrapplerConventions | None = None
    _host_doubt = 1.7  # hosts and models' own code differ, so a host's time may be off by this factor
    policy: Policy | None = None
    """The default scheduling policy, or None to use the workload's own."""

    def as_run(self, workload: Workload, cluster: Cluster) -> Workload:
        """Override this to rewrite the workload into the graph that your prices apply to."""
        return workload

    def host_ns(self, op: Op, device: Device) -> int:
        """The time that the host CPU, running ahead of the device, takes to launch this op."""
        return 0

    def placer(self, cluster: Cluster) -> Placer:
        return Placer(cluster)

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        """Factors on the latency that hold the truth nine times in ten, given each op's total time in ns."""
        return None

    @abstractmethod
    def price(self, op: Op, device: Device) -> Costs: ...

    def warnings(self, op: Op, device: Device) -> list[str]:
        """Why the price of this op is inaccurate, if the user can do something about it."""
        return []
