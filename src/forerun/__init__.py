"""Predict how a machine-learning model will run on your devices, before you run it.

The public names are those in `forerun.__all__`, with the attributes that the reference shows. Modules below
`forerun` are private. Names are imported on first use, so `import forerun` loads no numpy, onnx or framework.

An argument has the name of its flag, and messages speak of the flag. The exceptions are `static_shapes=False`
for `--learn-shapes`, `contiguous=False` for `--unrestricted`, and a plural for a flag that you can repeat.
Times in arguments are seconds, and other amounts are numbers in base units. A word may be in any letter case,
a path may be text, an element type may be numpy's, and `8e9` is a whole number.

Bad input raises `InputError`, which is a `ValueError`. So does `must_fit=True` wherever `--must-fit` would
exit with 1. Progress and warnings go to the logger `forerun`.
"""

import re as _re
from pathlib import Path as _Path

__version__ = "0.2.0"

_STUB = _Path(__file__).with_suffix(".pyi").read_text(encoding="utf-8")
_MODULE_OF = {
    name: module for module, name in _re.findall(r"^from \.(\S+) import (\w+)", _STUB, _re.MULTILINE)
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> object:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'forerun' has no attribute '{name}'")
    # As in `from module import name`, the name may itself be a module.
    globals()[name] = getattr(__import__(f"forerun.{_MODULE_OF[name]}", fromlist=[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
