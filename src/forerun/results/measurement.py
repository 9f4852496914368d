"""A `Prediction` whose numbers come from real runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from forerun.checks import checked
from forerun.costs.profile import Profile
from forerun.files import user_path
from forerun.overwriting import check_outputs
from forerun.results.prediction import Prediction
from forerun.results.records import DeviceResult, LiveTensor, plain
from forerun.runtimes.statistics import spread
from forerun.units import format_time

_KEYS = ("samples_ns", "spread_ns", "runs_per_second", "profiled_ns", "noisy", "memory_measured")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Measurement(Prediction):
    """What `measure` answers. Its JSON adds `runtime`, `runtime_version`, `provider`, `processor`, `threads`
    and `concurrency`.

    `latency_ns` is the robust mean of runs without a profiler, after a warm-up: a sample further than 1.5
    spreads from the mean counts as if it were just that far. The times of the nodes add up to it.
    """

    samples_ns: Sequence[int]
    profiled_ns: int
    """What the profiler's own times for the nodes added up to."""
    _wall_ns: int
    _profile: Profile
    _live_bytes: int | None
    """Without the inputs."""
    _overheads: dict[str, int] = field(default_factory=dict)
    _inputs: Sequence[str | Path] = ()
    """The files that were read to make it, which `save` leaves alone."""

    def __repr__(self) -> str:
        return f"<Measurement of {self.model}: {format_time(self.latency_ns)}>"

    @cached_property
    def latency_range_ns(self) -> tuple[int, int] | None:
        """The range that holds 90% of the timed runs."""
        return self._profile.latency_range_ns

    @property
    def spread_ns(self) -> int:
        """A standard deviation of the samples that outliers do not move."""
        return round(spread(self.samples_ns))

    @property
    def interval_ns(self) -> int:
        """The time from one result to the next."""
        at_once = self._profile.conditions.concurrency > 1
        return self._wall_ns // len(self.samples_ns) if at_once else self.latency_ns

    @property
    def runs_per_second(self) -> float:
        """The measured throughput."""
        return 1e9 / max(self.interval_ns, 1)

    @property
    def noisy(self) -> bool:
        """Whether the machine was too busy to trust the figures. The signs are a spread over 10%, a drift of
        that much between the halves of the runs, profiled runs that were clearly faster, and threads that got
        under 85% of the wall time. Load outside a virtual machine may not show.
        """
        return self._profile.noisy

    @property
    def memory_measured(self) -> bool:
        return self._live_bytes is not None

    @cached_property
    def devices(self) -> dict[str, DeviceResult]:
        ((name, device),) = super().devices.items()
        if self._live_bytes is None:
            return {name: device}
        peak_bytes = device.persistent_bytes + int(self._outcome.timeline.input_bytes[0]) + self._live_bytes
        scratch = [LiveTensor("(scratch and kept buffers)", peak_bytes - device.peak_bytes)]
        live = sorted([*device.live_at_peak, *scratch * (scratch[0].bytes > 0)], key=lambda each: -each.bytes)
        (hardware,) = self._outcome.timeline.program.cluster.devices
        return {
            name: replace(
                device,
                peak_bytes=peak_bytes,
                overhead_bytes=self._overheads,
                fits=hardware.excess_bytes(peak_bytes, self._overheads) <= 0,
                live_at_peak=tuple(live),
            )
        }

    @checked
    def save(self, path: str | PathLike[str]) -> None:
        """Write a profile, which holds a time for each of the model's nodes and the shapes that the run
        showed.
        """
        peak_bytes = next(iter(self.devices.values())).peak_bytes if self.memory_measured else None
        check_outputs([path := user_path(path)], self._inputs)
        self._profile.model_copy(update={"peak_bytes": peak_bytes, "result": self.to_dict()}).save(path)

    def to_dict(self) -> dict[str, Any]:
        own = {key: plain(getattr(self, key)) for key in _KEYS}
        return super().to_dict() | own | self._profile.conditions.model_dump()
