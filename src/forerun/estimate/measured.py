"""The sources of prices that rest on real runs: a calibration, and a profile."""

from dataclasses import dataclass, field, replace
from functools import partial

from forerun.costs.calibrated.file import Calibration, Installed
from forerun.costs.calibrated.model import CalibratedCosts
from forerun.costs.calibrated.stored import how_to_name
from forerun.costs.model import CostModel
from forerun.costs.profile import Profile, ProfileCosts
from forerun.estimate.sources import CostSource
from forerun.graph.engine import Engine, Pass
from forerun.graph.workload import Workload
from forerun.hardware.catalogue import is_as_listed, short_name
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.local import core_count, processor_name
from forerun.passes.engines import engine_of
from forerun.passes.profiled import with_profiled_sizes, with_profiled_times
from forerun.runtimes.calibration.calibrator import Calibrator, calibrator_named, timed_alone
from forerun.runtimes.installed import TITLES


@dataclass(frozen=True, eq=False)
class Calibrated(CostSource):
    """A calibration that was `chosen` by the user stands for its own machine, and any other for this one.

    With `probe`, ops that have no curve are timed alone.
    """

    calibration: Calibration
    chosen: bool = True
    probe: bool = False
    machine: tuple[str, int] = field(default_factory=lambda: (processor_name(), core_count()))
    carried: tuple[Installed, Engine] | None = None
    """For another machine: what this machine's runtime is, and makes of the model."""

    @property
    def calibrator(self) -> Calibrator:
        return calibrator_named(self.calibration.runtime, self.calibration.provider)

    def engine(self, workload: Workload, cluster: Cluster) -> Engine:
        if self.carried:
            return self.carried[1]
        return self.calibrator.engine(workload, self.calibration.channel_block)

    def costs(self, as_run: Workload, cluster: Cluster, engine: Engine) -> CostModel:
        calibrator = self.calibrator
        costs = CalibratedCosts(
            self.calibration,
            TITLES[calibrator.name],
            calibrator.kernels,
            calibrator.guess,
            as_run.cut().graph,
            cluster.devices,
            installed=self.carried[0] if self.carried else calibrator.installed(),
            machine=self.machine,
            chosen=self.chosen,
            probed=self.probe,
        )
        lacking = costs.to_probe().items() if self.probe else ()
        return replace(costs, alone={count: timed_alone(calibrator, ops, count) for count, ops in lacking})

    def refusal(self, device: Device) -> str | None:
        """Why it cannot price this device, to follow the name of its file."""
        kind = device.kind.casefold()
        if gpu := self.calibration.gpu:
            if (device.like == short_name(gpu) and is_as_listed(device)) if device.like else kind == "gpu":
                return None
            return f"is a calibration of {gpu}, which {device.name} is not; {how_to_name(gpu)}"
        if kind in ("cpu", "") or (device.calibration and kind not in ("gpu", "tpu")):
            return None
        return f"is a calibration of a CPU, which {device.name} is not"

    def without_probes(self) -> CostSource:
        return replace(self, probe=False)

    def portable(self, pilot: Workload) -> CostSource | None:
        engine = not self.probe and self.calibrator.portable_engine(pilot, self.calibration.channel_block)
        return replace(self, carried=(self.calibrator.installed(), engine)) if engine else None


@dataclass(frozen=True, eq=False)
class Profiled(CostSource):
    """Serves the model that was measured, at that size: whole, cut, placed or in part rewritten."""

    profile: Profile
    file_name: str

    def before_counting(self) -> tuple[Pass, ...]:
        return (partial(with_profiled_sizes, profile=self.profile, file_name=self.file_name),)

    def engine(self, workload: Workload, cluster: Cluster) -> Engine:
        timed = partial(with_profiled_times, profile=self.profile, file_name=self.file_name, cluster=cluster)
        return replace(engine_of(workload), run_passes=(timed,))

    def costs(self, as_run: Workload, cluster: Cluster, engine: Engine) -> CostModel:
        return ProfileCosts(self.profile)

    def portable(self, pilot: Workload) -> None:
        """Its warnings are about the machine that it is read on."""
