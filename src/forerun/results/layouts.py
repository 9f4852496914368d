"""What `forerun.recommend` answers for a training step."""

from dataclasses import dataclass
from typing import Any

from forerun.results.displayable import Printable
from forerun.results.prediction import SCHEMA
from forerun.results.records import plain


@dataclass(frozen=True)
class TrainingChoice:
    """One way to run the step that fits."""

    device: str
    """The kind of device."""
    devices: int
    """The number of devices that it uses."""
    cost_per_hour: float | None
    """The price of all its devices per hour, or None if no prices were given."""
    engine: str
    """The engine that it is predicted with."""
    layout: dict[str, int]
    """The parallel sizes `tp`, `cp`, `dp`, `pp` and `ep`."""
    settings: dict[str, Any]
    """The other arguments of `predict` that the search chose."""
    steps: list[str]
    """What to turn on, in words."""
    changes_training: list[str]
    """Those of its settings that change what is trained, in words. It is empty for the step as asked."""
    latency_ns: int
    """The time of one optimizer step."""
    latency_range_ns: tuple[int, int] | None
    """The likely range of that time, if one is known."""
    samples_per_second: float
    """The global batch, divided by the time of a step."""
    tokens_per_second: float | None
    """None for a model that reads no tokens."""
    mfu: float | None
    """The model's matrix FLOPs, without recomputation, as a share of the devices' 16-bit peak."""
    peak_bytes: int
    """The memory that is allocated on the fullest device, at its peak."""
    hours: float | None
    """The length of the whole run, if `tokens` was given."""
    cost: float | None
    """The cost of the whole run, if `tokens` and prices were given."""
    inaccurate: bool
    """Whether its time rests on a guess."""
    arguments: list[str]
    """`forerun` with these arguments gives this choice's figures again."""
    launch: str
    """Megatron's flags, or the settings of torchtitan or transformers. What they cannot say is a comment."""


@dataclass(frozen=True, eq=False, repr=False)
class TrainingRecommendation(Printable):
    """What `recommend` answers with `mode="train"`."""

    model: str
    choices: list[TrainingChoice]
    """Best first. Those that change what is trained come last, with the smallest change first."""
    order_is_sure: bool
    """Whether the first choice at the slow end of its range is ahead of all others at their fast ends."""
    warnings: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        return f"<TrainingRecommendation for {self.model}: {len(self.choices)} choices>"

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema": SCHEMA, **plain(self)}
