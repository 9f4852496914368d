"""The constants that benchmarks/one_gpu.py and benchmarks/serving.py fit to whole runs."""

import json
from functools import cache
from importlib.resources import files


@cache
def _read(name: str) -> dict[str, float]:
    constants: dict[str, float] = json.loads(files(__package__).joinpath(name).read_bytes())
    return constants


def whole_run_constants() -> dict[str, float]:
    return _read("whole_runs.json")


def serving_constants() -> dict[str, float]:
    return _read("serving_runs.json")


def training_constants() -> dict[str, float]:
    return _read("training_runs.json")
