"""A real training step in torch, set up by forerun's options: its peak memory, FLOPs and collectives.

One process plays the first rank through torch's `fake` process group, which opens no socket.
"""

import gc
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import count
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import forerun
from forerun.results.prediction import outcome_of

_COLLECTIVES = {"allgather": "all_gather", "reduce_scatter": "reduce_scatter", "allreduce": "all_reduce"}


class Real(NamedTuple):
    peak_bytes: int
    collectives: list[tuple[str, int]]
    """With the bytes of the whole buffer."""
    trained_parameters: int


class Watch(TorchDispatchMode):
    """Adds up the storages that ops return, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.sizes, self.live, self.peak, self.collectives = {}, 0, 0, []

    def note(self, storage):
        if (key := id(storage)) not in self.sizes:
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self.sizes.get(key, 0)
        self.sizes[key], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _forget(self, key):
        self.live -= self.sizes.pop(key)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as ops on this rank's tensors
        result = function(*args, **(kwargs or {}))
        if self._is_inferring_shapes():
            return result
        for tensor in [result] if isinstance(result, torch.Tensor) else _tensors(result):
            if not tensor.is_meta:
                self.note(tensor.untyped_storage())
        for part, kind in _COLLECTIVES.items():
            if function.namespace == "c10d" and part in function._opname:
                self.collectives.append((kind, max(each.nbytes for each in _tensors(args))))
        return result

    def _is_inferring_shapes(self):
        return torch._guards.active_fake_mode() is not self._fake_mode or self._paused

    @contextmanager
    def watching(self):
        """FSDP frees a storage by resizing it, and DTensor tries each op on whole tensors without data."""
        propagator = type(DTensor._op_dispatcher.sharding_propagator)
        resize, infer = torch.UntypedStorage.resize_, propagator._propagate_tensor_meta_non_cached
        self._fake_mode, self._paused = torch._guards.active_fake_mode(), False

        def resized(storage, size):
            resize(storage, size)
            self.note(storage)

        def inferred(*arguments):
            with mock.patch.object(self, "_paused", True):
                return infer(*arguments)

        with (
            mock.patch.object(torch.UntypedStorage, "resize_", resized),
            mock.patch.object(propagator, "_propagate_tensor_meta_non_cached", inferred),
            self,
        ):
            yield


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class Lora(nn.Module):
    def __init__(self, base, rank, dropout):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(dropout) if dropout else nn.Identity()
        self.a = nn.Linear(base.in_features, rank, bias=False, dtype=base.weight.dtype)
        self.b = nn.Linear(rank, base.out_features, bias=False, dtype=base.weight.dtype)

    def forward(self, x):
        return self.base(x) + self.b(self.a(self.dropout(x))) * 2.0


def _is_named(path, names):
    return any(f".{name}." in f".{path}." for name in names)


def _choose_what_trains(model, lora=0, lora_targets=(), lora_dropout=0, freeze=(), trainable=(), **_):
    for name, parameter in model.named_parameters():
        is_wanted = _is_named(name, trainable) if trainable or lora else True
        parameter.requires_grad_(is_wanted and not _is_named(name, freeze))
    for name, module in list(model.named_modules()) if lora else ():
        is_target = _is_named(name, lora_targets) if lora_targets else name != "lm_head"
        if isinstance(module, nn.Linear) and is_target:
            model.set_submodule(name, Lora(module, lora, lora_dropout))


def _widen_what_trains(model):
    wide = {each: nn.Parameter(each.detach().float()) for each in model.parameters() if each.requires_grad}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, wide.get(parameter, parameter))


def _selective():
    """Saves attention and every second product, from the first."""
    products = {False: count(), True: count()}

    def policy(context, op, *_, **__):
        is_product = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        saves = "attention" in op._opname or (is_product and not next(products[context.is_recompute]) % 2)
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def _checkpoint(layers, recompute="none", **_):
    policies = recompute.split(",")
    for index, policy in enumerate(policies * (len(layers) // len(policies))):
        if policy != "none":
            how = {"context_fn": _selective} if policy == "selective" else {}
            layers[index] = checkpoint_wrapper(layers[index], preserve_rng_state=False, **how)


def _mesh(ranks, shard_size=0, **_):
    if shard_size and shard_size < ranks:
        return init_device_mesh("cpu", (ranks // shard_size, shard_size), mesh_dim_names=("copy", "shard"))
    return init_device_mesh("cpu", (ranks,))


def _shard(model, layers, mesh, dtype, zero=3, gradient_dtype="", **_):
    types = MixedPrecisionPolicy(dtype, getattr(torch, gradient_dtype, None))
    for layer in layers:
        fully_shard(layer, mesh=mesh, mp_policy=types, reshard_after_forward=zero == 3)
    fully_shard(model, mesh=mesh, mp_policy=types)


def _make_state(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    optimizer.zero_grad()


def _note_bucket(watch, bucket):
    watch.collectives.append(("all_reduce", bucket.buffer().nbytes))
    (future := torch.futures.Future()).set_result(bucket.buffer())
    return future


@contextmanager
def fake_ranks(ranks: int, rank: int = 0) -> Iterator[None]:
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def real_step(
    build: Callable[[torch.dtype], nn.Module],
    loss: Callable[[nn.Module, int], torch.Tensor],
    batch: int,
    ranks: int = 1,
    *,
    with_data: bool = True,
    adapt: Callable[[nn.Module], nn.Module] | None = None,
    **options,
) -> Real:
    """A step like any but the first. `loss` runs the model on so many samples. The engine fsdp is FSDP2."""
    dtype, is_fsdp = getattr(torch, options.pop("dtype", "float32")), options.get("engine") == "fsdp"
    size, watch = options.get("micro_batch") or batch // ranks, Watch()
    with ExitStack() as stack:
        stack.enter_context(fake_ranks(ranks) if ranks > 1 or is_fsdp else nullcontext())
        mesh = _mesh(ranks, **options) if is_fsdp else None
        stack.enter_context(nullcontext() if with_data else FakeTensorMode(allow_non_fake_inputs=True))
        stack.enter_context(watch.watching())
        _choose_what_trains(model := build(dtype).train(), **options)
        if is_fsdp and options.get("master_weights", True):
            options.setdefault("gradient_dtype", "float32")
            _widen_what_trains(model)
        layers = next(each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential))
        model = adapt(model) if adapt else model
        trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
        _checkpoint(layers, **options)
        if is_fsdp:
            _shard(model, layers, mesh, dtype, **options)
        elif ranks > 1:
            model = nn.parallel.DistributedDataParallel(model, init_sync=False, broadcast_buffers=False)
            model.register_comm_hook(watch, _note_bucket)
        optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
        cast = options.get("autocast")
        casting = partial(torch.autocast, "cpu", getattr(torch, cast or "bfloat16"), bool(cast))
        _make_state(optimizer)
        for _ in range(1 if is_fsdp or ranks == 1 else 2):  # DDP sorts its buckets after the first step
            gc.collect(0)
            watch.peak, watch.collectives = watch.live, []
            for left in reversed(range(batch // (ranks * size))):
                with model.no_sync() if left and hasattr(model, "no_sync") else nullcontext():
                    with casting():
                        value = loss(model, size)
                    value.backward()
            optimizer.step()
            optimizer.zero_grad()
    return Real(watch.peak, watch.collectives, trained)


def pipeline_order(schedule: str, stage: int, stages: int, virtual_stages: int, micro_batches: int):
    """Whether each pass is backward, its chunk and its micro-batch, as torch's schedule drives a stage."""
    from torch.distributed.pipelining import schedules

    passes = []

    def stand_in(index):
        own = mock.Mock(
            stage_index=index, num_stages=stages * virtual_stages, group_size=stages, group_rank=stage
        )
        own.is_last = False
        for name in ("get_fwd_recv_ops", "get_fwd_send_ops", "get_bwd_recv_ops", "get_bwd_send_ops"):
            setattr(own, name, lambda _: [])
        own.forward_one_chunk = lambda batch, *_, **__: passes.append((False, index, batch))
        own.backward_one_chunk = lambda batch, *_, **__: passes.append((True, index, batch))
        return own

    chunks = [stand_in(index) for index in range(stage, stages * virtual_stages, stages)]
    if schedule == "interleaved":
        actions = schedules.ScheduleInterleaved1F1B(chunks, micro_batches).pipeline_order[stage]
        kinds = {schedules.FORWARD: False, schedules.FULL_BACKWARD: True}
        actions = [each for each in actions if each and each.computation_type in kinds]
        return [(kinds[each.computation_type], each.stage_index, each.microbatch_index) for each in actions]
    kind = schedules.ScheduleGPipe if schedule == "gpipe" else schedules.Schedule1F1B
    with mock.patch.object(kind, "_initialize_stage"):
        kind(chunks[0], micro_batches)._step_microbatches()
    return passes


def cpus(count: int, memory: int | None = None, link_bandwidth: float = 1e9) -> forerun.Cluster:
    """On these, forerun traces the kernels that torch runs here."""
    device = forerun.Device(
        "cpu", "cpu", dict.fromkeys(("float32", "bfloat16", "float16"), 1e11), 1e10, memory
    )
    return forerun.Cluster(device.copies(count), [forerun.Link(bandwidth=link_bandwidth)] * (count > 1))


def collectives_of(prediction: forerun.Prediction) -> Counter:
    """How many there are of each kind and size."""
    graph, found = outcome_of(prediction).graph, Counter()
    for node in (node for node in graph if node.op.type == getattr(node.op.work, "kind", None)):
        found[node.op.work.kind, node.op.work.bytes] += node.repeats
    return found


def language_model(folder, seq: int):
    """`build` and `loss` for a folder with a config.json."""
    from transformers import AutoConfig, AutoModelForCausalLM

    def build(dtype):
        return AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=dtype)

    def loss(model, size):
        tokens = torch.zeros(size, seq, dtype=torch.long)
        # Without data, transformers cannot tell that no mask is needed.
        is_fake = torch._guards.active_fake_mode()
        target = "transformers.models.llama.modeling_llama.create_causal_mask"
        with mock.patch(target, lambda **_: None) if is_fake else nullcontext():
            return model(input_ids=tokens, labels=tokens, use_cache=False).loss

    return build, loss
