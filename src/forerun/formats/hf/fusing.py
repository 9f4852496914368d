"""Fewer, larger kernels: linear layers that share an input, and the light ops between heavy ones."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from forerun.formats.torch.outline import ATEN, OWN, Call, Meta, Signature
from forerun.formats.torch.rules import is_light, may_view


def merge_linears(calls: Sequence[Call], stored: Collection[str]) -> list[Call]:
    """Queries, keys and values come from one product, as do a feed-forward layer's gate and way up."""
    siblings: dict[tuple[str, str], list[Call]] = defaultdict(list)
    for call in calls:
        is_linear = call.signature[:2] == (ATEN, "linear") and all(name in stored for name in call.inputs[1:])
        # A router is too narrow to be worth merging, and may run in another type.
        if is_linear and call.signature.outputs[0].dtype == call.signature.inputs[1].dtype:
            siblings[call.inputs[0], call.group].append(call)
    replaced: dict[str, list[Call]] = {}
    for first, *others in siblings.values():
        if others:
            replaced |= {call.name: [] for call in others} | {first.name: [_merged(first, others)]}
    return [new for call in calls for new in replaced.get(call.name, [call])]


def _merged(first: Call, others: Sequence[Call]) -> Call:
    _, _, operands, metas, made, *_ = first.signature
    inputs, outputs = first.inputs, first.outputs
    for call in others:
        operands, metas = operands + call.signature.operands[1:], metas + call.signature.inputs[1:]
        inputs, outputs, made = (
            inputs + call.inputs[1:],
            outputs + call.outputs,
            made + call.signature.outputs,
        )
    signature = Signature(OWN, "merged_linear", operands, metas, made)
    return Call(
        f"{first.name} (merged)", signature, inputs, outputs, first.layer.rpartition("/")[0], first.group
    )


def fuse(calls: Sequence[Call], results: Sequence[str]) -> list[Call]:
    """Light calls wait until a heavy one needs them. Then all that it needs of them run as one kernel."""
    readers: dict[str, set[int]] = defaultdict(set, {tensor: {-1} for tensor in results})
    for position, call in enumerate(calls):
        for tensor in call.inputs:
            readers[tensor].add(position)
    waiting: dict[str, int] = {}
    fused: list[Call] = []

    def run(needed: Sequence[str]) -> None:
        members, to_visit = set(), list(needed)
        while to_visit:
            if (member := waiting.get(to_visit.pop())) is not None:
                members.add(member)
                to_visit += calls[member].inputs
                for tensor in calls[member].outputs:
                    del waiting[tensor]
        chosen = [calls[member] for member in sorted(members)]
        if sum(not may_view(call.signature) for call in chosen) < 2:
            fused.extend(chosen)
        else:
            fused.append(
                _kernel(chosen, {t for call in chosen for t in call.outputs if readers[t] - members})
            )

    for position, call in enumerate(calls):
        follows = any(tensor in waiting for tensor in call.inputs)
        if is_light(call.signature) and (
            follows or not may_view(call.signature) or call.signature.type == "to"
        ):
            waiting |= dict.fromkeys(call.outputs, position)
        else:
            run(call.inputs)
            fused.append(call)
    run(list(waiting))
    return fused


def _kernel(calls: Sequence[Call], wanted: Collection[str]) -> Call:
    made: dict[str, Meta] = {}
    read: dict[str, Meta] = {}
    for call in calls:
        read |= {t: meta for t, meta in zip(call.inputs, call.signature.inputs, strict=True) if t not in made}
        made |= zip(call.outputs, call.signature.outputs, strict=True)
    outputs = {tensor: meta for tensor, meta in made.items() if tensor in wanted}
    parts = tuple(call.signature for call in calls)
    is_norm = any(part.type == "rsqrt" or "norm" in part.type for part in parts)
    op_type = "fused_norm" if is_norm else "fused_elementwise"
    signature = Signature(
        OWN, op_type, ("tensors",) * len(read), (*read.values(),), (*outputs.values(),), (), parts
    )
    last = calls[-1]
    return Call(f"{last.name} (fused)", signature, tuple(read), tuple(outputs), last.layer, last.group)
