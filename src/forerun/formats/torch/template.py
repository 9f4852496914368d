"""A graph whose sizes are open, so that binding it works out its distinct ops and nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from forerun.formats.torch.ops import OpMaker
from forerun.formats.torch.outline import ATEN, DONE, Meta, Role, Signature
from forerun.formats.torch.rules import may_view
from forerun.graph.graph import Graph
from forerun.graph.op import Op
from forerun.graph.work import Constant, Free, Input, Weight, Work


class Stored(NamedTuple):
    role: Role
    meta: Meta


class Applied(NamedTuple):
    signature: Signature
    constant_inputs: tuple[int, ...]
    reads_stored: bool
    """Nothing that it reads is computed, so it would be taken for work that is done before the run."""
    writes_stored: bool


class Template(NamedTuple):
    keys: Sequence[Stored | Applied]
    """What each of the graph's ops is made from."""
    graph: Graph
    """Without its ops."""
    feeds: Sequence[str]
    fetches: Sequence[str]
    reuses: Mapping[str, str]

    def bind(self, maker: OpMaker) -> Graph:
        return self.graph.with_ops(
            [_stored(key, maker) if isinstance(key, Stored) else _applied(key, maker) for key in self.keys]
        )


def _stored(key: Stored, maker: OpMaker) -> Op:
    spec = maker.spec(key.meta)
    works: dict[Role, Work] = {"input": Input(), "parameter": Weight(spec.size), "scales": Weight(0)}
    return Op(key.role, outputs=(spec,), work=works.get(key.role, Constant()), domain=ATEN, implicit=True)


def _applied(key: Applied, maker: OpMaker) -> Op:
    op = maker.op(key.signature, frozenset(key.constant_inputs))
    views_weight = may_view(key.signature) and isinstance(op.work, Free) and 0 in key.constant_inputs
    if key.reads_stored and not views_weight:
        op = replace(op, stateful=True)
    if key.writes_stored:
        op = replace(op, outputs=(maker.spec(DONE),), work=replace(op.work, moved_bytes=op.bytes))
    return op
