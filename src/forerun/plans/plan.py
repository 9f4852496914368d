"""What `forerun.optimize` answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any

from forerun.checks import checked
from forerun.estimate.options import PlannedWorkload
from forerun.files import user_path
from forerun.graph.workload import Workload
from forerun.optimizers.driver import Attempt
from forerun.optimizers.interface import figure
from forerun.plans.device_map import device_map
from forerun.results.displayable import Displayable
from forerun.results.prediction import SCHEMA, Prediction
from forerun.results.records import plain
from forerun.search import Goal

_KEYS = (
    *("model", "goal", "unit", "before", "after", "lower_bound", "gap", "optimal", "scope", "fits"),
    *("method", "interrupted", "suggestions", "attempts", "warnings", "notes"),
    *("devices", "device_map", "placement", "order"),
)


@dataclass(frozen=True)
class Suggestion:
    """A runtime option that would lower the plan's peak memory."""

    option: str
    peak_bytes: int


@dataclass(frozen=True, eq=False, repr=False)
class Plan(Displayable):
    """What `optimize` answers. `before` and `after` are the latency, the interval or the largest peak, by
    goal.
    """

    goal: Goal
    prediction_before: Prediction
    prediction_after: Prediction
    lower_bound: int
    """No plan within `scope` does better."""
    scope: str
    """The plans that the bound covers, such as "contiguous stages". It is empty if it covers all plans."""
    method: str
    """What found the plan, in words, or `start` if nothing did better."""
    interrupted: bool
    """Whether Ctrl-C ended the search."""
    attempts: Sequence[Attempt]
    suggestions: Sequence[Suggestion]
    """Each runtime `option` that would lower the peak further, with that `peak_bytes`."""
    notes: Sequence[str]
    placement: dict[str, str]
    """The device of every node, including folded ones. A call is listed by the nodes of its body."""
    order: list[str]
    """One topological order of all nodes, which each device keeps to."""
    workload: PlannedWorkload
    """Placed and ordered. `predict` takes it, with the plan's cluster and costs as its default."""
    _source: object
    """As the caller named the model."""
    _given: Workload
    _searched: Workload
    """What the search started from, in the model's own order."""

    def __repr__(self) -> str:
        return f"<Plan for {self.model}: {self.goal} from {self.before:,} to {self.after:,} {self.unit}>"

    @property
    def model(self) -> str:
        return self.workload.name

    @property
    def unit(self) -> str:
        """`ns` or `bytes`."""
        return "bytes" if self.goal == "memory" else "ns"

    @cached_property
    def before(self) -> int:
        """The predicted figure for the unchanged model."""
        return figure(self.prediction_before, self.goal)

    @cached_property
    def after(self) -> int:
        """What `predict` says of the written plan. It is above `before` only if the start did not fit."""
        return figure(self.prediction_after, self.goal)

    @property
    def optimal(self) -> bool:
        """Whether the plan is proved optimal, within `scope` and under the plan's costs."""
        return self.after == self.lower_bound

    @property
    def gap(self) -> float:
        """The most that any other plan could still gain, as a share of `after`."""
        return 1 - self.lower_bound / self.after if self.after else 0.0

    @property
    def fits(self) -> bool:
        return self.prediction_after.fits

    @property
    def warnings(self) -> list[str]:
        return self.prediction_after.warnings

    @property
    def devices(self) -> dict[str, dict[str, int | bool]]:
        """The `busy_ns`, `peak_bytes`, `persistent_bytes` and `fits` of each device."""
        keys = ("busy_ns", "peak_bytes", "persistent_bytes", "fits")
        return {
            name: {key: getattr(device, key) for key in keys}
            for name, device in self.prediction_after.devices.items()
        }

    @cached_property
    def device_map(self) -> dict[str, int | str] | None:
        """For an `hf:` model: the placement as transformers' `from_pretrained` takes it."""
        is_hf = self.workload.format == "hf"
        return device_map(self.workload.graph, self.workload.cluster)[0] if is_hf else None

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema": SCHEMA} | {key: plain(getattr(self, key)) for key in _KEYS}

    @checked
    def save(self, folder: str | PathLike[str], *, portable: bool = False) -> None:
        """Write plan.json and the models that carry it out, whole or not at all.

        `portable` stages are made of the model's own nodes, even where the runtime's would follow the plan
        more closely.
        """
        from forerun.plans.writing import write_plan

        write_plan(self, user_path(folder), portable, {})
