"""What a cost model is, and what it answers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Literal

from forerun.graph.op import Op
from forerun.hardware.cluster import Device

Basis = Literal["measured", "calibrated", "fitted", "borrowed", "roofline", "grappler", "given", "guess"]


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


class CostModel(ABC):
    """Prices ops. It is asked once for each distinct op and device, so nothing else may matter."""

    name = "custom"
    caveat = ""
    """One sentence on how far its times can be trusted."""

    @abstractmethod
    def price(self, op: Op, device: Device) -> Costs: ...

    def warnings(self, op: Op, device: Device) -> list[str]:
        """Why the price of this op is inaccurate, if the user can do something about it."""
        return []
