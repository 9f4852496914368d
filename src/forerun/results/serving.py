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
    """What `serving` answers. Its metrics are defined as `vllm bench serve` defines them."""

    model: str
    device: str
    """The kind of GPU."""
    engine: str
    """The serving engine, with its version if one was given."""
    layout: dict[str, int]
    """The sizes `tp`, `pp`, `dp` and `ep`."""
    network: str
    """A description of how the GPUs are connected."""
    settings: dict[str, float]
    """The engine's settings, with its defaults filled in."""
    fits: bool
    """Always true, since a model that does not fit is an error."""
    requests: int
    """The number of requests that were simulated."""
    duration_ns: int
    """From the first arrival to the last token."""
    requests_per_second: float
    """The throughput over the whole run. A short run stays below its `offered_rate`."""
    output_tokens_per_second: float
    """The output tokens per second, over the whole run."""
    ttft_ns: Percentiles
    """From a request's arrival to its first token, under `mean`, `p50`, `p90` and `p99`."""
    tpot_ns: Percentiles
    """A request's time after its first token, divided by its later tokens. It is empty if there are none."""
    request_ns: Percentiles
    """From a request's arrival to its last token."""
    ranges: dict[str, tuple[int, int]]
    """The low and the high end for `duration_ns`, and for the means of `ttft_ns` and `tpot_ns`."""
    steps: int
    """The number of engine steps, over all replicas."""
    preemptions: int
    """How often a request was preempted because the KV cache was full, over all replicas."""
    prefix_hit_share: float
    """The share of the prompts' tokens that were found in the cache."""
    weight_bytes: int
    """The size of the weights on the fullest device."""
    cache_bytes: int
    """The size of the KV cache on the fullest device."""
    cache_tokens: int
    """The size of one replica's cache, as the engine logs it at start-up."""
    offered_rate: float | None
    """The requests per second that arrive, if the load has a rate."""
    capacity_rate: float
    """The highest request rate that the server can keep up with."""
    limited_by: str
    """Whether the GPU's time, `--max-num-seqs` or the cache sets the capacity."""
    overloaded: bool
    """Whether `offered_rate` is above the capacity, so that times grow with the length of the run."""
    highest_rate: float
    """The highest rate that meets the limits, or 0 if none does."""
    max_ttft_ns: int | None
    """The limit on the p99 time to first token that the result was judged by, or None."""
    max_tpot_ns: int | None
    """The limit on the p99 time per output token that the result was judged by, or None."""
    misses: list[str]
    """A sentence for each limit that is not met."""
    inaccurate: bool
    """Whether any step time rests on a guess."""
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
        """Throughput and latencies at rates up to the capacity. Reading it runs further simulations."""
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
    """One deployment that carries the load."""

    device: str
    """The kind of GPU."""
    devices: int
    """The number of GPUs."""
    cost_per_hour: float | None
    """The price of all its GPUs per hour, or None if no prices were given."""
    layout: dict[str, int]
    """The parallel sizes `tp`, `pp`, `dp` and `ep`."""
    settings: dict[str, float]
    """The engine settings that the search chose."""
    ttft_ns: Percentiles
    tpot_ns: Percentiles
    capacity_rate: float
    """The highest request rate that it can keep up with."""
    is_sure: bool
    """Whether it meets the limits at the slow end of its range too."""
    arguments: list[str]
    """`forerun` with these arguments gives this choice's figures again."""
    launch: str
    """The engine's own command. Anything that its flags cannot say follows as a comment."""


@dataclass(frozen=True, eq=False, repr=False)
class Recommendation(Printable):
    """What `recommend` answers."""

    model: str
    choices: list[Choice]
    """The deployments that meet the limits, best first."""
    order_is_sure: bool
    """Whether the first choice at the slow end of its range costs less than all others at their fast ends."""
    warnings: list[str]
    notes: list[str]

    def __repr__(self) -> str:
        return f"<Recommendation for {self.model}: {len(self.choices)} choices>"

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema": SCHEMA, **plain(self)}
