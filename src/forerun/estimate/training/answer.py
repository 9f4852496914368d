"""What a prediction of a training step says in tokens, utilisation and money."""

from forerun.estimate.parallel import global_batch
from forerun.estimate.training.step import Plan
from forerun.graph.recipe import Recipe
from forerun.graph.work import Matrix, pieces
from forerun.graph.workload import Workload
from forerun.passes.training.choices import recipe_of
from forerun.passes.training.driver import layout_of
from forerun.passes.training.recomputing import policies_of
from forerun.passes.training.structure import blocks_of, in_blocks
from forerun.results.prediction import Prediction, outcome_of
from forerun.results.training import TrainingAnswer, memory_of, time_of


def training_answer(
    prediction: Prediction, workload: Workload, bound_ns: int | None = None
) -> TrainingAnswer:
    outcome, bindings = outcome_of(prediction), prediction._bindings
    recipe, layout, batch = recipe_of(bindings), layout_of(bindings), global_batch(workload)
    size = recipe.micro_batch or batch
    plan = Plan(recipe, layout, batch // (size * layout.dp))
    devices = list(outcome.timeline.program.cluster.devices)
    seconds = max(prediction.latency_ns, 1) / 1e9
    tokens = batch * bindings.dims["seq"] if workload.is_architecture and "seq" in bindings.dims else None
    dtypes = _peak_dtypes(workload, prediction.tf32)
    rates = [max(device.flops.get(dtype, 0) for dtype in dtypes) for device in devices]
    prices = [device.price for device in devices if device.price is not None]
    return TrainingAnswer(
        devices=len(devices) * outcome.copies,
        layout=layout._asdict(),
        micro_batch=size,
        micro_batches=plan.micro_batches,
        schedule=recipe.schedule if layout.pp > 1 else None,
        virtual_stages=plan.virtual_stages,
        zero=recipe.zero,
        recompute=_policies(recipe, workload),
        trained_parameters=sum(workload.graph.spec(name).size for name in workload.gradients),
        samples_per_second=batch / seconds,
        tokens_per_step=tokens,
        tokens_per_second=tokens and tokens / seconds,
        mfu=prediction.matrix_flops / (seconds * sum(rates) * outcome.copies) if all(rates) else None,
        time=time_of(outcome),
        memory=memory_of(outcome),
        recomputation_bound_ns=bound_ns,
        cost_per_hour=sum(prices) * outcome.copies if len(prices) == len(devices) else None,
    )


def _policies(recipe: Recipe, workload: Workload) -> str:
    if not recipe.recompute_layers:
        return recipe.recompute
    return ",".join(policies_of(recipe, len(blocks_of(in_blocks(workload)))))


def _peak_dtypes(workload: Workload, uses_tf32: bool) -> tuple[str, ...]:
    """For a step that multiplies in float32, that rate. Otherwise the 16-bit one, even beside float8."""
    works = (work for op in workload.graph.ops for work in pieces(op.work) if isinstance(work, Matrix))
    if all(work.dtype == "float32" for work in works):
        return ("tf32" if uses_tf32 else "float32",)
    return "bfloat16", "float16", "float32"
