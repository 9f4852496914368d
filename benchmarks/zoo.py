"""Build the model zoo, and hold forerun's shapes against those of a real run in ONNX Runtime.

Exits with 1 if a model does not load, a shape is wrong, or one that does not depend on data is unknown.
A folder that holds other models than the zoo's is checked as it is; models/folder.py gives the layout.
"""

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
from rows import benchmark_parser

import forerun
from forerun.errors import InputError, some_of
from forerun.graph.tensor import Shape, TensorSpec
from forerun.graph.work import Unknown
from forerun.graph.workload import Workload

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
    given: dict[str, tuple[int, ...]] = field(default_factory=dict)
    """The real shapes of the tensors that block the rest."""
    left_unknown: int = 0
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


def _specs(workload: Workload) -> dict[str, TensorSpec]:
    return {
        name: spec
        for node in workload.graph
        for name, spec in zip(node.outputs, node.op.outputs, strict=True)
    }


def check(entry: Entry, size: Size) -> Result:
    """Where data decides a shape, the real one is given, as a user would, and all are compared again."""
    result = Result(entry.name, str(size), onnx_tool_flops=onnx_tool_flops(entry, size))
    proto = onnx.load(entry.path)
    causes = sized_by_data(proto.graph)
    real = real_shapes(proto, entry.make_inputs(size))
    # Branches and trips are stated assumptions, so what follows from them may differ from one run.
    real = {name: shape for name, shape in real.items() if causes.get(name) not in ("If", "Loop")}
    result.compared = len(real)
    try:
        workload = forerun.load(entry.path, dims=size.dims, shapes=size.shapes)
        while True:
            specs = _specs(workload)
            ours = {name: specs[name].shape if name in specs else None for name in real}
            result.wrong = [
                f"{name} is {real[name]}, not {ours[name]}"
                for name in real
                if _differs(ours[name], real[name])
            ]
            unknown = [name for name in real if ours[name] is None or None in ours[name]]
            if not result.given:
                result.unresolved = [name for name in unknown if name not in causes]
                result.data_dependent = len(unknown) - len(result.unresolved)
            result.left_unknown = len(unknown)
            if not result.passed or not unknown or unknown[0] not in causes or unknown[0] in result.given:
                break
            result.given[unknown[0]] = real[unknown[0]]
            workload = forerun.load(workload, shapes=result.given)
    except InputError as error:
        result.error = str(error)
        return result
    running = list(workload.cut().graph)
    result.matrix_flops = sum(node.op.work.matrix_flops * node.repeats for node in running)
    result.unknown_ops = sorted(
        {
            node.op.qualified_type
            for node in running
            if isinstance(node.op.work, Unknown) and not node.op.implicit
        }
    )
    return result


def _differs(ours: Shape | None, real: tuple[int, ...]) -> bool:
    """Whether something that we claim of a shape is false."""
    if ours is None:
        return False
    return len(ours) != len(real) or any(a not in (None, b) for a, b in zip(ours, real, strict=True))


_ROW = "{:<21} {:>7} {:>5} {:>7} {:>7} {:>10} {:>10}  {}"
_HEADER = _ROW.format("model", "tensors", "wrong", "unknown", "by data", "GFLOP", "onnx-tool", "size")


def _line(result: Result) -> str:
    peer = "fails" if result.onnx_tool_flops is None else f"{result.onnx_tool_flops / 1e9:.4f}"
    counts = result.compared, len(result.wrong), len(result.unresolved), result.data_dependent
    remarks = {
        "does not load": result.error,
        "first wrong": next(iter(result.wrong), ""),
        "first unknown": next(iter(result.unresolved), ""),
        "blocked by": result.given
        and f"{some_of(result.given, 1)}; with their shapes given, {result.left_unknown} stay unknown",
        "ops not counted": ", ".join(result.unknown_ops),
    }
    row = _ROW.format(result.instance, *counts, f"{result.matrix_flops / 1e9:.4f}", peer, result.size)
    return row + "".join(f"\n    {label}: {text}" for label, text in remarks.items() if text)


def main() -> int:
    parser = benchmark_parser(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("zoo"), metavar="DATA_DIR")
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
