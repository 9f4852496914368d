"""A flat outline wired into a graph once, so that binding it works out its distinct ops and nothing else."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from forerun.formats.torch import rules
from forerun.formats.torch.ops import OpMaker
from forerun.formats.torch.outline import ATEN, Call, Meta, Outline, Role, Signature, layer_of, own_signature
from forerun.graph.builder import graph_of
from forerun.graph.graph import Graph, Node
from forerun.graph.op import Op
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Constant, Free, Input, Weight, Work

_NOTHING = TensorSpec((0,))


class _Stored(NamedTuple):
    role: Role
    meta: Meta


class _Applied(NamedTuple):
    signature: Signature
    constant_inputs: frozenset[int]
    reads_stored: bool
    """Nothing that it reads is computed, so it would be taken for work that is done before the run."""
    writes_stored: bool


class Template:
    """PyTorch folds nothing: only views of weights are worked out before the run."""

    def __init__(self, outline: Outline) -> None:
        self._stand_ins: dict[_Stored | _Applied, Op] = {}
        self._nodes: list[Node] = []
        self._roles = {source.name: source.role for source in outline.sources}
        self._weights = {name for name, role in self._roles.items() if role in ("parameter", "scales")}
        self._base: dict[str, str] = {}
        self._last_writer: dict[str, str] = {}
        self._effects: list[str] = []
        self.reuses: dict[str, str] = {}

        first_reader = {tensor: call for call in reversed(outline.calls) for tensor in call.inputs}
        for name, role, meta in outline.sources:
            group = first_reader[name].group if name in first_reader else ""
            layer = "" if role == "input" else layer_of(name.rpartition(".")[0])
            self._nodes.append(Node(name, self._stand_in(_Stored(role, meta), 1), group=group, layer=layer))
        for call in outline.calls:
            self._add(call)
        self._graph = graph_of(self._nodes)
        keys = {op: key for key, op in self._stand_ins.items()}
        self._keys = [keys[op] for op in self._graph.ops]
        self.feeds = tuple(name for name, role in self._roles.items() if role == "input")
        self.fetches = (*dict.fromkeys(outline.outputs), *(f"^{name}" for name in self._effects))

    @property
    def roles(self) -> Mapping[str, Role]:
        """Of the nodes that are there before the run."""
        return self._roles

    def bind(self, maker: OpMaker) -> Graph:
        ops = [
            _stored(key, maker) if isinstance(key, _Stored) else _applied(key, maker) for key in self._keys
        ]
        return replace(self._graph, ops=ops)

    def _stand_in(self, key: _Stored | _Applied, outputs: int) -> Op:
        if (op := self._stand_ins.get(key)) is None:
            op = self._stand_ins[key] = Op("", outputs=(_NOTHING,) * outputs)
        return op

    def _add(self, call: Call) -> None:
        signature, inputs = call.signature, call.inputs
        if rules.may_view(signature) and len(call.outputs) > 1:  # a view shares the memory of its own input
            count = len(call.outputs)
            inputs = inputs[:1] * count
            signature = signature._replace(operands=("self",) * count, inputs=signature.inputs[:1] * count)
        in_place = rules.writes_in_place(signature) and len(call.outputs) == 1
        base = self._base.get(inputs[0], inputs[0]) if inputs else ""
        key = _Applied(
            signature,
            frozenset(position for position, tensor in enumerate(inputs) if tensor in self._weights),
            all(tensor in self._weights or tensor in self._roles for tensor in inputs),
            in_place and base in self._roles,
        )
        # What is written through one view shows in all others.
        after = (
            [self._last_writer.get(self._base.get(tensor, tensor)) for tensor in inputs]
            if self._last_writer
            else ()
        )
        waits = tuple(dict.fromkeys(filter(None, after)))
        outputs = (f"{call.name} (done)",) if key.writes_stored else call.outputs
        op = self._stand_in(key, len(outputs))
        self._nodes.append(
            Node(call.name, op, inputs, outputs, waits, "", call.group, call.layer, call.repeats)
        )

        if in_place or rules.may_view(signature):
            self._base.update(dict.fromkeys(call.outputs, base))
            if inputs and inputs[0] in self._weights and not in_place:
                self._weights.update(call.outputs)
        if in_place:
            self._last_writer[base] = call.name
            if key.writes_stored:
                self._show_written(call, outputs[0])
            else:
                self.reuses[call.outputs[0]] = inputs[0]
        if in_place or not call.outputs:
            self._effects.append(call.name)

    def _show_written(self, call: Call, done: str) -> None:
        """A stored tensor has no buffer to hand on, so the result is a view of it that waits for the write."""
        metas = call.signature.inputs[0], Meta("float32", (0,))
        key = _Applied(own_signature("join", metas, call.signature.outputs), frozenset(), True, False)
        inputs, op = (call.inputs[0], done), self._stand_in(key, 1)
        self._nodes.append(
            Node(f"{call.name} (result)", op, inputs, call.outputs, group=call.group, layer=call.layer)
        )


def _stored(key: _Stored, maker: OpMaker) -> Op:
    spec = maker.spec(key.meta)
    works: dict[Role, Work] = {"input": Input(), "parameter": Weight(spec.size), "scales": Weight(0)}
    return Op(key.role, outputs=(spec,), work=works.get(key.role, Constant()), domain=ATEN, implicit=True)


def _applied(key: _Applied, maker: OpMaker) -> Op:
    op = maker.op(key.signature, key.constant_inputs)
    views_weight = isinstance(op.work, Free) and 0 in key.constant_inputs
    if key.reads_stored and not views_weight:
        op = replace(op, stateful=True)
    if key.writes_stored:
        op = replace(op, outputs=(_NOTHING,), work=replace(op.work, moved_bytes=op.bytes))
    return op
