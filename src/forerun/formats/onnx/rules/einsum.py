"""Einsum."""

from forerun.formats.einsum import einsum_work
from forerun.graph.registry import work_rule

work_rule("Einsum")(einsum_work)
