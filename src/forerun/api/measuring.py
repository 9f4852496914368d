"""`forerun.measure` and `forerun.compare`."""

from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from typing import Any, Unpack

from forerun.api.predicting import load, predict
from forerun.checks import checked
from forerun.costs.calibrated.stored import calibrate_command, default_path
from forerun.errors import InputError
from forerun.estimate.measuring import MeasuringCostEstimator
from forerun.estimate.options import LoadOptions, PlannedWorkload, refuse_layout
from forerun.estimate.pricing import PricingChoice
from forerun.graph.workload import Workload
from forerun.hardware.catalogue import Gpu
from forerun.hardware.cluster import Device
from forerun.hardware.targets import load_cluster
from forerun.overwriting import recording
from forerun.plans.location import is_plan
from forerun.results.comparison import Comparison
from forerun.results.limits import fit_fault, require_fit
from forerun.results.measurement import Measurement
from forerun.runtimes.child import DEFAULT_TIMEOUT_S
from forerun.runtimes.inputs import Given, read_inputs
from forerun.runtimes.runtime import runtime_for
from forerun.runtimes.shapes import with_real_shapes

_NOT_THE_PLAN = "this is the original model on one device, not the plan; `forerun run` measures the plan"


class MeasureOptions(LoadOptions, total=False):
    """The keyword arguments of `measure` and `compare`."""

    runtime: str | None
    steps: int | None
    provider: str | None
    inputs: Given
    allow_pickle: bool
    timeout: float | None
    on_progress: Callable[[str], object] | None


@checked
def measure(
    model: object,
    *,
    threads: int | None = None,
    concurrency: int = 0,
    must_fit: bool = False,
    **options: Unpack[MeasureOptions],
) -> Measurement:
    """Run `model` on this machine, and measure its latency, the time of each op and its peak memory.

    `options` are those of `MeasureOptions`. The run happens in child processes, so a crash or a hang becomes
    an `InputError`. With a `concurrency`, the latency is that under load.

    **Inputs** that you do not give are made up, the same way each time. Indices are random but stay within
    their table. Booleans and inputs named `mask` are ones, a `position` counts from 0, a `type`, `segment` or
    `offset` is zeros, and a `length` is full. Floats are standard normal, or ones in a vector of up to 8, and
    other integers are ones, or random if they have 8 bits. Where shapes or trips depend on data, one more run
    finds them. Random weights stand in, with a warning, for missing ONNX data and for TensorFlow variables
    outside a SavedModel.

    **Op times** come from separate runs under the runtime's profiler, which slows small ops severalfold. Each
    kernel gets its median less the profiler's overhead, and all are scaled to add up to the latency. With an
    ONNX Runtime `provider` other than "cpu" there are no op times, and the latency includes copying the
    inputs and outputs. Such a profile serves `diff`, but not `costs`.

    **Memory** is the weights, the inputs and the rise of resident memory in a process that gives back each
    tensor as it dies. That needs Linux with glibc, and elsewhere memory is simulated. On a GPU, torch's
    allocator gives the peak.

    **On PyTorch**, an `hf:` model runs its transformers class with random weights, a module runs as a copy in
    inference mode, and a program runs its graph, with random weights if it was exported on the meta device. A
    module must pass `torch.export`, so a Python `if` on a tensor's value has to become `torch.cond`. torch
    may run `TransformerEncoder` and `MultiheadAttention` fused, while the ops' shares are those of the layers
    spelled out, with a warning. forerun refuses a model that would not fit in the free memory, any engine but
    `eager`, quantised types, autocast, a rewritten graph, feeds or fetches of an `hf:` model, and
    `concurrency` for a step that changes a cache or the weights.
    """
    with recording() as inputs:
        loaded = _loaded(model, options)
    measurement = _measure(*loaded, threads, concurrency, must_fit)
    return replace(measurement, _inputs=(*measurement._inputs, *inputs))


@checked
def compare(
    model: object,
    *,
    costs: PricingChoice = "auto",
    probe: bool = False,
    threads: int | None = None,
    must_fit: bool = False,
    **options: Unpack[MeasureOptions],
) -> Comparison:
    """Predict `model` on this machine, or on the GPU of `provider`, then measure it and compare the two."""
    workload, running = _loaded(model, options)
    timeout_s = running.get("timeout", DEFAULT_TIMEOUT_S)
    gpu = runtime_for(workload).gpu(running.get("provider"))
    on = _predictable(gpu, workload, costs) if gpu else None
    # Both sides must be about the same sizes, or a miss says nothing of the costs.
    allow_pickle = running.get("allow_pickle", False)
    known = with_real_shapes(workload, running["inputs"], timeout_s=timeout_s, allow_pickle=allow_pickle)
    predicted = predict(known, on, costs=costs, probe=probe, threads=None if gpu else threads)
    return Comparison(predicted, _measure(workload, running, threads, 0, must_fit))


def _predictable(gpu: Gpu, workload: Workload, costs: PricingChoice) -> Device:
    """Of a GPU that the catalogue lacks, nothing is known but its calibration."""
    device, runtime = gpu.as_device(), runtime_for(workload).name
    if device.like or costs not in ("auto", "calibrated"):
        return device
    if not (path := default_path(runtime, gpu.name)).exists():
        command = calibrate_command(runtime, "cuda")
        raise InputError(f"{gpu.name} is neither in the catalogue nor calibrated; run `{command}`")
    return replace(device, calibration=path)


def _loaded(model: object, options: MeasureOptions) -> tuple[Workload, dict[str, Any]]:
    """The workload, with the shapes of the given inputs, and the options that are about running it."""
    running: dict[str, Any] = {"steps": None, **options, "inputs": read_inputs(options.get("inputs"))}
    binding: Any = {key: running.pop(key) for key in options if key in LoadOptions.__annotations__}
    if running["inputs"] and not isinstance(model, Workload):
        shapes = {name: array.shape for name, array in running["inputs"].items()}
        binding["shapes"] = shapes | dict(binding.get("shapes") or {})
    if isinstance(model, str | PathLike) and is_plan(model):
        from forerun.plans.reading import read_plan

        stored = read_plan(model)
        workload = load(stored.bound(stored.document.original), **binding)
        workload = replace(workload, name=stored.document.model, notes=(_NOT_THE_PLAN, *workload.notes))
    elif isinstance(workload := load(model, **binding), PlannedWorkload):
        workload = replace(workload, notes=(_NOT_THE_PLAN, *workload.notes))
    refuse_layout(workload, "a parallel layout can only be predicted")
    runtime_for(workload, running.get("runtime"))
    return workload, running


def _measure(
    workload: Workload, running: dict[str, Any], threads: int | None, concurrency: int, must_fit: bool
) -> Measurement:
    estimator = MeasuringCostEstimator(load_cluster(threads=threads), concurrency=concurrency, **running)
    estimator.initialize(workload)
    measurement = estimator.predict_costs(workload.graph)
    require_fit([fit_fault(measurement)] if must_fit else ())
    return measurement
