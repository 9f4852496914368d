"""What a plan needs of a file format."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from forerun.errors import InputError
from forerun.graph.workload import Bindings, Workload
from forerun.optimizers.plans.document import StageFile, Tie
from forerun.optimizers.plans.plan import Plan
from forerun.optimizers.plans.reading import Stored
from forerun.runtimes.pipeline import Opener, Stage

ORIGINAL = "original"
"""The folder in a plan that holds a copy of the model."""

_BY_FORMAT = {
    "onnx": "OnnxFiles",
    "tensorflow": "TensorFlowFiles",
    "torch": "TorchFiles",
    "hf": "HfFiles",
    "tasks": "TaskFiles",
}


class Stages(NamedTuple):
    files: Sequence[StageFile] = ()
    tied_to: Tie | None = None


class Runnable(NamedTuple):
    original: Stage
    stages: Sequence[Stage]
    opener: Opener
    warnings: list[str]
    environment: Mapping[str, str]
    """For the process that runs them."""


class ModelFiles:
    """Serves a format that forerun only reads: its plan can be predicted, and is carried out by the user."""

    suffix = ""
    to_carry_out = "its plan.json lists none"
    """What to tell someone who wants to run a plan that has no stages."""

    def copy(self, workload: Workload, folder: Path) -> Path | None:
        """Put the model that the workload was read from in `folder`. None if it came from no file."""
        source: Path | None = getattr(workload.model, "path", None)
        if source is None:
            return None
        copy = folder / source.resolve().name if source.is_dir() else folder / source.name
        if source.is_dir():
            shutil.copytree(source, copy, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source, copy)
        return copy

    def write(self, workload: Workload, path: Path) -> Bindings:
        """Write the workload as a model, and say how to bind that."""
        raise InputError(f"{workload.name} cannot be written as a model, and no file holds it as it is now")

    def stages(self, plan: Plan, folder: Path, portable: bool) -> Stages:
        return Stages()

    def runnable(self, stored: Stored, original: Workload, scratch: Path) -> Runnable:
        raise InputError(f"{stored.folder}: no runtime here runs the stages of {original.name}")


def files_for(model_format: str) -> ModelFiles:
    if model_format not in _BY_FORMAT:
        return ModelFiles()
    files: ModelFiles = resolve_name(f"{__package__}.{model_format}_files:{_BY_FORMAT[model_format]}")()
    return files
