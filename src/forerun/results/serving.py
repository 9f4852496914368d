"""What `forerun.serving` and `forerun.recommend` answer."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from forerun.results.displayable import Displayable, Printable
from forerun.results.prediction import SCHEMA
from forerun.results.records import plain

Percentiles = dict[str, int]
"""Under "mean", "p50", "p90" and "p99". Empty if no request has such a time."""


@dataclass(frozen=True, eq=False, repr=False)
class Serving(Displayable):
    """Its public fields are the keys of its JSON."""

    model: str
    device: str
    engine: str
    layout: dict[str, int]
    network: str
    settings: dict[str, float]
    """The engine's, with its defaults filled in."""
    fits: bool
    requests: int
    duration_ns: int
    requests_per_second: float
    output_tokens_per_second: float
    ttft_ns: Percentiles
    tpot_ns: Percentiles
    request_ns: Percentiles
    ranges: dict[str, tuple[int, int]]
    """For `duration_ns`, and the means of `ttft_ns` and `tpot_ns`."""
    steps: int
    preemptions: int
    prefix_hit_share: float
    """Of the prompts' tokens."""
    weight_bytes: int
    cache_bytes: int
    """These two are of the fullest device."""
    cache_tokens: int
    """Of one replica."""
    offered_rate: float | None
    capacity_rate: float
    """The most requests a second that it keeps up with."""
    limited_by: str
    overloaded: bool
    highest_rate: float
    """That meets the limits."""
    max_ttft_ns: int | None
    max_tpot_ns: int | None
    """The limits that it was judged by, on the 99th percentiles. None if one was not given."""
    misses: list[str]
    """The limits that it does not meet."""
    inaccurate: bool
    warnings: list[str]
    notes: list[str]
    _mean_tokens: tuple[float, float] = field(kw_only=True)
    """Of a prompt, and of an answer."""
    _concurrency: int = field(kw_only=True)
    _over_time: list[list[float]] = field(kw_only=True)
    _at_other_rates: Callable[[], list[dict[str, float]]] = field(kw_only=True)

    def __repr__(self) -> str:
        return f"<Serving of {self.model}: {self.requests_per_second:.3g} requests a second>"

    @cached_property
    def curve(self) -> list[dict[str, float]]:
        """Throughput and latencies at rates up to the capacity. It takes further runs."""
        return self._at_other_rates()

    @property
    def over_time(self) -> list[list[float]]:
        """Of the first replica: rows of a time in ns, requests that wait and run, and the cache's use."""
        return self._over_time

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        public = (each.name for each in fields(self) if not each.name.startswith("_"))
        return {"schema": SCHEMA} | {name: plain(getattr(self, name)) for name in public}


@dataclass(frozen=True)
class Choice:
    device: str
    devices: int
    cost_per_hour: float | None
    layout: dict[str, int]
    settings: dict[str, float]
    """Those that the search chose."""
    ttft_ns: Percentiles
    tpot_ns: Percentiles
    capacity_rate: float
    is_sure: bool
    """Whether it meets the limits at the slow end of its range too."""
    arguments: list[str]
    launch: str


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation(Printable):
    model: str
    choices: list[Choice]
    """The best first."""
    order_is_sure: bool
    warnings: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        return f"<Recommendation for {self.model}: {len(self.choices)} choices>"

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema": SCHEMA, **plain(self)}
