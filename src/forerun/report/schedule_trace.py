"""The schedule of a training step in the Trace Event format."""

from collections.abc import Iterator
from itertools import count

from forerun.report import training
from forerun.report.events import FIRST_LANE, Event, naming
from forerun.results.stages import DIRECTIONS, Pass, Stages, Task
from forerun.results.stepped import SteppedPrediction, stages_of

# Perfetto gives names that differ only in numbers one colour, but chrome://tracing has to be told.
_COLOURS = ("rail_response", "rail_load")


def schedule_events(prediction: SteppedPrediction) -> Iterator[Event]:
    """A process for each stage, a thread for each stream, and flows along the way of each micro-batch."""
    stages, tids = stages_of(prediction), count(FIRST_LANE)
    starts: dict[tuple[bool, int, int], Event] = {}
    for index, (stage, layers) in enumerate(
        zip(stages.schedule, training.layers_by_stage(prediction), strict=True)
    ):
        pid, own = index + 1, {"pid": index + 1, "tid": next(tids)}
        yield naming("process", f"stage {index} (layers: {layers})", pid=pid)
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": index}}
        yield naming("thread", "compute", **own)
        for run in stage.passes:
            whole = _pass(run, stages) | own
            starts[run.is_backward, run.chunk, run.micro_batch] = own | {"ts": whole["ts"]}
            yield whole
            yield from (part | own for task in stages.by_layer(run) if (part := _slice(task))["dur"])
        yield from (_slice(task) | own for task in stage.between)
        for stream, tasks in sorted(stage.traffic.items()):
            track = {"pid": pid, "tid": next(tids)}
            yield naming("thread", stream, **track)
            yield from (_slice(task) | track for task in tasks)
        yield from _memory(stages, index, pid)
    for number, ((is_backward, chunk, batch), start) in enumerate(starts.items(), start=1):
        if following := starts.get((is_backward, chunk + (-1 if is_backward else 1), batch)):
            flow = {"name": "micro-batch", "cat": "dependency", "id": number}
            yield from (flow | {"ph": "s"} | start, flow | {"ph": "f", "bp": "e"} | following)


def _pass(run: Pass, stages: Stages) -> Event:
    direction, last = DIRECTIONS[run.is_backward], run.micro_batch + run.repeats - 1
    name = f"{direction} {run.micro_batch}" + (f" to {last}" if run.repeats > 1 else "")
    chunk = run.chunk // len(stages.schedule)  # among those of its stage
    name += f", chunk {chunk}" * (len(stages.chunks) > len(stages.schedule))
    details = {"micro_batch": run.micro_batch, "micro_batches": run.repeats, "chunk": chunk}
    whole = _slice(Task(name, "pass", run.start_ns, run.end_ns))
    return whole | {"cname": _COLOURS[run.is_backward], "args": details}


def _slice(task: Task) -> Event:
    """In whole microseconds: a viewer drops a slice that a rounded fraction pushes out of its parent."""
    start, end = task.start_ns // 1000, task.end_ns // 1000
    event: Event = {"ph": "X", "name": task.name, "cat": task.kind, "ts": start, "dur": end - start}
    return event if task.sent_bytes is None else event | {"args": {"bytes": task.sent_bytes}}


def _memory(stages: Stages, stage: int, pid: int) -> Iterator[Event]:
    times, parts = stages.memory(stage)
    used = {training.MEMORY_PARTS[key]: sizes.tolist() for key, sizes in parts.items() if sizes.any()}
    for time_ns, *sizes in zip(times.tolist(), *used.values(), strict=True):
        held = dict(zip(used, sizes, strict=True))
        yield {"ph": "C", "name": "memory", "pid": pid, "ts": time_ns / 1000, "args": held}
