"""The ways in which a command can give out a `Prediction`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from forerun.cli.options import Json
from forerun.cli.output import check_destination, print_json, say
from forerun.collector import collector_paused
from forerun.errors import InputError
from forerun.files import write_atomically

if TYPE_CHECKING:
    from forerun.estimate.displayable import Displayable
    from forerun.estimate.prediction import Prediction

Report = Annotated[Path | None, Option(metavar="FILE.html", help="Write a report that opens in a browser.")]


def write_report(path: Path | None, result: "Displayable") -> None:
    if path:
        write_atomically(path, result.to_html())


@dataclass(frozen=True)
class Outputs:
    as_json: Json = False
    report: Report = None
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a timeline for ui.perfetto.dev.")] = None
    run_metadata: Annotated[Path | None, Option(metavar="FILE", help="Write TensorFlow's RunMetadata.")] = (
        None
    )

    def check(self, *inputs: str | Path | None, output: Path | None = None) -> None:
        """`output` is the command's own `-o`."""
        flags = {
            "-o": output,
            "--report": self.report,
            "--trace": self.trace,
            "--run-metadata": self.run_metadata,
        }
        taken: dict[Path, str] = {}
        for flag, destination in flags.items():
            check_destination(destination, *inputs)
            if destination and (first := taken.setdefault(destination.resolve(), flag)) != flag:
                raise InputError(f"{first} and {flag} both name {destination}")

    @collector_paused()
    def give(self, result: "Prediction", target: str) -> None:
        write_report(self.report, result)
        if self.trace:
            from forerun.report.trace import trace

            write_atomically(self.trace, json.dumps(trace(result)))
        if self.run_metadata:
            write_atomically(self.run_metadata, result.to_run_metadata().SerializeToString())
        for warning in result.warnings:
            say("warning", warning)
        if self.as_json:
            print_json(result.to_dict())
        else:
            from forerun.report.summary import summary
            from forerun.report.terminal import show

            show(*summary(result, target))
