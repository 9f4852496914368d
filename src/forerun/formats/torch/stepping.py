"""Record a module's forward pass, loss and backward pass, on stand-ins for its tensors that hold no data."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree

from forerun.errors import InputError, some_of
from forerun.formats.hf.eager import as_eager
from forerun.formats.hf.recorder import Recorder
from forerun.formats.hf.symbols import Symbols
from forerun.formats.hf.watching import Watcher
from forerun.formats.torch.batch import BATCH
from forerun.formats.torch.live import contained
from forerun.formats.torch.ops import Template
from forerun.formats.torch.outline import Outline
from forerun.formats.torch.wiring import wire

Examples = tuple[tuple[Any, ...], dict[str, Any]]


def shared_batch(examples: Examples) -> int | None:
    leading = {len(tensor) for tensor in _tensors(examples) if tensor.dim()}
    return leading.pop() if len(leading) == 1 else None


def trace_step(module: Any, examples: Examples, batch: int, *, on_cpu: bool) -> tuple[list[str], Template]:
    """The conditions on the batch under which the trace holds, and the trace.

    A batch of 1 is traced as a number, since torch reasons as if a symbol were at least 2.
    """
    failure = f"a training step of {type(module).__name__} does not trace at a batch of {batch} (CAUSE)"
    failure += "; it must run at that batch, on tensors that have shapes but no data"
    with contained(failure), torch.inference_mode(False), torch.enable_grad(), _without_data(module):
        module.train()
        symbols = Symbols({BATCH: batch}, {}) if batch > 1 else Symbols({}, {BATCH: 1})
        # To choose one of these libraries, each convolution would ask whether the batch is below 16.
        with torch.backends.nnpack.flags(enabled=False), torch.backends.mkldnn.flags(enabled=False):
            outline, notes = _record(module, examples, symbols, on_cpu)
        guards = symbols.guards() + ([f"{BATCH} > 1"] if batch > 1 else [])
    template = wire(outline)
    return guards, template._replace(fields={**template.fields, "notes": notes})


def _record(module: Any, examples: Examples, symbols: Symbols, on_cpu: bool) -> tuple[Outline, list[str]]:
    recorder = Recorder(symbols)
    for name, parameter in module.named_parameters():
        recorder.declare(parameter, name, "parameter")
    for name, buffer in module.named_buffers():
        recorder.declare(buffer, name, "buffer")
    arguments, keywords = _inputs(module, examples, recorder, symbols.sizes[BATCH])
    learnt = {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    if not learnt:
        raise InputError("none of its parameters requires a gradient")
    wanted = [*learnt.values(), *(each for each in _tensors((arguments, keywords)) if each.requires_grad)]
    with Watcher(module, recorder, on_cpu).watching():
        loss, note = _loss(module(*arguments, **keywords))
        found = torch.autograd.grad(loss, wanted, allow_unused=True)

    names = [None if tensor is None else recorder.described(tensor)[0] for tensor in (loss, *found)]
    gradients = {name: gradient for name, gradient in zip(learnt, names[1:], strict=False) if gradient}
    recording, doubts = recorder.recording, []
    if layers := list(dict.fromkeys(layer or "the model" for layer in recording.data_branches)):
        doubts.append(f"a data-dependent condition in {some_of(layers, 2)} is assumed to be false")
    if idle := [name for name in learnt if name not in gradients]:
        doubts.append(f"no gradient reaches {some_of(idle, 2)}")
    if any(isinstance(part, torch.nn.RNNBase) for part in module.modules()):
        doubts.append(
            "recurrent layers are unrolled step by step, which is slower than their dedicated kernels"
        )
    results = tuple(filter(None, names))
    trace = Outline(recording.sources, recording.calls, results, doubts, gradients=gradients)
    outline = as_eager(trace, {}, recording.released)
    return outline._replace(calls=[call._replace(group="") for call in outline.calls]), [note]


def _loss(output: Any) -> tuple[Any, str]:
    """With a note that says what it is."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(own, torch.Tensor) and not own.dim():
        return own, "the loss is the module's own"
    if not (means := [tensor.mean() for tensor in _tensors(output) if tensor.requires_grad]):
        raise InputError("it returns no tensor that depends on a parameter")
    return sum(means[1:], means[0]), "the module gives no loss, so the mean of its outputs stands in for one"


def _tensors(tree: Any) -> Iterator[Any]:
    """Also those in the fields of dataclasses, which pytree does not open."""
    for leaf in pytree.tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            yield leaf
        elif hasattr(leaf, "__dataclass_fields__"):
            yield from _tensors([getattr(leaf, name) for name in leaf.__dataclass_fields__])


def _inputs(module: Any, examples: Examples, recorder: Recorder, batch: Any) -> Examples:
    """Stand-ins with that batch, laid out as the examples are and named as `forward` names them."""
    names, has_batch = [], shared_batch(examples)
    with suppress(TypeError, ValueError):  # compiled code has no signature
        names = list(inspect.signature(module.forward).parameters)

    def stand_in(path: Any, example: Any) -> Any:
        if not isinstance(example, torch.Tensor):
            if any(True for _ in _tensors(example)):
                raise InputError(f"pass the tensors in a {type(example).__name__} as a tuple or a dict")
            return example
        sizes = [batch, *example.shape[1:]] if has_batch and example.dim() else example.shape
        strides, step = [1] * len(sizes), 1
        for axis in reversed(example.dim_order()):
            strides[axis], step = step, step * sizes[axis]
        tensor = torch.empty_strided(sizes, strides, dtype=example.dtype, device="meta")
        position = getattr(path[1], "idx", None)
        name = str(path[1].key) if position is None else (names or ["input"])[: position + 1][-1]
        return recorder.declare(tensor.requires_grad_(example.requires_grad), name, "input")

    inputs: Examples = pytree.tree_map_with_path(stand_in, examples)
    return inputs


@contextmanager
def _without_data(module: Any) -> Iterator[None]:
    """Each part works on a copy of its attributes, so that hooks, modes and caches go when that does."""
    stand_ins: dict[int, Any] = {}

    def emptied(value: Any, depth: int = 0) -> Any:
        if isinstance(value, torch.Tensor):
            if id(value) not in stand_ins:  # tied weights stay tied
                empty = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
                is_parameter = isinstance(value, torch.nn.Parameter)
                stand_ins[id(value)] = (
                    torch.nn.Parameter(empty, value.requires_grad) if is_parameter else empty
                )
            return stand_ins[id(value)]
        if type(value) in (list, tuple) and depth < 4:
            return type(value)(emptied(item, depth + 1) for item in value)
        if isinstance(value, dict | set) and depth < 4:
            value = copy.copy(value)
            for key in value if isinstance(value, dict) else ():
                value[key] = emptied(value[key], depth + 1)
        return value

    if any(isinstance(part, torch.jit.ScriptModule) for part in module.modules()):
        raise InputError("TorchScript hides its tensors; give the module that it was made from")
    kept = [(vars(part), dict(vars(part))) for part in module.modules()]
    try:
        for attributes, before in kept:
            attributes.update(emptied(before))
        yield
    finally:
        for attributes, before in kept:
            attributes.clear()
            attributes.update(before)
