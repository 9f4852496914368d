"""Where a command's words go: results to standard output or a file, and all else to standard error."""

import json
import sys
from pathlib import Path
from typing import Any

from forerun.errors import InputError


def say(kind: str, message: str) -> None:
    from forerun.report.terminal import printable

    print(f"{kind}: {printable(message)}", file=sys.stderr, flush=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False))


def check_destination(path: Path | None, *inputs: str | Path | None) -> None:
    """Refuse before the work is done, and never write over something that the command reads."""
    if path is None:
        return
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and any(source and Path(source).exists() and path.samefile(source) for source in inputs):
        raise InputError(f"cannot write {path}: it is an input of this command")
