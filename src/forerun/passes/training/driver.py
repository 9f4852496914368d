"""Which passes make a recipe's step, and in what order."""

from collections.abc import Iterator
from functools import partial

from forerun.graph.engine import Pass
from forerun.graph.quantisation import QUANTISED
from forerun.graph.recipe import Layout, Recipe
from forerun.graph.workload import Bindings, Workload
from forerun.passes.engines import engine_of, fuses_as_a_step
from forerun.passes.fusing import FusionRules, fuse
from forerun.passes.training.choices import is_laid_out, recipe_of
from forerun.passes.training.kernels import (
    doubt_flash,
    fuse_loss,
    leave_unfused,
    multiply_in_float8,
    store_scores,
)
from forerun.passes.training.merging import merge_siblings
from forerun.passes.training.optimizer import accumulate_gradients, add_optimizer_step
from forerun.passes.training.recomputing import recompute, recompute_light_ops
from forerun.passes.training.sharding import shard_tensors, share_context
from forerun.passes.training.structure import in_blocks, prune
from forerun.passes.training.tuning import choose_what_trains, widen_weights_for_products

_FUSION = FusionRules(
    ("pointwise", "move", "concatenation", "row", "reduction", "window"),
    folds_constants=False,
    all_at_once=True,
)


def what_trains(bindings: Bindings) -> Iterator[Pass]:
    """These give the step that `load` returns, and on which FLOPs are counted."""
    recipe = recipe_of(bindings)
    if recipe.trains_a_part:
        yield partial(choose_what_trains, recipe=recipe)
    yield partial(add_optimizer_step, recipe=recipe)


def layout_of(bindings: Bindings) -> Layout:
    return Layout(*(getattr(bindings, axis) or 1 for axis in Layout._fields))


def reduces_each_micro_batch(recipe: Recipe, layout: Layout) -> bool:
    """A pipeline keeps whole gradients until its last micro-batch, even where they are sharded."""
    return recipe.zero >= 2 and layout.pp == 1


def accumulates(recipe: Recipe, layout: Layout, micro_batches: int) -> bool:
    """Whether whole gradients have buffers throughout the step, and are not made by the backward pass."""
    has_buffers = recipe.style == "megatron" or micro_batches > 1 or layout.pp > 1
    return has_buffers and not reduces_each_micro_batch(recipe, layout)


def how_it_runs(workload: Workload, micro_batches: int = 1) -> Iterator[Pass]:
    """These give one micro-batch on one rank, with the update of that rank's whole weights."""
    bindings = workload.bindings
    recipe, layout = recipe_of(bindings), layout_of(bindings)
    is_megatron = recipe.style == "megatron"
    if is_laid_out(bindings):
        yield from (in_blocks, prune)
    elif bindings.recompute:  # a search reads each layer, also of the step that recomputes nothing
        yield in_blocks
    is_fused = fuses_as_a_step(workload, engine_of(workload))
    fuses_norms_alone = recipe.fused_norms and not recipe.fuses
    if (is_fused and recipe.loss == "plain") or fuses_norms_alone:
        yield partial(leave_unfused, recipe=recipe)
    if recipe.loss in ("fused", "chunked"):
        yield partial(fuse_loss, is_chunked=recipe.loss == "chunked", insist=bool(bindings.loss))
    if bindings.dtype == "float8" and not recipe.lora:
        yield multiply_in_float8
    if layout.expert_ranks > 1:
        yield partial(shard_tensors, layout=layout, by_sequence=recipe.sequence_parallel)
    if layout.cp > 1:
        yield partial(share_context, layout=layout, in_a_ring=is_megatron)
    if recipe.attention == "unfused":
        yield store_scores
    elif bindings.attention or is_megatron:
        yield doubt_flash
    if is_megatron:
        yield merge_siblings
    if accumulates(recipe, layout, micro_batches):
        yield partial(accumulate_gradients, recipe=recipe)
    if recipe.recompute != "none":
        yield from (in_blocks, partial(recompute, recipe=recipe))
    if is_fused or fuses_norms_alone:
        yield from (recompute_light_ops, partial(fuse, rules=_FUSION))
    if recipe.lora and (bindings.dtype in QUANTISED or not bindings.dtype):
        yield widen_weights_for_products
