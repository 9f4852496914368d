"""Pieces of Markdown that the generated pages share."""

from collections.abc import Iterable, Sequence

NOTICE = "<!-- Generated from the code by `make docs`. Edit the docstrings and help texts, not this page. -->"


def page(title: str, *parts: str) -> str:
    return "\n\n".join([f"# {title}", NOTICE, *filter(None, parts)]) + "\n"


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Empty if it has no rows."""
    if not (rows := list(rows)):
        return ""
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([" ".join(cell.split()).replace("|", "\\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def code(*names: str) -> str:
    return ", ".join(f"`{name}`" for name in names)
