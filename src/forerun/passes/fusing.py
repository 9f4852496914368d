"""Fewer, larger kernels. One pass serves every engine and format; an engine's rules say what may join."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from forerun.graph.graph import CONTROL, Port
from forerun.graph.op import OWN_DOMAIN, Op
from forerun.graph.patterns import Pattern, pattern_of
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Free, Fused, MatrixProduct, Work, pieces
from forerun.graph.workload import Workload
from forerun.passes.editor import Editor, edited

Slot = tuple[int, int]
"""An input or output of one of several ops: which op, and which position."""


class FusionRules(NamedTuple):
    joining: tuple[Pattern, ...]
    """The ops that share a kernel with the light ops before and after them."""
    leading: tuple[Pattern, ...] = ()
    """Those that need their inputs in memory, but share a kernel with the ops after them."""
    ending: tuple[Pattern, ...] = ()
    """Those that share a kernel with the ops before them alone."""
    epilogue: tuple[Pattern, ...] = ()
    """Those that run in the kernel of the product or convolution before them."""
    most_inputs: int | None = None
    """How many activations a light kernel may read. A normalisation may read one more, its residual."""
    concatenates_in_place: bool = False
    """Whether convolutions write their results straight into a concatenation."""
    folds_constants: bool = True
    """If not, light ops on weights alone run in the kernel of the light op that reads them."""
    all_at_once: bool = False
    """Whether a heavy op that needs any of the light ops that wait makes one kernel of them all."""


def fuse(workload: Workload, rules: FusionRules) -> Workload:
    """Light ops wait until a heavy one needs them. Then all that it needs of them run as one kernel."""
    return edited(workload, _fuse, fusible_as, rules)


def fusible_as(op: Op) -> Pattern:
    return "other" if op.facts.runs_alone else pattern_of(op)


def _fuse(editor: Editor[Pattern], rules: FusionRules) -> None:
    _Fuser(editor, rules).run()


def constant_nodes(editor: Editor[Pattern]) -> set[int]:
    """Stored tensors, and what follows from them alone."""
    constant: set[int] = set()
    for node in editor.nodes:
        sources = {source.node for source in editor.inputs(node)}
        if editor.trait(node) == "constant" or (sources and sources <= constant and editor.outputs(node)):
            constant.add(node)
    return constant


def share_a_place(editor: Editor[Pattern], one: int, other: int) -> bool:
    """A kernel runs on one device and stream, and in one loop and phase."""
    labels = ("stream", "phase")
    return editor.runs(one) == editor.runs(other) and all(
        editor.label(one, label) == editor.label(other, label) for label in labels
    )


class _Fuser:
    def __init__(self, editor: Editor[Pattern], rules: FusionRules) -> None:
        self._editor, self._rules = editor, rules
        self._constant = constant_nodes(editor)
        for node in () if rules.folds_constants else sorted(self._constant, reverse=True):
            readers = [reader for tensor in editor.outputs(node) for reader in editor.readers[tensor]]
            joins = (
                reader not in self._constant and editor.trait(reader) in rules.joining for reader in readers
            )
            if editor.trait(node) == "pointwise" and all(joins):
                self._constant.remove(node)
        self._waiting: dict[int, list[int]] = {}
        """With the nodes that each depends on."""
        self._order: dict[int, None] = {}
        self._dropped: set[int] = set()

    def run(self) -> None:
        editor = self._editor
        for node in editor.nodes_with("hold"):  # an engine frees what eager Python would still name
            if any(editor.inputs(source.node) for source in editor.inputs(node)):  # else its weights are idle
                editor.remove(node)
                self._dropped.add(node)
        for node in editor.nodes:
            if node not in self._dropped:
                self._add(node)
        for node in list(self._waiting)[::-1]:
            self._launch([node])
        editor.reorder(list(self._order))
        # A weight is on the device of its first reader, which may now be in a later layer.
        for node in reversed(self._order):
            for source in editor.inputs(node):
                if editor.label(source.node, "group") and not editor.inputs(source.node):
                    editor.change(source.node, group=editor.label(node, "group"))

    def _add(self, node: int) -> None:
        editor, rules, pattern = self._editor, self._rules, self._editor.trait(node)
        sources = [source.node for source in editor.inputs(node)]
        needed = sources + editor.waits_for(node)
        # An op whose result nothing reads is there to write in place.
        is_run = node in editor.needed and node not in self._constant
        is_light = is_run and any(map(self._is_wanted, editor.outputs(node)))
        if pattern == "view":
            joins = is_light and sources[0] in self._waiting
        else:
            joins = is_light and (pattern in rules.joining or pattern in rules.ending)
        if rules.all_at_once and self._waiting and pattern not in ("view", "constant", "input"):
            is_needed = not joins and not self._waiting.keys().isdisjoint(needed)
            if is_needed or not share_a_place(editor, node, next(iter(self._waiting))):
                self._launch(list(self._waiting))
        if not joins or self._reads_too_much(node, needed):
            for apart in [[each] for each in needed] if rules.epilogue and pattern != "other" else [needed]:
                self._launch(apart)
            joins = joins and pattern != "view"
        self._launch([each for each in needed if not share_a_place(editor, each, node)])
        if joins or (is_light and pattern in rules.leading):
            self._waiting[node] = needed
            if pattern in rules.ending:
                self._launch([node])
            return
        if pattern == "concatenation" and rules.concatenates_in_place and self._follows_convolutions(node):
            editor.change(node, editor.op(_in_place, [node]))
        self._order[node] = None

    def _readers(self, tensor: Port) -> set[int]:
        return set(self._editor.readers[tensor]) - self._dropped

    def _is_wanted(self, tensor: Port, inside: Collection[int] = ()) -> bool:
        return tensor in self._editor.results or bool(self._readers(tensor).difference(inside))

    def _follows_convolutions(self, node: int) -> bool:
        makers = [source.node for source in self._editor.inputs(node) if source.node not in self._constant]
        return all(
            self._editor.trait(maker) in ("convolution", "window", "concatenation") for maker in makers
        )

    def _reads_too_much(self, node: int, needed: Sequence[int]) -> bool:
        if (most := self._rules.most_inputs) is None:
            return False
        members = {node, *self._pending(needed)}
        read = {tensor for each in members for tensor in self._editor.inputs(each)}
        activations = [t for t in read if t.node not in members and t.node not in self._constant]
        return len(activations) > most + (self._editor.trait(node) == "row")

    def _pending(self, needed: Sequence[int]) -> set[int]:
        """Those of these nodes that wait, and all that waits before them."""
        members, to_visit = set[int](), list(needed)
        while to_visit:
            if (node := to_visit.pop()) in self._waiting and node not in members:
                members.add(node)
                to_visit += self._waiting[node]
        return members

    def _launch(self, needed: Sequence[int]) -> None:
        editor, members = self._editor, self._pending(needed)
        if not members:
            return
        after = []  # views of the kernel's results
        for node in sorted(members, reverse=True):
            del self._waiting[node]
            later = (self._readers(tensor) for tensor in (*editor.outputs(node), Port(node, CONTROL)))
            if editor.trait(node) == "view" and all(map(members.isdisjoint, later)):
                members.remove(node)
                after.append(node)
        if (heavy := self._heavy_before(members)) is not None:
            del self._order[heavy]
            members = {self._into_one([heavy, *sorted(members)], heavy)}
        elif sum(editor.trait(node) != "view" for node in members) > 1:
            members = {self._into_one(sorted(members), max(members))}
        self._order |= dict.fromkeys([*sorted(members), *reversed(after)])

    def _heavy_before(self, members: set[int]) -> int | None:
        """The product or convolution, if any, of which these ops can be the epilogue."""
        editor = self._editor
        if not all(
            editor.trait(node) in self._rules.epilogue or editor.trait(node) == "view" for node in members
        ):
            return None
        results = sum(self._is_wanted(tensor, members) for node in members for tensor in editor.outputs(node))
        makers = {source.node for node in members for source in editor.inputs(node)} - self._constant
        for maker in sorted(makers.intersection(editor.nodes), reverse=True):
            made = editor.outputs(maker)
            if (
                editor.trait(maker) in ("product", "convolution")
                and maker in editor.needed
                and results <= len(made)
                and not any(self._is_wanted(tensor, members) for tensor in made)
                and self._readers(Port(maker, CONTROL)) <= members
                and share_a_place(editor, maker, max(members))
            ):
                return maker
        return None

    def _into_one(self, members: Sequence[int], leader: int) -> int:
        editor, inside = self._editor, set(members)
        read: list[tuple[Port, Slot]] = []
        wanted: dict[Port, Slot] = {}
        for index, node in enumerate(members):
            seen = {tensor for tensor, _ in read}
            given = enumerate(editor.inputs(node))
            read += [(t, (index, at)) for at, t in given if t.node not in inside and t not in seen]
            wanted |= {t: (index, t.port) for t in editor.outputs(node) if self._is_wanted(t, inside)}
        op = editor.op(_fused, members, tuple(slot for _, slot in read), tuple(wanted.values()))
        is_heavy = editor.trait(leader) in ("product", "convolution")
        name = editor.names[leader] if is_heavy else f"{editor.names[leader]} (fused)"
        return editor.replace(members, name, op, [tensor for tensor, _ in read], list(wanted), like=leader)


def _in_place(ops: Sequence[Op]) -> Op:
    return replace(ops[0], work=Free())


def _fused(ops: Sequence[Op], read: Sequence[Slot], written: Sequence[Slot]) -> Op:
    works = [piece for op in ops for piece in pieces(op.work) if not isinstance(piece, Free)]
    work = Fused(tuple(replace(piece, moved_bytes=None) for piece in works))
    if pattern_of(ops[0]) in ("product", "convolution"):
        kernel = kernel_of(ops[0].type, ops, read, written, work)
        return replace(kernel, domain=ops[0].domain, attributes={**ops[0].attributes, **kernel.attributes})
    normalises = any(pattern_of(op) == "row" for op in ops)
    return kernel_of("fused_norm" if normalises else "fused_elementwise", ops, read, written, work)


def kernel_of(
    op_type: str, ops: Sequence[Op], read: Sequence[Slot], written: Sequence[Slot], work: Work
) -> Op:
    """One that reads and writes these tensors of the ops, each as far as its own op does."""
    present = [[spec for spec in op.inputs if spec] for op in ops]
    inputs = [(ops[index], present[index][at]) for index, at in read]
    outputs = [(ops[index], ops[index].outputs[port]) for index, port in written]

    def touched(op: Op, spec: TensorSpec) -> int:
        whole = sum(each.bytes for each in op.tensors)
        return (
            spec.bytes * op.bytes // whole
            if op.bytes < whole and not isinstance(op.work, Free)
            else spec.bytes
        )

    moved = sum(touched(*tensor) for tensor in (*inputs, *outputs))
    is_partial = moved < sum(spec.bytes for _, spec in (*inputs, *outputs))
    layout = {
        key: tuple(
            ops[i].attributes[key][at] if "operands" in ops[i].attributes else default for i, at in read
        )
        for key, default in (("operands", "tensors"), ("strides", ()))
        if any("operands" in op.attributes for op in ops)
    }
    return Op(
        op_type,
        tuple(spec for _, spec in inputs),
        tuple(spec for _, spec in outputs),
        replace(work, moved_bytes=moved if is_partial else None),
        OWN_DOMAIN,
        layout,
        constant_inputs=frozenset(
            i for i, (index, at) in enumerate(read) if at in ops[index].constant_inputs
        ),
    )


def merge_linears(workload: Workload) -> Workload:
    """Queries, keys and values come from one product, as do a feed-forward layer's gate and up projection."""

    def trait(op: Op) -> str:
        if (pattern := pattern_of(op)) != "product":
            return pattern
        assert isinstance(op.work, MatrixProduct)
        # A router may run in another type, and is too narrow to be worth merging.
        is_linear = op.work.batch == 1 and op.input(0).size == op.work.m * op.work.k
        is_plain = op.outputs[0].dtype == op.input(0).dtype
        return f"product {op.work.weight_dtype}" if is_linear and is_plain else "other"

    return edited(workload, _merge_linears, trait)


def _merge_linears(editor: Editor[Pattern]) -> None:
    constant, siblings = constant_nodes(editor), defaultdict[object, list[int]](list)
    for node in (node for node in editor.nodes if editor.trait(node).startswith("product ")):
        shared, *weights = editor.inputs(node)
        if (
            node in editor.needed
            and node not in constant
            and all(weight.node in constant for weight in weights)
        ):
            siblings[shared, editor.trait(node), editor.runs(node), editor.label(node, "group")].append(node)
    for first, *others in siblings.values():
        if others:
            nodes = [first, *others]
            editor.replace(
                nodes,
                f"{editor.names[first]} (merged)",
                editor.op(_merged, nodes),
                [*editor.inputs(first), *(weight for node in others for weight in editor.inputs(node)[1:])],
                [Port(node, 0) for node in nodes],
                like=first,
                layer=editor.label(first, "layer").rpartition("/")[0],
            )


def _merged(ops: Sequence[Op]) -> Op:
    works = [op.work for op in ops if isinstance(op.work, MatrixProduct)]
    work = replace(works[0], n=sum(w.n for w in works), extra_flops=sum(w.extra_flops for w in works))
    weights = [(index, at) for index, op in enumerate(ops) for at in range(1, sum(map(bool, op.inputs)))]
    return kernel_of(
        "merged_linear", ops, [(0, 0), *weights], [(index, 0) for index in range(len(ops))], work
    )
