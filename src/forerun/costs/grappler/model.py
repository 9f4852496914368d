"""Grappler's rules as a cost model: the time of arithmetic and the time of memory traffic, added."""

from collections.abc import Mapping
from math import ceil

from forerun.costs.grappler import rules
from forerun.costs.grappler.placer import GrapplerPlacer, rates_of
from forerun.costs.grappler.rules import Count, Rule, Shapes, flat, no_rule
from forerun.costs.model import CostModel, Costs
from forerun.errors import InputError, suggest
from forerun.graph.conventions import GrapplerConventions
from forerun.graph.op import Op
from forerun.graph.work import Constant, Elementwise, Free, Input, Unknown, Weight
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.placer import Placer

_MOST = 2.0**200  # within a float, and far beyond any time that is accepted


def is_persistent(op: Op) -> bool:
    if op.domain == "tensorflow":
        return op.type in rules.PERSISTENT
    return isinstance(op.work, Weight) or (isinstance(op.work, Constant) and not op.inputs)


class GrapplerCosts(CostModel):
    caveat = "times follow Grappler's rules, which ignore vector and matrix units, fusion and launch time"

    def __init__(
        self, name: str, by_type: Mapping[str, Rule], weights: Mapping[str, int], *, control_travels: bool
    ) -> None:
        self.name = name
        self.conventions = GrapplerConventions(is_persistent, control_travels)
        self._rules, self._weights = by_type, weights

    def placer(self, cluster: Cluster) -> Placer:
        return GrapplerPlacer(cluster)

    def count(self, op: Op) -> tuple[Count, bool]:
        """Its operations and bytes, and whether they rest on an unknown dimension."""
        shapes = Shapes(op)
        try:
            return self._rule(op)(shapes), shapes.unknown
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            inputs = ", ".join(map(str, op.inputs))
            raise InputError(f"Grappler's rule for {op.type} cannot take ({inputs}): {error}") from error

    def price(self, op: Op, device: Device) -> Costs:
        count, unknown_shapes = self.count(op)
        compute_ns, memory_ns = count.operations, 0
        if not count.flat:
            rates = rates_of(device)
            compute_ns = _whole_ns(count.operations, rates.operations_per_ns)
            memory_ns = _whole_ns(count.bytes, rates.bytes_per_ns)
        guessed = unknown_shapes or count.no_rule or bool(count.failure)
        return Costs(
            compute_ns + memory_ns,
            compute_ns,
            memory_ns,
            basis="guess" if guessed else "grappler",
            inaccurate=guessed,
            ops_with_unknown_shapes=int(unknown_shapes),
            ops_without_rule=int(count.no_rule),
        )

    def warnings(self, op: Op, device: Device) -> list[str]:
        if op.domain == "tensorflow" and op.type.endswith(("PartitionedCall", "If", "While")):
            return [
                f"Grappler's rules treat a {op.type} as one op, so its contents are missing from the time, "
                "the memory and the counts; any other --costs includes them"
            ]
        failure = self.count(op)[0].failure
        return [f"Grappler's rule charges nothing for a {op.type} because {failure}"] if failure else []

    def _rule(self, op: Op) -> Rule:
        if isinstance(op.work, Input) and op.implicit:
            return flat
        if op.implicit and not is_persistent(op):
            return _joint
        if op.domain == "tensorflow":
            return self._rules.get(op.type, no_rule)
        if is_persistent(op):
            return self._rules["Const"]
        if isinstance(op.work, Free):
            return flat
        return self._rules["Softmax"] if op.type == "Softmax" and op.inputs else self._from_work

    def _from_work(self, shapes: Shapes) -> Count:
        """Another format's op. A function that Grappler knows by the same name has the same weight."""
        op, work = shapes.op, shapes.op.work
        shapes.unknown = op.unknown_shapes
        if isinstance(work, Elementwise) and self._weights.get(op.type, 1) > 1:
            return Count(work.elements * self._weights[op.type], op.bytes)
        return Count(work.flops, op.bytes, no_rule=isinstance(work, Unknown))


def _joint(shapes: Shapes) -> Count:
    """A node that only ties a body to its caller. Unknown work marks a guess about how often that runs."""
    return Count(0, 0, flat=True, no_rule=isinstance(shapes.op.work, Unknown))


def _whole_ns(amount: int, per_ns: float) -> int:
    """In floats, as Grappler divides: exact arithmetic would now and then round the other way."""
    return ceil(min(min(amount, _MOST) / per_ns, _MOST))


def cost_model_named(name: str) -> GrapplerCosts:
    if name == "grappler":
        return GrapplerCosts(name, rules.RULES, rules.WEIGHTS, control_travels=False)
    if name == "grappler-2018":
        return GrapplerCosts(name, rules.RULES_2018, rules.WEIGHTS_2018, control_travels=True)
    raise InputError(f'unknown rules "{name}"{suggest(name, ["grappler", "grappler-2018"])}')
