"""One rank's graph under tensor and expert parallelism, with its collectives as nodes.

It knows no model. A product whose result is added to the residual stream is split by the axis that it sums
over, and its partial results are all-reduced. The nearest products before it are split by their outputs, and
so is all that lies between. Whatever else there is, every rank does in full.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import gcd
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np

from forerun.errors import InputError
from forerun.graph.graph import Port
from forerun.graph.mesh import Mesh, nearest
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.patterns import pattern_of
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import (
    Attention,
    Collective,
    Convolution,
    Elementwise,
    Experts,
    Fused,
    Matrix,
    MatrixProduct,
    Reduction,
    Weight,
    Work,
    pieces,
)
from forerun.graph.workload import Workload
from forerun.passes.editor import Editor, edited

Axis = Literal["outputs", "sums", "between"]
_MOST_COPIED = 0.1
_LINEAR = ("add", "mul", "dropout", "index", "sum")


class _Trait(NamedTuple):
    kind: Literal[
        "weight", "stored", "hold", "embedding", "product", "experts", "attention", "heavy", "linear", "light"
    ]
    """A product has a weight. An op is linear if a sum over the ranks may come after it as well as before."""
    heads: tuple[int, int] = (0, 0)
    """Of queries, and of keys."""

    @classmethod
    def of(cls, op: Op) -> "_Trait":
        main, pattern = (
            next((work for work in pieces(op.work) if isinstance(work, Matrix)), None),
            pattern_of(op),
        )
        if not op.inputs:
            return cls("weight" if isinstance(op.work, Weight) else "stored")
        if (op.domain, op.type) == (OWN_DOMAIN, "hold"):
            return cls("hold")
        if isinstance(main, Attention):
            return cls("attention", (main.heads, main.kv_heads))
        if isinstance(main, Experts):
            return cls("experts")
        if main:
            has_weight = isinstance(main, MatrixProduct) and op.constant_inputs and op.domain != OWN_DOMAIN
            return cls("product" if has_weight and op.type != "fused_scan" else "heavy")
        if op.type == "embedding":
            return cls("embedding")
        return cls("linear" if pattern == "view" or op.type.rstrip("_") in _LINEAR else "light")


def shard(workload: Workload, mesh: Mesh) -> Workload:
    works = [work for op in workload.graph.ops for work in pieces(op.work)]
    _check(workload.name, works, mesh)
    if mesh.tp == mesh.ep == 1:
        return workload
    result = edited(workload, _shard, _Trait.of, mesh, tuple(workload.heads))
    whole, own = (_parameters(each) for each in (workload, result))
    if (copied := own / (whole or 1) - 1 / max(mesh.tp, 1)) > _MOST_COPIED:
        return result.with_warnings(
            f"about {copied:.0%} of the weights are replicated on each device, not split"
        )
    return result


def _parameters(workload: Workload) -> int:
    graph = workload.graph
    uses = np.bincount(graph.op_index, minlength=len(graph.ops)).tolist()
    return sum(
        op.work.parameters * n for op, n in zip(graph.ops, uses, strict=True) if isinstance(op.work, Weight)
    )


def _check(name: str, works: Sequence[Work], mesh: Mesh) -> None:
    attentions = [work for work in works if isinstance(work, Attention)]
    if odd := next((work for work in attentions if not work.splits_by(mesh.tp)), None):
        sizes = (n for n in range(1, odd.heads + 1) if all(work.splits_by(n) for work in attentions))
        raise InputError(
            f"{name} has {odd.heads} attention heads and {odd.kv_heads} KV heads, which --tp {mesh.tp} "
            f"does not divide; the nearest that does is --tp {nearest(sizes, mesh.tp)}"
        )
    experts = gcd(*(work.experts for work in works if isinstance(work, Experts)))
    if mesh.ep > 1 and not experts:
        raise InputError(
            f"--ep needs routed experts and an engine that fuses them, such as vllm; "
            f"leave it out for {name}, or give such an --engine"
        )
    if experts % mesh.ep:
        size = nearest((size for size in mesh.expert_sizes if not experts % size), mesh.ep)
        raise InputError(f"--ep {mesh.ep} does not divide the {experts} experts of {name}; try --ep {size}")


class _Split(NamedTuple):
    """A tensor's share on one rank."""

    parts: int
    axis: Literal["activation", "first", "last", "largest"] = "activation"


def _shard(editor: Editor[_Trait], mesh: Mesh, heads: Collection[str]) -> None:
    _Sharder(editor, mesh, heads).run()


class _Sharder:
    def __init__(self, editor: Editor[_Trait], mesh: Mesh, heads: Collection[str]) -> None:
        self._editor, self._mesh = editor, mesh
        self._kind = [editor.trait(node).kind for node in editor.nodes]
        self._sources = [
            [] if kind == "hold" else [tensor.node for tensor in editor.inputs(node)]
            for node, kind in enumerate(self._kind)
        ]
        """Whose values each node reads. A hold only keeps its inputs alive."""
        self._heads = [
            n for n in editor.nodes if self._kind[n] == "product" and editor.label(n, "layer") in heads
        ]
        self._head_counts = tuple(
            sorted({n for node in editor.nodes for n in editor.trait(node).heads if n > 1})
        )
        self._weights: set[int] = set()
        """With their views."""
        for node, sources in enumerate(self._sources):
            if self._kind[node] == "weight" or (sources and self._weights.issuperset(sources)):
                self._weights.add(node)
        self._stream = self._residual_stream()
        self._splits: dict[int, _Split] = {}
        """Of each node's results."""
        self._work: dict[int, tuple[Axis, int]] = {}

    def _is_light(self, node: int) -> bool:
        return self._kind[node] in ("linear", "light")

    def _residual_stream(self) -> set[int]:
        """What light ops alone make of the embeddings or, without any, of the first product of the input."""
        starts = [node for node, kind in enumerate(self._kind) if kind == "embedding"]
        heavy = (node for node, kind in enumerate(self._kind) if kind in ("product", "heavy"))
        stream = set(starts or [next(heavy, 0)])
        for node, sources in enumerate(self._sources):
            if self._is_light(node) and not stream.isdisjoint(sources):
                stream.add(node)
        return stream

    def _before(self, nodes: Sequence[int]) -> tuple[set[int], set[int]]:
        """The nearest products at or before these nodes, and all that comes after those."""
        products, between, to_visit = set[int](), set[int](), list(nodes)
        while to_visit:
            node = to_visit.pop()
            if node in between or node in self._stream or node in self._weights:
                continue
            if self._kind[node] in ("product", "experts"):
                products.add(node)
            else:
                between.add(node)
                to_visit += self._sources[node][: 3 if self._kind[node] == "attention" else None]
        return products, between

    def run(self) -> None:
        mesh, partial = self._mesh, []
        joining = [source for node in self._stream for source in self._sources[node]]
        for node in sorted(
            self._before(joining)[0] | {n for n, kind in enumerate(self._kind) if kind == "experts"}
        ):
            if self._kind[node] == "experts":
                self._split_weights(
                    node, _Split(max(mesh.tp, mesh.ep), "first" if mesh.ep >= mesh.tp else "largest")
                )
                self._work[node] = "sums", mesh.tp
                partial += [node] * (mesh.coupled == 1)
            elif self._split_block(node):
                partial.append(node)
        if embeddings := [node for node, kind in enumerate(self._kind) if kind == "embedding"][
            : len(self._heads)
        ]:
            for node in (*embeddings, *self._heads):
                self._split_weights(node, _Split(mesh.tp, "largest"))
            self._work |= dict.fromkeys(self._heads, ("outputs", mesh.tp))
            self._splits |= dict.fromkeys(self._heads, _Split(mesh.tp, "last"))
        self._rewrite(set(partial), embeddings)

    def _split_block(self, last: int) -> bool:
        """From the products before this one, if there are any."""
        tp = self._mesh.tp
        firsts, between = self._before(self._sources[last])
        firsts = {node for node in firsts if self._kind[node] == "product"}
        firsts -= self._before([source for node in firsts for source in self._sources[node]])[0]
        parts = dict.fromkeys(firsts | between, tp)
        for node in (node for node in between if self._kind[node] == "attention"):
            # Keys are copied where there are fewer heads of them than ranks.
            queries, *keys = self._sources[node][:3]
            own = set.union(*self._before(keys)) - set.union(*self._before([queries]))
            parts |= dict.fromkeys(own & parts.keys(), min(tp, self._editor.trait(node).heads[1]))
        split = set(firsts)
        for node in sorted(between):
            is_cache = "cache" in self._editor.label(node, "roles")
            if is_cache or not split.isdisjoint(self._sources[node]):
                split.add(node)
        if not firsts:
            return False
        for node in split:
            self._splits[node] = _Split(parts[node])
            self._work[node] = "outputs" if node in firsts else "between", parts[node]
            if self._kind[node] in ("product", "heavy"):
                self._split_weights(node, _Split(parts[node], "first"))
        self._work[last] = "sums", tp
        self._split_weights(last, _Split(tp, "last"))
        return True

    def _split_weights(self, node: int, split: _Split) -> None:
        to_visit = [source for source in self._sources[node] if source in self._weights]
        while to_visit:
            self._splits[weight := to_visit.pop()] = split
            to_visit += self._sources[weight]

    def _rewrite(self, partial: set[int], embeddings: Collection[int]) -> None:
        editor, mesh = self._editor, self._mesh
        whole: dict[Port, Port] = {}
        for node in editor.nodes:
            inputs = editor.inputs(node)
            read = tuple(None if t in whole else self._splits.get(t.node) for t in inputs)
            inputs = [whole.get(tensor, tensor) for tensor in inputs]
            unsummed = [at for at, tensor in enumerate(inputs) if tensor.node in partial]
            if unsummed and self._kind[node] != "hold":
                if self._kind[node] == "linear" and node not in self._stream:
                    partial.add(node)
                else:  # the others are added to the first before it is sent
                    tensor = inputs[unsummed[0]]
                    inputs[unsummed[0]] = whole[tensor] = self._collective("all_reduce", tensor, mesh.tp)
            if any(read) or node in self._splits or node in self._work:
                arguments = read, self._splits.get(node), self._work.get(node), self._head_counts, mesh
                editor.change(node, editor.op(_on_one_rank, [node], *arguments))
            if inputs != editor.inputs(node):
                editor.change(node, inputs=inputs)
            result = Port(node, 0)
            if self._kind[node] == "experts" and mesh.coupled > 1:
                gathered = self._collective("all_gather", inputs[0], mesh.ep, mesh.coupled)
                editor.change(node, inputs=[gathered, *inputs[1:]])
                whole[result] = self._collective("reduce_scatter", result, mesh.ep, mesh.coupled)
            elif node in embeddings:
                whole[result] = self._collective("all_reduce", result, mesh.tp)
            elif node in self._heads:
                whole[result] = self._collective("all_gather", result, mesh.tp, mesh.tp, widens=True)
            if whole.get(result, result) != result:
                editor.fetch_instead(result, whole[result])

    def _collective(self, kind: str, tensor: Port, ranks: int, copies: int = 1, widens: bool = False) -> Port:
        """Its buffer is `copies` times the tensor."""
        if ranks == 1:
            return tensor
        editor, name = self._editor, f"{self._editor.tensor_name(tensor)} ({kind.replace('_', '-')})"
        op = editor.op(_collective, [tensor.node], tensor.port, kind, ranks, copies, widens)
        return Port(editor.insert(name, op, [tensor], [name], like=tensor.node), 0)


def _collective(ops: Sequence[Op], port: int, kind: str, ranks: int, copies: int, widens: bool) -> Op:
    given = ops[0].outputs[port]
    result = TensorSpec((*given.dims[:-1], given.dims[-1] * copies), given.dtype) if widens else given
    return Op(kind, (given,), (result,), Collective(kind, given.bytes * copies, ranks), OWN_DOMAIN)


def _share(spec: TensorSpec, split: _Split | None, heads: Collection[int]) -> TensorSpec:
    dims = list(spec.dims)
    if not split or split.parts == 1 or not spec.size or not dims:
        return spec
    by_size = sorted(range(len(dims)), key=lambda axis: -dims[axis])
    of_heads = [axis for axis in range(1, len(dims) - 1) if dims[axis] in heads and len(dims) > 3]
    wanted = {"activation": [*of_heads, -1], "first": [0], "last": [-1], "largest": by_size[:1]}[split.axis]
    choices = [*wanted, *by_size] if split.axis == "activation" else wanted
    axis = next((axis for axis in choices if not dims[axis] % split.parts), wanted[-1])
    dims[axis] = -(-dims[axis] // split.parts)
    return TensorSpec(tuple(dims), spec.dtype)


def _on_one_rank(
    ops: Sequence[Op],
    read: Sequence[_Split | None],
    written: _Split | None,
    work: tuple[Axis, int] | None,
    heads: Collection[int],
    mesh: Mesh,
) -> Op:
    (op,), splits = ops, iter(read)
    new = replace(
        op,
        inputs=tuple(spec and _share(spec, next(splits), heads) for spec in op.inputs),
        outputs=tuple(_share(spec, written, heads) for spec in op.outputs),
        attributes={**op.attributes, "strides": ((),) * len(op.inputs)}
        if "operands" in op.attributes
        else op.attributes,
    )
    if isinstance(op.work, Weight):
        return replace(
            new, work=Weight(op.work.parameters * new.outputs[0].size // (op.outputs[0].size or 1))
        )
    if isinstance(op.work, Experts):
        return replace(new, work=_experts(op.work, new, mesh))
    own = _divided(op.work, *work) if work else op.work
    if op.work.moved_bytes and work:
        before, after = (sum(spec.bytes for spec in each.tensors) for each in (op, new))
        own = replace(own, moved_bytes=op.work.moved_bytes * after // (before or 1))
    return replace(new, work=own)


def _divided(work: Work, axis: Axis, parts: int) -> Work:
    def share(count: int) -> int:
        return -(-count // parts)

    if isinstance(work, Matrix) and axis != "sums":
        work = replace(work, extra_flops=share(work.extra_flops))
    match work:
        case Fused():
            return replace(work, parts=tuple(_divided(part, axis, parts) for part in work.parts))
        case MatrixProduct() if axis == "sums":
            return replace(work, k=share(work.k))
        case MatrixProduct() if axis == "outputs" or work.batch % parts:
            return replace(work, n=share(work.n))
        case MatrixProduct():
            return replace(work, batch=share(work.batch))
        case Attention():
            return replace(work, heads=share(work.heads), kv_heads=share(work.kv_heads))
        case Convolution() if work.is_depthwise:
            channels = share(work.groups)
            return replace(work, in_channels=channels, out_channels=share(work.out_channels), groups=channels)
        case Elementwise():
            return replace(work, elements=share(work.elements))
        case Reduction() if work.rows % parts:
            return replace(work, width=share(work.width))
        case Reduction():
            return replace(work, rows=share(work.rows))
    return work


def _experts(work: Experts, op: Op, mesh: Mesh) -> Experts:
    """The busiest rank sets the pace. With even routing, its rows are the largest of `ep` binomial draws."""
    tokens, sliced = work.tokens * mesh.coupled, max(mesh.tp // mesh.ep, 1)
    own = replace(
        work, tokens=tokens, intermediate=-(-work.intermediate // sliced), ep=mesh.ep, experts_read=None
    )
    if mesh.ep > 1:
        deviations = NormalDist().inv_cdf((mesh.ep - 0.375) / (mesh.ep + 0.25))  # Blom's, of the largest
        excess = deviations * ((mesh.ep - 1) / (tokens * work.top_k)) ** 0.5
        held, mean = work.experts / mesh.ep, own.active_experts
        most = mean + deviations * (mean * max(1 - mean / held, 0)) ** 0.5
        own = replace(own, load=work.load * (1 + excess), experts_read=min(most, held))
    elif work.experts_read:
        own = replace(own, experts_read=work.experts_read)
    stored = sum(op.input(at).bytes for at in op.constant_inputs)
    read = stored * own.active_experts * mesh.ep / work.experts
    activations = (sum(spec.bytes for spec in op.tensors) - stored) * mesh.coupled
    return replace(own, extra_flops=work.extra_flops // mesh.tp, moved_bytes=round(read + activations))
