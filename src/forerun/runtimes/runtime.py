"""What forerun asks of a runtime in order to measure on it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, cast

from forerun.errors import InputError
from forerun.formats.runtimes import CPU, plain_provider, runtime_named, runtime_of
from forerun.graph.engine import Engine
from forerun.graph.workload import Bindings, Workload
from forerun.hardware.catalogue import Gpu
from forerun.runtimes.child import Child
from forerun.runtimes.inputs import Arrays
from forerun.runtimes.installed import TITLES, in_runtime

Purpose = Literal["time", "profile", "memory"]
"""A session to time has the runtime's defaults. One for memory gives back each tensor as it dies."""


@dataclass(frozen=True)
class Setup:
    threads: int
    """For each op."""
    slots: int = 1
    """Ops that may run at once, in a runtime that does so."""
    provider: str | None = None
    concurrency: int = 0
    allow_pickle: bool = False
    """Whether the user trusts a file that can run code as it is loaded."""


@dataclass(frozen=True)
class Job:
    """All that a child process needs to run a workload."""

    path: Path
    inputs: Arrays
    setup: Setup
    fetches: Sequence[str] = ()
    in_order: bool = False
    """Whether the order of the nodes in the file is to be kept."""
    warnings: Sequence[str] = ()
    saved_model: Path | None = None
    """Where the values of TensorFlow's variables are. If it is `path` too, it runs as it is."""


class KernelRun(NamedTuple):
    """One execution of a node, as the profiler saw it. A node's time leaves out that of its body."""

    name: str
    op: str
    duration_ns: int


class Session(ABC):
    provider: str
    on_host: bool
    """Whether its tensors are in the process's own memory."""
    gpu: Gpu | None = None
    """The one that it runs on, if the runtime says."""

    @abstractmethod
    def run(self) -> object:
        """Run once, to the end. Several threads may call this at once."""

    @abstractmethod
    def profile(self, runs: int) -> list[list[KernelRun]]:
        """The kernels of each of so many runs, in the order of their start."""

    def allocator_peak(self) -> int | None:
        """The most bytes that one more run holds on a GPU, without its inputs, if the runtime counts them."""
        return None


class Runtime(ABC):
    """`open` is called in a child process, and it alone may import the runtime itself."""

    name: ClassVar[str]
    environment: Mapping[str, str] = {}
    """For its child processes."""

    def gpu(self, provider: str | None) -> Gpu | None:
        """The one that this provider runs on; None for the CPU."""
        if plain_provider(provider) != CPU:
            raise InputError(
                f"{TITLES[self.name]} does not say which device {provider} is; run `forerun predict --on "
                f"NAME` and `forerun measure --provider {provider}` separately"
            )
        return None

    def checked(self, workload: Workload, setup: Setup) -> Workload:
        """The workload as it is written for this setup. Refuses what cannot be run."""
        return workload

    def times_ops(self, setup: Setup) -> bool:
        """Whether its profiler tells what each op takes."""
        return True

    def examples(self, workload: Workload) -> Arrays:
        """Inputs that came with the model, which are better than made-up ones."""
        return {}

    @abstractmethod
    def prepare(self, workload: Workload, inputs: Arrays, setup: Setup, folder: Path) -> Job:
        """Write what the runtime must load into `folder`."""

    def open(self, job: Job, purpose: Purpose) -> Session:
        return cast(Session, in_runtime(f"{self.name}.session:open_job", job, purpose))

    def start(self, job: Job) -> None:
        """Import the runtime, so that its own memory can be told from the model's."""
        import_module(f"forerun.runtimes.{self.name}.session")

    @abstractmethod
    def engine(self, workload: Workload, setup: Setup) -> Engine:
        """Its passes give the graph whose nodes are the profiler's kernels."""

    @abstractmethod
    def observe(self, workload: Workload, inputs: Arrays, setup: Setup, child: Child) -> Bindings:
        """The shapes, branches and trips that the workload leaves open, from one run."""


def runtime_for(workload: Workload, name: str | None = None) -> Runtime:
    """The runtime that runs this workload's format. `name`, if given, must be that one."""
    fitting, asked = runtime_of(workload), name and runtime_named(name)
    if fitting and asked and asked != fitting:
        raise InputError(f"{asked} cannot run {workload.name}, which is a model for {fitting}")
    if not fitting:
        raise InputError(
            f"{workload.name} cannot be run, because it has no ops that a runtime knows; use `forerun "
            "predict`"
        )
    return cast(Runtime, import_module(f"forerun.runtimes.{fitting}.measuring").RUNTIME)
