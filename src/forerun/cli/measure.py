"""`forerun measure` and `forerun compare`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from forerun.cli import options
from forerun.cli.limits import Limits, MustFit, fail_on
from forerun.cli.output import Outputs, Report, claim, print_result, say, write_report
from forerun.cli.parameters import Option

if TYPE_CHECKING:
    from forerun.api.measuring import MeasureOptions


@dataclass(frozen=True)
class Running:
    """The flags that say how a model is run."""

    runtime: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="The runtime: onnxruntime, tensorflow or torch. The default is the usual one for the "
            "model's format.",
        ),
    ] = None
    provider: Annotated[
        str | None,
        Option(
            metavar="NAME", help="The ONNX Runtime execution provider, or cuda for torch. The default is cpu."
        ),
    ] = None
    allow_pickle: Annotated[
        bool,
        Option(
            help="Allow a .pt2 file to be unpickled, which can run code hidden in it. Use this only for "
            "files that you trust."
        ),
    ] = False
    steps: options.Steps = None
    inputs: options.Inputs = None
    timeout: options.Timeout = options.DEFAULT_TIMEOUT

    @contextmanager
    def in_use(self, binding: options.Binding) -> Iterator["MeasureOptions"]:
        """While they are in use, a terminal shows what is being done, and a log gets a line for each step."""
        from rich.console import Console

        with Console(stderr=True).status("reading") as status:
            yield {
                **binding.options(),
                "runtime": self.runtime,
                "provider": self.provider,
                "allow_pickle": self.allow_pickle,
                "steps": self.steps,
                "inputs": self.inputs,
                "timeout": options.seconds("--timeout", self.timeout),
                "on_progress": status.update if sys.stderr.isatty() else partial(say, "forerun"),
            }


def measure(
    model: options.RunnableModel,
    *,
    running: Running,
    concurrency: Annotated[
        int,
        Option(
            least=0,
            metavar="N",
            help="Keep this many runs in flight, to measure throughput. With 0, they run one after another.",
        ),
    ] = 0,
    threads: options.Threads = None,
    binding: options.Binding,
    output: Annotated[
        Path | None,
        Option(
            "-o",
            "--output",
            metavar="PROFILE",
            help="Save the op times as a profile, which --costs and `forerun diff` accept.",
        ),
    ] = None,
    limits: Limits,
    outputs: Outputs,
) -> None:
    """Run a model on this machine and measure it.

    It measures the latency, the time of each op and the peak memory, in a separate process.
    """
    from forerun.api.measuring import measure

    outputs.claim(output)
    with running.in_use(binding) as chosen:
        measurement = measure(model, threads=threads, concurrency=concurrency, **chosen)
    if output:
        measurement.save(output)
    breaches = limits.breaches(measurement)
    outputs.give(measurement, breaches)
    fail_on(breaches)


def compare(
    model: options.RunnableModel,
    *,
    costs: options.Costs = "auto",
    probe: options.Probe = False,
    running: Running,
    threads: options.Threads = None,
    binding: options.Binding,
    must_fit: MustFit = False,
    details: options.Details = False,
    as_json: options.Json = False,
    report: Report = None,
) -> None:
    """Compare a prediction with a real run on this machine.

    The ops and layers with the largest errors are listed first.
    """
    from forerun.api.measuring import compare

    claim({"--report": report})
    with running.in_use(binding) as chosen:
        comparison = compare(model, costs=costs, probe=probe, threads=threads, **chosen)
    breaches = Limits(must_fit=must_fit).breaches(comparison.measured)
    write_report(report, comparison, breaches)
    print_result(comparison, as_json, details=details)
    fail_on(breaches)
