"""Prices in a language model's training step: those of kernels alone, scaled as whole runs showed."""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import replace

from forerun.costs.gpu.model import GpuCosts
from forerun.costs.model import CostModel, Costs
from forerun.graph.engine import Engine
from forerun.graph.op import Op
from forerun.graph.work import (
    Attention,
    Collective,
    Matrix,
    MatrixProduct,
    multiplying_in,
    pieces,
)
from forerun.hardware.architectures import architecture_of
from forerun.hardware.cluster import Device
from forerun.hardware.constants import training_constants
from forerun.notes import StandingNote

# Assumed: the host waits for the count of each expert's tokens, and then launches a product for each expert.
_LAUNCH_PER_EXPERT_NS = 15_000
_SLOWEST_WITH_EXPERTS = 1.7  # two releases of NeMo differ by this much on Qwen3-30B-A3B
_HOPPER = 2022
# Under a lasting load, newer GPUs are held further below their peak by their power limit.
_YEARS, _ERAS = (_HOPPER, 2024), ("ampere", "hopper", "blackwell")
_CAVEAT = StandingNote(
    "times are fitted to public measurements of kernels, and of language models in training"
)


class TrainingCosts(CostModel):
    def __init__(self, model: CostModel, engine: Engine, server: int) -> None:
        """`server` is how many devices one has."""
        assert engine.recipe
        self._model, self._recipe, self._server = model, engine.recipe, server
        self._constants, self._software = training_constants(), engine.recipe.software
        if self._software == "megatron-lm":  # its host was fitted to the runs whose errors give the range
            self._host_doubt = math.exp(self._constants["spread"])
        self._host = "megatron" if self._software == "nemo" else self._software
        self.name, self.doubts = model.name, model.doubts
        remarks = model.caveat.split("; ")[1:]
        self.caveat = "; ".join((_CAVEAT, *remarks)) if remarks else _CAVEAT

    @property
    def step_ns(self) -> int:
        """What the host takes between two steps: data, logging, and waiting for the gradient's norm."""
        return round(self._constants["step_ns"])

    @property
    def pass_ns(self) -> int:
        """What a stage of a pipeline loses before each pass, while its host waits for a transfer."""
        return round(self._constants["pass_ns"])

    def host_constant(self, op: Op) -> str:
        return "host_ns.collective" if isinstance(op.work, Collective) else f"host_ns.{self._host}"

    def factors_of(self, op: Op, device: Device) -> tuple[str, ...]:
        """The names of the constants by which its time is multiplied."""
        work = op.work
        if isinstance(work, Collective):
            reach = (
                "collectives" if work.ranks * work.stride <= self._server else "collectives across servers"
            )
            return (reach, "contention") if op.type == "contention" else (reach,)
        main = next((piece for piece in pieces(work) if isinstance(piece, Matrix)), None)
        if op.type.startswith("unfused_attention"):
            return ("unfused attention",)
        if isinstance(main, Attention):
            kernel = self._recipe.attention_kernel
            is_outdated = kernel != "cudnn" and architecture_of(device).year >= _HOPPER
            is_backward = "backward" in op.type
            return (
                f"attention.{kernel}",
                *["attention.outdated"] * is_outdated,
                *["attention.backward"] * is_backward,
            )
        if main:
            era = _ERAS[bisect(_YEARS, architecture_of(device).year)]
            return "products", "products.float8" if main.dtype.startswith("float8") else f"products.{era}"
        is_update = not op.outputs and op.type != "accumulate"
        return ("update",) if is_update else (f"light.{self._software}",)

    def price(self, op: Op, device: Device) -> Costs:
        # The kernel tables have float16 slower than bfloat16, from another source. Whole runs do not.
        is_alike = device.flops.get("bfloat16", 0) == device.flops.get("float16")
        priced = replace(op, work=multiplying_in(op.work, "bfloat16", ["float16"])) if is_alike else op
        costs = self._model.price(priced, device)
        if self._recipe.style == "megatron" and _is_of_experts(op):
            experts = sum(work.batch for work in pieces(op.work) if isinstance(work, MatrixProduct))
            costs = replace(costs, execution_ns=costs.execution_ns + experts * _LAUNCH_PER_EXPERT_NS)
        scale = math.prod(self._constants[name] for name in self.factors_of(op, device))
        times = ("execution_ns", "compute_ns", "memory_ns")
        return replace(costs, **{name: math.ceil(scale * getattr(costs, name)) for name in times})

    def host_ns(self, op: Op, device: Device) -> int:
        is_queued = op.type != "contention" and self._model.host_ns(op, device)
        parts = sum(isinstance(work, Attention) for work in pieces(op.work))  # one for each rank under --cp
        calls = max(parts // (1 + ("backward" in op.type)), 1)
        return calls * round(self._constants[self.host_constant(op)]) if is_queued else 0

    def warnings(self, op: Op, device: Device) -> list[str]:
        return self._model.warnings(op, device)

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        """That of the runs, which were all on NVIDIA's GPUs. Elsewhere, the kernels' own if that is wider."""
        kernels = [entry for entry in times if not isinstance(entry[0].work, Collective)]
        spread, device = self._constants["spread"], times[0][1]
        if not (own := kernels and self._model.relative_range(kernels)):
            return None
        is_covered = GpuCosts.serves(device) and device.like and architecture_of(device).maker == "nvidia"
        if not is_covered or any(self._model.price(op, device).inaccurate for op, _, _ in kernels):
            spread = max(spread, math.log(own[1]))
        has_experts = any(_is_of_experts(op) for op, _, _ in kernels)
        return math.exp(-spread), max(math.exp(spread), _SLOWEST_WITH_EXPERTS * has_experts)


def _is_of_experts(op: Op) -> bool:
    return "grouped_mm" in op.type
