"""A choice in the terms of the program that would run it: Megatron, torchtitan or transformers."""

import shlex
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

from forerun.estimate.training.step import Plan
from forerun.graph.quantisation import QUANTISED
from forerun.graph.recipe import FIELDS
from forerun.layouts.search import Found
from forerun.layouts.space import Space
from forerun.passes.training.recomputing import policies_of
from forerun.serve.launching import flags_of

_TRAINER_OPTIMIZERS = {
    "adamw": "adamw_torch_fused",
    "adamw-8bit": "adamw_bnb_8bit",
    "adamw-32bit": "paged_adamw_32bit",
    "lion": "lion_32bit",
    "lion-8bit": "lion_8bit",
    "adafactor": "adafactor",
}
_TORCHTITAN_SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "Interleaved1F1B"}


def predict_flags(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if name == "dims":
            yield from (word for dim, size in value.items() for word in ("--dim", f"{dim}={size}"))
        elif isinstance(value, list | tuple):
            yield from (word for each in value for word in flags_of({name: each}))
        else:
            yield from flags_of({name: value})


def launch_text(found: Found, stated: Mapping[str, Any]) -> str:
    """`stated` has all arguments of its prediction. What the program has no setting for is a comment."""
    space, plan = found.space, found.plan
    left = {name: value for name, value in stated.items() if name in (*FIELDS, "dtype", "autocast")}
    if not space.workload.is_architecture:
        return ""
    if not space.splits_layers:
        text = "\n".join(_transformers(space, plan, left))
    else:
        flags = _megatron if plan.recipe.style == "megatron" else _torchtitan
        text = " ".join(flags(space, plan, left))
    return text + (f"  # with no setting here for {shlex.join(predict_flags(left))}" if left else "")


def _said(left: dict[str, Any], *names: str, **values: tuple[Any, ...]) -> None:
    """The launch expresses these settings, and those others if they have one of these values."""
    for name in (*names, *(name for name, own in values.items() if left.get(name) in own)):
        left.pop(name, None)


def _layers_by_chunk(space: Space, plan: Plan) -> list[range]:
    chunks = plan.chunks(space.layers + 2)
    return [range(max(chunk.start - 1, 0), min(chunk.stop - 1, space.layers)) for chunk in chunks]


def _megatron(space: Space, plan: Plan, left: dict[str, Any]) -> Iterator[str]:
    recipe, layout, chunks = plan.recipe, plan.layout, _layers_by_chunk(space, plan)
    yield f"--tensor-model-parallel-size {layout.tp} --pipeline-model-parallel-size {layout.pp}"
    if layout.cp > 1:
        yield f"--context-parallel-size {layout.cp}"
    if space.experts:
        yield f"--expert-model-parallel-size {layout.expert_ranks} --expert-tensor-parallel-size 1"
    if not space.splits_evenly(len(chunks)):
        stages = "|".join(f"t*{len(chunk)}" if chunk else "" for chunk in chunks)
        yield f"--pipeline-model-parallel-layout {shlex.quote(f'E{stages}L')}"
    else:
        if plan.virtual_stages > 1:
            yield f"--num-virtual-stages-per-pipeline-rank {plan.virtual_stages}"
        if space.layers % len(chunks):
            yield "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split"
    yield f"--micro-batch-size {recipe.micro_batch} --global-batch-size {space.batch}"
    yield f"--seq-length {space.length}"
    switches = {
        "--bf16": space.dtype in ("bfloat16", "float8"),
        "--fp16": space.dtype == "float16",
        "--fp8-format hybrid": space.dtype == "float8",
        "--grad-reduce-in-bf16": (recipe.gradient_dtype or space.dtype) == "bfloat16",
        "--sequence-parallel": layout.tp > 1 and recipe.sequence_parallel,
        "--tp-comm-overlap": layout.tp > 1 and "tp" in recipe.overlap,
        "--use-distributed-optimizer": recipe.zero > 0,
        "--overlap-grad-reduce": "dp" in recipe.overlap,
        "--overlap-param-gather": "dp" in recipe.overlap and recipe.zero > 0,
        "--cross-entropy-loss-fusion": recipe.loss == "fused",
    }
    yield from filter(switches.get, switches)
    if recipe.shard_size:
        yield f"--num-distributed-optimizer-instances {layout.dp * layout.cp // recipe.shard_size}"
    policies = policies_of(recipe, space.layers)
    counts = [policies[chunk.start : chunk.stop].count("full") for chunk in chunks]
    is_alike = all(count == min(max(counts), len(chunk)) for count, chunk in zip(counts, chunks, strict=True))
    if set(policies) == {"selective"}:
        yield "--recompute-granularity selective"
    elif set(policies) == {"full"}:
        yield "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    elif any(counts):
        yield f"--recompute-granularity full --recompute-method block --recompute-num-layers {max(counts)}"
    if len(set(policies)) == 1 or (is_alike and "selective" not in policies):
        _said(left, "recompute", "recompute_layers")
    _said(left, "micro_batch", "virtual_stages", "overlap", "sequence_parallel", "shard_size", "fused_norms")
    _said(left, zero=(0, 1), loss=("fused", "plain"), schedule=("1f1b", "interleaved"), optim=("adamw",))
    _said(left, dtype=("bfloat16", "float16", "float32", "float8"), gradient_dtype=("float32", "bfloat16"))


def _torchtitan(space: Space, plan: Plan, left: dict[str, Any]) -> Iterator[str]:
    recipe, layout, chunks = plan.recipe, plan.layout, plan.layout.pp * plan.virtual_stages
    copies = layout.dp * layout.cp
    shards = (recipe.shard_size or copies) if recipe.zero else layout.cp
    sizes = {"tensor": layout.tp, "context": layout.cp, "pipeline": layout.pp}
    sizes |= {"expert": layout.expert_ranks if space.experts else 1}
    parallelism: dict[str, object] = {
        "data_parallel_shard_degree": max(shards // layout.cp, 1),
        "data_parallel_replicate_degree": copies // shards,
        **{f"{axis}_parallel_degree": size for axis, size in sizes.items() if size > 1},
    }
    if recipe.zero in (2, 3):
        parallelism["fsdp_reshard_after_forward"] = "default" if recipe.zero == 3 else "never"
    if layout.pp > 1:
        ends = int(space.layers % chunks > 0)
        parallelism |= {
            "pipeline_parallel_schedule": _TORCHTITAN_SCHEDULES[recipe.schedule],
            "pipeline_parallel_microbatch_size": recipe.micro_batch,
        }
        if space.splits_evenly(chunks):
            parallelism |= {
                "pipeline_parallel_layers_per_stage": (space.layers + 2 * ends) // chunks,
                "pipeline_parallel_first_stage_less_layers": ends,
                "pipeline_parallel_last_stage_less_layers": ends,
            }
            _said(left, "virtual_stages")
    yield from (f"--parallelism.{name} {value}" for name, value in parallelism.items())
    # A pipeline cuts its local batch into micro-batches. Without one, gradients are accumulated.
    yield f"--training.local_batch_size {space.batch // layout.dp if layout.pp > 1 else recipe.micro_batch}"
    yield f"--training.global_batch_size {space.batch} --training.seq_len {space.length}"
    policies = policies_of(recipe, space.layers)
    every, rest = divmod(space.layers, policies.count("full") or 1)
    if (kinds := set(policies)) in ({"none"}, {"full"}):
        yield f"--activation_checkpoint.mode {policies[0]}"
    elif kinds == {"selective"} or ("selective" not in kinds and not rest):
        option = "op" if "selective" in kinds else every
        yield f"--activation_checkpoint.mode selective --activation_checkpoint.selective_ac_option {option}"
    if len(kinds) == 1 or ("selective" not in kinds and not rest):
        _said(left, "recompute", "recompute_layers")
    _said(left, "micro_batch", "schedule", "shard_size", zero=(0, 2, 3), dtype=("bfloat16",))
    _said(left, optim=("adamw",), overlap=("dp",), gradient_dtype=("float32",))


def _call(function: str, *values: str, **arguments: object) -> str:
    return f"{function}({', '.join([*values, *(f'{name}={value!r}' for name, value in arguments.items())])})"


def _transformers(space: Space, plan: Plan, left: dict[str, Any]) -> Iterator[str]:
    recipe, loading = plan.recipe, ["path"]
    is_quantised = space.dtype in QUANTISED
    unquantised = (op.outputs[0].dtype for op in space.workload.graph.ops if op.type == "embedding")
    dtype = next(unquantised, "auto") if is_quantised else space.dtype
    if space.dtype in ("int4", "int8"):
        bits = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype}
        config = _call("BitsAndBytesConfig", **bits if space.dtype == "int4" else {"load_in_8bit": True})
        loading.append(f"quantization_config={config}")
    if space.dtype in ("int4", "int8") or not is_quantised:
        _said(left, "dtype")
    yield f"model = {_call('ModelClass.from_pretrained', *loading, dtype=dtype)}"
    policies = policies_of(recipe, space.layers)
    if set(policies) == {"full", "none"}:
        yield "model.gradient_checkpointing_enable()"
        yield "layers = [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]"
        own = [at for at, policy in enumerate(policies) if policy == "full"]
        yield f"for at, layer in enumerate(layers): layer.gradient_checkpointing = at in {own}"
    if "selective" not in policies:
        _said(left, "recompute", "recompute_layers")
    if isinstance(folder := left.get("lora"), str | PathLike) and not str(folder).strip().isdecimal():
        folder = str(folder).removesuffix("adapter_config.json") or "."
        yield f"model = {_call('PeftModel.from_pretrained', 'model', repr(folder), is_trainable=True)}"
    elif recipe.lora:
        dropout = {"lora_dropout": recipe.lora_dropout} if recipe.lora_dropout else {}
        targets = list(recipe.lora_targets) or "all-linear"
        config = _call("LoraConfig", r=recipe.lora, target_modules=targets, **dropout)
        yield f"model = {_call('get_peft_model', 'model', config, autocast_adapter_dtype=recipe.as_peft)}"
    kernels = {"rope": False, "swiglu": False, "rms_norm": recipe.fused_norms}
    kernels |= {
        "cross_entropy": recipe.loss == "fused",
        "fused_linear_cross_entropy": recipe.loss == "chunked",
    }
    is_sharded = recipe.zero >= 2 and plan.layout.dp > 1
    arguments: dict[str, object] = {
        "per_device_train_batch_size": recipe.micro_batch,
        "gradient_accumulation_steps": plan.micro_batches,
        "gradient_checkpointing": set(policies) == {"full"},
        "optim": _TRAINER_OPTIMIZERS.get(recipe.optim),
        "bf16": left.get("autocast") == "bfloat16",
        "fp16": left.get("autocast") == "float16",
        "torch_compile": recipe.fuses,
        "fsdp": is_sharded,
        "fsdp_config": is_sharded and {"reshard_after_forward": recipe.zero == 3},
        "use_liger_kernel": any(kernels.values()),
        "liger_kernel_config": any(kernels.values()) and kernels,
    }
    yield f"arguments = {_call('TrainingArguments', **{name: on for name, on in arguments.items() if on})}"
    _said(left, "micro_batch", "loss", "fused_norms", "lora", "lora_targets", "lora_dropout", "autocast")
    _said(left, *["optim"] * (recipe.optim in _TRAINER_OPTIMIZERS), zero=(0, 2, 3))


def in_words(found: Found) -> Iterator[str]:
    """What to turn on."""
    recipe, plan, layers = found.plan.recipe, found.plan, found.space.layers
    if plan.micro_batches > 1:
        yield f"a micro-batch of {recipe.micro_batch:,}, accumulated {plan.micro_batches:,} times"
    if recipe.zero and plan.layout.dp * plan.layout.cp > 1:
        yield f"ZeRO {recipe.zero}" + (f" among {recipe.shard_size:,}" if recipe.shard_size else "")
    if plan.virtual_stages > 1:
        yield f"{plan.virtual_stages} virtual stages"
    if "tp" in recipe.overlap and plan.layout.tp > 1:
        yield "overlapped tensor parallelism"
    if recipe.loss in ("fused", "chunked") and recipe.style != "megatron":
        yield f"a {recipe.loss} loss"
    policies = policies_of(recipe, layers) if recipe.recompute != "none" else []
    for policy in sorted(set(policies) - {"none"}):
        some = f" in {count} of {layers} layers" if (count := policies.count(policy)) < layers else ""
        yield f"{policy} recomputation{some}"
