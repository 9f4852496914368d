"""The manual is true: its examples run and print what it shows, and its reference is that of the code.

`make docs` brings both up to date. scripts/manual/examples.py says how a page's examples are run.
"""

import inspect
import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

import forerun
from scripts.manual import GENERATED
from scripts.manual.examples import PAGES, ROOT, Runner, blocks, commands
from scripts.manual.fresh import fresh_processes

TEXTS = {page.relative_to(ROOT).as_posix(): page.read_text(encoding="utf-8") for page in PAGES}
WITH_EXAMPLES = [
    name for name, text in TEXTS.items() if re.search("^```(console|python)$", text, re.MULTILINE)
]


@pytest.fixture(scope="module")
def fresh():
    if not hasattr(os, "fork"):
        pytest.skip("the fresh processes are forks")
    with fresh_processes() as run:
        yield run


@pytest.fixture(scope="module")
def runner(fresh, tmp_path_factory):
    return Runner(fresh, tmp_path_factory.mktemp("cache"))


def test_every_public_name_is_there_at_first(fresh):
    """One name stands for the others of its module."""
    for name in {inspect.getmodule(getattr(forerun, name)): name for name in forerun.__all__}.values():
        finished = fresh(f"from forerun import {name}", ROOT)
        assert finished.status == 0, finished.errors


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples_print_what_is_shown(name, runner, tmp_path):
    text = TEXTS[name]
    has_hf = any(word.startswith("hf:") for words in commands(text) for word in words)
    if (has_hf or "\nimport torch\n" in text) and not (find_spec("torch") and find_spec("transformers")):
        pytest.skip("it needs torch and transformers")
    assert runner.pasted(text, tmp_path) == text, "run `make docs`"


def test_a_changed_figure_and_a_failed_limit_are_noticed(runner, tmp_path):
    command = "forerun predict examples/resnet50.onnx --on l4 --max-latency 1us"
    pasted = runner.pasted(f"```console\n$ {command}\nlatency 1 ns\n$ echo $?\n0\n```", tmp_path)
    assert "latency 1 ns" not in pasted and "resnet50" in pasted.split("\n", 2)[2]
    assert pasted.endswith("$ echo $?\n1\n```")


def test_only_commands_that_need_a_gpu_or_a_server_are_not_run():
    shell = [block.code for text in TEXTS.values() for block in blocks(text) if block.language == "sh"]
    unrun = re.findall("^forerun .*", "".join(shell), re.MULTILINE)
    assert [line for line in unrun if not re.search("--provider cuda|--scheduler", line)] == []


@pytest.mark.parametrize("name", GENERATED)
def test_the_reference_is_current(name):
    assert GENERATED[name]() == TEXTS[name], "run `make docs`"


def test_the_reference_names_all_that_was_released():
    reference = " ".join(text for name, text in TEXTS.items() if name.startswith("docs/reference/"))
    released = json.loads((ROOT / "tests/released/surface.json").read_bytes())
    names = {name.rpartition(".")[2] for members in released.values() for name in members}
    assert names - set(re.findall(r"[\w-]+", reference)) == set()
    assert set(forerun.__all__) - set(re.findall(r"^### (\w+)$", reference, re.MULTILINE)) == set()


@pytest.mark.parametrize("name", TEXTS)
def test_links_lead_somewhere(name):
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", TEXTS[name]):
        path = (ROOT / name).parent / target if target else ROOT / name
        assert path.exists()
        if heading:
            titles = re.findall("^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_code_names_only_pages_that_exist():
    sources = [path for folder in ("src", "benchmarks", "tests") for path in (ROOT / folder).rglob("*.py")]
    named = {name for path in sources for name in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named - set(TEXTS) == set()


def test_the_site_builds_without_a_warning(tmp_path):
    """A page that mkdocs.yml leaves out is one."""
    pytest.importorskip("mkdocs")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    finished = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
