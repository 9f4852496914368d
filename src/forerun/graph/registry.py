"""Rules that say what an op does, by domain and op type."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Generic, TypeVar

from forerun.errors import InputError
from forerun.graph.op import ONNX_DOMAIN, Op
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Unknown, Work

Result = TypeVar("Result")
Rule = Callable[[Op], Result]


@cache
def _plugins() -> EntryPoints:
    """Finding them reads every installed distribution."""
    return entry_points(group="forerun.rules")


@cache
def _load_plugins(domain: str) -> None:
    for plugin in _plugins().select(name=domain):
        plugin.load()


class Registry(Generic[Result]):
    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._rules: dict[tuple[str, str], Rule[Result]] = {}
        self._replacements: dict[tuple[str, str], Rule[Result]] = {}

    def __call__(
        self, *op_types: str, domain: str = ONNX_DOMAIN, replace: bool = False
    ) -> Callable[[Rule[Result]], Rule[Result]]:
        """A decorator that registers a rule. A second rule for an op is refused, unless `replace`."""
        # Replacements are kept apart, as they may be registered before the rules that they replace.
        table = self._replacements if replace else self._rules

        def register(rule: Rule[Result]) -> Rule[Result]:
            if not rule.__module__.startswith("forerun."):
                _load_plugins(domain or ONNX_DOMAIN)
            for op_type in op_types:
                key = (domain or ONNX_DOMAIN, op_type)
                if not replace and key in table:
                    raise ValueError(f"{op_type} already has a {self._kind} rule; pass replace=True")
                table[key] = rule
            return rule

        return register

    def find(self, domain: str, op_type: str) -> Rule[Result] | None:
        """A rule for the op type "*" serves all of its domain that have none of their own."""
        _load_plugins(domain)
        key = (domain, op_type)
        return self._replacements.get(key) or self._rules.get(key) or self._rules.get((domain, "*"))

    def apply(self, op: Op) -> Result | None:
        """None if there is no rule, or if the rule needs a shape that is not known."""
        rule = self.find(op.domain, op.type)
        try:
            return rule(op) if rule else None
        except InputError:
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            if not all(spec.known for spec in (op.inputs if self._kind == "shape" else op.tensors) if spec):
                return None
            inputs = ", ".join(map(str, op.inputs))
            raise InputError(f"{op.type} cannot take ({inputs}) with its attributes: {error}") from error


work_rule: Registry[Work] = Registry("work")
"""Registers a function from an `Op`, whose shapes are filled in, to its `Work`."""

shape_rule: Registry[Sequence[TensorSpec]] = Registry("shape")
"""Registers a function from an `Op` to its outputs. The `Op` holds an unknown tensor for each of them."""


def lacks_rule(op: Op) -> bool:
    """An op that has a rule also stays unknown when the rule needs a shape that is not known."""
    return isinstance(op.work, Unknown) and work_rule.find(op.domain, op.type) is None


def with_work(op: Op) -> Op:
    """The op with the work that its rule gives; without a rule it stays unknown."""
    work = work_rule.apply(op)
    return op if work is None else replace(op, work=work)
