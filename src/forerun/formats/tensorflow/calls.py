"""Calls, and conditionals and loops whose bodies are functions.

Inlined, the node itself stays as a joint, which hands the body's results to the graph around it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from forerun.errors import InputError
from forerun.formats.choices import BRANCH_NAMES
from forerun.formats.tensorflow import kinds
from forerun.formats.tensorflow.choices import Choices, branch_remark, trips_remark, uneven_remark
from forerun.formats.tensorflow.facts import Fact, common_fact
from forerun.formats.tensorflow.inference import Applied, Inference
from forerun.formats.tensorflow.parse import Library
from forerun.formats.tensorflow.signatures import DOMAIN
from forerun.formats.tensorflow.trace import Expansion, Remark, Trace
from forerun.formats.tensorflow.trips import Side, after_loop, count_trips, is_uneven
from forerun.graph.graph import Port
from forerun.graph.op import Op
from forerun.graph.work import Unknown, View, Work

ASSUMED = Unknown(moved_bytes=0)
"""The work of the node at which an assumption was made, so that the prediction is marked inaccurate."""


class Calls:
    def __init__(
        self,
        trace_function: Callable[[str, Sequence[Fact], str], Trace],
        library: Library,
        inference: Inference,
        choices: Choices,
        *,
        inline: bool,
    ) -> None:
        self._function = trace_function
        self._library = library
        self._inference = inference
        self._choices = choices
        self._inline = inline
        self._joints: dict[tuple[object, ...], int] = {}

    def take(self, trace: Trace, node: int, inputs: Sequence[Fact], prefix: str) -> Applied:
        """A node is inlined, even if the others are not, once the user has said something of its inside."""
        kind, name = trace.body.kind_at(node), prefix + trace.body.names[node]
        if kind.callee:
            inner = self._function(kind.callee, inputs, prefix + trace.body.prefix(node))
            expansion, outputs, remarks = Expansion(inner), inner.results, list[Remark]()
        elif kind.type in kinds.LOOPS:
            expansion, outputs, remarks = self._loop(trace, node, inputs, prefix)
        else:
            expansion, outputs, remarks = self._conditional(trace, node, inputs, prefix)
        if len(outputs) != len(kind.dtypes):
            raise InputError(f"it has {len(kind.dtypes)} output(s), and its function {len(outputs)}")
        if not self._inline and not self._choices.concern(name):
            return self._inference.settle(kind, inputs, outputs, Unknown())
        carried = [inputs[position] for position in expansion.carried]
        gate_op = self._joint("IdentityN" if carried else "NoOp", carried, View(pairwise=True), stateful=True)
        trace.expansions[node] = replace(expansion, gate_op=gate_op)
        trace.remarks += remarks
        work = ASSUMED if any(remark.is_warning for remark in remarks) else View(pairwise=True)
        stateful = not kind.callee or bool(kind.signature and kind.signature.stateful)
        facts = tuple(map(self._inference.shared, outputs))
        return Applied(self._joint(kind.type, facts, work, stateful=stateful), facts)

    def _joint(self, op_type: str, facts: Sequence[Fact], work: Work, *, stateful: bool) -> int:
        specs = tuple(fact.spec for fact in facts)
        key = (op_type, specs, work, stateful)
        if key not in self._joints:
            work = work if specs or work is ASSUMED else View()
            op = Op(op_type, specs, specs, work, DOMAIN, stateful=stateful, implicit=True)
            self._joints[key] = self._inference.add(op)
        return self._joints[key]

    def _conditional(
        self, trace: Trace, node: int, inputs: Sequence[Fact], prefix: str
    ) -> tuple[Expansion, list[Fact], list[Remark]]:
        kind, name = trace.body.kind_at(node), trace.body.names[node]
        if not inputs:
            raise InputError(f"{kind.type} has no condition")
        known, given = inputs[0].scalar, None
        if kind.type in kinds.CASES:
            branches = {f"branch_{i}": f for i, f in enumerate(kind.attributes.get("branches") or ["?"])}
            roles = list(branches)
            if known is not None:
                roles = [roles[known if 0 <= known < len(roles) else -1]]
        else:
            branches = {role: kind.attributes.get(f"{role}_branch") for role in BRANCH_NAMES.values()}
            given = self._choices.branch([prefix + name])
            known = known if given is None else given
            roles = list(branches) if known is None else [BRANCH_NAMES[bool(known)]]
        traces, errors = {}, []
        for role in roles:
            try:
                traces[role] = self._function(
                    str(branches[role]), inputs[1:], prefix + trace.body.prefix(node, role)
                )
            except InputError as error:  # a branch that cannot take these sizes is not the one that runs
                errors.append(error)
        if not traces:
            raise errors[0]
        role = max(traces, key=lambda each: traces[each].cost(self._inference.ops))
        outputs = traces[role].results
        if not self._inline and not self._choices.concern(prefix + name):
            outputs = [
                common_fact(facts) for facts in zip(*(t.results for t in traces.values()), strict=False)
            ]
        if kind.type in kinds.CASES:
            how = " (the costliest) by assumption" if known is None else ""
            remark = Remark(node, name, lambda full: f'Case "{full}" takes its {role}{how}', known is None)
        else:
            remark = branch_remark(node, name, role == "then", assumed=known is None, given=given is not None)
        outputs = [fact.varying() if known is None else replace(fact, constant=False) for fact in outputs]
        return Expansion(traces[role], role, conditions=1), outputs, [remark]

    def _loop(
        self, trace: Trace, node: int, inputs: Sequence[Fact], prefix: str
    ) -> tuple[Expansion, list[Fact], list[Remark]]:
        attributes, name = trace.body.kind_at(node).attributes, trace.body.names[node]

        def walk(role: str, entry: Sequence[Fact]) -> Side:
            inner = self._function(str(attributes.get(role)), entry, prefix + trace.body.prefix(node, role))
            results = inner.body.data_at(len(inner.body) - 1)
            if len(results) != (len(inputs) if role == "body" else 1):
                raise InputError(f"its {role} function has {len(results)} result(s)")
            return Side(inner, {Port(position, 0): position for position in range(len(entry))}, results)

        body = self._library.function(str(attributes.get("body")))
        carried = [i for i, result in enumerate(body.data_at(len(body) - 1)) if body.origin(result) != (i, 0)]
        entry = [fact.varying() if position in carried else fact for position, fact in enumerate(inputs)]
        step, test = walk("body", entry), walk("cond", entry)
        given = self._choices.trips([prefix + name])
        count = count_trips(test, step, inputs, self._inference, given)
        results, outputs = step.trace.results, list(inputs)
        for position in carried:
            ended = after_loop(inputs[position], results[position], count.trips)
            outputs[position] = count.final.get(position, ended)
        remarks = [trips_remark(node, name, count.trips, assumed=count.assumed, given=given is not None)]
        if count.trips > 1 and any(map(is_uneven, inputs, results)):
            remarks.append(uneven_remark(node, name))
        return (
            Expansion(step.trace, "body", repeats=count.trips, test=test.trace, carried=carried),
            outputs,
            remarks,
        )
