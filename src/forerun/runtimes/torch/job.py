"""What a child process is told of a PyTorch model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from forerun.formats.hf.setting import Setting
from forerun.runtimes.runtime import Job


class Expected(NamedTuple):
    """A node of the graph, by which the call that does its work is named."""

    name: str
    type: str
    shapes: tuple[tuple[int, ...], ...]
    """Of its inputs."""


@dataclass(frozen=True, kw_only=True)
class TorchJob(Job):
    device: str
    needed_bytes: int
    nodes: Sequence[Expected]


@dataclass(frozen=True, kw_only=True)
class ProgramJob(TorchJob):
    """`path` is a .pt2 file. Without `fetches` it runs whole."""


@dataclass(frozen=True, kw_only=True)
class ModuleJob(TorchJob):
    """`path` is a pickle, written for this job, of a module and its example inputs."""


@dataclass(frozen=True, kw_only=True)
class TransformersJob(TorchJob):
    configuration: Mapping[str, Any]
    setting: Setting
