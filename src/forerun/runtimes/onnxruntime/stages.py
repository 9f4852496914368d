"""ONNX Runtime's part in a plan: its rewriting of a model, and sessions for stages. Meant for a `Child`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forerun.errors import InputError
from forerun.runtimes.pipeline import Call, Stage


def rewritten_file(source: Path) -> Path:
    """The model as the runtime runs it on this processor, with its weights, in the child's folder."""
    from forerun.runtimes.onnxruntime.optimized import save_rewritten
    from forerun.runtimes.onnxruntime.session import open_session, session_options

    options = session_options(1)
    options.add_session_config_entry("session.disable_prepacking", "1")
    saved = save_rewritten(options)
    open_session(source, options)
    return saved


def open_stage(stage: Stage, arena: bool) -> Call:
    from forerun.runtimes.onnxruntime.session import loadable, open_session, session_options

    options = session_options(
        stage.options.get("intra_op_num_threads"),
        optimize=stage.options.get("graph_optimization_level") != "ORT_DISABLE_ALL",
        in_order=stage.options.get("execution_order") == "PRIORITY_BASED",
        arena=arena,
    )
    options.enable_mem_reuse = stage.options.get("enable_mem_reuse", True)
    if "session.intra_op.allow_spinning" in stage.options:
        options.add_session_config_entry(
            "session.intra_op.allow_spinning", stage.options["session.intra_op.allow_spinning"]
        )
    try:
        session = open_session(loadable(stage.path)[0], options)
    except Exception as error:
        raise InputError(f"{stage.path} cannot be loaded: {' '.join(str(error).split())}") from None
    outputs = list(stage.outputs)

    def call(arrays: Sequence[Any]) -> Sequence[Any]:
        made: Sequence[Any] = session.run(outputs, dict(zip(stage.inputs, arrays, strict=True)))
        return made

    return call
