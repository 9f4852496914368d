"""`forerun calibrate`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from forerun.cli import options
from forerun.cli.output import claim, print_json, say
from forerun.cli.parameters import Option

_MISSES, _LITTLE_LOST = (0.10, 0.15), 0.05


def calibrate(
    *,
    runtime: Annotated[
        str, Option(metavar="NAME", help="The runtime to calibrate: onnxruntime, tensorflow or torch.")
    ] = "onnxruntime",
    provider: Annotated[
        str, Option(metavar="NAME", help="The device to calibrate: cpu, or for torch also cuda or cuda:N.")
    ] = "cpu",
    threads: Annotated[
        list[int] | None,
        Option(
            least=1,
            metavar="N",
            help="A thread count to calibrate. The default is both 1 and all cores. Can be repeated.",
        ),
    ] = None,
    duration: Annotated[
        str,
        Option(
            metavar="SECONDS",
            help="Roughly how long to run, such as 90 or 2min. A longer run gives steadier results.",
        ),
    ] = "60",
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="FILE",
            help="Write the calibration to this file instead of the default location.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Calibrate predictions to this machine.

    It times synthetic ops for about a minute and saves the result. Later predictions for this machine use
    it automatically.
    """
    from statistics import median

    from forerun.api.calibrating import calibrate
    from forerun.costs.calibrated.file import NOISY
    from forerun.costs.calibrated.stored import default_path, how_to_name
    from forerun.hardware.resources import LEAST_CPU_SHARE
    from forerun.report.terminal import literal, show, table

    seconds = options.seconds("--duration", duration)
    claim({"-o": output})
    with _progress() as advance:
        made = calibrate(
            runtime, provider=provider, threads=threads, output=output, duration=seconds, on_progress=advance
        )
    path = output or default_path(made.runtime, made.gpu)
    if as_json:
        print_json({"schema": 1, "path": str(path), "noisy": made.noisy, **made.to_dict()})
        return
    rows = [
        (
            str(count),
            str(len(fit.curves)),
            f"{sum(curve.probes for curve in fit.curves.values()):,}",
            _judged(median(curve.error for curve in fit.curves.values()), *_MISSES),
            _judged(fit.noise, NOISY / 2, NOISY),
            _judged(1 - fit.cpu_share, _LITTLE_LOST, 1 - LEAST_CPU_SHARE),
        )
        for count, fit in made.threads.items()
    ]
    use = "To use it, pass the file to --costs." if output else "From now on, predict uses it."
    if made.gpu:
        use = f"Now {how_to_name(made.gpu)}{', and give it with --costs' if output else ''}."
    if made.noisy:
        use += " The machine was busy, so every prediction from it has a warning; calibrate again when idle."
    where = made.gpu or f"{made.processor}, {made.cores} cores"
    show(
        literal(f"{made.runtime} {made.runtime_version} on {where}"),
        table(
            ("threads", "kernel classes", "probes", "median error", "noise", "CPU time lost"), rows, left=()
        ),
        literal(f"Saved as {path}"),
        literal(use),
    )


def _judged(share: float, good: float, fair: float) -> str:
    return f"{share:.0%} ({'good' if share <= good else 'fair' if share <= fair else 'poor'})"


@contextmanager
def _progress() -> Iterator[Callable[[float], object]]:
    """A bar on a terminal, and a line for each quarter in a log."""
    from rich.console import Console
    from rich.progress import Progress

    if not sys.stderr.isatty():
        said: set[int] = set()

        def note(share: float) -> None:
            if (quarter := int(4 * share)) not in said:
                said.add(quarter)
                say("forerun", f"calibrating: {quarter / 4:.0%}")

        yield note
        return
    # It is drawn only between passes, so that it takes no time from them.
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as bar:
        task = bar.add_task("calibrating", total=1)
        yield lambda share: bar.update(task, completed=share, refresh=True)
