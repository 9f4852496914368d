"""Where a plan is, and where one may be written."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path

from forerun.errors import InputError, some_of
from forerun.files import about, scratch_in, user_path
from forerun.overwriting import check_outputs, inputs_so_far

FORMAT = "forerun-plan"
PLAN_FILE = "plan.json"
WRITER = "forerun optimize MODEL -o FOLDER"
_HEAD_BYTES = 1 << 20  # the format comes first, unless an editor has sorted the keys


def is_plan(source: str | PathLike[str]) -> bool:
    """A plan's folder, or its plan.json, which a task graph may also be called."""
    path = user_path(source)
    with suppress(OSError, ValueError):
        if path.name == PLAN_FILE and path.is_file():
            with path.open("rb") as file:
                return f'"{FORMAT}"'.encode() in file.read(_HEAD_BYTES)
        return (path / PLAN_FILE).is_file()
    return False


def plan_folder(source: str | PathLike[str]) -> Path:
    path = user_path(source)
    if not is_plan(path):
        cause = f"it is not a folder with a {PLAN_FILE}" if path.exists() else "there is no such folder"
        raise InputError(f"{path}: {cause}; `{WRITER}` writes a plan")
    return path if path.is_dir() else path.parent


def check_plan_destination(folder: Path, inputs: Iterable[object]) -> None:
    """Only an empty folder or an earlier plan, with nothing else in it, may be replaced."""
    check_outputs()
    with about(folder):
        target = Path(os.path.realpath(folder))
        # Its own plan.json is read below, only to see what it lists.
        opened = (Path(name) for name in inputs_so_far() if target.exists())
        inputs = [*inputs, *(path for path in opened if path.is_file() and path != target / PLAN_FILE)]
        if not target.parent.is_dir():
            raise InputError(f"there is no folder {folder.parent}")
        for source in (user_path(each) for each in inputs if isinstance(each, str | PathLike)):
            if os.path.lexists(source) and (
                (real := Path(os.path.realpath(source))).is_relative_to(target) or target.is_relative_to(real)
            ):
                raise InputError(f"the plan would change {source}, which is an input; choose another folder")
        if not target.exists():
            return
        if not target.is_dir():
            raise InputError("it is a file, and a plan is a folder")
        if Path.cwd().is_relative_to(target):
            raise InputError("it is the working folder, which cannot be replaced; name a new one")
        if strangers := sorted(set(files_in(target)) - _listed_files(target)):
            raise InputError(
                f"it holds {some_of(strangers, 3)}, which is not part of a plan; choose another folder"
            )


def page_name_in(folder: Path, page: Path) -> str | None:
    """Its name, if it is to be one of the plan's own files. No other of those ends as a page does."""
    is_inside = os.path.realpath(page.parent) == os.path.realpath(folder)
    return page.name if is_inside and page.suffix.lower() in (".html", ".htm") else None


def files_in(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def _listed_files(folder: Path) -> set[str]:
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        document = json.loads((folder / PLAN_FILE).read_bytes())
        if document["format"] == FORMAT:
            return {PLAN_FILE, *document["files"]}
    return set()


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """A new folder to fill, which takes the place of `folder` only once it is whole."""
    target = Path(os.path.realpath(folder))
    with about(folder), scratch_in(target.parent) as partial, scratch_in(target.parent) as old:
        partial.mkdir()
        try:
            yield partial
            if target.exists():
                shutil.copymode(target, partial)
                target.rename(old)
            partial.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)
