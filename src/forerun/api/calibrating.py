"""`forerun.calibrate`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from numbers import Integral
from os import PathLike
from tempfile import TemporaryFile

from forerun.checks import checked
from forerun.costs.calibrated.file import Calibration, read_calibration
from forerun.costs.calibrated.fitting import Timings, fit
from forerun.costs.calibrated.stored import default_path
from forerun.errors import InputError
from forerun.files import about, user_path
from forerun.formats.runtimes import CPU
from forerun.hardware.catalogue import Gpu
from forerun.hardware.local import core_count, is_processor, processor_name
from forerun.runtimes.calibration.calibrator import Calibrator, calibrator_named

_MOST_SECONDS = 3600
_MOST_THREADS_PER_CORE = 4


@checked
def calibrate(
    runtime: str = "onnxruntime",
    *,
    provider: str | None = None,
    threads: int | Sequence[int] | None = None,
    output: str | PathLike[str] | None = None,
    duration: float = 60,
    on_progress: Callable[[float], object] | None = None,
) -> Calibration:
    """Time synthetic ops on this machine for about `duration` seconds, fit curves to them, and save those.

    `provider` is "cpu" or, for torch, "cuda" or "cuda:N". `threads` defaults to 1 and all cores. Without
    `output`, the result is what `predict` uses from now on, and it keeps the other thread counts of the one
    before. `on_progress` is told the share done, from 0 to 1.

    It makes at least three passes over its probes. ONNX Runtime's need about 2 GiB for each thread count. The
    result is `noisy` if passes differ by more than 12%, or if other programs take more than 15% of the CPU
    time, and every prediction from it then warns. Predictions also warn, and widen their range, if the
    runtime's version, the processor or its channel block has changed, or if their thread count was not
    calibrated. Between two counts, time is linear in 1 / threads, and beyond them the nearest holds.

    For "tensorflow" it fits float32 CPU kernels, and blocks that XLA compiles are priced as if they were not.
    For "torch" on a CPU, it times about 1,500 ATen ops, mostly in float32. Predictions then include dispatch,
    entering modules, page faults and kernels' scratch memory. They do not see a module's local variables, so
    a module may need more memory than is predicted.

    On a GPU it needs 5 GiB, and keeps both the kernel's time and the host's time to queue it. Probes miss a
    model's own Python and the lower clock under long load, so expect predictions on the fast side. Attention
    in training, recurrent layers and experts are guesses there. The calibration serves only that kind of GPU,
    with torch's default use of TF32 and unchanged rates. For a GPU outside the catalogue or a MIG slice, name
    it in a cluster file, with `kind = "gpu"` and `calibration = "FILE"`.
    """
    calibrator, counts = calibrator_named(runtime, provider), _thread_counts(threads)
    if not 0 < duration <= _MOST_SECONDS:
        raise InputError(f"duration must be above 0 and at most {_MOST_SECONDS} seconds, not {duration:g}")
    if threads and calibrator.provider != CPU:
        raise InputError("a GPU's kernels are launched by one thread, so leave out --threads")
    counts = counts if calibrator.provider == CPU else [1]
    gpu = calibrator.gpu()
    path = user_path(output or default_path(calibrator.name, gpu.name if gpu else None))
    with about(path):  # refuse before the minute is spent
        if not output:
            path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            TemporaryFile(dir=path.parent).close()
    calibration = fitted(calibrator, calibrator.time_probes(counts, duration, on_progress or float), gpu)
    if unrest := next((curves.unrest for curves in calibration.threads.values() if curves.unrest), None):
        log = logging.getLogger("forerun")
        log.warning("the machine was too noisy to trust (%s); try again when it is quiet", unrest)
    if not output:
        with suppress(InputError):
            calibration = _added(calibration, read_calibration(path))
    calibration.save(path)
    return calibration


def fitted(calibrator: Calibrator, timings: Mapping[int, Timings], gpu: Gpu | None = None) -> Calibration:
    """From timings taken on this machine."""
    installed = calibrator.installed()
    return Calibration(
        runtime=calibrator.name,
        runtime_version=installed.version,
        provider=calibrator.provider,
        gpu=gpu.name if gpu else None,
        processor=processor_name(),
        cores=core_count(),
        channel_block=installed.channel_block,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        threads={count: fit(timings[count], calibrator.kernels) for count in sorted(timings)},
    )


def _thread_counts(threads: int | Sequence[int] | None) -> list[int]:
    counts = list(threads) if isinstance(threads, Sequence) else [] if threads is None else [threads]
    most = _MOST_THREADS_PER_CORE * core_count()
    for count in counts:
        if not isinstance(count, Integral) or not 1 <= count <= most:
            raise InputError(f"threads must be from 1 to {most} on {core_count()} cores, not {count!r}")
    return sorted(set(map(int, counts or (1, core_count()))))


def _added(new: Calibration, old: Calibration) -> Calibration:
    varying = {"threads", "created", "processor"}
    if new.model_dump(exclude=varying) != old.model_dump(exclude=varying) or not is_processor(old.processor):
        return new
    return new.model_copy(update={"threads": dict(sorted((old.threads | new.threads).items()))})
