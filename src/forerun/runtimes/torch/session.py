"""Models that are ready to run. Imports torch and unpickles, so it belongs in a `Child`."""

import pickle
from collections.abc import Callable
from functools import partial

import torch
from torch.utils._pytree import tree_map_only

from forerun.errors import InputError
from forerun.graph.workload import Bindings
from forerun.runtimes.runtime import Job, Kernel, Session
from forerun.runtimes.torch import programs
from forerun.runtimes.torch.installed import runtime_version
from forerun.runtimes.torch.job import ModuleJob, ProgramJob, TorchJob, TransformersJob
from forerun.runtimes.torch.profiling import Clock, ProgramRun, eager_kernels
from forerun.units import format_bytes


def open_session(job: Job) -> Session:
    assert isinstance(job, TorchJob)
    return ProgramSession(job) if isinstance(job, ProgramJob) else EagerSession(job)


class _Session(Session):
    _step: Callable[[], object]

    def __init__(self, job: TorchJob) -> None:
        torch.set_num_threads(job.setup.threads)
        torch.manual_seed(0)
        self.version, self.on_host = runtime_version(), job.device == "cpu"
        self.provider = "CPU" if self.on_host else _take_gpu(job)
        self._job, self._clock = job, Clock(job.device)

    def run(self) -> object:
        result = self._step()
        self._clock.wait()
        return result

    def allocator_peak(self) -> int | None:
        if self.on_host:
            return None
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.run()
        return int(torch.cuda.max_memory_allocated() - before)


def _take_gpu(job: TorchJob) -> str:
    """Returns its name."""
    index, count = torch.device(job.device).index or 0, torch.cuda.device_count()
    if index >= count:
        raise InputError(f"torch {runtime_version()} finds {count} GPUs, so it cannot run on {job.device}")
    torch.cuda.set_device(index)
    if job.needed_bytes > (free := torch.cuda.mem_get_info()[0]):
        raise InputError(
            f"{job.device} would run out of memory: the model needs {format_bytes(job.needed_bytes)} at its "
            f"peak, and {format_bytes(free)} are free"
        )
    return f"CUDA on {torch.cuda.get_device_name()}"


class ProgramSession(_Session):
    def __init__(self, job: ProgramJob) -> None:
        super().__init__(job)
        module, arguments = programs.load(job)
        self._step = torch.inference_mode()(lambda: module(*arguments))
        self._watched = partial(ProgramRun, module, arguments, self._clock)

    def profile(self, runs: int) -> list[list[Kernel]]:
        return [self._watched().kernels for _ in range(runs)]

    def observe(self) -> Bindings:
        return self._watched().seen


class EagerSession(_Session):
    def __init__(self, job: TorchJob) -> None:
        super().__init__(job)
        if isinstance(job, TransformersJob):
            from forerun.formats.hf.architecture import real_step

            self._step = real_step(job.configuration, job.setting, job.device)[1]
            return
        assert isinstance(job, ModuleJob)
        with job.path.open("rb") as file:
            module, examples = pickle.load(file)
        tensors = (programs.to_tensor(array, job.device) for array in job.inputs.values())
        arguments, keywords = tree_map_only(torch.Tensor, lambda _: next(tensors), examples)
        module.to(job.device)
        self._step = torch.inference_mode()(lambda: module(*arguments, **keywords))

    def profile(self, runs: int) -> list[list[Kernel]]:
        return [eager_kernels(self._step, self._job.nodes, self._clock) for _ in range(runs)]
