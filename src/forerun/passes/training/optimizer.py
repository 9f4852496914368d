"""What a training step does with its gradients: add them up over micro-batches, and update the weights."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

from forerun.formats.torch.ops import own_op
from forerun.graph.graph import Port
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.recipe import OPTIMIZERS, Recipe
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Constant, Elementwise, View
from forerun.graph.workload import Workload
from forerun.passes.editor import Editor, edited
from forerun.passes.training.structure import HEAVY, Kind, Step, prune, step_edited

# bitsandbytes keeps a float32 scale for each block of 8-bit moments, and small tensors in float32.
_BLOCK = 256
_LEAST_QUANTISED = 4096
_UPDATE_FLOPS = 12


def add_optimizer_step(workload: Workload, recipe: Recipe) -> Workload:
    """After the whole backward pass. Without master weights, its state has the type of each parameter."""
    optimizer = OPTIMIZERS[recipe.optim]
    bits = optimizer.bits or 32 * recipe.master_weights
    note = f"the optimizer is {optimizer.description} in " + (f"{bits} bits" if bits else "the weights' type")
    note += ", and float32 master weights" if recipe.master_weights else ""
    workload = replace(workload, notes=(*workload.notes, note))
    arguments = tuple(workload.gradients.items()), recipe.optim, recipe.master_weights
    return edited(workload, _add_updates, lambda op: None, *arguments)


def _add_updates(
    editor: Editor[None], gradients: Sequence[tuple[str, str]], optim: str, masters: bool
) -> None:
    for parameter, gradient in gradients:
        weight, name = editor.port(parameter), f"{parameter} (moments)"
        op = editor.op(_moments, [weight.node], optim, masters)
        moments = editor.insert(name, op, [], [name], like=weight.node, roles=("optimizer",))
        editor.insert(
            f"{parameter} (update)",
            editor.op(_update, [weight.node, moments], optim),
            [weight, editor.port(gradient), Port(moments, 0)],
            [],
            like=weight.node,
            after=editor.nodes[-1],
            phase="update",
        )


def _moments(ops: Sequence[Op], optim: str, masters: bool) -> Op:
    """With the master copy, if there is one."""
    (weight,), optimizer = ops[0].outputs, OPTIMIZERS[optim]
    masters = masters and weight.dtype != "float32"
    if not optimizer.bits:
        state = TensorSpec(
            (optimizer.moments + masters, *weight.dims), "float32" if masters else weight.dtype
        )
    else:
        dims, size = weight.dims, weight.size
        each = size + 4 * -(-size // _BLOCK) if optimizer.bits == 8 and size >= _LEAST_QUANTISED else 4 * size
        factored = 4 * (prod(dims[:-2]) * sum(dims[-2:]) if len(dims) > 1 else size)
        state = TensorSpec(((optimizer.moments * each or factored) + 4 * size * masters,), "uint8")
    return replace(ops[0], type="optimizer", outputs=(state,), work=Constant())


def _update(ops: Sequence[Op], optim: str) -> Op:
    (weight,), (moments,) = (op.outputs for op in ops)
    reader = Op("", (weight, weight, moments), constant_inputs=frozenset([0]))
    is_torchs = optim in ("adamw", "sgd") and moments.dtype == weight.dtype
    work = Elementwise(weight.size, _UPDATE_FLOPS, moved_bytes=3 * weight.bytes + 2 * moments.bytes)
    return own_op(optim, [(reader, position) for position in range(3)], [], work=None if is_torchs else work)


def accumulate_gradients(workload: Workload, recipe: Recipe) -> Workload:
    """Each gradient has a buffer for the whole step, to which each of its parts is added once it is made."""
    fetches = [name for name in workload.fetches if name not in set(workload.gradients.values())]
    workload = replace(workload, fetches=fetches, gradients={})
    return prune(step_edited(workload, _accumulate, recipe.gradient_dtype, recipe.style == "megatron"))


def _accumulate(editor: Editor[Kind], dtype: str, in_products: bool) -> None:
    step = Step(editor)
    heavy, updates = step.nodes_of(*HEAVY), step.nodes_of("update")

    def parts(tensor: Port) -> Iterator[Port]:
        """A weight that is used twice, such as a tied embedding, has a gradient from each use."""
        if step.kind[(tensor := step.viewed(tensor)).node] != "add":
            yield tensor
            return
        for each in step.inputs[tensor.node]:
            yield from parts(each)

    for node in editor.nodes:
        if "gradient" in editor.label(node, "roles"):
            editor.change(node, roles=())
    for update in updates:
        weight, gradient, _ = step.inputs[update]
        name = f"{editor.names[weight.node]} (gradient buffer)"
        buffer = step.add(
            name, editor.op(_buffer, [weight.node], dtype), [], like=weight.node, roles=("gradient",)
        )
        step.rewire(update, 1, buffer)
        for number, part in enumerate(parts(gradient), 1):
            is_product = step.kind[part.node] in ("product", "experts")
            op = editor.op(_adding, [buffer.node, weight.node], in_products and is_product)
            # A small gradient waits for the next heavy op, so that it parts no light ops that could fuse.
            later = [*heavy[(at := bisect(heavy, part.node)) : at + 1], updates[0]][0]
            where = {"after": part.node} if is_product else {"before": later}
            editor.insert(f"{name} (add {number})", op, [buffer, part], [], like=part.node, **where)


def _buffer(ops: Sequence[Op], dtype: str) -> Op:
    (weight,) = ops[0].outputs
    return replace(
        ops[0], type="gradient", outputs=(TensorSpec(weight.shape, dtype or weight.dtype),), work=Constant()
    )


def _adding(ops: Sequence[Op], is_fused: bool) -> Op:
    (buffer,), (part,) = (op.outputs for op in ops)
    work = View() if is_fused else Elementwise(part.size, moved_bytes=part.bytes + 2 * buffer.bytes)
    layout = {"operands": ("self", "other"), "strides": ((), ())}
    return Op("accumulate", (buffer, part), (), work, OWN_DOMAIN, layout, stateful=True, implicit=is_fused)
