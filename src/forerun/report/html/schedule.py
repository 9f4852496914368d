"""The schedule of a training step as the report's scripts read it."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from forerun.report import training
from forerun.report.terminal import printable
from forerun.results.stages import DIRECTIONS, SEND, Chunk, Stage, Stages, Task, exposed
from forerun.results.stepped import SteppedPrediction, stages_of


def schedule_data(prediction: SteppedPrediction) -> dict[str, Any]:
    stages, answer = stages_of(prediction), prediction.training
    assert answer
    devices, layers = prediction.devices.values(), training.layers_by_stage(prediction)
    rows = zip(stages.schedule, devices, layers, strict=True)
    kinds: dict[tuple[str, int | None], int] = {}
    return {
        "latency": prediction.latency_ns,
        "fullest": list(prediction.devices).index(answer.memory.device),
        "parts": training.MEMORY_PARTS,
        "chunks": [_chunk(chunk, stages.units) for chunk in stages.chunks],
        "stages": [
            {
                **_tracks(stage, kinds),
                "layers": held,
                "memory": _memory(stages, index),
                "peak": device.peak_bytes,
                "room": device.capacity_bytes and max(device.capacity_bytes - device.beside_peak_bytes, 0),
            }
            for index, (stage, device, held) in enumerate(rows)
        ],
        "kinds": list(kinds),
    }


def _chunk(chunk: Chunk, units: int) -> dict[str, Any]:
    def parts(direction: str) -> list[tuple[str, int]]:
        splits = [getattr(layer, direction) for layer in chunk.values()]
        times = (
            (name, sum(getattr(each, key) for each in splits)) for key, name in training.TIME_PARTS.items()
        )
        return [(name, time_ns) for name, time_ns in times if time_ns]

    return {"layers": training.layers_in([chunk], units), "parts": list(map(parts, DIRECTIONS))}


def _tracks(stage: Stage, kinds: dict[tuple[str, int | None], int]) -> dict[str, Any]:
    def tasks(some: Sequence[Task], stream: str = "") -> dict[str, list[int]]:
        names = (f"{SEND} {stream}" if task.kind == SEND else task.kind.replace("_", "-") for task in some)
        keys = ((printable(name), task.sent_bytes) for name, task in zip(names, some, strict=True))
        kind = [kinds.setdefault(key, len(kinds)) for key in keys]
        return _spans((task.start_ns, task.end_ns) for task in some) | {"kind": kind}

    passes = stage.passes
    return {
        "passes": _spans((run.start_ns, run.end_ns) for run in passes)
        | {
            "backward": [int(run.is_backward) for run in passes],
            "chunk": [run.chunk for run in passes],
            "batch": [run.micro_batch for run in passes],
            "repeats": {index: run.repeats for index, run in enumerate(passes) if run.repeats > 1},
        },
        "between": tasks(stage.between),
        "exposed": _spans(exposed(stage)),
        "traffic": [tasks(some, stream) for stream, some in sorted(stage.traffic.items())],
    }


def _spans(spans: Iterable[tuple[int, int]]) -> dict[str, list[int]]:
    """Each start and end as its distance from the one before, which has fewer digits."""
    return {"steps": np.diff(np.array(list(spans), np.int64).ravel(), prepend=0).tolist()}


def _memory(stages: Stages, stage: int) -> dict[str, Any]:
    times, parts = stages.memory(stage)
    changes = {key: np.diff(sizes, prepend=0).tolist() for key, sizes in parts.items() if sizes.any()}
    return {"times": np.diff(times, prepend=0).tolist(), "parts": changes}
