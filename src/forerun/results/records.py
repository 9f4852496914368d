"""The plain records that a prediction is made of. Their fields are the keys of its JSON."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, TypeVar, cast

from forerun.costs.model import Basis
from forerun.hardware.cluster import excess_bytes

Bound = Literal["compute", "memory", "launch", "network"]


_Value = TypeVar("_Value")


class _Deferred(Generic[_Value]):
    """A field that may be given as a function, which is called when the field is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, record: object, value: _Value | Callable[[], _Value]) -> None:
        vars(record)[self._name] = value

    def __get__(self, record: object, owner: type) -> _Value:
        if record is None:
            raise AttributeError(self._name)  # so that the field has no default
        if callable(value := vars(record)[self._name]):
            value = vars(record)[self._name] = value()
        return cast(_Value, value)


@dataclass(frozen=True)
class Totals:
    """The model as written, cut to its fetches, whatever the device."""

    ops: int
    flops: int
    matrix_flops: int
    parameters: int
    parameter_bytes: int


@dataclass(frozen=True)
class OutputResult:
    """A tensor that a node writes."""

    name: str
    """The name of the tensor."""
    shape: tuple[int | None, ...] | None
    dtype: str
    bytes: int
    freed_ns: int | None
    """When its memory is released. It is None if the tensor stays to the end or takes no memory."""


@dataclass(frozen=True)
class NodeResult:
    """A node or a transfer. The earliest and latest start assume unlimited slots and links."""

    name: str
    op: str
    layer: str
    device: str
    ready_ns: int
    """When its inputs had arrived."""
    start_ns: int
    end_ns: int
    earliest_start_ns: int
    """The earliest that it could start, given its dependencies alone."""
    latest_start_ns: int
    """The latest that it could start without lengthening the critical path."""
    slack_ns: int
    """How much later it could start without lengthening the critical path."""
    flops: int
    matrix_flops: int
    bytes: int
    """The bytes that it reads and writes."""
    weight_bytes: int
    """The size of the weights that it holds, or is the first to read."""
    formula: str
    """The formula for its FLOPs."""
    repeats: int
    """How often it runs, which is more than once in a loop."""
    basis: Basis
    """Where its time comes from, such as `fitted`, `calibrated` or `guess`."""
    bound: Bound | None
    """Whether `compute`, `memory`, `launch` or, for a collective, the `network` limits it."""
    folded: bool
    """Whether it is computed before the run, and so takes no time."""
    origins: tuple[str, ...]
    """The user's nodes whose work it does, where the runtime rewrote the graph."""
    inputs: tuple[str, ...]
    """The nodes and transfers that it waits for."""
    outputs: tuple[OutputResult, ...]


@dataclass(frozen=True)
class LiveTensor:
    name: str
    bytes: int


@dataclass(frozen=True)
class DeviceResult:
    """What one device does in a run."""

    busy_ns: int
    """The time of its nodes. Where streams overlap, no more count at once than it has slots."""
    peak_bytes: int
    """`persistent_bytes` plus the most that is live at once."""
    persistent_bytes: int
    """The weights, and all else that stays for the whole run."""
    fits: bool
    """Whether the peak and the runtime's own memory together fit in the capacity."""
    capacity_bytes: int | None
    """Its memory, or None if there is no limit."""
    reserved_bytes: int
    """The runtime's own share of the capacity; `fits` allows for it, and `peak_bytes` leaves it out."""
    overhead_bytes: dict[str, int]
    """What the runtime needs on top of the peak at some time. `fits` allows for the largest. Under a
    calibration of ONNX Runtime, `arena` is 16 MiB and the live peak again, and `loading` is 16 MiB and the
    weights again, less the live peak. Both are rules of thumb.
    """
    peak_node: str | None
    """The node that starts when memory reaches its peak."""
    live_at_peak: _Deferred[tuple[LiveTensor, ...]] = _Deferred()
    """The tensors that are live at the peak, largest first. With the persistent bytes they add up to it."""
    rates: dict[str, float] = field()  # type: ignore[misc]  # _Deferred is no default
    """The rates assumed for the device: FLOP/s by type, bandwidth, slots and threads."""
    time_by_op_ns: dict[str, int] = field()  # type: ignore[misc]
    """The time spent in each op type."""
    order: _Deferred[tuple[str, ...]] = _Deferred()
    """The names of its nodes, in the order in which they run."""
    stands_for: int = field(default=1, kw_only=True)
    """The number of devices in a parallel layout that do this same work."""

    @property
    def beside_peak_bytes(self) -> int:
        """The memory that the runtime needs on top of the peak, which `fits` allows for."""
        return self.reserved_bytes + max(self.overhead_bytes.values(), default=0)

    @property
    def short_bytes(self) -> int:
        """How much more memory the device would need, or 0 if the model fits."""
        return max(
            excess_bytes(self.peak_bytes, self.overhead_bytes, self.reserved_bytes, self.capacity_bytes), 0
        )


@dataclass(frozen=True)
class LinkResult:
    """What one direction of a link carries in a run."""

    busy_ns: int
    bytes: int
    transfers: int


@dataclass(frozen=True)
class Share:
    """The nodes of one op type or one layer, added up."""

    name: str
    nodes: int
    time_ns: int
    flops: int
    bound: Bound | None
    """What limits most of that time."""


_SCALARS = (int, str, type(None), bool, float)


def plain(value: Any) -> Any:
    """Records as dictionaries and tuples as lists, ready for JSON."""
    if isinstance(value, (tuple, list)):
        return [item if type(item) in _SCALARS else plain(item) for item in value]
    if isinstance(value, _SCALARS):
        return value
    if callable(value):  # a deferred field
        return plain(value())
    items = (value if isinstance(value, dict) else vars(value)).items()
    return {key: item if type(item) in _SCALARS else plain(item) for key, item in items}
