"""One rank's graph of an inference under tensor and expert parallelism, with its collectives as nodes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from math import gcd
from statistics import NormalDist

import numpy as np

from forerun.errors import InputError
from forerun.graph.graph import Port
from forerun.graph.mesh import Mesh, nearest
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import (
    Collective,
    Experts,
    Weight,
    Work,
    pieces,
)
from forerun.graph.workload import Workload
from forerun.passes.editor import Editor, edited
from forerun.passes.splits import Axis, Split, Splits, Trait, check_heads, divided, on_shares

_MOST_COPIED = 0.1


def shard(workload: Workload, mesh: Mesh) -> Workload:
    works = [work for op in workload.graph.ops for work in pieces(op.work)]
    check_heads(workload, mesh.tp)
    _check_experts(workload.name, works, mesh)
    if mesh.tp == mesh.ep == 1:
        return workload
    result = edited(workload, _shard, Trait.of, mesh, tuple(workload.heads))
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


def _check_experts(name: str, works: Sequence[Work], mesh: Mesh) -> None:
    experts = gcd(*(work.experts for work in works if isinstance(work, Experts)))
    if mesh.ep > 1 and not experts:
        raise InputError(
            f"--ep needs routed experts and an engine that fuses them, such as vllm; "
            f"leave it out for {name}, or give such an --engine"
        )
    if experts % mesh.ep:
        size = nearest((size for size in mesh.expert_sizes if not experts % size), mesh.ep)
        raise InputError(f"--ep {mesh.ep} does not divide the {experts} experts of {name}; try --ep {size}")


def _shard(editor: Editor[Trait], mesh: Mesh, heads: Collection[str]) -> None:
    _Sharder(editor, [editor.trait(node) for node in editor.nodes], mesh, heads).rewrite()


class _Sharder(Splits):
    def rewrite(self) -> None:
        editor, mesh, partial, embeddings = self._editor, self._mesh, set(self.partial), self.embeddings
        whole: dict[Port, Port] = {}
        for node in editor.nodes:
            inputs = editor.inputs(node)
            read = tuple(None if t in whole else self.tensors.get(t.node) for t in inputs)
            inputs = [whole.get(tensor, tensor) for tensor in inputs]
            unsummed = [at for at, tensor in enumerate(inputs) if tensor.node in partial]
            if unsummed and self._kind[node] != "hold":
                if self._kind[node] == "linear" and node not in self.stream:
                    partial.add(node)
                else:  # the others are added to the first before it is sent
                    tensor = inputs[unsummed[0]]
                    inputs[unsummed[0]] = whole[tensor] = self._collective("all_reduce", tensor, mesh.tp)
            if any(read) or node in self.tensors or node in self.work:
                arguments = read, self.tensors.get(node), self.work.get(node), self.head_counts, mesh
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


def _on_one_rank(
    ops: Sequence[Op],
    read: Sequence[Split | None],
    written: Split | None,
    work: tuple[Axis, int] | None,
    heads: Collection[int],
    mesh: Mesh,
) -> Op:
    (op,) = ops
    new = on_shares(
        op, read, [written] * len(op.outputs), heads, divided(op.work, *work) if work else op.work
    )
    return replace(new, work=_experts(op.work, new, mesh)) if isinstance(op.work, Experts) else new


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
