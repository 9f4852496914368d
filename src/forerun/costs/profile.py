"""A saved measurement, and the cost model that prices from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from forerun.costs.model import CostModel, Costs
from forerun.costs.roofline import Roofline
from forerun.files import write_atomically
from forerun.formats.runtimes import CPU, plain_provider
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.work import Free
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Device
from forerun.units import format_bytes
from forerun.validation import read_stored

_FLOPS_PER_BYTE = 5  # where a processor turns from memory-bound to compute-bound, if it states no rates


def apportion(total: int, weights: Mapping[str, float]) -> dict[str, int]:
    """Whole numbers in these proportions that add up to `total` exactly."""
    shares: dict[str, int] = {}
    given, reached, whole = 0, 0.0, sum(weights.values())
    for name, weight in weights.items():
        reached += weight
        shares[name] = (total if len(shares) == len(weights) - 1 else round(total * reached / whole)) - given
        given += shares[name]
    return shares


def effort(op: Op) -> float:
    """A rough measure by which to share a fused kernel's time among the ops in it."""
    return op.work.flops + _FLOPS_PER_BYTE * op.bytes + 1


class MeasuredCosts(CostModel):
    """Answers with the time that a pass gave each op. One without a time gets the roofline's, as a guess."""

    name = "measured"

    def price(self, op: Op, device: Device) -> Costs:
        if op.facts.measured_ns is None and not (op.implicit or isinstance(op.work, Free)):
            return replace(Roofline().price(op, device), basis="guess", inaccurate=True)
        time_ns, rate = op.facts.measured_ns or 0, device.flops.get("float32")
        compute = op.work.flops
        memory = op.bytes * (rate / device.bandwidth if rate and device.bandwidth else _FLOPS_PER_BYTE)
        scale = max(time_ns - device.launch_ns, 0) / (max(compute, memory) or 1)
        return Costs(
            time_ns,
            int(compute * scale),
            int(memory * scale),
            basis="measured",
            inaccurate=op.unknown_shapes,
            ops_with_unknown_shapes=op.unknown_shapes,
        )


_MOST_BYTES = 1 << 30
_MOST_GUESSED = 0.02  # of the time, for a range
_ON_CPU = (CPU, "dnnl", "xnnpack", "openvino")

_Amount = Annotated[int, Field(ge=0, lt=2**62)]


class ProfiledNode(BaseModel):
    op: str
    outputs: list[str]
    """Types and shapes, by which a model of another size is told."""
    time_ns: _Amount
    """Of all its repeats."""
    repeats: Annotated[int, Field(ge=1)] = 1


class Conditions(BaseModel):
    runtime: str
    runtime_version: str
    provider: str
    processor: str
    """The GPU, if the runtime names one."""
    threads: _Amount
    concurrency: _Amount

    @property
    def on_cpu(self) -> bool:
        return plain_provider(self.provider) in _ON_CPU

    def __str__(self) -> str:
        provider = self.provider.removesuffix("ExecutionProvider")
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        at_once = f", {self.concurrency} runs at once" if self.concurrency > 1 else ""
        return f"{self.runtime} {self.runtime_version}, {provider}, {threads}{at_once}"


class Profile(BaseModel):
    """Times are by the user's own nodes, so that reading one takes no runtime and no weights."""

    format: Literal["forerun-profile"] = "forerun-profile"
    version: int = 1
    model: str
    conditions: Conditions
    latency_ns: _Amount
    latency_range_ns: tuple[_Amount, _Amount] | None
    peak_bytes: _Amount | None
    noisy: bool
    shapes: dict[str, list[_Amount]]
    branches: dict[str, bool]
    trips: dict[str, _Amount]
    nodes: dict[str, ProfiledNode]
    result: dict[str, Any] | None = None
    """What `--json` prints, for `diff`."""

    def save(self, path: Path) -> None:
        write_atomically(path, self.model_dump_json() + "\n")


def profiled_nodes(written: Graph, as_run: Workload, time_ns: dict[str, int]) -> dict[str, ProfiledNode]:
    """Share each kernel's time among the nodes whose work it does."""
    weights: Counter[str] = Counter()
    for kernel, kernel_ns in time_ns.items():
        origins = [written[name] for name in as_run.origins.get(kernel) or [kernel] if name in written]
        efforts = {node.name: effort(node.op) for node in origins if node.inputs}
        for name, share in apportion(kernel_ns, efforts).items():
            weights[name] += share
    shares = apportion(sum(time_ns.values()), {name: share for name, share in weights.items() if share})
    return {
        node.name: ProfiledNode(
            op=node.op.type,
            outputs=list(map(str, node.op.outputs)),
            time_ns=shares.get(node.name, 0),
            repeats=node.repeats,
        )
        for node in written
    }


def read_profile(path: Path) -> Profile:
    writer = "forerun measure MODEL -o FILE"
    return read_stored(path, Profile, what="a profile", writer=writer, most_bytes=_MOST_BYTES)


class ProfileCosts(MeasuredCosts):
    name = "profile"

    def __init__(self, profile: Profile) -> None:
        self._profile = profile
        self.caveat = f"times were measured with {profile.conditions} on {profile.conditions.processor}"
        if profile.peak_bytes is not None:
            self.caveat += (
                f"; memory is simulated, and its measured peak was {format_bytes(profile.peak_bytes)}"
            )

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        """The measurement's, which says nothing of guesses."""
        ends, latency_ns = self._profile.latency_range_ns, self._profile.latency_ns
        guessed_ns = sum(time_ns for op, _, time_ns in times if op.facts.measured_ns is None)
        if not ends or not latency_ns or guessed_ns > _MOST_GUESSED * sum(entry[2] for entry in times):
            return None
        return ends[0] / latency_ns, ends[1] / latency_ns
