"""Build the model zoo, and hold forerun's shapes against those of a real run in ONNX Runtime.

Exits with 1 if a model does not load, a shape is wrong, or one that does not depend on data is unknown.
A folder that holds other models than the zoo's is checked as it is; models/folder.py gives the layout.
"""

import argparse
import contextlib
import io
import json
import sys
from dataclasses import asdict, dataclass, field
from pathlib import Path

import onnx
from models import Entry, Size, build, entries
from models.build import RECIPES
from models.truth import real_shapes, sized_by_data

from forerun.errors import InputError
from forerun.formats.onnx import read
from forerun.graph.work import Unknown
from forerun.graph.workload import Bindings

_MATRIX_OPS = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU"}


@dataclass
class Result:
    instance: str
    size: str
    error: str = ""
    compared: int = 0
    wrong: list[str] = field(default_factory=list)
    unresolved: list[str] = field(default_factory=list)
    """Unknown, although no data decides them."""
    data_dependent: int = 0
    blocked_by: str = ""
    unknown_ops: list[str] = field(default_factory=list)
    matrix_flops: int = 0
    onnx_tool_flops: int | None = None

    @property
    def passed(self) -> bool:
        return not (self.error or self.wrong or self.unresolved)


def onnx_tool_flops(entry: Entry, size: Size) -> int | None:
    """Twice its multiply-adds of matrix ops, which include bias; None where it fails."""
    import onnx_tool

    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            graph = onnx_tool.Model(str(entry.path)).graph
            graph.shape_infer(entry.make_inputs(size))
            graph.profile()
    except Exception:  # it raises all kinds
        return None
    return 2 * sum(int(node.macs[0]) for node in graph.nodemap.values() if node.op_type in _MATRIX_OPS)


def check(entry: Entry, size: Size) -> Result:
    result = Result(entry.name, str(size), onnx_tool_flops=onnx_tool_flops(entry, size))
    try:
        workload = read(entry.path).bind(Bindings(dims=size.dims, shapes=size.shapes))
    except InputError as error:
        result.error = str(error)
        return result
    running = list(workload.cut().graph)
    result.matrix_flops = sum(node.op.work.matrix_flops * node.repeats for node in running)
    result.unknown_ops = sorted(
        {node.op.qualified_type for node in running if isinstance(node.op.work, Unknown)}
    )
    specs = {
        name: spec
        for node in workload.graph
        for name, spec in zip(node.outputs, node.op.outputs, strict=True)
    }

    model = onnx.load(entry.path)
    causes = sized_by_data(model.graph)
    for name, real in real_shapes(model, entry.make_inputs(size)).items():
        shape = specs[name].shape if name in specs else None
        result.compared += 1
        if causes.get(name) in ("If", "Loop"):  # the branch or the trips are stated as an assumption
            result.data_dependent += 1
        elif shape is not None and not _agrees(shape, real):
            result.wrong.append(f"{name} is {list(real)}, not {list(shape)}")
        elif shape != real and name in causes:
            result.data_dependent += 1
            result.blocked_by = result.blocked_by or name
        elif shape != real:
            result.unresolved.append(name)
    return result


def _agrees(shape: tuple[int | None, ...], real: tuple[int, ...]) -> bool:
    return len(shape) == len(real) and all(ours in (None, its) for ours, its in zip(shape, real, strict=True))


_ROW = "{:<21} {:>7} {:>5} {:>7} {:>7} {:>10} {:>10}  {}"
_HEADER = _ROW.format("model", "tensors", "wrong", "unknown", "by data", "GFLOP", "onnx-tool", "size")


def _line(result: Result) -> str:
    peer = "fails" if result.onnx_tool_flops is None else f"{result.onnx_tool_flops / 1e9:.4f}"
    counts = result.compared, len(result.wrong), len(result.unresolved), result.data_dependent
    remarks = {
        "does not load": result.error,
        "first wrong": next(iter(result.wrong), ""),
        "first unknown": next(iter(result.unresolved), ""),
        "blocked by": result.blocked_by,
        "ops without a rule": ", ".join(result.unknown_ops),
    }
    row = _ROW.format(result.instance, *counts, f"{result.matrix_flops / 1e9:.4f}", peer, result.size)
    return row + "".join(f"\n    {label}: {text}" for label, text in remarks.items() if text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("zoo"), metavar="DATA_DIR")
    parser.add_argument("--json", action="store_true", help="one object per model and size")
    parser.add_argument("--only", default="*", metavar="PATTERN", help="models to take, such as 'bert*'")
    parser.add_argument("--build-only", action="store_true", help="build, and check nothing")
    options = parser.parse_args()

    present = {entry.name for entry in entries(options.folder)}
    not_built = build(options.folder, options.only) if present <= {recipe.name for recipe in RECIPES} else []
    if options.build_only:
        return int(bool(not_built))
    chosen = [entry for entry in entries(options.folder) if Path(entry.name).match(options.only)]
    if not chosen:
        parser.error(f"no model in {options.folder} matches {options.only}")
    if not options.json:
        print(_HEADER)
    results = []
    for entry in chosen:
        for size in entry.sizes:
            results.append(result := check(entry, size))
            print(json.dumps(asdict(result)) if options.json else _line(result), flush=True)
    passed, tensors = sum(r.passed for r in results), sum(r.compared for r in results)
    print(
        f"{passed} of {len(results)} cases pass: {len(chosen)} models, {tensors:,} tensors", file=sys.stderr
    )
    return int(bool(not_built) or passed < len(results))


if __name__ == "__main__":
    sys.exit(main())
