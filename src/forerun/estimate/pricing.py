"""From what `--costs` says to a source of prices for each device."""

import logging
import re
from collections.abc import Sequence
from importlib.metadata import entry_points
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from forerun.costs.calibrated.stored import calibrate_command, own_calibration
from forerun.costs.gpu.model import GpuCosts
from forerun.costs.model import CostModel
from forerun.errors import InputError, suggest
from forerun.estimate.sources import CostSource, FromRates, Ready, grappler_source
from forerun.files import about, user_path
from forerun.formats.runtimes import only_predictable, runtime_named, runtime_of
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.local import LOCAL

if TYPE_CHECKING:
    from forerun.estimate.measured import Calibrated

GRAPPLER_COSTS = ("grappler", "grappler-2018")
_OWN = ("auto", "calibrated", "gpu", "roofline")
_UNCALIBRATED = "Memory leaves out kernel workspace. Run `{}` (about a minute) to improve both"
_RESULT = re.compile(rb'\W*schema"\s*:\s*\d+\s*,\s*"model"')
_PROFILE = re.compile(rb'"format"\s*:\s*"forerun-profile"')


class Pricing(NamedTuple):
    sources: Sequence[CostSource]
    """By device. Devices that are alike share one."""
    runtime_graph: bool = False
    recycling: bool = True
    """These two are as for `on_runtime_graph`."""

    @classmethod
    def of(cls, source: CostSource, cluster: Cluster) -> "Pricing":
        return cls([source] * len(cluster.devices))

    def without_probes(self) -> "Pricing":
        unprobed = {source: source.without_probes() for source in self.sources}
        return self._replace(sources=[unprobed[source] for source in self.sources])


PricingChoice = str | PathLike[str] | CostModel | CostSource | Pricing


def choose_pricing(
    costs: PricingChoice, workload: Workload, cluster: Cluster, *, probe: bool = False
) -> Pricing:
    """A name, or the path of a calibration or a profile.

    Other packages add names in the entry-point group "forerun.costs".
    """
    if isinstance(costs, Pricing):
        return costs
    if isinstance(costs, CostModel | CostSource):
        return Pricing.of(Ready(costs) if isinstance(costs, CostModel) else costs, cluster)
    name = costs.strip().lower() if isinstance(costs, str) else ""
    if name in ("auto", "calibrated"):
        return _Choice(workload, cluster, probe).best(insist=name == "calibrated" or probe)
    if source := _named(name):
        if probe:
            raise InputError(f"--probe adds to a calibration, so it cannot be used with --costs {name}")
        return Pricing.of(source, cluster)
    path = user_path(costs)
    if name and not path.suffix and not path.exists():
        known = [*_OWN, *GRAPPLER_COSTS, *entry_points(group="forerun.costs").names]
        raise InputError(f'unknown costs "{costs}"{suggest(name, known)}')
    with about(path), path.open("rb") as stream:
        start = stream.read(4096)
    if _PROFILE.search(start):
        from forerun.costs.profile import read_profile
        from forerun.estimate.measured import Profiled

        return Pricing.of(Profiled(read_profile(path), path.name), cluster)
    if _RESULT.match(start):
        raise InputError(
            f"{path} is saved --json output; for --costs, save a profile with `forerun measure -o`"
        )
    return _Choice(workload, cluster, probe).from_file(path)


def _named(name: str) -> CostSource | None:
    if name in ("roofline", "gpu"):
        return FromRates(fitted=name == "gpu")
    if name in GRAPPLER_COSTS:
        return grappler_source(name)
    plugins = entry_points(group="forerun.costs")
    return Ready(plugins[name].load()()) if name in plugins.names else None


class _Choice:
    """Gives each device the best source that there is for it."""

    def __init__(self, workload: Workload, cluster: Cluster, probe: bool) -> None:
        self._workload, self._cluster, self._probe = workload, cluster, probe
        self._runtime = runtime_of(workload)
        # Other calibrations than torch's price the graph that their runtime makes of the file as it is.
        self._changed_by = None if self._runtime == "torch" else only_predictable(workload)
        self._calibrations: dict[Path, Calibrated] = {}

    def best(self, *, insist: bool) -> Pricing:
        calibrated = [self._own(device, insist) for device in self._cluster.devices]
        if insist and not any(calibrated):
            raise InputError(self._why_uncalibrated())
        return self._filled(calibrated)

    def from_file(self, path: Path) -> Pricing:
        """It serves every CPU, or every GPU like its own."""
        if self._changed_by:
            raise InputError(self._why_uncalibrated())
        source = self._read(path)
        refusals = list(map(source.refusal, self._cluster.devices))
        if all(refusals):
            raise InputError(f"{path} {refusals[0]}")
        return self._filled([None if refusal else source for refusal in refusals])

    def _filled(self, calibrated: Sequence[CostSource | None]) -> Pricing:
        """The devices that have no calibration go by their rates."""
        pairs = list(zip(self._cluster.devices, calibrated, strict=True))
        advice = ""
        if self._runtime and any(device.like == LOCAL and not source for device, source in pairs):
            advice = _UNCALIBRATED.format(calibrate_command(self._runtime))
            advice = f"A calibration cannot be used with {self._changed_by}" if self._changed_by else advice
        gpu, roofline = FromRates(fitted=True), FromRates(advice=advice)
        return Pricing([source or (gpu if GpuCosts.serves(device) else roofline) for device, source in pairs])

    def _own(self, device: Device, insist: bool) -> CostSource | None:
        """The calibration that a cluster file names, or else this machine's."""
        if self._changed_by:
            return None
        if self._runtime and device.calibration:
            if refusal := (source := self._read(device.calibration)).refusal(device):
                raise InputError(f"{device.calibration} {refusal}")
            return source
        if not self._runtime or not (path := own_calibration(self._workload, device, self._runtime)):
            return None
        try:
            return self._read(path, chosen=False)
        except InputError as error:
            if insist:
                raise
            logging.getLogger("forerun").warning("%s; going without it", error)
            return None

    def _read(self, path: Path, *, chosen: bool = True) -> "Calibrated":
        from forerun.costs.calibrated.file import read_calibration
        from forerun.estimate.measured import Calibrated
        from forerun.runtimes.calibration.calibrator import calibrator_named
        from forerun.runtimes.installed import runtime_version

        if path not in self._calibrations:
            calibration = read_calibration(path)
            with about(path):
                if (runtime := runtime_named(calibration.runtime)) != self._runtime:
                    raise InputError(
                        f"it is a calibration of {runtime}, which does not run {self._workload.name}"
                    )
                calibrator_named(runtime, calibration.provider)  # refuses a provider that it does not have
                runtime_version(runtime)  # says what to install
            self._calibrations[path] = Calibrated(calibration, chosen, self._probe)
        return self._calibrations[path]

    def _why_uncalibrated(self) -> str:
        devices = self._cluster.devices
        if not self._runtime:
            return f"no runtime that can be calibrated runs {self._workload.name}"
        if self._changed_by:
            return (
                "a calibration applies to a model as it is stored, so it cannot be used with "
                f"{self._changed_by}"
            )
        if any(device.like == LOCAL for device in devices):
            return f"this machine is not calibrated yet; run `{calibrate_command(self._runtime)}`"
        return f"{devices[0].name} has no calibration; name one with --costs FILE, or in a cluster file"
