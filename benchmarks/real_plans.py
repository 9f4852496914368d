"""Plans that are really run: two-stage pipelines, reordered models and a placed GraphDef.

It calibrates, plans and measures in one go, as a machine's pace drifts. It needs two idle cores.
"""

import sys
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
from models import Entry, entries
from rows import benchmark_parser, print_rows

import forerun
from forerun.formats.onnx import weights
from forerun.runtimes.shapes import with_real_shapes

PIPELINES = ("resnet50", "bert-base")
LEAST_SPEED_UP, MOST_ERROR = 1.6, 0.15
LEAST_SAVING = 0.03  # of the live tensors; less is within what the measurement can tell


def with_random_weights(entry: Entry, folder: Path) -> Path:
    """Some files fill their weights with one value, and then even a wrong cut gives the same outputs."""
    model = onnx.load(entry.path)
    graph, stored = model.graph, {tensor.name: tensor for tensor in model.graph.initializer}
    fills = [node for node in graph.node if node.op_type == "ConstantOfShape" and node.input[0] in stored]
    if len(fills) < len(graph.node) / 10:
        return entry.path
    for node in fills:
        shape = onnx.numpy_helper.to_array(stored[node.input[0]]).tolist()
        graph.initializer.add(
            name=node.output[0], dims=shape, data_type=onnx.TensorProto.FLOAT, data_location="EXTERNAL"
        )
        graph.node.remove(node)
    for entries_of_graph in (graph.input, graph.initializer):
        for each in [
            each for each in entries_of_graph if each.name in stored and each.name.endswith("SHAPE")
        ]:
            entries_of_graph.remove(each)
    model.ir_version = max(model.ir_version, 4)  # from which an initializer need not be an input
    weights.save(model, folder / entry.path.name)
    return folder / entry.path.name


def carried_out(plan: forerun.Plan, folder: Path, inputs=None, portable: bool = False) -> dict:
    plan.save(folder / "plan", portable=portable)
    result = forerun.run(folder / "plan", inputs=inputs)
    return {
        "goal": plan.goal,
        "stages": result.stages,
        "outputs_match": result.outputs_match and all(check.matches for check in result.outputs),
        "largest_difference": max(check.error or 0 for check in result.outputs),
        "predicted_before": plan.before,
        "measured_before": result.measured_before,
        "predicted": result.predicted,
        "measured": result.measured,
        "gain": round(result.measured_before / result.measured, 3),
        "error": round(result.predicted / result.measured - 1, 3),
        "noisy": any("noisy" in warning for warning in result.warnings),
    }


def pipelines(chosen: list[Entry], costs: Path, folder: Path, portable: bool) -> Iterator[dict]:
    for entry in chosen:
        path = with_random_weights(entry, folder)
        for size in entry.sizes:
            workload = with_real_shapes(forerun.load(path, shapes=size.shapes), entry.make_inputs(size))
            plan = forerun.optimize(workload, "2xlocal", goal="throughput", costs=str(costs), threads=1)
            row = carried_out(plan, folder, entry.make_inputs(size), portable)
            met = row["outputs_match"] and row["gain"] >= LEAST_SPEED_UP and abs(row["error"]) <= MOST_ERROR
            yield {"instance": f"{entry.name} {size}", **row, "met": met}


def orders(chosen: list[Entry], folder: Path) -> Iterator[dict]:
    for entry in chosen:
        inputs = entry.make_inputs(size := entry.sizes[0])
        workload = with_real_shapes(forerun.load(entry.path, shapes=size.shapes), inputs)
        plan = forerun.optimize(workload, goal="memory", threads=1, time_limit=2)
        row = {"goal": "memory", "predicted_before": plan.before, "predicted": plan.after, "met": True}
        (device,) = plan.prediction_before.devices.values()
        if plan.before - plan.after > LEAST_SAVING * (plan.before - device.persistent_bytes):
            row = carried_out(plan, folder, inputs)
            row["met"] = row["outputs_match"] and row["measured"] < row["measured_before"]
        options = {each.option: each.peak_bytes for each in plan.suggestions}
        yield {"instance": f"{entry.name} {size}", **row, "lower_bound": plan.lower_bound, "options": options}


def placed_graph_def(folder: Path) -> dict:
    """Four towers of products, for latency on two logical CPUs."""
    import tensorflow as tf

    random = np.random.default_rng(0)
    with tf.Graph().as_default() as graph:
        towers = [tf.compat.v1.placeholder(tf.float32, [512, 512], name="x")] * 4
        for _ in range(4):
            towers = [tf.tanh(x @ random.normal(0, 0.05, (512, 512)).astype("float32")) for x in towers]
        tf.add_n(towers, name="y")
    (path := folder / "towers.pb").write_bytes(graph.as_graph_def().SerializeToString())
    row = carried_out(forerun.optimize(path, "2xlocal", threads=1, time_limit=2), folder)
    return {"instance": "towers.pb", **row, "met": row["outputs_match"]}


def line(row: dict) -> str:
    def shown(key: str) -> str:
        scale, unit = (2**20, "MiB") if row["goal"] == "memory" else (1e6, "ms")
        return f"{row[key] / scale:8.2f} {unit:3}" if key in row else " " * 12

    figures = " ".join(map(shown, ("predicted_before", "measured_before", "predicted", "measured")))
    ratios = f"{row['gain']:5.2f}x {row['error']:+6.1%}" if "gain" in row else " " * 13
    remarks = ["MISSED"] * (not row["met"]) + ["noisy"] * row.get("noisy", False)
    remarks += [f"{option}: {size / 2**20:.2f} MiB" for option, size in row.get("options", {}).items()]
    return f"{row['instance'][:40]:40} {row['goal']:10} {figures} {ratios} {' '.join(remarks)}".rstrip()


def main() -> int:
    parser = benchmark_parser(__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("zoo"), metavar="DATA_DIR")
    parser.add_argument("--only", action="append", metavar="PATTERN", help="models to take, such as 'bert*'")
    parser.add_argument("--part", action="append", choices=("pipelines", "orders", "tensorflow"))
    parser.add_argument("--calibration", type=Path, help="use this one, and make none")
    parser.add_argument("--portable", action="store_true", help="cut the model's own nodes")
    options = parser.parse_args()

    found = entries(options.folder)
    named = [entry for entry in found if any(Path(entry.name).match(each) for each in options.only or ())]
    if not (named if options.only else found):
        parser.error(f"no such model is in {options.folder}; benchmarks/zoo.py builds the models")
    timed = named or [entry for entry in found if entry.timed]
    parts = options.part or ("pipelines", "orders", "tensorflow")

    def rows(folder: Path) -> Iterator[dict]:
        if "pipelines" in parts:
            costs = options.calibration or folder / "calibration.json"
            if not options.calibration:
                forerun.calibrate(threads=1, output=costs, duration=30)
            chosen = named or [entry for entry in found if entry.name in PIPELINES] or timed
            yield from pipelines(chosen, costs, folder, options.portable)
        if "orders" in parts:
            yield from orders(timed, folder)
        if "tensorflow" in parts and find_spec("tensorflow"):
            yield placed_graph_def(folder)

    if not options.json:
        print(f"{'':52}{'original: predicted, measured':>25}{'plan: predicted, measured':>26}   gain  error")
    with tempfile.TemporaryDirectory() as scratch:
        return print_rows(rows(Path(scratch)), options.json, line)


if __name__ == "__main__":
    sys.exit(main())
