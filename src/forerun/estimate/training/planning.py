"""From the flags and the devices to a layout, or to one line that names the nearest that can be."""

from collections.abc import Iterator
from dataclasses import replace

from forerun.errors import InputError
from forerun.estimate.parallel import global_batch
from forerun.estimate.training.schedules import rounds_of
from forerun.estimate.training.step import Plan
from forerun.graph.mesh import nearest
from forerun.graph.recipe import Layout
from forerun.graph.workload import Workload
from forerun.hardware.network import Fleet
from forerun.passes.training.choices import recipe_of
from forerun.passes.training.driver import layout_of
from forerun.passes.training.structure import blocks_of, in_blocks

MOST_STAGES = 256
MOST_PASSES = 250_000
"""Of a chunk of layers over a micro-batch, in one step of a pipeline."""


def divisors(number: int) -> list[int]:
    small = [size for size in range(1, min(int(number**0.5), 2**20) + 1) if not number % size]
    return sorted({*small, *(number // size for size in small)})


def plan_of(workload: Workload, fleet: Fleet) -> Plan:
    """The devices that the other sizes leave are data-parallel."""
    bindings, recipe = workload.bindings, recipe_of(workload.bindings)
    layout = layout_of(bindings)
    if not bindings.dp:
        layout = layout._replace(dp=max(fleet.size // layout.devices, 1))
    _refuse(_faults_of_layout(layout, fleet, bool(bindings.dp)))
    batch = global_batch(workload)
    size = recipe.micro_batch or (max(batch // layout.dp, 1) if layout.pp == 1 else 1)
    plan = Plan(recipe._replace(micro_batch=size), layout, max(batch // (layout.dp * size), 1))
    _refuse(_faults_of_sizes(workload, plan, batch))
    return plan


def _refuse(faults: Iterator[str]) -> None:
    if fault := next(faults, None):
        raise InputError(fault)


def _faults_of_layout(layout: Layout, fleet: Fleet, has_dp: bool) -> Iterator[str]:
    name = fleet.device.like or fleet.device.name
    if layout.pp > MOST_STAGES:
        yield f"--pp is {layout.pp:,}, and the limit is {MOST_STAGES}"
    if layout.devices > fleet.size:
        more = f"--on {layout.devices}x{name}" if fleet.device.like else "more"
        there = "is 1" if fleet.size == 1 else f"are {fleet.size:,}"
        yield (
            f"{layout.flags} needs {layout.devices:,} devices, and there {there}; give {more}, "
            "or a smaller layout"
        )
    if not has_dp and fleet.size % (copy := layout.devices // layout.dp):
        own, other = layout._replace(dp=1), _dividing(layout._replace(dp=1), fleet.size)
        yield (
            f"{own.flags} takes {copy} devices, which does not divide the {fleet.size:,} that there are; "
            f"try {other.flags}, or add --dp {layout.dp} to leave the rest idle"
        )
    if layout.stage % layout.ep or layout.expert_ranks % min(layout.tp, layout.ep):
        sizes = (size for size in divisors(layout.stage) if not max(size, layout.tp) % min(size, layout.tp))
        yield (
            f"--ep {layout.ep} must divide the {layout.stage:,} devices of a stage, and divide --tp or be a "
            f"multiple of it; try --ep {nearest(sizes, layout.ep)}"
        )


def _dividing(layout: Layout, devices: int) -> Layout:
    for axis in ("tp", "cp", "pp"):
        size = nearest(divisors(devices), getattr(layout, axis))
        layout, devices = layout._replace(**{axis: size}), devices // size
    return layout


def _faults_of_sizes(workload: Workload, plan: Plan, batch: int) -> Iterator[str]:
    recipe, layout, count = plan.recipe, plan.layout, plan.micro_batches
    at_once = layout.dp * recipe.micro_batch
    if batch % at_once:
        other = f"--dim batch={max(round(batch / at_once), 1) * at_once}"
        if not batch % layout.dp:
            other = f"--micro-batch {nearest(divisors(batch // layout.dp), recipe.micro_batch)} or {other}"
        each = f" with a micro-batch of {recipe.micro_batch}" if workload.bindings.micro_batch else ""
        yield (
            f"a global batch of {batch:,} does not divide among {layout.dp:,} data-parallel "
            f"copies{each}; try {other}"
        )
    if recipe.shard_size and (copies := layout.dp * layout.cp) % recipe.shard_size:
        size = nearest(divisors(copies), recipe.shard_size)
        yield (
            f"--shard-size {recipe.shard_size} must divide the {copies:,} data-parallel devices; "
            f"try --shard-size {size}"
        )
    if layout.cp > 1 and not (length := workload.bindings.dims.get("seq", 0)):
        yield f"--cp splits sequences, and {workload.name} takes none; leave it out"
    if layout.cp > 1 and length % (parts := 2 * layout.cp):
        yield (
            f"--cp {layout.cp} cuts each sequence into {parts} parts; "
            f"try --dim seq={max(round(length / parts), 1) * parts}"
        )
    if layout.pp > 1:
        yield from _faults_of_pipeline(plan, len(blocks_of(in_blocks(workload))), workload.name)
    if plan.virtual_stages > 1 and count % (
        layout.pp if recipe.software == "megatron-lm" else rounds_of(layout.pp, count)
    ):
        yield (
            f"an interleaved schedule needs the {count:,} micro-batches of each copy to be a multiple "
            f"of --pp {layout.pp}; "
            f"try --dim batch={max(round(count / layout.pp), 1) * layout.pp * at_once}, or --schedule 1f1b"
        )


def _faults_of_pipeline(plan: Plan, layers: int, name: str) -> Iterator[str]:
    stages, chunks = plan.layout.pp, plan.layout.pp * plan.virtual_stages
    if stages > layers:
        yield f"{name} has {layers} layers, too few for --pp {stages}; try --pp {layers or 1}"
    if chunks > layers + 2:
        other = f"--virtual-stages {most}" if (most := (layers + 2) // stages) > 1 else "--schedule 1f1b"
        yield (
            f"{name} has {layers} layers, too few for {plan.virtual_stages} virtual stages on each "
            f"of {stages}; try {other}"
        )
    if (passes := 2 * chunks * plan.micro_batches) > MOST_PASSES:
        yield (
            f"this pipeline has {passes:,} passes in a step, and the limit is {MOST_PASSES:,}; "
            "try a smaller batch"
        )


def with_plan(workload: Workload, plan: Plan) -> Workload:
    """Its bindings state the sizes that were left open."""
    bindings = replace(workload.bindings, dp=plan.layout.dp, micro_batch=plan.recipe.micro_batch)
    return replace(workload, bindings=bindings)
