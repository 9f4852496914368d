"""Which products and tensors tensor parallelism splits, and what one rank's share of an op is.

It knows no model. A product whose result is added to the residual stream is split by the axis that it sums
over, and leaves partial results. The nearest products before it are split by their outputs, and so is what
lies between. Whatever else there is, every rank does in full.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from forerun.errors import InputError
from forerun.graph.mesh import Mesh, nearest
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.patterns import pattern_of
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import (
    Attention,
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
from forerun.passes.editor import Editor

Axis = Literal["outputs", "sums", "between"]
_LINEAR = ("add", "mul", "dropout", "index", "sum")


class Trait(NamedTuple):
    kind: Literal[
        "weight", "stored", "hold", "embedding", "product", "experts", "attention", "heavy", "linear", "light"
    ]
    """A product has a weight. An op is linear if a sum over the ranks may come after it as well as before."""
    heads: tuple[int, int] = (0, 0)
    """Of queries, and of keys."""

    @classmethod
    def of(cls, op: Op) -> "Trait":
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


class Split(NamedTuple):
    """A tensor's share on one rank."""

    parts: int
    axis: Literal["activation", "first", "last", "largest", "tokens", "experts", "partial"] = "activation"


def check_heads(workload: Workload, tp: int) -> None:
    name, works = workload.name, (work for op in workload.graph.ops for work in pieces(op.work))
    attentions = [work for work in works if isinstance(work, Attention)]
    if odd := next((work for work in attentions if not work.splits_by(tp)), None):
        sizes = (n for n in range(1, odd.heads + 1) if all(work.splits_by(n) for work in attentions))
        raise InputError(
            f"{name} has {odd.heads} attention heads and {odd.kv_heads} KV heads, which --tp {tp} "
            f"does not divide; the nearest that does is --tp {nearest(sizes, tp)}"
        )


class Splits:
    """Decides on being made. It edits nothing."""

    def __init__(
        self, editor: Editor[Any], traits: Sequence[Trait], mesh: Mesh, heads: Collection[str]
    ) -> None:
        self._editor, self._traits, self._mesh = editor, traits, mesh
        self._kind = [trait.kind for trait in traits]
        self._sources = [
            [] if kind == "hold" else [tensor.node for tensor in editor.inputs(node)]
            for node, kind in enumerate(self._kind)
        ]
        """Whose values each node reads. A hold only keeps its inputs alive."""
        self._heads = [
            n for n in editor.nodes if self._kind[n] == "product" and editor.label(n, "layer") in heads
        ]
        self.head_counts = tuple(sorted({n for trait in traits for n in trait.heads if n > 1}))
        self._weights: set[int] = set()
        """With their views."""
        for node, sources in enumerate(self._sources):
            if self._kind[node] == "weight" or (sources and self._weights.issuperset(sources)):
                self._weights.add(node)
        self.stream = self._residual_stream()
        self.tensors: dict[int, Split] = {}
        """Of each node's results."""
        self.work: dict[int, tuple[Axis, int]] = {}
        self.partial, self.embeddings = self._decide()
        """The nodes that leave each rank a term of a sum, and the look-ups that are split by their rows."""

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
            if node in between or node in self.stream or node in self._weights:
                continue
            if self._kind[node] in ("product", "experts"):
                products.add(node)
            else:
                between.add(node)
                to_visit += self._sources[node][: 3 if self._kind[node] == "attention" else None]
        return products, between

    def _decide(self) -> tuple[set[int], list[int]]:
        mesh, partial = self._mesh, []
        joining = [source for node in self.stream for source in self._sources[node]]
        for node in sorted(
            self._before(joining)[0] | {n for n, kind in enumerate(self._kind) if kind == "experts"}
        ):
            if self._kind[node] == "experts":
                self._split_weights(
                    node, Split(max(mesh.tp, mesh.ep), "first" if mesh.ep >= mesh.tp else "largest")
                )
                self.work[node] = "sums", mesh.tp
                partial += [node] * (mesh.coupled == 1)
            elif self._split_block(node):
                partial.append(node)
        if embeddings := [node for node, kind in enumerate(self._kind) if kind == "embedding"][
            : len(self._heads)
        ]:
            for node in (*embeddings, *self._heads):
                self._split_weights(node, Split(mesh.tp, "largest"))
            self.work |= dict.fromkeys(self._heads, ("outputs", mesh.tp))
            self.tensors |= dict.fromkeys(self._heads, Split(mesh.tp, "last"))
        return set(partial), embeddings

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
            parts |= dict.fromkeys(own & parts.keys(), min(tp, self._traits[node].heads[1]))
        split = set(firsts)
        for node in sorted(between):
            is_cache = "cache" in self._editor.label(node, "roles")
            if is_cache or not split.isdisjoint(self._sources[node]):
                split.add(node)
        if not firsts:
            return False
        for node in split:
            self.tensors[node] = Split(parts[node])
            self.work[node] = "outputs" if node in firsts else "between", parts[node]
            if self._kind[node] in ("product", "heavy"):
                self._split_weights(node, Split(parts[node], "first"))
        self.work[last] = "sums", tp
        self._split_weights(last, Split(tp, "last"))
        return True

    def _split_weights(self, node: int, split: Split) -> None:
        to_visit = [source for source in self._sources[node] if source in self._weights]
        while to_visit:
            self.tensors[weight := to_visit.pop()] = split
            to_visit += self._sources[weight]


def share(spec: TensorSpec, split: Split | None, heads: Collection[int]) -> TensorSpec:
    dims = list(spec.dims)
    if not split or split.parts == 1 or not spec.size or not dims:
        return spec
    by_size = sorted(range(len(dims)), key=lambda axis: -dims[axis])
    of_heads = [axis for axis in range(1, len(dims) - 1) if dims[axis] in heads and len(dims) > 3]
    by_axis = {"activation": [*of_heads, -1], "last": [-1], "largest": by_size[:1]}
    wanted = (
        [*range(len(dims))][1::-1]
        if split.axis == "tokens" and len(dims) > 2
        else by_axis.get(split.axis, [0])
    )
    choices = [*wanted, *by_size] if split.axis in ("activation", "tokens") else wanted
    axis = next((axis for axis in choices if not dims[axis] % split.parts), wanted[-1])
    dims[axis] = -(-dims[axis] // split.parts)
    return TensorSpec(tuple(dims), spec.dtype)


def on_shares(
    op: Op, read: Sequence[Split | None], written: Sequence[Split | None], heads: Collection[int], work: Work
) -> Op:
    """The op on one rank's part of each tensor, with this work."""
    splits = iter(read)
    new = replace(
        op,
        inputs=tuple(spec and share(spec, next(splits), heads) for spec in op.inputs),
        outputs=tuple(share(spec, split, heads) for spec, split in zip(op.outputs, written, strict=False)),
        attributes={**op.attributes, "strides": ((),) * len(op.inputs)}
        if "operands" in op.attributes
        else op.attributes,
    )
    if isinstance(work, Weight):
        work = Weight(work.parameters * new.outputs[0].size // (op.outputs[0].size or 1))
    elif work.moved_bytes and work is not op.work:
        before, after = (sum(spec.bytes for spec in each.tensors) for each in (op, new))
        work = replace(work, moved_bytes=work.moved_bytes * after // (before or 1))
    return replace(new, work=work)


def divided(work: Work, axis: Axis, parts: int) -> Work:
    def part(count: int) -> int:
        return -(-count // parts)

    if isinstance(work, Matrix) and axis != "sums":
        work = replace(work, extra_flops=part(work.extra_flops))
    match work:
        case Fused():
            return replace(work, parts=tuple(divided(part, axis, parts) for part in work.parts))
        case MatrixProduct() if axis == "sums":
            return replace(work, k=part(work.k))
        case MatrixProduct() if axis == "outputs" or work.batch % parts:
            return replace(work, n=part(work.n))
        case MatrixProduct():
            return replace(work, batch=part(work.batch))
        case Attention():
            return replace(work, heads=part(work.heads), kv_heads=part(work.kv_heads))
        case Convolution() if work.is_depthwise:
            channels = part(work.groups)
            return replace(work, in_channels=channels, out_channels=part(work.out_channels), groups=channels)
        case Elementwise():
            return replace(work, elements=part(work.elements))
        case Reduction() if work.rows % parts:
            return replace(work, width=part(work.width))
        case Reduction():
            return replace(work, rows=part(work.rows))
    return replace(work)
