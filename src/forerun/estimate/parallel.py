"""A parallel layout as the simulator sees it: one device for each stage, which runs one rank's graph."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from forerun.errors import InputError
from forerun.graph.mesh import Mesh
from forerun.graph.work import Attention, pieces
from forerun.graph.workload import Workload
from forerun.hardware.cluster import MAX_DEVICES, Cluster
from forerun.hardware.network import Fleet, LargeCluster, Representatives
from forerun.passes.driver import bind, is_as_written, run_passes
from forerun.passes.training.choices import is_laid_out
from forerun.passes.training.structure import is_block


def representatives(workload: Workload, cluster: Cluster) -> Cluster:
    """Without a layout, every device is simulated."""
    if isinstance(cluster, Representatives):
        return cluster
    if is_laid_out(workload.bindings):  # its stages are simulated from what this one device does
        return Fleet.of(cluster).one_of_each(1, 1)
    if not (mesh := workload.bindings.mesh):
        if isinstance(cluster, LargeCluster):
            raise cluster.refusal
        return cluster
    return laid_out(mesh, Fleet.of(cluster))


def laid_out(mesh: Mesh, fleet: Fleet) -> Representatives:
    if mesh.checked().devices > fleet.size:
        name = fleet.device.like or fleet.device.name
        more = f"--on {mesh.devices}x{name}" if fleet.device.like else "more"
        advice = f"give {more}, or" if mesh.devices <= MAX_DEVICES else f"the limit is {MAX_DEVICES}, so give"
        raise InputError(
            f"{mesh.flags} needs {mesh.devices} devices, and there "
            f"{'is 1' if fleet.size == 1 else f'are {fleet.size}'}; "
            f"{advice} a smaller layout"
        )
    return fleet.one_of_each(mesh.pp, mesh.tp * mesh.dp)


def one_rank(workload: Workload) -> Workload:
    """Its share of the batch and of each layer."""
    from forerun.passes.sharding import shard

    mesh, bindings = workload.bindings.mesh, workload.bindings
    assert mesh and workload.model
    if mesh.dp > 1 and (batch := bindings.dims.get("batch", 1)) > 1:
        refuse_if_rewritten(workload)
        own = bind(workload.model, replace(bindings, dims={**bindings.dims, "batch": -(-batch // mesh.dp)}))
        workload = replace(own, bindings=bindings)
    return run_passes(workload, [partial(shard, mesh=mesh)])


def as_trained(workload: Workload) -> Workload:
    """One rank's part of one micro-batch, or else the whole step, as its recipe runs it."""
    from forerun.passes.training.driver import how_it_runs

    bindings, count = workload.bindings, 1
    if size := bindings.micro_batch:
        batch, parts = global_batch(workload), bindings.cp or 1
        count = batch // (size * (bindings.dp or 1))
        dims = {**bindings.dims, "batch": size}
        dims |= {"seq": dims["seq"] // parts} if parts > 1 else {}
        if workload.model and (size != batch or parts > 1):
            own = bind(workload.model, replace(bindings, dims=dims))
            workload = replace(own, bindings=bindings, warnings=workload.warnings)
    return run_passes(workload, how_it_runs(workload, count))


def refuse_if_rewritten(workload: Workload) -> None:
    if not workload.model or not is_as_written(workload):
        raise InputError(
            f"this layout binds {workload.name} again at one device's share of the batch, which would lose "
            "the changes made to its graph; predict the changed graph at that size, without the layout"
        )


def global_batch(workload: Workload) -> int:
    """A module that was given no batch has that of its example."""
    shapes = (workload.graph.spec(feed).dims for feed in workload.feeds)
    return workload.bindings.dims.get("batch") or next((dims[0] for dims in shapes if dims), 1)


def in_stages(workload: Workload, names: list[str]) -> Workload:
    """The layers are shared out evenly by their number. The first stage and the last have the rest too."""
    if len(names) == 1:
        return workload
    graph = workload.graph
    groups = graph.groups or [""] * len(graph)
    running = Counter(group for node, group in enumerate(groups) if graph.op_at(node).inputs)
    layers = [group for group in running if is_block(group)]
    if len(layers) < len(names):
        raise InputError(
            f"{workload.name} has {len(layers)} layers, too few for --pp {len(names)}; "
            f"try --pp {len(layers) or 1}"
        )
    stage_of, stage = {}, 0
    for group in running:
        stage = layers.index(group) * len(names) // len(layers) if group in layers else stage
        stage_of[group] = stage
    return workload.with_graph(
        graph.placed(np.array([stage_of.get(group, 0) for group in groups], np.int32), names)
    )


def layout_notes(workload: Workload, cluster: Cluster) -> Iterator[str]:
    if (mesh := workload.bindings.mesh) and len(cluster.devices) > 1:
        fleet, copies = Fleet.of(cluster), mesh.tp * mesh.dp
        shown = f"; each device shown stands for {copies}" if copies > 1 else ""
        yield f"{mesh.flags} on {fleet.description or 'devices without links'}{shown}"
        if idle := fleet.size - mesh.devices:
            yield f"the layout leaves {idle} of the {fleet.size} devices idle"
        if (batch := workload.bindings.dims.get("batch", 1)) % mesh.dp:
            yield (
                f"--dp {mesh.dp} does not divide the batch of {batch}; the replica shown has the largest "
                "share"
            )
        if max(mesh.tp, mesh.ep) > fleet.server:
            yield "collectives cross servers, and real networks are often several times slower than predicted"
        elif mesh.devices > fleet.server and fleet.server % mesh.tp and mesh.tp % fleet.server:
            yield f"some groups of --tp {mesh.tp} span two servers, and would be slower than the one shown"


def tensor_sizes(workload: Workload, most: int) -> list[int]:
    """The values of --tp, up to `most`, that the model's heads allow."""
    attentions = [w for op in workload.graph.ops for w in pieces(op.work) if isinstance(w, Attention)]
    return [size for size in range(1, most + 1) if all(work.splits_by(size) for work in attentions)]


def usual_mesh(workload: Workload, fleet: Fleet) -> Mesh:
    """The devices of one server share the model by tensor parallelism, and each server is a copy."""
    tp = max(size for size in tensor_sizes(workload, fleet.server) if not fleet.server % size)
    return Mesh(tp, dp=fleet.size // tp)
