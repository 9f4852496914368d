"""One rank's forward and backward pass under tensor, sequence, context and expert parallelism.

`passes.splits` says which linear layers are split by their outputs, and which by the axis that they sum over.
Every other op follows its inputs. Collectives go where a product needs a whole tensor, or leaves a part sum.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

from forerun.errors import InputError
from forerun.graph.graph import CONTROL, Port
from forerun.graph.mesh import Mesh
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.recipe import Layout
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Attention, Collective, Fused, MatrixProduct, Weight, Work, pieces
from forerun.graph.workload import Workload
from forerun.passes.editor import Editor
from forerun.passes.splits import Split, Splits, Trait, divided, on_shares, share
from forerun.passes.training.kernels import attention_pairs, spelled_out_heads
from forerun.passes.training.structure import Kind, Linear, Step, given, kind_of, step_edited
from forerun.passes.training.tuning import ADAPTER

_PARTIAL = Split(1, "partial")
"""Marks a tensor of full size, of which the ranks hold the terms of a sum."""


def experts_in(workload: Workload) -> int:
    """How many routed experts a layer has; 0 without any."""
    stacks = (spec for op in workload.graph.ops if kind_of(op) == "experts" for spec in op.tensors)
    return gcd(*(spec.dims[0] for spec in stacks if len(spec.dims) == 3))


class Divisible(NamedTuple):
    """What a layout has to divide in each layer of a model."""

    name: str
    attentions: Sequence[Attention]
    spelled_out_heads: int
    experts: int

    @classmethod
    def of(cls, workload: Workload) -> "Divisible":
        works = (work for op in workload.graph.ops for work in pieces(op.work))
        attentions = [work for work in works if isinstance(work, Attention)]
        return cls(workload.name, attentions, gcd(*spelled_out_heads(workload)), experts_in(workload))

    def faults(self, layout: Layout) -> Iterator[str]:
        name, tp = self.name, layout.tp
        for odd in (work for work in self.attentions if not work.splits_by(tp)):
            heads = f"{odd.heads} attention heads and {odd.kv_heads} KV heads"
            yield f"--tp {tp} does not divide the {heads} of {name}"
        if self.spelled_out_heads % tp:
            yield f"--tp {tp} does not divide the {self.spelled_out_heads} attention heads of {name}"
        if layout.ep > 1 and not self.experts:
            yield f"--ep needs routed experts, and {name} has none"
        if self.experts % (ranks := layout.expert_ranks):
            axis = "ep" if layout.ep >= tp else "tp"
            yield f"--{axis} {ranks} does not divide the {self.experts} experts of {name}"
        if layout.cp > 1 and not self.attentions:
            yield f"--cp needs fused attention, which {name} does not have"


def shard_tensors(workload: Workload, layout: Layout, by_sequence: bool) -> Workload:
    sizes = Divisible.of(workload)
    if fault := next(sizes.faults(layout), None):
        raise InputError(fault)
    experts, ranks = sizes.experts, layout.expert_ranks
    if experts and layout.tp > 1 and not by_sequence:
        by_sequence = True
        workload = workload.with_warnings("routed experts need sequence parallelism beside --tp, so it is on")
    arguments = layout.tp, ranks if experts else 1, by_sequence, tuple(workload.heads)
    return step_edited(workload, _shard, *arguments, trait=_traits)


def _traits(op: Op) -> tuple[Kind, Trait]:
    kind = kind_of(op)
    return kind, Trait("experts") if kind == "experts" else Trait.of(op)


def _shard(
    editor: Editor[tuple[Kind, Trait]], tp: int, expert_ranks: int, by_sequence: bool, heads: Collection[str]
) -> None:
    _Sharder(Step(editor, lambda trait: trait[0]), tp, expert_ranks, by_sequence, heads).run()


class _Sharder:
    def __init__(
        self, step: Step, tp: int, expert_ranks: int, by_sequence: bool, heads: Collection[str]
    ) -> None:
        editor = self._editor = step.editor
        self._step, self._tp, self._expert_ranks = step, tp, expert_ranks
        self._stream = Split(tp, "tokens") if by_sequence and tp > 1 else None
        """How the residual stream is split."""
        self._summing = "reduce_scatter" if self._stream else "all_reduce"
        hidden = {
            node
            for node in editor.nodes
            if step.phase[node] or (ADAPTER in step.layer(node) and step.kind[node] != "add")
        }
        traits = [Trait("hold") if node in hidden else editor.trait(node)[1] for node in editor.nodes]
        splits = Splits(editor, traits, Mesh(tp), heads)
        self._head_counts, self._embeddings = splits.head_counts, splits.embeddings
        self._weights = {
            node: split for node, split in splits.tensors.items() if step.kind[node] in ("matrix", "weight")
        }
        self._roles = {
            e.forward: splits.work.get(e.forward, ("", 1)) if tp > 1 else ("", 1) for e in step.linears
        }
        self._linears = {node: linear for linear in step.linears for node in linear.products}
        self._states: dict[Port, Split | None] = {}
        self._made: dict[tuple[str, Port, str], Port] = {}
        self._split_adapters()
        self._ends = self._ends_of_experts()

    def _split_adapters(self) -> None:
        """The half of an adapter that meets the split side of its layer is split as that layer is."""
        step, base = self._step, ("", 1)
        for linear in step.linears:
            side = step.layer(linear.forward).rpartition("/")[2]
            if not side.startswith(ADAPTER):
                base = self._roles[linear.forward]
            elif (base[0], side[-1]) in (("outputs", "B"), ("sums", "A")):
                self._roles[linear.forward] = base
                self._weights[linear.weight] = Split(base[1], "largest")

    def _ends_of_experts(self) -> dict[int, tuple[bool, bool]]:
        """By the forward product of a stack of experts: whether it is its layer's first, and its last."""
        by_layer = defaultdict[str, list[int]](list)
        for linear in (each for each in self._step.linears if self._step.kind[each.forward] == "experts"):
            by_layer[self._step.layer(linear.forward)].append(linear.forward)
            self._weights[linear.weight] = Split(self._expert_ranks, "experts")
        return {node: (node == nodes[0], node == nodes[-1]) for nodes in by_layer.values() for node in nodes}

    def run(self) -> None:
        step, editor = self._step, self._editor
        owners = {step.inputs[node][2].node: step.inputs[node][0].node for node in step.nodes_of("update")}
        moved: dict[Port, Port] = {}
        for node in editor.nodes:
            inputs = [moved.get(tensor, tensor) for tensor in step.inputs[node]]
            kind, weight = step.kind[node], step.weight_of.get(node, owners.get(node))
            written: list[Split | None]
            if weight is not None:
                split = self._weights.get(weight)
                written = [split if node == weight else split and Split(split.parts)]
                work = ("between", split.parts if split else 1)
            elif node in self._linears:
                result, work = self._product(node, self._linears[node], inputs)
                written = [result]
            else:
                written, work = self._follow(node, kind, inputs)
            read = tuple(self._states.get(tensor) for tensor in inputs)
            written += written[-1:] * (len(editor.outputs(node)) - len(written))
            self._states.update(zip(editor.outputs(node), written, strict=False))
            if any(read) or any(written) or work[1] > 1:
                arguments = read, tuple(written), work, self._head_counts, self._expert_ranks
                editor.change(node, editor.op(_on_one_rank, [node], *arguments))
            if inputs != step.inputs[node]:
                editor.change(node, inputs=inputs)
            if self._returns_tokens(node):
                moved[Port(node, 0)] = self._collective("all_to_all", Port(node, 0), node, before=False)

    def _returns_tokens(self, node: int) -> bool:
        if (
            not (linear := self._linears.get(node))
            or linear.forward not in self._ends
            or self._expert_ranks == 1
        ):
            return False
        is_first, is_last = self._ends[linear.forward]
        return is_last if node == linear.forward else is_first and node == linear.input_gradient

    def _product(self, node: int, linear: Linear, inputs: list[Port]) -> tuple[Split | None, tuple[str, int]]:
        """The split of its result, and the axis along which its work is divided. It mends its inputs."""
        role, parts = self._roles[linear.forward]
        is_forward, is_weights = node == linear.forward, node == linear.weight_gradient
        x = linear.input_edge if is_forward else linear.saved_edge if is_weights else None
        gradient = linear.gradient_edges.get(node)
        for edge in (edge for edge in (x, gradient) if edge is not None):
            inputs[edge] = self._summed(inputs[edge], node)
        result = self._weights.get(linear.weight)
        if linear.forward in self._ends:
            sent = (x if is_forward else None, gradient)
            for at, is_end in zip(sent, self._ends[linear.forward], strict=True):
                if at is not None and is_end and self._expert_ranks > 1:
                    inputs[at] = self._collective("all_to_all", inputs[at], node)
            return result if is_weights else self._stream, ("experts", self._tp)
        if not role:
            own = self._states.get(
                self._editor.inputs(linear.forward)[linear.input_edge] if x is None else inputs[x]
            )
            return None if is_weights else own, ("k" if is_weights else "m", own.parts if own else 1)
        if (whole := x if role == "outputs" else gradient) is not None:
            inputs[whole] = self._gathered(inputs[whole], node)
        if is_weights:
            return result, ("m" if (role == "outputs") == (gradient == 0) else "n", parts)
        return (Split(parts), ("n", parts)) if (role == "outputs") == is_forward else (_PARTIAL, ("k", parts))

    def _follow(
        self, node: int, kind: Kind, inputs: list[Port]
    ) -> tuple[list[Split | None], tuple[str, int]]:
        step, states = self._step, self._states
        if kind == "hold":
            return [None], ("between", 1)
        phase = step.phase[node]
        inputs[:] = [self._made.get((self._summing, tensor, phase), tensor) for tensor in inputs]
        if kind in ("view", "add") and all(states.get(tensor) == _PARTIAL for tensor in inputs):
            return [_PARTIAL], ("between", 1)
        inputs[:] = [self._summed(tensor, node) for tensor in inputs]
        if kind == "update":
            split = states.get(inputs[0])
            return [None], ("between", split.parts if split else 1)
        if node in self._embeddings and self._tp > 1:
            return [_PARTIAL], ("between", 1)
        if kind == "embedding" and step.layer(node) in map(step.layer, self._embeddings):
            inputs[0] = self._gathered(inputs[0], node)
            return [Split(self._tp, "largest")], ("between", self._tp)
        own = [split for t in inputs if t.node not in step.weight_of and (split := states.get(t))]
        split = max(own, key=lambda each: (each.axis != "tokens", each.parts), default=None)
        work = "between", split.parts if split else 1
        if kind == "attention" and step.phase[node]:  # keys may have fewer parts than queries
            return [states.get(tensor) for tensor in inputs[1:4]], work
        return [split], work

    def _summed(self, tensor: Port, reader: int) -> Port:
        if self._states.get(tensor) != _PARTIAL:
            return tensor
        return self._collective(self._summing, tensor, reader)

    def _gathered(self, tensor: Port, reader: int) -> Port:
        is_split = self._stream and self._states.get(tensor) == self._stream
        return self._collective("all_gather", tensor, reader) if is_split else tensor

    def _collective(self, kind: str, tensor: Port, reader: int, *, before: bool = True) -> Port:
        """Products that read one tensor share it, but the backward pass gathers it again."""
        step, editor = self._step, self._editor
        is_sum = kind in ("all_reduce", "reduce_scatter")
        key = kind, tensor if is_sum else step.viewed(tensor), step.phase[reader]
        if key not in self._made:
            ranks = self._expert_ranks if kind == "all_to_all" else self._tp
            place = tensor.node if is_sum else reader
            name = f"{editor.names[place]} ({kind.replace('_', '-')} {len(self._made)})"
            op = editor.op(_collective, [tensor.node], tensor.port, kind, ranks)
            where = {"before": reader} if before and not is_sum else {}
            self._made[key] = step.add(name, op, [tensor], like=place, **where)
            results = {"all_to_all": self._states.get(tensor), "reduce_scatter": self._stream}
            self._states[self._made[key]] = results.get(kind)
        return self._made[key]


def _collective(ops: Sequence[Op], port: int, kind: str, ranks: int) -> Op:
    own = result = ops[0].outputs[port]
    if kind == "all_gather":
        result = TensorSpec((own.dims[0] * ranks, *own.dims[1:]), own.dtype)
    elif kind == "reduce_scatter":
        result = share(own, Split(ranks, "tokens"), ())
    work = Collective(kind, max(own.bytes, result.bytes), ranks)
    return Op(kind, (own,), (result,), work, OWN_DOMAIN, {"axis": "ep" if kind == "all_to_all" else "tp"})


def _on_one_rank(
    ops: Sequence[Op],
    read: Sequence[Split | None],
    written: Sequence[Split | None],
    work: tuple[str, int],
    heads: Collection[int],
    expert_ranks: int,
) -> Op:
    (op,), (axis, parts) = ops, work
    own = op.work
    if axis == "experts":
        own = _fewer_experts(op, parts, expert_ranks)
    elif axis == "between":
        own = divided(own, "between", parts)
    else:
        own = replace(own, **{axis: -(-getattr(own, axis) // parts)})
    new = on_shares(op, read, written, heads, own)
    is_expert = isinstance(op.work, Weight) and any(split and split.axis == "experts" for split in written)
    return replace(new, attributes={**new.attributes, "experts": True}) if is_expert else new


def _fewer_experts(op: Op, token_parts: int, ranks: int) -> Work:
    """Tokens choose experts evenly, so a rank gets back as many rows as it sent."""
    products = [work for work in pieces(op.work) if isinstance(work, MatrixProduct)]
    axis = "k" if len(op.outputs[0].dims) == 3 else "m"
    rows = sum(getattr(work, axis) * work.batch for work in products) // token_parts
    experts = max(min(next(spec for spec in op.tensors if len(spec.dims) == 3).dims[0] // ranks, rows), 1)
    each, own = -(-rows // experts), replace(products[0], batch=experts, moved_bytes=None)
    return replace(own, k=each) if axis == "k" else replace(own, m=each)


def share_context(workload: Workload, layout: Layout, in_a_ring: bool) -> Workload:
    """The graph is bound to one rank's part of each sequence, and its attention has to see the other parts.

    In a ring, keys and values pass from rank to rank; otherwise all are gathered at once.
    """
    if fault := next(Divisible.of(workload).faults(Layout(cp=layout.cp)), None):
        raise InputError(fault)
    if getattr(getattr(workload.model, "facts", None), "has_scans", False):
        workload = workload.with_warnings("--cp leaves out what recurrent layers send from rank to rank")
    return step_edited(workload, _share_context, layout.cp, layout.tp, in_a_ring)


def _share_context(editor: Editor[Kind], ranks: int, stride: int, in_a_ring: bool) -> None:
    step = Step(editor)

    def exchange(kind: str, node: int, forward: int, inputs: Sequence[Port], **where: int) -> Port:
        op = editor.op(_of_keys_and_values, [forward], kind, ranks, stride, 1 if in_a_ring else ranks)
        return step.add(f"{editor.names[node]} ({kind.replace('_', '-')})", op, inputs, like=node, **where)

    for forward, backward in attention_pairs(step):
        for node in (node for node in (forward, backward) if node is not None):
            keys = step.inputs[node][1 + (node == backward) :][:2]
            others = exchange("all_gather", node, forward, keys, before=node)
            editor.change(node, editor.op(_seeing_all, [node, others.node], ranks), more_inputs=[others])
        if backward is not None:
            sums = exchange("reduce_scatter", backward, forward, editor.outputs(backward)[1:3])
            for reader in {reader for port in (1, 2) for reader in editor.readers[Port(backward, port)]}:
                editor.change(reader, more_inputs=[Port(sums.node, CONTROL)])


def _of_keys_and_values(ops: Sequence[Op], kind: str, ranks: int, stride: int, held: int) -> Op:
    keys, values = given(ops[0], 1), given(ops[0], 2)
    result = TensorSpec((held, prod(keys.dims) + prod(values.dims)), keys.dtype)
    work = Collective(kind, (keys.bytes + values.bytes) * ranks, ranks, stride)
    return Op(kind, (keys, values), (result,), work, OWN_DOMAIN, {"axis": "cp"})


def _seeing_all(ops: Sequence[Op], ranks: int) -> Op:
    """A kernel for each rank's keys. Causal sequences are dealt out in a zigzag, so all kernels are alike."""
    op, exchange = ops
    work = Fused(tuple(pieces(op.work)) * ranks, moved_bytes=op.bytes * ranks)
    layout = {"operands": (*op.attributes["operands"], "tensors"), "strides": (*op.attributes["strides"], ())}
    return replace(
        op, inputs=(*op.inputs, *exchange.outputs), work=work, attributes={**op.attributes, **layout}
    )
