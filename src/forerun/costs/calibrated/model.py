"""The cost models that the calibration of a CPU or of a GPU gives."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import exp, hypot, log
from typing import NamedTuple

import numpy as np

from forerun.costs.calibrated.curves import TRIP, Curves, Kernel, Reading
from forerun.costs.calibrated.file import Calibration, Installed
from forerun.costs.calibrated.stored import calibrate_command, probes_folder
from forerun.costs.model import CostModel, Costs
from forerun.errors import InputError
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.work import Matrix, Unknown
from forerun.hardware.cluster import Device
from forerun.hardware.local import LOCAL, is_processor
from forerun.hardware.resources import disturbance

# The range's parts are standard deviations of the logarithm of the time.
_NINE_IN_TEN = 1.645
_IN_A_MODEL = 0.05  # what no probe shows: a kernel among other kernels, on another day
_SHARED_IN_CLASS = 0.7  # of a curve's error; a model's ops are much alike, so their misses do not cancel
_LASTING_NOISE = 0.5  # the part of the noise between passes that an average of runs keeps
_MISMATCH = 0.15
_ALONE = 0.1
_UNCHECKED_GPU = log(1.25)  # assumed: no probe runs long enough for the GPU to lower its clock
_GUESS_FACTORS = (0.3, 6.0)
_SMALL_FLOPS, _SMALL_RESULT_BYTES = 200_000, 32_768  # below both, the cold call is much of a kernel's time


class Alone(NamedTuple):
    """An op that was timed by itself."""

    time_ns: float
    cpu_share: float


@dataclass(frozen=True, eq=False)
class CalibratedCosts(CostModel):
    """Prices one graph, as its runtime runs it, for the processor that the calibration was made on."""

    name = "calibrated"

    calibration: Calibration
    title: str
    kernels: Callable[[Op], Sequence[Kernel] | None]
    guess: Callable[[Op], Sequence[Kernel]]
    """These three are the runtime's, as its `Calibrator` has them."""
    graph: Graph
    """It decides how much of the model stays in the cache, and which ops run in loops."""
    devices: Sequence[Device]
    installed: Installed
    machine: tuple[str, int]
    """The processor and the cores of the user's own."""
    chosen: bool
    """Whether the user named the calibration, which then stands for its own machine."""
    probed: bool
    alone: Mapping[int, Mapping[Op, Alone]] = field(default_factory=dict)
    """By thread count, the times of ops that were run alone."""

    @cached_property
    def caveat(self) -> str:  # type: ignore[override]
        made = self.calibration
        known = [count for count in self._curves if count in made.threads] or made.threads
        where = made.gpu or f"{made.processor} with {_thread_counts(known)}"
        unchecked = "; such predictions were not checked on a GPU" if made.gpu else ""
        runtime = f"{self.title} {made.runtime_version}"
        return f"calibrated on {made.created[:10]} for {runtime} on {where}{unchecked}"

    @cached_property
    def doubts(self) -> list[str]:  # type: ignore[override]
        made = self.calibration
        doubts = [mismatch for threads in self._curves for mismatch in self._mismatches(threads)]
        if unrest := next((curves.unrest for curves in self._curves.values() if curves.unrest), None):
            doubts.append(f"the machine was busy while it was calibrated ({unrest}); calibrate it when idle")
        shares = (each.cpu_share for times in self.alone.values() for each in times.values())
        if unrest := disturbance(min(shares, default=1)):
            doubts.append(f"the machine was busy while ops were probed ({unrest}); delete {probes_folder()}")
        if self.chosen and not self._made_here and any(device.like == LOCAL for device in self.devices):
            doubts.append(f"the times are for the calibrated machine ({_machine(made)}), not for this one")
        if self.probed and (reason := self._cannot_probe()):
            doubts.append(f"no ops were probed, because {reason}")
        if made.gpu and any(device.tf32 for device in self.devices):
            doubts.append("the calibration was made without TF32, so --tf32 changes nothing")
        return doubts

    def to_probe(self) -> dict[int, list[Op]]:
        """By thread count, the ops that have no curve and can be timed on this machine."""
        known = [] if self._cannot_probe() else [op for op in self.graph.ops if not op.unknown_shapes]
        lacking = {threads: [op for op in known if not self._read(op, threads)] for threads in self._curves}
        return {threads: ops for threads, ops in lacking.items() if ops}

    @property
    def _made_here(self) -> bool:
        processor, cores = self.machine
        return is_processor(self.calibration.processor, processor) and self.calibration.cores == cores

    @cached_property
    def _curves(self) -> dict[int, Curves]:
        counts, model_bytes = sorted(set(map(self._threads, self.devices))), _bytes_in_use(self.graph)
        return {threads: Curves(self.calibration, threads, model_bytes) for threads in counts}

    @cached_property
    def _looped(self) -> set[Op]:
        return {self.graph.ops[index] for index in self.graph.op_index[self.graph.repeats > 1].tolist()}

    def price(self, op: Op, device: Device) -> Costs:
        threads = self._threads(device)
        if alone := self.alone.get(threads, {}).get(op):
            return Costs(round(alone.time_ns), round(alone.time_ns), basis="measured")
        known, reading = self._read(op, threads), self._best_reading(op, threads)
        guessed = not known or op.unknown_shapes or self._runs_hot(op)
        # A kernel that hardly computes spends its time moving data, from the cache if not from memory.
        moving_ns = reading.compute_ns * (not isinstance(op.work, Matrix) and 2 * op.work.flops < op.bytes)
        return Costs(
            round(reading.time_ns),
            round(reading.compute_ns - moving_ns),
            round(reading.memory_ns + moving_ns),
            basis="guess" if guessed else "calibrated",
            inaccurate=guessed,
            ops_with_unknown_shapes=op.unknown_shapes,
            ops_without_rule=isinstance(op.work, Unknown) and not known,
        )

    def warnings(self, op: Op, device: Device) -> list[str]:
        if op.unknown_shapes:
            return []
        if self._read(op, threads := self._threads(device)) and self._runs_hot(op):
            is_outdated = op.facts.trips and not self._curves[threads].read([Kernel(TRIP, {})])
            return [
                "small ops in a loop can run several times faster than calibrated, so their time is a guess; "
                + ("calibrate again, to probe loops too" if is_outdated else "`forerun measure` times them")
            ]
        remedy = "; it cannot be timed alone either" if self.probed else "; --probe times it"
        remedy = "" if self._cannot_probe() else remedy
        return [f"the calibration does not cover this model's {op.type}, so its time is a guess{remedy}"]

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        """Curves miss independently of each other, and the machine's pace moves all of them together."""
        total_ns = sum(time_ns for _, _, time_ns in times)
        misses: dict[str, float] = defaultdict(float)
        guessed, counts = 0.0, set()
        for op, device, time_ns in times:
            if op.unknown_shapes:
                return None  # there is no bound on a size that is not known
            counts.add(threads := self._threads(device))
            if op in self.alone.get(threads, {}):
                misses[op.type] += _ALONE * time_ns / total_ns
            elif (reading := self._read(op, threads)) and not self._runs_hot(op):
                kernels = self.kernels(op)
                name = kernels[0].name if kernels else ""
                misses[name] += _SHARED_IN_CLASS * reading.error * time_ns / total_ns
            else:
                guessed += time_ns / total_ns
        noise = _LASTING_NOISE * max(self._curves[threads].noise for threads in counts)
        mismatches = max(len(self._mismatches(threads)) for threads in counts)
        spread = exp(_NINE_IN_TEN * hypot(_IN_A_MODEL, noise, _MISMATCH * mismatches, *misses.values()))
        low, high = (1 + guessed * (factor - 1) for factor in _GUESS_FACTORS)
        share = min(self._curves[threads].cpu_share for threads in counts)
        low *= share if disturbance(share) else 1
        if self.calibration.gpu:
            low, high = (hypot(log(factor), _UNCHECKED_GPU) for factor in (low / spread, high * spread))
            return exp(-low), exp(high)
        return low / spread, high * spread

    def host_ns(self, op: Op, device: Device) -> int:
        return round(self._best_reading(op, self._threads(device)).host_ns) if self.calibration.gpu else 0

    def _cannot_probe(self) -> str | None:
        if self.calibration.gpu:
            return "the calibration is of a GPU"
        return None if self._made_here else "the calibration is of another machine"

    def _runs_hot(self, op: Op) -> bool:
        """Whether a loop keeps this op in the cache, and the curves are only of kernels that run once."""
        if self.calibration.gpu or op not in self._looped or not (kernels := self.kernels(op)):
            return False
        if op.facts.trips and all(curves.read(kernels) for curves in self._curves.values()):
            return False
        return op.work.flops < _SMALL_FLOPS and sum(spec.bytes for spec in op.outputs) < _SMALL_RESULT_BYTES

    def _threads(self, device: Device) -> int:
        """All the cores of this machine mean all those of the calibrated one, if that is another."""
        made = self.calibration
        carried = self.chosen and not self._made_here and device.like == LOCAL
        if device.threads is None or (carried and device.threads == self.machine[1] not in made.threads):
            return max(made.threads)
        return device.threads

    def _read(self, op: Op, threads: int, *, roughly: bool = False) -> Reading | None:
        """The first trip of a loop finds nothing in the cache. Without curves of loops it stands for all."""
        kernels, curves = self.kernels(op), self._curves[threads]
        reading = None if kernels is None else curves.read(kernels, roughly=roughly)
        if not op.facts.trips:
            return reading
        first = self._read(op.with_facts(trips=0), threads, roughly=roughly)
        if not first or not reading:
            return first
        pairs = zip(first, reading, strict=True)
        return Reading(*(later + (once - later) / op.facts.trips for once, later in pairs))

    def _best_reading(self, op: Op, threads: int) -> Reading:
        """Off its own curves, even if they lack a term; or else off those of its nearest relatives."""
        reading = self._read(op, threads, roughly=True)
        if reading := reading or self._curves[threads].read(self.guess(op), roughly=True):
            return reading
        raise InputError(f"the calibration does not cover {op.type}; calibrate again")

    def _mismatches(self, threads: int) -> list[str]:
        made, here = self.calibration, self.installed
        found, command = [], calibrate_command(made.runtime, made.provider)
        if threads not in made.threads:
            remedy = f"`{command} --threads {threads}` adds that"
            found.append(f"for {_thread_counts(made.threads)}, not {threads} ({remedy})")
        if not self.chosen and not self._made_here:
            found.append(f"of another machine ({_machine(made)}; run `{command}` here)")
        if made.runtime_version != here.version:
            found.append(f"of {self.title} {made.runtime_version}, and {here.version} is installed")
        if made.channel_block != here.channel_block:
            found.append(
                f"for channel blocks of {made.channel_block}, and here they are {here.channel_block}"
            )
        return [f"the calibration is {mismatch}, so the range is wider" for mismatch in found]


def _thread_counts(counts: Collection[int]) -> str:
    return f"{' and '.join(map(str, sorted(counts)))} thread{'s' * (max(counts) > 1)}"


def _machine(calibration: Calibration) -> str:
    return f"{calibration.processor}, {calibration.cores} cores"


def _bytes_in_use(graph: Graph) -> int:
    """What one run keeps coming back to: the weights of its matrix work, and its largest op's tensors."""
    nodes = np.bincount(graph.op_index, minlength=len(graph.ops)).tolist()
    weights = most = 0
    for op, count in zip(graph.ops, nodes, strict=True):
        if op.inputs:
            stored = sum(spec.bytes for i, spec in enumerate(op.inputs) if spec and i in op.constant_inputs)
            weights += count * stored * isinstance(op.work, Matrix)
            most = max(most, op.bytes - stored)
    return weights + most
