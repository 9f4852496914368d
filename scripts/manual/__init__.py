"""What keeps the manual true: the generated reference, and the output shown under its commands."""

from scripts.manual import api, reference

GENERATED = {
    "docs/reference/commands.md": reference.commands,
    "docs/reference/devices.md": reference.devices,
    "docs/reference/formats.md": reference.formats,
    "docs/reference/python.md": api.python,
    "docs/reference/results.md": api.results,
}
