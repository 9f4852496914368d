"""GPU times of whole models under an engine: its defaults, its host, and what whole runs showed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from forerun.costs.gpu.model import GpuCosts
from forerun.costs.gpu.parts import scale_by_part, shares_of
from forerun.costs.gpu.terms import Load, Term, term_of
from forerun.costs.model import CostModel, Costs
from forerun.costs.roofline import Roofline, with_default_tf32
from forerun.graph.engine import Engine
from forerun.graph.op import Op
from forerun.graph.work import Attention, Experts, Free, Launches, Unknown, Work
from forerun.hardware.architectures import architecture_of
from forerun.hardware.cluster import Device
from forerun.hardware.constants import serving_constants, whole_run_constants
from forerun.notes import StandingNote

# Autocast's casts are queued from inside the op that needs them, with no Python in between.
_HOST_SHARES = {"cast": 0.25}
_SERVED = "served"
_CHECKED = StandingNote("times are fitted to public measurements of kernels, vision models and encoders")
_CAVEATS = {
    "": "",
    _SERVED: "this is the GPU time of one step; `forerun serving` adds scheduling and queueing",
    "other": "times come from kernel measurements; few or no whole runs of this engine check them",
}


class EngineCosts(CostModel):
    """On NVIDIA's GPUs. For other devices, and for kernels that stand alone, it is the kernel models."""

    name = "gpu"

    def __init__(
        self, engine: Engine, devices: Sequence[Device], constants: Mapping[str, float] | None = None
    ) -> None:
        self._engine, self._constants = engine, constants or whole_run_constants()
        self._kernels, self._roofline = GpuCosts(library=engine.library, devices=devices), Roofline()
        basis, *remarks = self._kernels.caveat.split("; ")
        method = _CAVEATS.get(engine.evidence, _CHECKED) or StandingNote(basis)
        self.caveat = "; ".join((method, *remarks)) if remarks else method

    def host_ns(self, op: Op, device: Device) -> int:
        if op.implicit or isinstance(op.work, Free) or device.kind != "gpu" or not GpuCosts.serves(device):
            return 0
        if op.attribute("operands") and not op.outputs:  # an optimizer updates many tensors in one call
            return 0
        own_ns = round(self._engine.host_ns * _HOST_SHARES.get(op.type, 1))
        if isinstance(op.work, Launches) and op.work.waiting_ns:
            return own_ns + op.work.waiting_ns + self.price(op, device).execution_ns
        return own_ns

    def warnings(self, op: Op, device: Device) -> list[str]:
        return self._kernels.warnings(op, device)

    def terms(self, op: Op, device: Device) -> list[Term]:
        """One for each kernel that the op launches, before the constants scale them. Not all ops have any."""
        if not self._has_terms(op, device):
            return []
        device = with_default_tf32(device, op, self._engine.tf32)
        works = op.work.parts if isinstance(op.work, Launches) else [op.work]
        return [term_of(replace(op, work=work), device, self._kernel) for work in works]

    def _kernel(self, op: Op, device: Device) -> Costs:
        """Some narrow kernels were measured on a fallback, several times slower than the engine's best."""
        costs, work = self._kernels.price(op, device), op.work
        if self._engine.evidence and isinstance(work, Experts) and work.dtype == "float8":
            other: Work = replace(work, block_scaled=True)
        elif self._engine.evidence and isinstance(work, Attention) and work.cache_dtype and work.latent:
            other = replace(work, cache_dtype="")
        else:
            return costs
        return min(
            costs, self._kernels.price(replace(op, work=other), device), key=lambda each: each.execution_ns
        )

    def _has_terms(self, op: Op, device: Device) -> bool:
        is_nvidia = device.kind == "gpu" and architecture_of(device).maker in ("nvidia", "")
        is_known = not (op.implicit or op.unknown_shapes or isinstance(op.work, Free | Unknown))
        return bool(self._engine.evidence) and is_nvidia and is_known and GpuCosts.serves(device)

    def price(self, op: Op, device: Device) -> Costs:
        own_device = with_default_tf32(device, op, self._engine.tf32)
        alone = self._kernel(op, own_device)
        if self._engine.evidence == _SERVED and alone.execution_ns and GpuCosts.serves(device):
            scales = scale_by_part(self._engine.scales, device)
            scale = sum(share * scales[part] for part, share in shares_of(op, device).items())
            execution_ns, compute_ns, memory_ns = (
                math.ceil(scale * time_ns)
                for time_ns in (alone.execution_ns, alone.compute_ns, alone.memory_ns)
            )
            return replace(alone, execution_ns=execution_ns, compute_ns=compute_ns, memory_ns=memory_ns)
        if not self._has_terms(op, device) or alone.execution_ns >= 2**62:
            return alone
        load = Load.of(device, self._engine)
        terms = [term.scaled(self._constants, load) for term in self.terms(op, device)]
        time_ns, compute_ns, memory_ns = (
            sum(getattr(term, part) for term in terms) for part in ("time_ns", "compute_ns", "memory_ns")
        )
        if not op.work.matrix_flops:  # what holds up a light kernel is its accesses, not its arithmetic
            compute_ns, memory_ns = 0, max(compute_ns, memory_ns)
        return replace(
            alone, execution_ns=math.ceil(time_ns), compute_ns=int(compute_ns), memory_ns=int(memory_ns)
        )

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        """The errors of whole runs, widened by the share of ops and devices that those did not cover."""
        spread = 0.0
        for op, device, time_ns in times:
            if self._has_terms(op, device) and not self._roofline.price(op, device).inaccurate:
                evidence = self._engine.evidence
                own = (
                    serving_constants()["spread.steps"]
                    if evidence == _SERVED
                    else self._constants[f"spread.{evidence}"]
                )
                if not architecture_of(device).maker or not device.like:
                    own = math.hypot(own, self._constants["spread.unlisted"])
            elif factors := self._kernels.relative_range([(op, device, time_ns)]):
                own = math.log(factors[1])
            else:
                return None
            spread += own * time_ns
        spread /= sum(time_ns for _, _, time_ns in times)
        return math.exp(-spread), math.exp(spread)
