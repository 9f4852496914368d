"""Where a command's words go: results to standard output or a file, and all else to standard error."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import click

from forerun.cli.options import Details, Json
from forerun.cli.parameters import Option
from forerun.collector import collector_paused
from forerun.errors import InputError
from forerun.files import about, user_path
from forerun.overwriting import recording, write_output


def say(kind: str, message: str) -> None:
    from forerun.report.terminal import printable

    print(f"{kind}: {printable(message)}", file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False))


def claim(files: Mapping[str, Path | None], folder: Path | None = None) -> None:
    """Check a command's outputs, by flag, before its work, and keep them off all that it reads from here on.

    `folder` is one that the command replaces whole.
    """
    paths = {flag: user_path(path) for flag, path in files.items() if path}
    taken: dict[Path, str] = {}
    for flag, path in paths.items():
        target = Path(os.path.realpath(path))
        if folder and target.is_relative_to(os.path.realpath(user_path(folder))):
            raise InputError(
                f"{flag} {path} is in the folder that -o replaces; "
                f"name it {folder / 'report.html'}, or write it beside that folder"
            )
        with about(path):
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a folder")
            if not target.parent.is_dir():
                raise InputError(f"cannot write {path}: there is no folder {path.parent}")
        if (first := taken.setdefault(target, flag)) != flag:
            raise InputError(f"{first} and {flag} both name {path}")
        if _is_standard_output(path):
            raise InputError(f"standard output and {flag} both go to {path}")
    if paths or folder:
        click.get_current_context().with_resource(recording(paths.values()))


def _is_standard_output(path: Path) -> bool:
    with suppress(OSError):
        return path.is_file() and path.parent != Path("/dev") and os.path.samestat(path.stat(), os.fstat(1))
    return False


if TYPE_CHECKING:
    from forerun.results.displayable import Displayable
    from forerun.results.prediction import Prediction

_MOST_WARNINGS = 20

Report = Annotated[
    Path | None, Option(metavar="FILE.html", help="Write an HTML report that opens in a browser.")
]


def write_report(path: Path | None, result: "Displayable", breaches: Sequence[str] = ()) -> None:
    if path:
        from forerun.report.results import page

        write_output(path, page(result, breaches))


def print_result(
    result: Any,
    as_json: bool,
    summary: Callable[[], Iterable[Any]] | None = None,
    on: str | None = None,
    *,
    details: bool = False,
) -> None:
    """The warnings on standard error, then the JSON or the summary on standard output."""
    for warning in result.warnings[:_MOST_WARNINGS]:
        say("warning", warning)
    if more := len(result.warnings[_MOST_WARNINGS:]):
        say("warning", f"{more:,} more warnings are in the output of --json")
    if as_json:
        print_json(result.to_dict())
    else:
        from forerun.report.results import blocks
        from forerun.report.terminal import show

        show(*(summary() if summary else blocks(result, on, details)))


@dataclass(frozen=True)
class Outputs:
    details: Details = False
    as_json: Json = False
    report: Report = None
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Write a timeline that opens in ui.perfetto.dev.")
    ] = None
    run_metadata: Annotated[
        Path | None, Option(metavar="FILE", help="Write the result as TensorFlow's RunMetadata.")
    ] = None

    def claim(self, output: Path | None = None) -> None:
        """`output` is the command's own `-o`."""
        claim(
            {
                "-o": output,
                "--report": self.report,
                "--trace": self.trace,
                "--run-metadata": self.run_metadata,
            }
        )

    @collector_paused()
    def give(self, result: "Prediction", breaches: Sequence[str], on: str | None = None) -> None:
        write_report(self.report, result, breaches)
        if self.trace:
            from forerun.report.trace import trace

            write_output(self.trace, json.dumps(trace(result)))
        if self.run_metadata:
            write_output(self.run_metadata, result.to_run_metadata().SerializeToString())
        print_result(result, self.as_json, on=on, details=self.details)
