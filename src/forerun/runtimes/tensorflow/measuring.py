"""Measuring on TensorFlow."""

from pathlib import Path

from forerun.errors import InputError
from forerun.formats.runtimes import CPU, plain_provider
from forerun.formats.tensorflow import TensorFlowModel, kinds
from forerun.graph.engine import Engine
from forerun.graph.workload import Bindings, Workload
from forerun.runtimes.child import Child
from forerun.runtimes.inputs import Arrays
from forerun.runtimes.installed import in_runtime, runtime_version
from forerun.runtimes.runtime import Job, Runtime, Setup
from forerun.runtimes.shapes import unknown_tensors
from forerun.runtimes.tensorflow.engine import (
    ENGINE,
    ENVIRONMENT,
    fetches_of,
    is_as_read,
    serialized,
    tensor_name,
)


class TensorFlow(Runtime):
    name, environment = "tensorflow", ENVIRONMENT

    def prepare(self, workload: Workload, inputs: Arrays, setup: Setup, folder: Path) -> Job:
        runtime_version(self.name)
        if plain_provider(setup.provider) != CPU:
            raise InputError("TensorFlow is measured only on the CPU; leave out --provider")
        graph, as_read, saved_model = workload.cut().graph, is_as_read(workload), _saved_model(workload)
        path = saved_model if saved_model and as_read and _loads_by_default(workload) else folder / "graph.pb"
        if path != saved_model:
            path.write_bytes(serialized(workload, as_read))
        warnings = []
        if not saved_model and any(op.type in kinds.VARIABLES for op in graph.ops):
            warnings.append(
                "the variables' values are not read, so random ones are used; this does not affect the times"
            )
        feeds = {tensor_name(name): array for name, array in inputs.items()}
        fetches = [tensor_name(name) for name in fetches_of(workload)]
        return Job(path, feeds, setup, fetches, warnings=warnings, saved_model=saved_model)

    def engine(self, workload: Workload, setup: Setup) -> Engine:
        return ENGINE

    def observe(self, workload: Workload, inputs: Arrays, setup: Setup, child: Child) -> Bindings:
        job = self.prepare(workload, inputs, setup, child.folder)
        shapes, runs = child.call(in_runtime, "tensorflow.session:observe", job)
        nodes, unknown = workload.cut().graph, unknown_tensors(workload)

        def entered(holder: str, role: str) -> int:
            """How often a body ran: its first node runs each time."""
            return next((count for name, count in runs.items() if name.startswith(f"{holder}/{role}/")), 0)

        once = [node for node in nodes if node.op.implicit and node.repeats == 1]
        return Bindings(
            shapes={name: shapes[tensor_name(name)] for name in unknown if tensor_name(name) in shapes},
            branches={n.name: bool(entered(n.name, "then")) for n in once if n.op.type in kinds.CONDITIONALS},
            trips={n.name: entered(n.name, "body") for n in once if n.op.type in kinds.LOOPS},
        )


def _loads_by_default(workload: Workload) -> bool:
    """Whether a session that is given the SavedModel takes this one of its graphs."""
    model = workload.model
    assert isinstance(model, TensorFlowModel)
    return min(model.meta_graphs or [model], key=lambda each: "serve" not in each.tags).tags == model.tags


def _saved_model(workload: Workload) -> Path | None:
    """The folder of a SavedModel that has its variables."""
    path = workload.model.path if isinstance(workload.model, TensorFlowModel) else None
    folder = path.parent if path and path.stem == "saved_model" and path.is_file() else path
    return folder if folder and (folder / "variables" / "variables.index").is_file() else None


RUNTIME = TensorFlow()
