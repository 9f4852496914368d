"""From the flags and the devices to a layout, or to one line that names the nearest that can be."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from forerun.errors import InputError
from forerun.estimate.parallel import global_batch
from forerun.estimate.training.schedules import rounds_of
from forerun.estimate.training.step import Plan
from forerun.graph.mesh import nearest
from forerun.graph.recipe import Layout, flag_of
from forerun.graph.workload import Bindings, Workload
from forerun.hardware.cluster import MAX_ALIKE
from forerun.hardware.network import Fleet
from forerun.passes.training.choices import recipe_of
from forerun.passes.training.driver import accumulates, layout_of
from forerun.passes.training.sharding import Divisible
from forerun.passes.training.structure import blocks_of, in_blocks

MOST_STAGES = 256
MOST_PASSES = 250_000
"""Of a chunk of layers over a micro-batch, in one step of a pipeline."""


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, min(int(number**0.5), 2**20) + 1) if not number % size]
    return sorted({*small, *(number // size for size in small)})


def plan_of(workload: Workload, fleet: Fleet) -> Plan:
    """The devices that the other sizes leave are data-parallel."""
    planner = _Planner(workload, fleet)
    plan = planner.plan(workload.bindings)
    if fault := next(planner.faults(plan), None):
        raise InputError(f"{fault}; {planner.advice(plan)}")
    return plan


class _Planner:
    def __init__(self, workload: Workload, fleet: Fleet) -> None:
        self._workload, self._fleet = workload, fleet
        self._batch, self._length = global_batch(workload), workload.bindings.dims.get("seq", 0)

    @cached_property
    def _sizes(self) -> Divisible:
        return Divisible.of(self._workload)

    @cached_property
    def _layers(self) -> int:
        return len(blocks_of(in_blocks(self._workload)))

    def plan(self, bindings: Bindings) -> Plan:
        recipe, layout = recipe_of(bindings), layout_of(bindings)
        if not bindings.dp:
            layout = layout._replace(dp=max(self._fleet.size // layout.devices, 1))
        size = recipe.micro_batch or (max(self._batch // layout.dp, 1) if layout.pp == 1 else 1)
        if recipe.schedule == "interleaved" and layout.pp > 1 and not recipe.virtual_stages:
            even = [] if self._layers % layout.pp else divisors(self._layers // layout.pp)[1:]
            recipe = recipe._replace(virtual_stages=min(even, default=2))
        return Plan(recipe._replace(micro_batch=size), layout, max(self._batch // (layout.dp * size), 1))

    def faults(self, plan: Plan) -> Iterator[str]:
        recipe, layout, devices, name = plan.recipe, plan.layout, self._fleet.size, self._workload.name
        if layout.pp > MOST_STAGES:
            yield f"--pp is {layout.pp:,}, and the limit is {MOST_STAGES}"
        if layout.devices > devices:
            there = "is 1" if devices == 1 else f"are {devices:,}"
            yield f"{layout.flags} needs {layout.devices:,} devices, and there {there}"
        if not self._workload.bindings.dp and devices % (own := layout._replace(dp=1)).devices:
            yield f"{own.flags} takes {own.devices} devices, which does not divide the {devices:,} given"
        if layout.cp > 1 and not self._length:
            yield f"--cp splits sequences, and {name} takes none"
        if max(layout.tp, layout.cp, layout.ep) > 1:
            yield from self._sizes.faults(layout)
        if not _spreads_experts(layout):
            yield (
                f"--ep {layout.ep} must divide the {layout.stage:,} devices of a stage, and divide --tp or "
                "be a multiple of it"
            )
        if self._batch % (layout.dp * recipe.micro_batch):
            parts = [f"among {layout.dp:,} data-parallel copies"] * (layout.dp > 1)
            parts += [f"into micro-batches of {recipe.micro_batch:,}"] * bool(
                self._workload.bindings.micro_batch
            )
            yield f"a global batch of {self._batch:,} does not divide {' and '.join(parts)}"
        if recipe.shard_size and (copies := layout.dp * layout.cp) % recipe.shard_size:
            yield f"--shard-size {recipe.shard_size} must divide the {copies:,} data-parallel devices"
        if layout.cp > 1 and self._length % (2 * layout.cp):
            yield f"--cp {layout.cp} cuts each sequence into {2 * layout.cp} equal parts"
        if layout.pp > 1:
            yield from self._faults_of_pipeline(plan)

    def _faults_of_pipeline(self, plan: Plan) -> Iterator[str]:
        stages, few = plan.layout.pp, f"{self._workload.name} has {self._layers} layers, too few"
        if stages > self._layers:
            yield f"{few} for --pp {stages}"
        if stages * plan.virtual_stages > self._layers + 2:
            yield f"{few} for {plan.virtual_stages} virtual stages on each of {stages}"
        if (passes := 2 * stages * plan.virtual_stages * plan.micro_batches) > MOST_PASSES:
            yield f"this pipeline has {passes:,} passes in a step, and the limit is {MOST_PASSES:,}"
        if not _fills_rounds(plan):
            yield (
                f"an interleaved schedule needs the {plan.micro_batches:,} micro-batches of each copy to be "
                f"a multiple of --pp {stages}"
            )

    def advice(self, plan: Plan) -> str:
        """All that has to change for the nearest plan that can be."""
        given, layout, device = self._workload.bindings, self._nearest_layout(plan.layout), self._fleet.device
        axes = (axis for axis in Layout._fields if axis != "dp" or given.dp)
        changes: dict[str, Any] = {
            a: getattr(layout, a) for a in axes if getattr(layout, a) != getattr(plan.layout, a)
        }
        if size := plan.recipe.shard_size:
            changes["shard_size"] = nearest(divisors(layout.dp * layout.cp), size)
        if layout.pp > 1 and plan.virtual_stages > (most := (self._layers + 2) // layout.pp):
            changes["virtual_stages"] = most
        near = self._nearest_batches(self.plan(replace(given, **changes)))
        flags = [f"{flag_of(k)} {size}" for k, size in changes.items() if size != getattr(given, k)]
        if given.micro_batch and near.recipe.micro_batch != given.micro_batch:
            flags.append(f"--micro-batch {near.recipe.micro_batch}")
        if (batch := near.micro_batches * near.recipe.micro_batch * layout.dp) != self._batch:
            flags.append(f"--dim batch={batch}")
        if layout.cp > 1 and self._length % (parts := 2 * layout.cp):
            flags.append(f"--dim seq={max(round(self._length / parts), 1) * parts}")
        is_short = device.like and self._fleet.size < plan.layout.devices <= MAX_ALIKE
        return f"try {' '.join(flags)}" + (", or more devices" if is_short else "")

    def _nearest_layout(self, wanted: Layout) -> Layout:
        """Axis by axis. With --dp, devices may be left idle."""
        has_dp, layout = self._workload.bindings.dp, Layout()

        def is_possible(each: Layout) -> bool:
            is_whole = (each.cp == 1 or self._length) and each.pp <= min(max(self._layers, 1), MOST_STAGES)
            return bool(is_whole) and _spreads_experts(each) and not any(self._sizes.faults(each))

        for axis in ("tp", "cp", "pp", "dp", "ep"):
            left, own = self._fleet.size // layout.devices, getattr(wanted, axis)
            if axis == "dp":
                sizes = [min(own, left) if has_dp else left]
            elif axis == "ep":
                sizes = divisors(layout.stage)
            else:
                sizes = list(range(1, min(own, left) + 1)) if has_dp else divisors(left)
            possible = (size for size in sizes if is_possible(layout._replace(**{axis: size})))
            layout = layout._replace(**{axis: nearest(possible, own)})
        return layout

    def _nearest_batches(self, plan: Plan) -> Plan:
        """The global batch stays if another micro-batch will do."""
        layout, size = plan.layout, plan.recipe.micro_batch
        most = MOST_PASSES // (2 * layout.pp * plan.virtual_stages) if layout.pp > 1 else 2**63
        if not (share := self._batch // layout.dp) or self._batch % layout.dp:
            sizes = []
        else:
            sizes = divisors(share) if self._workload.bindings.micro_batch else [size]
        for each in sorted(sizes, key=lambda each: abs(each - size)):
            other = plan._replace(recipe=plan.recipe._replace(micro_batch=each), micro_batches=share // each)
            if other.micro_batches <= most and _fills_rounds(other):
                return other
        size = size if self._workload.bindings.micro_batch else 1
        unit = layout.pp if plan.virtual_stages > 1 else 1
        count = max(min(round(self._batch / (layout.dp * size * unit)), most // unit), 1) * unit
        return plan._replace(recipe=plan.recipe._replace(micro_batch=size), micro_batches=count)


def _spreads_experts(layout: Layout) -> bool:
    return not (layout.stage % layout.ep or layout.expert_ranks % min(layout.tp, layout.ep))


def _fills_rounds(plan: Plan) -> bool:
    stages, count = plan.layout.pp, plan.micro_batches
    rounds = stages if plan.recipe.software == "megatron-lm" else rounds_of(stages, count)
    return plan.virtual_stages == 1 or not count % rounds


def idle_choices(workload: Workload, plan: Plan) -> Iterator[str]:
    """Warnings of what was asked for, and changes nothing in this step."""
    bindings, layout, recipe = workload.bindings, plan.layout, plan.recipe
    sums = accumulates(recipe, layout, plan.micro_batches) or recipe.zero > 1 or layout.dp * layout.cp > 1
    needs = {
        "schedule": (layout.pp > 1, "--pp"),
        "virtual_stages": (layout.pp > 1, "--pp"),
        "sequence_parallel": (layout.tp > 1, "--tp"),
        "overlap": (layout.stage > 1, "several devices that share the step by a layout"),
        "gradient_dtype": (sums, "gradients that are accumulated or reduced"),
    }
    if bindings.attention == "unfused":
        sizes = Divisible.of(workload)
        needs["attention"] = bool(sizes.attentions or sizes.spelled_out_heads), "attention"
    if bindings.master_weights:
        types = {workload.graph.spec(name).dtype for name in workload.gradients}
        needs["master_weights"] = types != {"float32"}, "16-bit weights"
    for field, (is_met, what) in needs.items():
        if not is_met and getattr(bindings, field) is not None:
            yield f"{flag_of(field)} changes nothing without {what}"


def with_plan(workload: Workload, plan: Plan) -> Workload:
    """Its bindings state the sizes that were left open."""
    recipe, bindings = plan.recipe, replace(workload.bindings, dp=plan.layout.dp)
    bindings = replace(bindings, micro_batch=recipe.micro_batch, virtual_stages=recipe.virtual_stages or None)
    return replace(workload, bindings=bindings)
