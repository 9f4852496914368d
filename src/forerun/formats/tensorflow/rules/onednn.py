"""The ops that TensorFlow substitutes on x86 processors, which do what their namesakes do."""

from dataclasses import replace
from typing import Any

from forerun.formats.tensorflow.rules.common import COUNTED
from forerun.formats.tensorflow.signatures import DOMAIN, definitions
from forerun.graph.registry import Registry, shape_rule, work_rule

_PREFIX = "_Mkl"


def register() -> None:
    """Those with further inputs, which describe layouts, are left out."""
    for op_type, definition in definitions().items():
        if op_type.startswith(_PREFIX) and not any(a.name.startswith("mkl_") for a in definition.input_arg):
            name = op_type.removeprefix(_PREFIX).removeprefix("Native")
            for namesake in {name, f"_{name}"} & COUNTED:
                _borrow(shape_rule, op_type, namesake)
                _borrow(work_rule, op_type, namesake)


def _borrow(registry: Registry[Any], op_type: str, namesake: str) -> None:
    registry(op_type, domain=DOMAIN)(lambda op: registry.apply(replace(op, type=namesake)))
