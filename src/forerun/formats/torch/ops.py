"""From a signature and the values of its symbols to an `Op` with its work."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from math import prod
from typing import Any, NamedTuple, get_args

from forerun.formats.counting import bytes_touching
from forerun.formats.sizes import evaluate
from forerun.formats.torch import rules
from forerun.formats.torch.outline import ATEN, DONE, JOINTS, OWN, Meta, Signature, SourceKind, Storage
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.registry import with_work
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import (
    Constant,
    Elementwise,
    Free,
    Input,
    MatrixProduct,
    Reduction,
    Weight,
    Work,
    multiplying_in,
)
from forerun.graph.workload import Workload

Strides = tuple[int | None, ...]


class OpKey(NamedTuple):
    """What an op is made from. A source's signature has its role as its type."""

    signature: Signature
    constant_inputs: tuple[int, ...] = ()
    writes_stored: bool = False


class Template(NamedTuple):
    """A workload whose sizes are open, so that binding it works out its distinct ops and nothing else."""

    keys: Sequence[OpKey]
    graph: Graph
    """Without its ops."""
    fields: Mapping[str, Any]
    """Of the `Workload`."""

    def bind(self, maker: "OpMaker") -> Workload:
        return Workload(self.graph.with_ops([maker.op(*key) for key in self.keys]), **self.fields)


class OpMaker:
    """`dtypes` swaps element types."""

    def __init__(self, values: Mapping[str, int], dtypes: Mapping[str, str] = {}) -> None:
        self._values, self._dtypes = values, dtypes
        self._bound: dict[Meta, tuple[TensorSpec, Strides]] = {}

    def _bind(self, meta: Meta) -> tuple[TensorSpec, Strides]:
        if (bound := self._bound.get(meta)) is None:
            shape, strides = (tuple(evaluate(size, self._values) for size in sizes) for sizes in meta[1:3])
            bound = self._bound[meta] = TensorSpec(shape, self._dtypes.get(meta.dtype, meta.dtype)), strides
        return bound

    def spec(self, meta: Meta) -> TensorSpec:
        return self._bind(meta)[0]

    def distinct_elements(self, meta: Meta) -> int:
        return _distinct_elements(*self._bind(meta))

    def _as_stored(self, meta: Meta) -> TensorSpec:
        spec, size = self.spec(meta), meta.storage and meta.storage.bytes
        return spec if size in (None, spec.bytes) else TensorSpec((size,), "uint8")

    def op(
        self, signature: Signature, constant_inputs: Sequence[int] = (), writes_stored: bool = False
    ) -> Op:
        outputs = tuple(map(self.spec, signature.outputs))
        if (
            signature.domain == OWN
            and not signature.inputs
            and (role := signature.type) in get_args(SourceKind)
        ):
            storage = signature.outputs[0].storage or Storage()
            count = next(n for n in (storage.parameters, storage.entries, outputs[0].size) if n is not None)
            work = {"input": Input(), "parameter": Weight(count)}.get(role, Constant())
            outputs = tuple(map(self._as_stored, signature.outputs))
            return Op(role, outputs=outputs, work=work, domain=ATEN, implicit=True)
        bound = [self._bind(meta) for meta in signature.inputs]
        layout = {"operands": signature.operands, "strides": tuple(strides for _, strides in bound)}
        op = Op(
            signature.type,
            tuple(spec for spec, _ in bound),
            outputs,
            domain=signature.domain,
            attributes={**dict(signature.attributes), **layout},
            constant_inputs=frozenset(constant_inputs),
            stateful=rules.has_effect(signature),
            implicit=signature.domain == OWN and signature.type in JOINTS,
        )
        op = counted(op)
        if any(meta.storage for meta in (*signature.inputs, *signature.outputs)):
            op = self._on_storage(op, signature)
        if writes_stored:
            return replace(op, outputs=self._bind(DONE)[:1], work=replace(op.work, moved_bytes=op.bytes))
        return op

    def _on_storage(self, op: Op, signature: Signature) -> Op:
        """A rule counts dense tensors. This has the op move what is stored, and work on that alone."""
        metas, work = (*signature.inputs, *signature.outputs), op.work
        if not isinstance(work, Free) and (work.moved_bytes is None or any(m.is_sparse for m in metas)):
            work = replace(work, moved_bytes=sum(self._as_stored(meta).bytes for meta in metas))
        for meta in signature.inputs:
            storage, size = meta.storage or Storage(), max(self.spec(meta).size, 1)
            if storage.product_dtype:
                work = multiplying_in(work, storage.product_dtype)
            if storage.entries is not None and storage.entries < size:
                work = _on_entries(work, storage.entries, size, stays_sparse=metas[-1].is_sparse)
        return replace(op, outputs=tuple(map(self._as_stored, signature.outputs)), work=work)


def _on_entries(work: Work, entries: int, size: int, *, stays_sparse: bool) -> Work:
    """The work, if of an input's `size` elements only these are stored."""
    if isinstance(work, MatrixProduct):  # each entry scales a row of the other side
        return replace(work, m=entries, n=-(-prod(work.factors) // size), k=1, batch=1)
    if isinstance(work, Reduction) or (isinstance(work, Elementwise) and stays_sparse):
        return Elementwise(entries, work.flops_each, moved_bytes=work.moved_bytes)
    return work


def _distinct_elements(spec: TensorSpec, strides: Strides) -> int:
    """An expanded tensor repeats its elements without storing them again."""
    return prod(extent for extent, step in zip_longest(spec.dims, strides) if step != 0)


def counted(op: Op, work: Work | None = None) -> Op:
    """With this work, or its rule's."""
    op = replace(op, work=work) if work else with_work(op)
    stored = {
        position: _distinct_elements(spec, strides)
        for position, (spec, strides) in enumerate(zip(op.inputs, op.attributes["strides"], strict=True))
        if spec and 0 in strides
    }
    if stored and op.work.moved_bytes is None and not isinstance(op.work, Free):
        op = replace(op, work=replace(op.work, moved_bytes=bytes_touching(op, stored)))
    return op


def own_op(
    op_type: str,
    read: Sequence[tuple[Op, int]],
    outputs: Sequence[TensorSpec],
    *,
    operands: Sequence[str] = (),
    work: Work | None = None,
) -> Op:
    """A kernel of an engine's own, which reads these inputs of other ops."""
    layout = {
        "operands": tuple(operands) or ("tensors",) * len(read),
        "strides": tuple(op.attributes["strides"][at] if op.attributes else () for op, at in read),
    }
    op = Op(
        op_type,
        tuple(op.inputs[at] for op, at in read),
        tuple(outputs),
        domain=OWN,
        attributes=layout,
        constant_inputs=frozenset(i for i, (op, at) in enumerate(read) if at in op.constant_inputs),
        stateful=not outputs,
        implicit=op_type in JOINTS,
    )
    return counted(op, work)
