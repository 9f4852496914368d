"""Checks on the numbers that a caller hands to a scheduler."""

from numbers import Integral

from forerun.costs.model import Costs
from forerun.errors import InputError
from forerun.schedule.machine import MOST_NS


def whole_number(value: object, what: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise InputError(f"{what} must be a whole number, not {value!r}")
    if not least <= int(value) < MOST_NS:
        raise InputError(f"{what} must be at least {least} and below 2**62, not {value}")
    return int(value)


def as_costs(given: Costs | int, node: str) -> Costs:
    what = f'the time of "{node}" in ns'
    if not isinstance(given, Costs):
        return Costs(whole_number(given, what))
    for time_ns in (given.execution_ns, given.compute_ns, given.memory_ns):
        whole_number(time_ns, what)
    return given


def as_priority(given: int, node: str) -> int:
    return whole_number(given, f'the priority of "{node}"', -MOST_NS)
