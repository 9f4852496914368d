"""A model on a fleet under an engine, and what that makes of a load."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import exp
from typing import NamedTuple, cast

import numpy as np

from forerun.compiled import Floats
from forerun.costs.gpu.model import GpuCosts
from forerun.costs.gpu.parts import PARTS
from forerun.errors import InputError
from forerun.estimate.parallel import tensor_sizes
from forerun.formats.hf import HfModel
from forerun.graph.mesh import Mesh
from forerun.graph.workload import Workload
from forerun.hardware.cluster import MAX_DEVICES
from forerun.hardware.constants import serving_constants
from forerun.hardware.network import Fleet
from forerun.serve.loads import Load
from forerun.serve.replica import NoRoomError, Replica, Run
from forerun.serve.settings import Settings, server_of
from forerun.serve.steps import StepTable
from forerun.units import format_bytes, format_time

_FEWEST_TO_SATURATE, _MOST_TO_SATURATE, _ROUNDS_TO_SATURATE = 240, 12_000, 6
_BISECTIONS = 9
_STOPS = ("the load", "GPU time", "--max-num-seqs", "the KV cache")


class Limits(NamedTuple):
    """On the 99th percentile, in nanoseconds."""

    max_ttft: int | None = None
    max_tpot: int | None = None


@dataclass(frozen=True, eq=False)
class Served:
    """The runs of all replicas, as `vllm bench serve` defines their figures."""

    runs: list[Run]

    def _joined(self, name: str) -> Floats:
        return np.concatenate([getattr(run, name) for run in self.runs])

    @cached_property
    def ttft_ns(self) -> Floats:
        return self._joined("first_ns") - self._joined("arrival_ns")

    @cached_property
    def request_ns(self) -> Floats:
        return self._joined("last_ns") - self._joined("arrival_ns")

    @cached_property
    def tpot_ns(self) -> Floats:
        """Of the requests that have a second token."""
        later = self._joined("generated") - 1
        return (self.request_ns - self.ttft_ns)[later > 0] / later[later > 0]

    @property
    def duration_ns(self) -> float:
        return float(
            max(run.last_ns.max() for run in self.runs) - min(run.arrival_ns[0] for run in self.runs)
        )

    def misses(self, limits: Limits) -> Iterator[str]:
        figures = ("time to first token", self.ttft_ns), ("time per token", self.tpot_ns)
        for flag, limit, (what, times_ns) in zip(("--max-ttft", "--max-tpot"), limits, figures, strict=True):
            if limit is not None and len(times_ns) and (found := np.percentile(times_ns, 99)) > limit:
                over = f"over {flag} {format_time(limit)}"
                yield f"the 99th percentile of the {what} is {format_time(found)}, {over}"


@dataclass(frozen=True, eq=False)
class Deployment:
    workload: Workload
    """Of a decoding step, in the engine and the types that were asked for."""
    fleet: Fleet
    mesh: Mesh
    settings: Settings
    longest: int
    table: StepTable
    constants: Mapping[str, float] = field(default_factory=serving_constants)
    scales: Mapping[str, float] = field(default_factory=dict)
    """On the parts of its steps, beyond the engine's own."""

    @cached_property
    def replica(self) -> Replica:
        device, model = self.fleet.device, cast(HfModel, self.workload.model)
        server = server_of(self.workload.bindings.engine or "", device, self.settings)
        return Replica(
            self.table, server, self.settings, device, self.mesh, model.facts.vocabulary, self.longest
        )

    @property
    def has_room(self) -> bool:
        return self.replica.cache_bytes.min() > 0 and self.replica.room_tokens >= self.longest

    def check_room(self, *, suggest: bool = True) -> None:
        cache, memory = self.replica.allocated_bytes, self.fleet.device.memory
        if self.has_room and memory and (cache + self.replica.weight_bytes).max() > memory:
            raise NoRoomError(
                f"--num-gpu-blocks-override asks for a cache of {format_bytes(cache.max())}, and the device "
                f"has {format_bytes(memory)} for that and the weights; lower it"
            )
        if self.has_room:
            return
        replica, where = (
            self.replica,
            f"{self.mesh.flags} on {self.fleet.device.like or self.fleet.device.name}",
        )
        weights = f"{format_bytes(replica.weight_bytes.max())} of weights on a device"
        if replica.cache_bytes.min() > 0:
            cause = (
                f"the KV cache holds {replica.room_tokens:,} tokens, and a request may have {self.longest:,}"
            )
        else:
            cause = f"{weights} leave no room for a KV cache"
        remedy = self._nearest_with_room() if suggest else ""
        if self.settings.max_model_len and replica.room_tokens > 0:
            remedy = f"--max-model-len {replica.room_tokens} fits" + (f", and {remedy}" if remedy else "")
        error = NoRoomError(
            f"with {where}, {cause}; {remedy or 'quantise it with --dtype, or take larger GPUs'}"
        )
        error.weight_bytes, error.cache_bytes = (
            int(replica.weight_bytes.max()),
            int(replica.cache_bytes.min()),
        )
        raise error

    def _nearest_with_room(self) -> str:
        if self.settings.num_gpu_blocks_override:
            return "raise --num-gpu-blocks-override"
        mesh, whole = self.mesh, int(self.replica.weight_bytes.sum()) * self.mesh.tp
        server = min(self.fleet.tiers[0].size, 8) if self.fleet.tiers else 1
        sizes = [size for size in tensor_sizes(self.workload, server) if not server % size]
        larger = [Mesh(tp) for tp in sizes] + [Mesh(sizes[-1], pp) for pp in (2, 3, 4, 6, 8, 16)]
        for other in larger:
            is_worth_trying = other.devices > mesh.tp * mesh.pp and whole / other.devices < (
                self.fleet.device.memory or 0
            )
            if is_worth_trying and other.devices <= MAX_DEVICES:
                fleet = self.fleet._replace(size=max(other.devices, self.fleet.size))
                try:
                    if not replace(
                        self, fleet=fleet, mesh=other, table=StepTable(self.workload, fleet, other)
                    ).has_room:
                        continue
                except InputError:
                    continue
                on = f"--on {other.devices}x{fleet.device.like or fleet.device.name} " * (
                    other.devices > self.fleet.size
                )
                return f"the nearest layout that fits is {on}{other.flags}"
        return ""

    def _run(self, load: Load, slowness: float) -> Run:
        scales = {part: slowness * self.scales.get(part, 1) for part in PARTS}
        constants = {key: value * slowness for key, value in self.constants.items() if key.endswith("_ns")}
        return self.replica.run(load, constants, scales)

    def serve(self, load: Load, slowness: float = 1) -> Served:
        """`slowness` multiplies all times of the engine."""
        shares = (load.share(replica, self.mesh.dp) for replica in range(self.mesh.dp))
        return Served([self._run(share, slowness) for share in shares if len(share)])

    def saturated(self, load: Load, slowness: float = 1) -> tuple[float, str]:
        """The most requests a second that all replicas keep up with, and what holds them to that."""
        replica, mean = self.replica, float((load.input_tokens + load.output_tokens).mean())
        at_once = min(replica.server.most_running, replica.room_tokens / mean + 1)
        count = 0
        # Requests that share a prefix take less room, so more may run at once than was thought.
        while count < min(_ROUNDS_TO_SATURATE * at_once / 2, _MOST_TO_SATURATE):
            count = int(np.clip(_ROUNDS_TO_SATURATE * at_once, _FEWEST_TO_SATURATE, _MOST_TO_SATURATE))
            run = self._run(load.at_once(count), slowness)
            at_once = run.samples[:, 2].max()
        # Between filling up and draining, it keeps a steady pace, though in waves.
        ends_ns = np.sort(run.last_ns)[
            : max(int(np.count_nonzero(run.last_ns <= run.first_ns.max())), count // 2)
        ]
        seconds_each = np.polyfit(np.arange(len(ends_ns)), ends_ns / 1e9, 1)[0]
        rate = (
            1 / seconds_each if seconds_each > 0 and count >= 2 * at_once else count * 1e9 / run.last_ns.max()
        )
        return self.mesh.dp * float(rate), _STOPS[1 + int(run.stopped_ns[1:].argmax())]

    def highest_rate(self, load: Load, limits: Limits, capacity: float, seed: int) -> float:
        """That meets the limits, to within 1%; 0 if none does."""

        def meets(rate: float) -> bool:
            return not any(self.serve(load.at_rate(rate, seed)).misses(limits))

        low, high = capacity / 256, capacity
        if limits == Limits() or meets(high):
            return capacity
        if not meets(low):
            return 0
        for _ in range(_BISECTIONS):
            middle = (low * high) ** 0.5
            low, high = (middle, high) if meets(middle) else (low, middle)
        return low

    @property
    def crosses_servers(self) -> bool:
        return self.mesh.tp * self.mesh.coupled > self.fleet.server

    @property
    def is_inaccurate(self) -> bool:
        return self.table.is_inaccurate or self.crosses_servers

    @property
    def spread(self) -> float:
        """The factor on the engine's times that holds seven in eight whole runs."""
        return exp(self.constants["spread.steps" if self.table.is_measured else "spread.steps, borrowed"])


def deployed(
    workload: Workload,
    fleet: Fleet,
    sizes: Mapping[str, int],
    settings: Settings,
    longest: int,
    table: StepTable | None = None,
) -> Deployment:
    """`sizes` has those that were given. Tensors, and then copies, take the devices that are left."""
    if not GpuCosts.serves(fleet.device):
        raise InputError(
            f"{fleet.device.name} is not a GPU with known rates; name one with --on, as in --on 4xh100-sxm"
        )
    server_of(workload.bindings.engine or "", fleet.device, settings)  # refuses an engine that serves nothing
    pp, dp = sizes.get("pp", 1), sizes.get("dp", 1)
    left = max(min(fleet.size // (pp * dp), fleet.server), 1)
    tp = sizes.get("tp") or max(size for size in tensor_sizes(workload, left) if not left % size)
    mesh = Mesh(tp, pp, sizes.get("dp") or max(fleet.size // (tp * pp), 1), sizes.get("ep", 1))
    return Deployment(workload, fleet, mesh, settings, longest, table or StepTable(workload, fleet, mesh))
