"""Runs the examples on a page of the manual, and pastes in what its commands print.

A page runs in a folder of its own, which holds a copy of examples/.

- A block that follows a line ending in `name.ext`: is saved under that name.
- Each `$ forerun` command in a `console` block runs in a fresh process. It must exit with 0, unless
  `$ echo $?` follows it. `> FILE` saves its output.
- Any text under a command is replaced by what it prints. If that text ends in `...`, only as many paragraphs
  are shown as before. A command with nothing under it stays so.
- The `python` blocks then run, in one namespace.
"""

import re
import shlex
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from scripts.manual.fresh import Finished, Fresh

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

_BLOCK = re.compile(r"(?:`([\w.-]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
_CUT = "...\n"
_STORED = Path(__file__).with_name("calibration.json")
# In place of the minute of timing, every thread count gets the curves of a stored calibration.
_STORED_CURVES = f"""
from pathlib import Path
from forerun.api import calibrating
from forerun.runtimes.calibration.calibrator import calibrator_named
stored = calibrating.read_calibration(Path({str(_STORED)!r}))
calibrating.fit = lambda *_: stored.threads[1]
type(calibrator_named("onnxruntime")).time_probes = lambda _, counts, *rest: dict.fromkeys(counts)
"""


class Block(NamedTuple):
    file_name: str
    language: str
    code: str


class ExampleError(Exception):
    pass


def blocks(text: str) -> list[Block]:
    return [Block(*found) for found in _BLOCK.findall(text)]


def commands(text: str) -> Iterator[list[str]]:
    for block in blocks(text):
        if block.language == "console":
            yield from (_words(command) for command, _ in _COMMAND.findall(block.code))


def _words(command: str) -> list[str]:
    return shlex.split(command.replace("\\\n", " "), comments=True)


def is_timed(words: list[str]) -> bool:
    """Whether its figures depend on the machine that it runs on."""
    is_local = "--on" not in words or any(word.endswith("local") for word in words)
    return words[1] in ("calibrate", "measure", "compare", "run") or (words[1] == "predict" and is_local)


def _labels(output: str) -> set[str]:
    return set(re.findall(r"^\S+", output, re.MULTILINE))


def _as_shown(printed: str, before: str) -> str:
    if not before.endswith(_CUT):
        return before and printed
    paragraphs, shown = printed.split("\n\n"), len(before.removesuffix(_CUT).strip().split("\n\n"))
    return printed if shown >= len(paragraphs) else "\n\n".join(paragraphs[:shown]) + "\n" + _CUT


class Runner:
    """Pages share their traces through `cache`, but not their calibrations.

    Unless `timed`, `calibrate` times nothing, and output that depends on the machine stays as it is
    while the command still prints its labels.
    """

    def __init__(self, fresh: Fresh, cache: Path, *, timed: bool = False) -> None:
        self._fresh, self._cache, self._timed = fresh, cache, timed
        self._searches: dict[str, Finished] = {}  # they take seconds, and several pages may show one

    def pasted(self, text: str, folder: Path) -> str:
        """The page with today's output."""
        shutil.copytree(ROOT / "examples", folder / "examples")
        shutil.rmtree(self._cache / "calibrations", ignore_errors=True)
        found = blocks(text)
        for block in found:
            if block.file_name:
                (folder / block.file_name).write_text(block.code, encoding="utf-8")

        def paste(match: re.Match[str]) -> str:
            if match[2] != "console":
                return match[0]
            return match[0].replace(match[3], "".join(self._session(match[3], folder)))

        text = _BLOCK.sub(paste, text)
        script = "\n".join(block.code for block in found if block.language == "python")
        if script and (finished := self._run(script, folder)).status:
            raise ExampleError(finished.errors)
        return text

    def _run(self, script: str, folder: Path) -> Finished:
        return self._fresh(f"import os; os.environ['FORERUN_HOME'] = {str(self._cache)!r}; {script}", folder)

    def _session(self, code: str, folder: Path) -> Iterator[str]:
        steps, status = _COMMAND.findall(code), 0
        for (command, before), (following, _) in zip(steps, [*steps[1:], ("", "")], strict=True):
            yield f"$ {command}\n"
            if command == "echo $?":
                yield f"{status}\n"
                continue
            words = _words(command)
            status, printed, errors = self._command(words, folder)
            if (status and following != "echo $?") or not printed:
                raise ExampleError(f"`{command}` ended with status {status}:\n{errors}")
            is_kept = is_timed(words) and not self._timed and _labels(before) <= _labels(printed + _CUT)
            yield before if is_kept else _as_shown(printed, before)

    def _command(self, words: list[str], folder: Path) -> Finished:
        if words[0] != "forerun":
            raise ExampleError(f"{words[0]} cannot be run here, so put it in an sh block")
        arguments, saved = (words[1:-2], words[-1]) if words[-2] == ">" else (words[1:], None)
        script = f"from forerun.cli.main import run\nraise SystemExit(run({arguments!r}))"
        if arguments[0] == "calibrate" and not self._timed:
            script = _STORED_CURVES + script
        finished = self._searches.get(script) or self._run(script, folder)
        if arguments[0] == "recommend" and arguments[1].startswith("hf:examples/"):
            self._searches[script] = finished
        if saved:
            (folder / saved).write_text(finished.output, encoding="utf-8")
        return finished
