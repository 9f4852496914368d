"""Carry out a plan on this machine: check its outputs against the original's, and measure it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from os import PathLike
from statistics import fmean
from typing import Any

from forerun.errors import InputError, some_of
from forerun.estimate.estimator import estimate
from forerun.estimate.measuring import MAX_STEPS
from forerun.files import about, temporary_folder
from forerun.hardware.local import LOCAL, core_count, is_processor, processor_name
from forerun.hardware.resources import cpu_share, disturbance
from forerun.optimizers.interface import figure
from forerun.plans.files import Runnable
from forerun.plans.location import PLAN_FILE
from forerun.plans.outputs import OutputCheck, check_output
from forerun.plans.reading import PlanFile, SavedPlan, read_plan
from forerun.plans.writing import files_for, sha256
from forerun.results.displayable import Printable
from forerun.results.prediction import SCHEMA, Prediction
from forerun.results.records import plain
from forerun.runtimes.child import Child
from forerun.runtimes.inputs import Arrays, make_inputs
from forerun.runtimes.installed import runtime_version
from forerun.runtimes.pipeline import Stage, Trial, live_bytes, needed_bytes
from forerun.runtimes.shapes import check_room
from forerun.runtimes.statistics import noise, robust_mean
from forerun.runtimes.timing import MEMORY_ENVIRONMENT
from forerun.search import Goal

_CHECKED_SAMPLES = 3


@dataclass(frozen=True)
class DeviceMemory:
    """The memory of one device. Both figures include the runtime's overhead and the reserved bytes."""

    capacity_bytes: int
    predicted_bytes: int
    measured_bytes: int | None
    fits: bool | None
    """As measured; None if that could not be done."""


@dataclass(frozen=True)
class PlanRun(Printable):
    """What `run` answers: the latency, the interval or the largest peak, by the plan's goal."""

    model: str
    goal: Goal
    unit: str
    outputs_match: bool
    predicted: int
    measured: int | None
    """The measured figure for the plan. It is None if memory cannot be measured on this system."""
    predicted_before: int
    measured_before: int | None
    """The measured figure for the original model, on one device."""
    comparable: bool
    """Whether the plan's devices are this machine's, so that the two figures should agree."""
    stages: int
    """How many stages ran."""
    outputs: Sequence[OutputCheck]
    """Each output's `name`, `matches` (None if it was not checked), `error` and `remark`."""
    warnings: Sequence[str]
    fits: bool | None = None
    """Whether each device stayed within its memory; None if one could not be measured."""
    devices: dict[str, DeviceMemory] = field(default_factory=dict)
    """The memory of each device that is in use and has a limit."""

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema": SCHEMA, **plain(self)}


def run_plan(
    path: str | PathLike[str],
    given: Arrays,
    steps: int | None,
    timeout_s: float | None,
    tell: Callable[[str], object],
) -> PlanRun:
    if steps is not None and not 1 <= steps <= MAX_STEPS:
        raise InputError(f"steps must be from 1 to {MAX_STEPS:,}, not {steps}")
    stored = read_plan(path)
    document, files = stored.document, files_for(stored.document.model_format)
    if not document.stages:
        raise InputError(
            f"{stored.folder}: a plan for {document.model} has no stages to run; {files.to_carry_out}, "
            "and `forerun predict` simulates it"
        )
    workload = stored.workload()
    if edited := next(filter(document.is_edited, ("placement", "order")), None):
        raise InputError(
            f"{stored.folder / PLAN_FILE}: the {edited} was edited after the stages were cut; `forerun "
            f"optimize {stored.folder} -o NEW` cuts them again"
        )
    with about(copy := stored.folder / document.original.file):
        if document.original.sha256 and sha256(copy) != document.original.sha256:
            raise InputError("it has changed since the plan was made, so there is nothing to check against")
    original = stored.bound(document.original)
    check_room(original)
    prediction = estimate(workload, stored.cluster, stored.options)
    inputs = [make_inputs(original, given, seed) for seed in range(_CHECKED_SAMPLES)]
    with temporary_folder() as scratch:
        runnable = files.runnable(stored, original, scratch)
        _check_stages(stored, runnable.stages, runnable.original, inputs[0])

        what, environment = f"running the plan in {stored.folder}", runnable.environment
        child = partial(Child, what, timeout_s=timeout_s, environment=environment, on_progress=tell)
        checks, tensors, measured, doubts = _try(runnable, child, inputs, document.goal, steps)
        tell("measuring memory")
        devices, unmeasured = _device_memory(stored, runnable, child, tensors, prediction)
        if document.goal == "memory":
            measured = _peaks(runnable, child, inputs[0], prediction)
            doubts += ["memory can be measured only under Linux"] if None in measured else []
    verdicts = {device.fits for device in devices.values()}
    strangers = _why_not_comparable(document)
    return PlanRun(
        model=document.model,
        goal=document.goal,
        unit=document.unit,
        outputs_match=all(check.matches is not False for check in checks),
        predicted=figure(prediction, document.goal),
        measured=measured[1],
        predicted_before=document.before,
        measured_before=measured[0],
        comparable=not strangers,
        stages=len(runnable.stages),
        outputs=checks,
        warnings=[
            *strangers,
            *_untied(document),
            *runnable.warnings,
            *doubts,
            *unmeasured,
            *prediction.warnings,
        ],
        fits=False if False in verdicts else None if None in verdicts else True,
        devices=devices,
    )


def _try(
    runnable: Runnable, child: Callable[..., Child], inputs: Sequence[Arrays], goal: Goal, steps: int | None
) -> tuple[list[OutputCheck], Arrays, list[int | None], list[str]]:
    """The checks, what the stages read, any times of the original and the plan, and warnings."""
    # Enough to keep every device busy while others hand over.
    in_flight = 2 * sum({stage.device: stage.slots for stage in runnable.stages}.values())
    with child() as process:
        trial = process.hold(Trial, runnable.original, runnable.stages, runnable.opener, inputs)
        checks = _checks(runnable.original.outputs, trial.call(Trial.outputs, in_flight))
        tensors = trial.call(Trial.stage_inputs)
        if goal == "memory":
            return checks, tensors, [], []
        rounds = trial.call(Trial.times_ns, steps, in_flight if goal == "throughput" else 1)
        share = process.call(cpu_share, core_count())
    unrest = disturbance(share) or noise([fmean(times) for times in rounds[1]])
    doubts = [f"the machine was too noisy to trust this: {unrest}"] if unrest else []
    # Results of a pipeline come in bursts, so only whole rounds can be outliers.
    samples = (map(fmean, each) if goal == "throughput" else chain(*each) for each in rounds)
    return checks, tensors, [round(robust_mean(list(each))) for each in samples], doubts


def _check_stages(stored: SavedPlan, stages: Sequence[Stage], reference: Stage, inputs: Arrays) -> None:
    made, listing = set(inputs), stored.folder / PLAN_FILE
    for stage in stages:
        if not stage.path.exists():
            raise InputError(f"{stage.path}: the plan names this stage, but there is no such file")
        if lacking := [tensor for tensor in stage.inputs if tensor not in made]:
            raise InputError(f"{listing}: no stage before {stage.path.name} makes {lacking[0]}")
        made.update(stage.outputs)
    if lacking := [tensor for tensor in reference.outputs if tensor not in made]:
        raise InputError(f"{listing}: no stage makes {some_of(lacking)}")


def _checks(names: Sequence[str], runs: Sequence[Sequence[dict[str, Any]]]) -> list[OutputCheck]:
    """For each output, its worst sample."""
    checks = []
    for name in names:
        samples = [check_output(name, *(run[name] for run in sample)) for sample in zip(*runs, strict=True)]
        if unsure := [check for check in samples if check.matches is None]:
            samples = unsure  # two runs of a random op may agree by chance
        checks.append(max(samples, key=lambda check: (check.matches is False, check.error or 0)))
    return checks


def _peaks(
    runnable: Runnable, child: Callable[..., Child], inputs: Arrays, prediction: Prediction
) -> list[int | None]:
    """Weights as they are stored, and live tensors as they are measured: what `forerun measure` gives."""
    weights = {name: device.persistent_bytes for name, device in prediction.devices.items()}
    peaks: list[int | None] = []
    for stages in ([runnable.original], runnable.stages):
        with child(environment={**runnable.environment, **MEMORY_ENVIRONMENT}) as process:
            live = process.call(live_bytes, stages, runnable.opener, inputs)
        held = (size + weights.get(device, sum(weights.values())) for device, size in (live or {}).items())
        peaks.append(max(held, default=None))
    return peaks


def _device_memory(
    stored: SavedPlan,
    runnable: Runnable,
    child: Callable[..., Child],
    tensors: Arrays,
    prediction: Prediction,
) -> tuple[dict[str, DeviceMemory], list[str]]:
    """Each device's stages run alone in a process of their own. Also says why any could not."""
    used = {name: result for name, result in prediction.devices.items() if result.peak_bytes}
    is_shared = not used.keys() <= {stage.device for stage in runnable.stages}
    devices, causes = {}, defaultdict(list)
    for device in stored.cluster.devices:
        if device.name not in used or device.memory is None:
            continue
        needed, result = None, used[device.name]
        if device.kind in ("gpu", "tpu"):
            cause = "stages run on the CPU here"
        elif is_shared:
            cause = "one session holds all devices"
        elif runnable.warnings:
            cause = "the model's own weights are not all there"
        else:
            cause = "that can be done only under Linux"
            stages = [stage for stage in runnable.stages if stage.device == device.name]
            given = {name: tensors[name] for stage in stages for name in stage.inputs}
            with child() as process:
                needed = process.call(needed_bytes, stages, runnable.opener, runnable.runtime, given)
        predicted = result.peak_bytes + result.beside_peak_bytes
        if needed is None:
            causes[cause].append(device.name)
            devices[device.name] = DeviceMemory(device.memory, predicted, None, None)
        else:
            fits = device.excess_bytes(needed) <= 0
            devices[device.name] = DeviceMemory(device.memory, predicted, needed + device.reserved, fits)
    said = [f"the memory of {some_of(names, 4)} was not measured: {cause}" for cause, names in causes.items()]
    return devices, said


def _why_not_comparable(document: PlanFile) -> list[str]:
    used = [device for device in document.devices if device.name in document.placement.values()]
    verdict = "so the outputs are checked, but the measurement cannot be compared with the prediction"
    if others := [device.name for device in used if device.like != LOCAL]:
        return [f"the plan is for {some_of(others, 4)}, and ran on this machine's CPU instead, {verdict}"]
    if not is_processor(document.processor):
        return [f"the plan is for {document.processor}, and this is {processor_name()}, {verdict}"]
    if (threads := sum(device.threads or 1 for device in used)) > core_count():
        return [f"the plan is for {threads} cores, and {core_count()} can be used here, {verdict}"]
    return []


def _untied(document: PlanFile) -> list[str]:
    tie = document.tied_to
    if not tie or (tie.version == runtime_version("onnxruntime") and is_processor(tie.processor)):
        return []
    return [f"the stages were made for {tie.runtime} {tie.version} on {tie.processor}; optimize again here"]
