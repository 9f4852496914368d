"""A folder of models: NAME.onnx, each with an optional NAME.json that says how to run it.

    {"version": 1, "family": "bert", "timed": true,
     "sizes": [{"dims": {"batch": 1, "seq": 128}, "shapes": {}, "values": {"input_lengths": [128]}}]}

Without that file a model has one size, with 1 for an open leading dimension and 16 for any other.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

VERSION = 1
_OPEN_EXTENT = 16
_TOKEN_IDS = 100  # below the size of any vocabulary


@dataclass(frozen=True)
class Size:
    """One way to run a model. In an `Entry`, `shapes` has every input and `dims` every named dimension."""

    dims: Mapping[str, int] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    """The contents of inputs for which random numbers will not do."""

    def __str__(self) -> str:
        return ",".join(f"{name}={extent}" for name, extent in self.dims.items()) or "fixed"


class _Input(NamedTuple):
    name: str
    dtype: np.dtype
    axes: list[int | str]


@dataclass(frozen=True)
class Entry:
    path: Path
    family: str
    timed: bool = True
    """False for a model that is there for its file size, and is too slow to run many times."""
    stated_sizes: Sequence[Size] = (Size(),)

    @property
    def name(self) -> str:
        return self.path.stem

    @cached_property
    def sizes(self) -> list[Size]:
        return [self._completed(size) for size in self.stated_sizes]

    def make_inputs(self, size: Size, seed: int = 0) -> dict[str, np.ndarray]:
        """Valid inputs, the same for the same seed."""
        random = np.random.default_rng(seed)
        return {
            name: np.asarray(_contents(name, dtype, size, random), dtype) for name, dtype, _ in self._inputs
        }

    def write_description(self) -> None:
        sizes = [asdict(size) for size in self.sizes]
        description = {"version": VERSION, "family": self.family, "timed": self.timed, "sizes": sizes}
        self.path.with_suffix(".json").write_text(json.dumps(description) + "\n")

    @cached_property
    def _inputs(self) -> list[_Input]:
        graph = onnx.load(self.path, load_external_data=False).graph
        stored = {tensor.name for tensor in graph.initializer}
        return [
            _Input(
                info.name,
                onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type),
                [
                    dim.dim_value if dim.dim_value > 0 else dim.dim_param
                    for dim in info.type.tensor_type.shape.dim
                ],
            )
            for info in graph.input
            if info.name not in stored
        ]

    def _completed(self, size: Size) -> Size:
        dims, shapes = dict(size.dims), {}
        for name, _, axes in self._inputs:
            shapes[name] = size.shapes.get(name) or [
                axis if isinstance(axis, int) else dims.get(axis, _OPEN_EXTENT if position else 1)
                for position, axis in enumerate(axes)
            ]
            for axis, extent in zip(axes, shapes[name], strict=True):
                if isinstance(axis, str) and axis.isidentifier():
                    dims.setdefault(axis, extent)
        return Size(dims, shapes, size.values)


def _contents(name: str, dtype: np.dtype, size: Size, random: np.random.Generator) -> Any:
    shape = size.shapes[name]
    if name in size.values:
        return np.broadcast_to(size.values[name], shape).copy()
    if "mask" in name or dtype.kind == "b":
        return np.ones(shape)
    if dtype.kind not in "iu":
        return random.standard_normal(shape)
    if "position" in name:
        return np.broadcast_to(np.arange(shape[-1]), shape).copy()
    return np.zeros(shape) if "type" in name else random.integers(1, _TOKEN_IDS, shape)


def entries(folder: Path | str) -> list[Entry]:
    """The models of a folder, by name."""
    return [_entry(path) for path in sorted(Path(folder).glob("*.onnx"))]


def _entry(path: Path) -> Entry:
    described = path.with_suffix(".json")
    if not described.exists():
        return Entry(path, path.stem)
    description = json.loads(described.read_bytes())
    if description.get("version") != VERSION:
        raise ValueError(f"{described} is not of version {VERSION}")
    sizes = [Size(**size) for size in description.get("sizes", [{}])]
    return Entry(path, description.get("family", path.stem), description.get("timed", True), sizes)
