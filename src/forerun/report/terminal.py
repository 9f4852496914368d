"""Writing to a terminal, where a name from a model must stay text."""

from collections.abc import Iterable, Sequence

from rich.console import Console, JustifyMethod, RenderableType
from rich.table import Table
from rich.text import Text

_WIDTH_OF_A_PIPE, _NO_LIMIT = 100, 100_000


def printable(text: str) -> str:
    """Escape sequences, line breaks and direction overrides are shown rather than obeyed."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def literal(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def shortened(name: str, most: int = 48) -> str:
    """The end of a scoped name tells it from its neighbours."""
    return name if len(name) <= most else "..." + name[3 - most :]


def table(
    headings: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    *,
    left: Sequence[int] = (0,),
    whole: bool = False,
) -> Table:
    """Columns not in `left` are aligned to the right. Without headings it is a list of labelled lines.

    A `whole` table cuts no cell, however narrow the terminal.
    """
    grid = Table(box=None, pad_edge=False, show_header=bool(headings), header_style="bold")
    for column, heading in enumerate(headings):
        # Only the first column, of names, gives way in a narrow terminal.
        justify: JustifyMethod = "left" if column in left else "right"
        grid.add_column(literal(heading), justify=justify, overflow="ellipsis", no_wrap=column > 0)
    if not headings:
        grid.add_column(style="bold", no_wrap=True)
        grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*(literal(cell) if isinstance(cell, str) else cell for cell in row))
    if whole:
        grid.width = Console(width=_NO_LIMIT).measure(grid).maximum
    return grid


def show(*blocks: RenderableType) -> None:
    """Print blocks with an empty line between them."""
    print(rendered(*blocks, console=console if (console := Console()).is_terminal else None))


def rendered(*blocks: RenderableType, console: Console | None = None) -> str:
    """Without a console, as plain text for a pipe."""
    console = console or Console(width=_WIDTH_OF_A_PIPE, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        for block in blocks:
            console.print(block, markup=False, highlight=False, emoji=False, crop=False)
            console.print()
    return "\n".join(line.rstrip() for line in captured.get().rstrip().splitlines())
