"""A model in another floating-point type: converted as a whole, or op by op under autocast."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from forerun.graph.graph import Graph, Port
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.patterns import pattern_of
from forerun.graph.tensor import BITS, FLOATS, TensorSpec
from forerun.graph.work import Copy, Matrix, Reduction, View, Weight, multiplying_in, pieces
from forerun.graph.workload import Workload
from forerun.passes.editor import Editor, edited

# Words in the types of the ops that PyTorch's autocast runs in float32 on a GPU, in any format's spelling.
_FULL_RESULT = ("softmax", "cumsum", "cumprod", "vectornorm", "reducel2")
_FULL = ("layernorm", "groupnorm", "loss", "crossentropy", "upsample", "resize", "cosinesimilarity", "adam")
_FULL_TYPES = frozenset(
    [
        "acos",
        "asin",
        "cosh",
        "sinh",
        "tan",
        "erfinv",
        "exp",
        "expm1",
        "log",
        "log10",
        "log2",
        "log1p",
        "reciprocal",
        "rsqrt",
        "pow",
        "softplus",
        "sgd",
    ]
)
_FULL_RESULT_TYPES = frozenset(("sum", "prod", "norm", "reducesum", "reduceprod"))


def main_float_type(graph: Graph) -> str:
    """The one in which most is multiplied or, without products, stored."""
    flops, sizes = Counter[str](), Counter[str]()
    for op in graph.op_kinds[0]:
        for work in pieces(op.work):
            if isinstance(work, Matrix):
                flops[work.dtype] += work.matrix_flops
        for spec in op.outputs:
            sizes[spec.dtype] += spec.size
    return max((*FLOATS, "float64"), key=lambda dtype: (flops[dtype], sizes[dtype]))


def convert_floats(workload: Workload, dtype: str) -> Workload:
    """What the model keeps in a wider type than its main one, such as a normalisation's sums, stays so."""
    graph, old = workload.graph, main_float_type(workload.graph)
    if old == dtype:
        return workload

    def converted(op: Op) -> Op:
        inputs = [at for at, spec in enumerate(op.inputs) if spec and spec.dtype == old]
        new = retyped(op, inputs, [at for at, spec in enumerate(op.outputs) if spec.dtype == old], dtype)
        if isinstance(op.work, Weight) and op.work.handle_bytes * 8 == op.work.parameters * BITS[old]:
            return replace(new, work=replace(op.work, handle_bytes=op.work.parameters * BITS[dtype] // 8))
        is_idle_cast = _is_cast(op) and not _is_cast(new)
        return replace(new, work=View()) if is_idle_cast else new

    note = f"the model is predicted as if its {old} tensors had been converted to {dtype}"
    return replace(
        workload, graph=graph.with_ops(list(map(converted, graph.ops))), notes=(*workload.notes, note)
    )


def _is_cast(op: Op) -> bool:
    return isinstance(op.work, Copy) and pattern_of(op) == "pointwise"


def retyped(op: Op, inputs: Collection[int], outputs: Collection[int], dtype: str) -> Op:
    """With the tensors at these positions in another type, in which it then multiplies too."""
    if not inputs and not outputs:
        return op
    new = with_types(op, dict.fromkeys(inputs, dtype), dict.fromkeys(outputs, dtype))
    return replace(new, work=multiplying_in(new.work, dtype, {op.input(at).dtype for at in inputs}))


def with_types(op: Op, inputs: Mapping[int, str], outputs: Mapping[int, str]) -> Op:
    """With tensors stored in other types, by position. It multiplies in the type that it did."""
    new = replace(
        op,
        inputs=tuple(s and TensorSpec(s.shape, inputs.get(at, s.dtype)) for at, s in enumerate(op.inputs)),
        outputs=tuple(TensorSpec(s.shape, outputs.get(at, s.dtype)) for at, s in enumerate(op.outputs)),
    )
    if not op.work.moved_bytes:
        return new
    before, after = (sum(spec.bytes for spec in each.tensors) for each in (op, new))
    return replace(new, work=replace(op.work, moved_bytes=op.work.moved_bytes * after // (before or 1)))


def narrow_activations(workload: Workload) -> Workload:
    """Where products take 8-bit inputs, every kernel writes its result so, and none has to quantise."""
    graph = workload.graph
    matrices = (work for op in graph.ops for work in pieces(op.work) if isinstance(work, Matrix))
    types = {work.dtype for work in matrices if work.weight_dtype}
    if not (narrow := next((stored for key, stored in _NARROW.items() if key in types), None)):
        return workload
    return edited(workload, _narrow, _NarrowTrait.of, narrow)


_NARROW = {"int8": "int8", "float8": "float8e4m3fn"}


class _NarrowTrait(NamedTuple):
    is_stored: bool
    is_view: bool
    floats: tuple[int, ...]

    @classmethod
    def of(cls, op: Op) -> "_NarrowTrait":
        floats = tuple(port for port, spec in enumerate(op.outputs) if spec.dtype in FLOATS)
        return cls(pattern_of(op) in ("input", "constant"), isinstance(op.work, View), floats)


def _narrow(editor: Editor[_NarrowTrait], dtype: str) -> None:
    narrowed, constant = set[Port](), set[int]()
    for node in editor.nodes:
        trait, inputs = editor.trait(node), editor.inputs(node)
        read = tuple(at for at, tensor in enumerate(inputs) if tensor in narrowed)
        if trait.is_stored or (trait.is_view and not read):
            constant.add(node)
            continue
        written = tuple(
            port for port in trait.floats if trait.is_view or Port(node, port) not in editor.results
        )
        narrowed.update(Port(node, port) for port in written)
        editor.change(node, editor.op(_stored_narrow, [node], read, written, dtype))


def _stored_narrow(ops: Sequence[Op], inputs: Sequence[int], outputs: Sequence[int], dtype: str) -> Op:
    present = [at for at, spec in enumerate(ops[0].inputs) if spec]
    return with_types(ops[0], {present[edge]: dtype for edge in inputs}, dict.fromkeys(outputs, dtype))


class _Casting(NamedTuple):
    policy: Literal["low", "full", "full result", "first", "each", "widest", "bias"]
    """Which type it runs in: autocast's, float32, that of its first input, of each input, or the widest."""
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    """The positions of float32 tensors. A scalar does not make an op wider."""

    @classmethod
    def of(cls, op: Op) -> "_Casting":
        name, present = op.type.lower().replace("_", ""), [spec for spec in op.inputs if spec]
        inputs = tuple(at for at, spec in enumerate(present) if spec.dtype == "float32" and spec.size != 1)
        outputs = tuple(port for port, spec in enumerate(op.outputs) if spec.dtype == "float32")
        if any(isinstance(work, Matrix) for work in pieces(op.work)):
            return cls("low", inputs, outputs)
        if isinstance(op.work, View):
            return cls("each" if op.work.pairwise else "first", inputs, outputs)
        if name in _FULL_TYPES or any(word in name for word in _FULL):
            return cls("full", inputs, outputs)
        is_sum = name in _FULL_RESULT_TYPES and isinstance(op.work, Reduction)
        if is_sum or any(word in name for word in _FULL_RESULT):
            return cls("full result", inputs, outputs)
        if name == "add" and op.constant_inputs == {1} and len(op.input(1).dims) == 1:
            return cls("bias", inputs, outputs)
        follows_first = op.type.endswith("_") or "norm" in name or _is_cast(op)
        return cls("first" if follows_first else "widest", inputs, outputs)


def autocast(workload: Workload, dtype: str, casts_once: bool) -> Workload:
    """Weights stay in float32, and products run in `dtype`, with a cast wherever the two meet.

    Eager PyTorch casts a tensor again for each op that reads it, and a compiler does so once.
    """
    if main_float_type(workload.graph) != "float32":
        return workload.with_warnings("--autocast applies only to float32 models; add --dtype float32")
    return edited(workload, _autocast, _Casting.of, dtype, tuple(workload.gradients.values()), casts_once)


def _autocast(editor: Editor[_Casting], dtype: str, gradients: Sequence[str], casts_once: bool) -> None:
    low, casts = set[Port](), dict[Port, Port]()
    kept_full = {_behind_views(editor, editor.port(gradient)) for gradient in gradients}
    for node in editor.nodes:
        (policy, floats, results), inputs = editor.trait(node), editor.inputs(node)
        if policy == "bias":  # a linear layer that was spelled out casts its bias too
            maker = _behind_views(editor, inputs[0]).node
            is_own = editor.label(maker, "layer") == editor.label(node, "layer")
            policy = "first" if is_own and editor.trait(maker).policy == "low" else "widest"
        # The backward pass reads what the forward pass saved, which is the cast.
        reads_saved = editor.label(node, "phase") == "backward" or not editor.outputs(node)
        for at in floats:
            tensor, is_low = inputs[at], inputs[at] in low
            takes_cast = policy in ("low", "first", "each") if reads_saved else casts_once and policy == "low"
            if takes_cast and tensor in casts:
                inputs[at] = casts[tensor]
            elif policy == ("full" if is_low else "low"):
                name = f"{editor.names[node]} (cast {at})"
                op = editor.op(_cast, [node], at, *((dtype, "float32") if is_low else ("float32", dtype)))
                inputs[at] = Port(editor.insert(name, op, [tensor], [name], like=node, before=node), 0)
                if not is_low:
                    casts[tensor] = inputs[at]
                    low.add(inputs[at])
        lowered = tuple(at for at in floats if inputs[at] in low)
        if policy == "each":
            written = tuple(port for port in results if port in lowered)
        else:
            by_policy = {"low": True, "first": 0 in lowered, "widest": bool(lowered) and lowered == floats}
            written = tuple(p for p in results if by_policy.get(policy) and Port(node, p) not in kept_full)
        low.update(Port(node, port) for port in written)
        if lowered or written or policy == "full":
            editor.change(node, editor.op(_retyped, [node], lowered, written, dtype), inputs=inputs)


def _behind_views(editor: Editor[_Casting], tensor: Port) -> Port:
    while editor.trait(tensor.node).policy == "first" and len(editor.inputs(tensor.node)) == 1:
        (tensor,) = editor.inputs(tensor.node)
    return tensor


def _retyped(ops: Sequence[Op], edges: Sequence[int], outputs: Sequence[int], dtype: str) -> Op:
    """`edges` count only the inputs that are there."""
    present = [at for at, spec in enumerate(ops[0].inputs) if spec]
    return retyped(ops[0], [present[edge] for edge in edges], outputs, dtype)


def _cast(ops: Sequence[Op], edge: int, old: str, new: str) -> Op:
    shape = [spec for spec in ops[0].inputs if spec][edge].shape
    source, result = TensorSpec(shape, old), TensorSpec(shape, new)
    return Op("cast", (source,), (result,), Copy(), OWN_DOMAIN)
