"""How a runtime runs a graph, as frozen data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from forerun.graph.recipe import Recipe
from forerun.graph.work import Work
from forerun.graph.workload import Policy, Workload

Pass = Callable[[Workload], Workload]
"""A rewrite. It changes nothing that it is given, and `passes.driver.run_passes` lints what it returns."""


class Overheads(NamedTuple):
    """The memory that a runtime needs beyond weights and live tensors."""

    session_bytes: int
    arena_per_live_byte: float
    loading_per_weight_byte: float


@dataclass(frozen=True)
class Engine:
    name: str
    load_passes: tuple[Pass, ...] = ()
    """How it builds the model. Their result is the graph that `load` gives and that ops are counted on."""
    run_passes: tuple[Pass, ...] = ()
    """What it then makes of that graph, and of whatever the user has changed in it."""
    folding: Pass | None = None
    """Comes last, once the graph is cut to its fetches. Without one, even weights are nodes that run."""
    policy: Policy | None = None
    """The order in which it takes ready nodes, if that is not the workload's own."""
    host_ns: int = 0
    """What its host takes to queue one op on an accelerator."""
    overheads: Overheads | None = None
    tf32: tuple[type[Work], ...] = ()
    """The kinds of float32 work that it runs in TF32, unless it is told otherwise."""
    on_gpu: Callable[..., Workload] | None = None
    """A last pass, which takes the keyword `device`: the kernels that its libraries launch there."""
    gpu_overheads: Overheads | None = None
    """Its libraries' workspace and its allocator's slack there."""
    library: str = "torch"
    """Whose table of measured GPU kernels it follows."""
    scales: Mapping[str, float] = field(default_factory=dict, compare=False)
    """By part of a step: its time in whole runs, over that of its kernels when they were timed alone."""
    tunes: bool = False
    """Whether it times the kernels that it could use."""
    evidence: str = "other"
    """The engine whose whole runs give its range. Without one, each kernel is priced as if timed alone."""
    recipe: Recipe | None = None
    """How it trains unless it is told otherwise; None if it only infers."""

    def overhead_bytes(self, persistent_bytes: int, live_bytes: int) -> dict[str, int]:
        """While it runs, and at the worst moment of loading."""
        if not self.overheads:
            return {}
        session_bytes, per_live_byte, per_weight_byte = self.overheads
        return {
            "arena": session_bytes + round(per_live_byte * live_bytes),
            "loading": max(session_bytes + round(per_weight_byte * persistent_bytes) - live_bytes, 0),
        }
