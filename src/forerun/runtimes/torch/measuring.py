"""Measuring on eager PyTorch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 (teaches numpy bfloat16, for inputs)

from forerun.errors import InputError
from forerun.formats.hf import HfModel
from forerun.formats.hf.setting import Setting
from forerun.formats.runtimes import CPU
from forerun.formats.torch.model import TorchModel, first_line
from forerun.graph.engine import Engine
from forerun.graph.workload import Bindings, Workload
from forerun.hardware.catalogue import Gpu
from forerun.hardware.resources import memory_bytes
from forerun.passes.buffers import in_order
from forerun.passes.driver import bind, for_processor, is_as_written
from forerun.passes.engines import engine_of
from forerun.passes.folding import fold_weight_views
from forerun.runtimes.child import Child
from forerun.runtimes.inputs import Arrays
from forerun.runtimes.installed import in_runtime, runtime_version
from forerun.runtimes.runtime import Job, Runtime, Setup
from forerun.runtimes.shapes import unknown_tensors
from forerun.runtimes.torch.engine import CALIBRATOR, device_named, fast_path_warnings
from forerun.units import format_bytes


class Expected(NamedTuple):
    """A node of the graph, by which the call that does its work is named."""

    name: str
    type: str
    shapes: tuple[tuple[int, ...], ...]
    """Of its inputs."""


@dataclass(frozen=True, kw_only=True)
class TorchJob(Job):
    """`path` is a .pt2 file, which runs whole without `fetches`, unless the job is eager."""

    device: str
    needed_bytes: int
    nodes: Sequence[Expected]
    eager: bool = False
    """Then `path` is a pickle of a module and its example inputs, unless there is an `architecture`."""
    architecture: tuple[Mapping[str, Any], Setting] | None = None
    """The configuration of an `hf:` model, and what it is to do."""


class Torch(Runtime):
    name = "torch"

    def gpu(self, provider: str | None) -> Gpu | None:
        return CALIBRATOR.on(provider).gpu()

    def checked(self, workload: Workload, setup: Setup) -> Workload:
        runtime_version(self.name)
        model, on_cpu = workload.model, device_named(setup.provider) == CPU
        if workload.bindings.mode == "train" and not workload.is_architecture:
            raise InputError(
                "a training step of a module can only be predicted; to measure, leave out the mode"
            )
        if workload.bindings.optim == "sgd":
            raise InputError("--optim sgd can only be predicted: what runs here is fused AdamW")
        if not isinstance(model, HfModel | TorchModel) or not is_as_written(workload):
            raise InputError(f"torch runs a model as it is written, and {workload.name} has been rewritten")
        if isinstance(model, TorchModel):
            _check_batch(model, workload)
            _check_trust(model, setup)
            return workload
        setting = model.setting(workload.bindings)
        if _is_cut(workload):
            raise InputError("an hf: model is measured whole, so --feed and --fetch work only with predict")
        if setting.kind != "first" and setup.concurrency > 1:
            raise InputError("each such step changes a cache or the weights; leave out --concurrency")
        return for_processor(workload, on_cpu=on_cpu)

    def examples(self, workload: Workload) -> Arrays:
        model = workload.model
        if not isinstance(model, TorchModel) or model.path:
            return {}
        from forerun.runtimes.torch.programs import example_arrays

        arrays = example_arrays(model.exported)
        return {name: each for name, each in arrays.items() if each.shape == workload.graph.spec(name).shape}

    def prepare(self, workload: Workload, inputs: Arrays, setup: Setup, folder: Path) -> Job:
        model, job = workload.model, _job(workload, inputs, setup, folder)
        if isinstance(model, HfModel):
            architecture = model.configuration, model.setting(workload.bindings)
            return replace(job, inputs={}, eager=True, architecture=architecture)
        assert isinstance(model, TorchModel)
        if model.module is None or _is_cut(workload) or _lacks_weights(model):
            return _program_job(workload, job)
        import cloudpickle

        try:
            with (path := folder / "module.pickle").open("wb") as file:
                cloudpickle.dump((model.module, model.exported.example_inputs), file)
        except Exception as error:  # the module's own code runs, and may raise anything
            raise InputError(
                f"{model.name} cannot be sent to another process ({first_line(error)}); "
                "measure torch.export.export(module, inputs) instead"
            ) from error
        return replace(job, path=path, eager=True, warnings=fast_path_warnings(model.module))

    def start(self, job: Job) -> None:
        super().start(job)
        if isinstance(job, TorchJob) and job.architecture:
            import_module("forerun.formats.hf.architecture")

    def engine(self, workload: Workload, setup: Setup) -> Engine:
        return engine_of(workload)

    def observe(self, workload: Workload, inputs: Arrays, setup: Setup, child: Child) -> Bindings:
        if not isinstance(workload.model, TorchModel):
            return Bindings()
        job = _program_job(workload, _job(workload, inputs, setup, child.folder))
        seen = child.call(in_runtime, "torch.session:observe", job)
        nodes, unknown = workload.cut().graph, unknown_tensors(workload)
        assumed = {node.name for node in nodes if node.op.type == "assumed"}
        return Bindings(
            shapes={name: seen.shapes[name] for name in unknown if name in seen.shapes},
            branches={name: taken for name, taken in seen.branches.items() if name in assumed},
            trips={name: trips for name, trips in seen.trips.items() if name in assumed},
        )


def _check_trust(model: TorchModel, setup: Setup) -> None:
    if model.path and not setup.allow_pickle:
        raise InputError(
            f"to run {model.name} torch must unpickle it, which runs any code hidden in it; if you trust "
            "the file, add --allow-pickle to measure or compare (in Python, allow_pickle=True)"
        )


def _check_batch(model: TorchModel, workload: Workload) -> None:
    if fixed := model.changed_batch(workload.bindings):
        way_on = "export it with that batch" if model.module is None else "give example_inputs of that batch"
        raise InputError(f"{model.name} runs only with a batch of {fixed}; to run another, {way_on}")


def _is_cut(workload: Workload) -> bool:
    assert workload.model
    whole = bind(workload.model, replace(workload.bindings, feeds=(), fetches=()))
    return (set(workload.feeds), set(workload.fetches)) != (set(whole.feeds), set(whole.fetches))


def _lacks_weights(model: TorchModel) -> bool:
    return any(tensor.is_meta for tensor in model.exported.state_dict.values())


def _needed_bytes(workload: Workload) -> int:
    """A cache is filled by a real pass over the context, which may need more than the step itself."""
    model, bindings = workload.model, workload.bindings
    runs = [workload]
    if isinstance(model, HfModel) and (setting := model.setting(bindings)).kind == "next":
        dims = {**setting.dims, "seq": setting.dims["context"], "context": 0}
        runs.append(bind(model, replace(bindings, mode="prefill", dims=dims)))
    return max(int(in_order(run, fold_weight_views).peak_bytes[0]) for run in runs)


def _job(workload: Workload, inputs: Arrays, setup: Setup, folder: Path) -> TorchJob:
    """Refuses one that would fill the memory."""
    device, needed = device_named(setup.provider), _needed_bytes(workload)
    if device == CPU and needed > (free := memory_bytes()[1]):
        raise InputError(
            f"{workload.name} would run out of memory: it needs {format_bytes(needed)} at its peak, and "
            f"{format_bytes(free)} are free; try smaller sizes, or `forerun predict`"
        )
    nodes = [
        Expected(node.name, node.op.type, tuple(spec.dims for spec in node.op.inputs if spec))
        for node in workload.cut().graph
        if not node.op.implicit
    ]
    return TorchJob(folder, inputs, setup, device=device, needed_bytes=needed, nodes=nodes)


def _program_job(workload: Workload, job: TorchJob) -> TorchJob:
    model, graph = workload.model, workload.graph
    assert isinstance(model, TorchModel)
    _check_batch(model, workload)
    _check_trust(model, job.setup)
    if not (path := model.path):
        model.save(path := job.path / "program.pt2")
    cut = _is_cut(workload)
    fetches = [graph.tensor_name(graph.port(name)) for name in workload.fetches] if cut else []
    return replace(job, path=path, fetches=fetches)


RUNTIME = Torch()
