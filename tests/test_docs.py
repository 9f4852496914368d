"""The manual's examples run.

On each page, in one folder: a block that follows a line ending in `name.ext`: is saved under that name,
`python` blocks run in one namespace, and the `forerun` commands of `console` blocks must succeed.
"""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from tests.samples import RESNET

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:`([\w.-]+)`:\n\n)?^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def runnable(page):
    return [
        block
        for block in BLOCK.findall(page.read_text(encoding="utf-8"))
        if block[1] in ("python", "console", "toml", "json")
    ]


@pytest.mark.parametrize("page", [page for page in PAGES if runnable(page)], ids=lambda page: page.name)
def test_examples_run(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RESNET, "resnet50.onnx")
    namespace = {"__name__": "example"}
    for file_name, language, code in runnable(page):
        if language == "python":
            for extra in re.findall(r"^import (torch|tensorflow)\b", code, re.MULTILINE):
                pytest.importorskip(extra)
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "console":
            for command in re.findall(r"^\$ forerun (.*)", code, re.MULTILINE):
                finished = cli(*shlex.split(command, comments=True))
                assert finished.status == 0, (command, finished.err)
        elif file_name:
            Path(file_name).write_text(code, encoding="utf-8")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
