"""The reference pages of commands, devices and model formats."""

import inspect
import re
from collections import defaultdict
from importlib import import_module

import click

from forerun import cli
from forerun.cli.main import app
from forerun.hardware import catalogue
from forerun.units import format_bytes
from scripts.manual.markdown import code, page, table

_SHARED_FROM = 3  # a flag that so many commands have is described once
_TYPES = ("float32", "tf32", "bfloat16", "float16", "float8", "int8")
_FORMATS = {
    "ONNX": "onnx",
    "Hugging Face transformers": "hf",
    "PyTorch programs and modules": "torch",
    "TensorFlow and Keras": "tensorflow",
}


def _with_code(text: str) -> str:
    """Help texts are written for a terminal, and do not mark their flags."""
    return re.sub(r"`[^`]*`|(--[a-z][\w-]*)", lambda found: code(found[1]) if found[1] else found[0], text)


def _row(option: click.Option) -> tuple[str, str]:
    first, *others = sorted(option.opts, key=lambda flag: not flag.startswith("--"))
    flags = code(f"{first} {option.metavar}" if option.metavar else first, *option.secondary_opts)
    also = f" Also {code(*others)}." if others else ""
    default = f" Default: `{option.default}`." if option.show_default else ""
    return flags.replace("|", "` or `"), f"{_with_code(option.help)}{default}{also}"


def commands() -> str:
    named = {name: app.get_command(None, name) for name in app.list_commands(None)}
    options = {
        name: [each for each in command.params if isinstance(each, click.Option)]
        for name, command in named.items()
    }
    users = defaultdict(list)
    for name, own in options.items():
        for option in own:
            users[_row(option)].append(name)
    shared = [row for row, names in users.items() if len(names) >= _SHARED_FROM]
    sections = []
    for name, command in named.items():
        common = [option.opts[0] for option in options[name] if _row(option) in shared]
        own = [
            *((code(word), _with_code(text)) for word, text in command.arguments),
            *map(_row, options[name]),
        ]
        sections += [
            f"## forerun {name}",
            f"```text\nforerun {' '.join([name, *(word for word, _ in command.arguments)])} [OPTIONS]\n```",
            _with_code(inspect.cleandoc(command.help)),
            table(("Argument or flag", "Meaning"), (row for row in own if row not in shared)),
            f"It also takes these [shared flags](#shared-flags): {code(*common)}." if common else "",
        ]
    summaries = (
        (f"[`forerun {name}`](#forerun-{name})", command.help.split("\n\n")[0])
        for name, command in named.items()
    )
    return page(
        "Commands",
        table(("Command", "What it does"), summaries),
        "`forerun --version` prints the release, and `forerun COMMAND --help` lists a command's flags.",
        "[Gate CI](../guides/ci.md#set-limits) explains the limits and the exit status.",
        inspect.getdoc(cli).partition("\n\n")[2],
        *sections,
        "## Shared flags",
        table(("Flag", "Meaning"), shared),
    )


def devices() -> str:
    entries = catalogue.entries()
    rates = [
        (
            code(name),
            format_bytes(entry.device.memory),
            f"{entry.device.bandwidth / 1e9:,.0f}",
            *(f"{rate / 1e12:,g}" if (rate := entry.device.flops.get(dtype)) else "" for dtype in _TYPES),
            entry.link_name,
        )
        for name, entry in entries.items()
    ]
    sources = [
        (code(name), entry.title, "; ".join(entry.sources), entry.remarks) for name, entry in entries.items()
    ]
    return page(
        "Devices",
        "`--on` takes any name in this catalogue, with a count in front for several, as in `4xh100-sxm`. "
        "`local` is this machine. Describe any other device in a [cluster file](files.md#cluster-files).",
        "The rates are dense peaks in TFLOP/s. `forerun devices NAME` shows all that is known of one device.",
        table(("Name", "Memory", "GB/s", *_TYPES, "Link"), rates),
        "## Sources",
        table(("Name", "Device", "Sources", "Remarks"), sources),
    )


def formats() -> str:
    parts = []
    for title, package in _FORMATS.items():
        parts += [f"## {title}", inspect.getdoc(import_module(f"forerun.formats.{package}"))]
    return page("Model formats", *parts)
