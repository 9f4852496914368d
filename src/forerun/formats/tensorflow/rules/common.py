"""Registering work rules for TensorFlow's ops."""

from collections.abc import Callable

from forerun.formats.tensorflow.signatures import DOMAIN
from forerun.graph.registry import Rule, work_rule
from forerun.graph.work import Work

COUNTED: set[str] = set()


def work(op_types: str) -> Callable[[Rule[Work]], Rule[Work]]:
    COUNTED.update(op_types.split())
    return work_rule(*op_types.split(), domain=DOMAIN)
