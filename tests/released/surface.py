"""What programs may rely on.

`python -m tests.released.surface` adds today's arguments, flags and JSON keys to those that were released.
A class has private fields too, so its public ones are added to surface.json by hand.
"""

import inspect
import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import onnx

import forerun
from benchmarks.language_models import SMALL, saved
from forerun.api.measuring import MeasureOptions
from forerun.cli.main import app, run
from forerun.costs.calibrated.file import read_calibration
from forerun.estimate.options import LoadOptions, PricingOptions
from forerun.serve.asking import ServingOptions
from tests.samples import node, onnx_model

RELEASED = Path(__file__).with_name("surface.json")
TESTS = Path(__file__).parents[1]
# Their keys are the user's own names.
BY_NAME = ("devices", "links", "threads", "curves")
FREE_FORM = (
    *("placement", "time_by_op_ns", "rates", "overhead_bytes", "share_by_basis", "share_by_bound"),
    *("ns_per", "dims", "stages"),
)


def public():
    things = {name: getattr(forerun, name) for name in forerun.__all__ if name not in ("work", "InputError")}
    return things | {f"work.{name}": getattr(forerun.work, name) for name in forerun.work.__all__}


def arguments():
    for name, thing in public().items():
        yield name, set(inspect.signature(thing).parameters) - {"options"}
    kinds = (LoadOptions, PricingOptions, MeasureOptions)
    yield "options", {key for kind in kinds for key in kind.__annotations__}
    yield "serving options", set(ServingOptions.__annotations__)


def has(owner, name):
    """Whether a public class has this attribute, be it a method, a property or a field."""
    thing = public().get(owner)
    fields = (inspect.get_annotations(base) for base in getattr(thing, "__mro__", ()))
    return inspect.isclass(thing) and (hasattr(thing, name) or any(name in each for each in fields))


def flags():
    for name in app.list_commands(None):
        command = app.get_command(None, name)
        spellings = (flag for option in command.params for flag in (*option.opts, *option.secondary_opts))
        yield f"forerun {name}", {flag for flag in spellings if flag[0] == "-"}


def keys_of(value, path=""):
    if isinstance(value, list):
        return {key for item in value for key in keys_of(item, path)}
    found = set()
    for key, item in value.items() if isinstance(value, dict) else ():
        is_table = key in BY_NAME and isinstance(item, dict)
        inner = () if key in FREE_FORM else keys_of([*item.values()] if is_table else item, f"{path}{key}.")
        found |= {path + key, *inner}
    return found


def printed(*words):
    with redirect_stdout(io.StringIO()) as output:
        assert run([*map(str, words), "--json"]) == 0
    return json.loads(output.getvalue())


def chain(width):
    builder = forerun.GraphBuilder()
    x, w = builder.input("x", [8, 64]), builder.weight("w", [64, width])
    builder.add("b/y", "Relu", [builder.add("a/h", "MatMul", [x, w])])
    return builder.build()


def on_a_file(folder, command):
    nodes = [node("MatMul", "x w", "a/h"), node("Relu", "a/h", "b/y")]
    onnx.save(onnx_model(nodes, {"x": [8, 64]}, ["b/y"], {"w": [64, 64]}), folder / "model.onnx")
    return printed(command, folder / "model.onnx", "--steps", 3)


def calibrated(folder):
    """The stored curves stand in for the minute of timing."""
    stored = read_calibration(TESTS / "calibration/stored/calibration-1.json")
    with patch("forerun.api.calibrating.calibrate", return_value=stored):
        return printed("calibrate", "-o", folder / "calibration.json")


def language_model(folder):
    source = saved(SMALL["llama"], folder / "llama")
    return printed("predict", source, "--on", "2xl4", "--dim", "seq=8")["language_model"]


def under_a_load(folder, command):
    load = ("--input-tokens", 16, "--output-tokens", 4, "--rate", 2, "--requests", 8, "--max-ttft", "1s")
    fixed = ("--tp", 1, "--pp", 1, "--max-num-batched-tokens", 512)
    return printed(command, saved(SMALL["llama"], folder / "llama"), "--on", "1xl4", *load, *fixed)


def in_training(folder, command):
    source, sizes = saved(SMALL["llama"], folder / "llama"), ("--dim", "batch=2", "--dim", "seq=8")
    return printed(command, source, "--mode", "train", "--on", "2xl4", "--engine", "fsdp", "--dp", 2, *sizes)


# Each makes a JSON document, given a folder to work in.
DOCUMENTS = {
    "forerun predict --json": lambda _: forerun.predict(
        chain(64).with_devices({"b/y": "l4:1"}), "2xl4"
    ).to_dict(),
    "forerun optimize --json": lambda _: forerun.optimize(
        chain(64), "l4", goal="memory", iterations=1
    ).to_dict(),
    "forerun diff --json": lambda _: forerun.diff(chain(64), chain(128), "l4").to_dict(),
    "forerun sweep --json": lambda _: forerun.sweep(chain(64), ["l4"], workers=1).to_dict(),
    "forerun measure --json": lambda folder: on_a_file(folder, "measure"),
    "forerun compare --json": lambda folder: on_a_file(folder, "compare"),
    "forerun run --json": lambda _: printed("run", TESTS / "optimizing/stored/onnx", "--steps", 3),
    "forerun calibrate --json": calibrated,
    "forerun devices --json": lambda _: printed("devices", "2xl4"),
    "forerun serving --json": lambda folder: under_a_load(folder, "serving"),
    "forerun recommend --json": lambda folder: under_a_load(folder, "recommend"),
    "language_model": language_model,
    "training": lambda folder: in_training(folder, "predict")["training"],
    "forerun recommend --mode train --json": lambda folder: in_training(folder, "recommend"),
}
NEED_TRANSFORMERS = (
    "forerun serving --json",
    "forerun recommend --json",
    "language_model",
    "training",
    "forerun recommend --mode train --json",
)


if __name__ == "__main__":
    known = json.loads(RELEASED.read_bytes())
    with TemporaryDirectory() as scratch:
        keys = [(name, keys_of(make(Path(scratch)))) for name, make in DOCUMENTS.items()]
    for name, members in (*arguments(), *flags(), *keys):
        if not inspect.isclass(public().get(name)):
            known[name] = sorted({*known.get(name, ()), *members})
    lines = (f"{json.dumps(name)}: {json.dumps(members)}" for name, members in sorted(known.items()))
    RELEASED.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
