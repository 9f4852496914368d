"""The ways in which a command can give out a `Prediction`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from forerun.cli.options import Json
from forerun.cli.output import check_destination, print_json, say
from forerun.collector import collector_paused
from forerun.files import write_atomically

if TYPE_CHECKING:
    from forerun.estimate.prediction import Prediction


@dataclass(frozen=True)
class Outputs:
    as_json: Json = False
    trace: Annotated[Path | None, Option(metavar="FILE", help="Write a timeline for ui.perfetto.dev.")] = None
    run_metadata: Annotated[Path | None, Option(metavar="FILE", help="Write TensorFlow's RunMetadata.")] = (
        None
    )

    def check(self, *inputs: str | Path | None) -> None:
        for destination in (self.trace, self.run_metadata):
            check_destination(destination, *inputs)

    @collector_paused()
    def give(self, result: "Prediction", target: str) -> None:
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
