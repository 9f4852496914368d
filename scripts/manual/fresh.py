"""Runs scripts, each in a process in which nothing of forerun's has been imported.

The processes are forks of one server, which has imported only a few slow libraries.
"""

import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryDirectory
from typing import NamedTuple

_LIBRARIES = ("numpy", "onnx", "pydantic.main", "rich.table", "click")
_FAILED = 99  # forerun has no such exit status


class Finished(NamedTuple):
    status: int
    output: str
    errors: str


Fresh = Callable[[str, Path], Finished]


@contextmanager
def fresh_processes() -> Iterator[Fresh]:
    """Gives a function that runs a script in a folder."""
    command = [sys.executable, __file__]
    with TemporaryDirectory() as scratch, Popen(command, stdin=PIPE, stdout=PIPE, text=True) as server:
        streams = [Path(scratch, "output"), Path(scratch, "errors")]

        def run(script: str, folder: Path) -> Finished:
            print(json.dumps([script, *map(str, (folder, *streams))]), file=server.stdin, flush=True)
            return Finished(int(server.stdout.readline()), *(path.read_text("utf-8") for path in streams))

        yield run


def _run_in_fork(script: str, folder: str, *streams: str) -> int:
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    status = 0
    try:
        for number, path in enumerate(streams, 1):
            os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
        os.chdir(folder)
        exec(script, {"__name__": "example"})
    except SystemExit as stop:
        status = stop.code
    except BaseException:
        traceback.print_exc()
        status = _FAILED
    finally:
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    del sys.path[0]  # its neighbours must not hide a library
    sys.stdout.reconfigure(encoding="utf-8")
    for library in _LIBRARIES:
        import_module(library)
    for line in sys.stdin:
        print(_run_in_fork(*json.loads(line)), flush=True)
