"""The shell of a page: one file with its styles, scripts, data and plotting library inside."""

import base64
import gzip
import html
import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

import forerun
from forerun.report.terminal import printable
from forerun.report.wording import percent
from forerun.units import format_bytes, format_count, format_time

_SHELL_SCRIPTS = ("format.js", "page.js", "plots.js")
_FRAME_HEIGHT_PX = 820


def _breakable(name: str) -> Markup:
    """A long name is shown whole, and breaks after a slash rather than inside a word."""
    return Markup("<wbr>").join(re.split("(?<=/)", printable(name)))


def _capitalized(phrase: str) -> str:
    """Jinja's own filter would turn "KV cache" into "Kv cache"."""
    return phrase[:1].upper() + phrase[1:]


def _sentence(phrase: str) -> str:
    """For a phrase of forerun's own, which does not begin with a name."""
    return _capitalized(phrase).removesuffix(".") + "."


_ENVIRONMENT = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_ENVIRONMENT.filters.update(time=format_time, bytes=format_bytes, quantity=format_count, percent=percent)
_ENVIRONMENT.filters.update(
    breakable=_breakable, capitalize=_capitalized, sentence=_sentence, whole="{:,}".format
)
_ENVIRONMENT.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}


def render(
    template: str,
    *,
    title: str,
    data: Any,
    scripts: Sequence[str],
    styles: Sequence[str] = (),
    breaches: Sequence[str] = (),
    **context: Any,
) -> str:
    """`template` extends page.html. `scripts` and `styles` name files in static/, and follow the shell's own.

    The scripts share one scope, in which `data` is the constant DATA and Plotly has been loaded.
    `breaches` are why the command that wrote the page failed.
    """
    return _ENVIRONMENT.get_template(template).render(
        title=title,
        data=data,
        breaches=breaches,
        script=_static(*_SHELL_SCRIPTS, *scripts),
        style=_static("page.css", *styles),
        plotly=_packed_plotly(),
        version=forerun.__version__,
        **context,
    )


def framed(page: str) -> str:
    """For a notebook: neither the page nor the notebook can reach the other's styles or scripts."""
    style = f"width:100%;height:{_FRAME_HEIGHT_PX}px;border:0"
    source = html.escape(page)
    return (
        f'<iframe title="forerun report" sandbox="allow-scripts" style="{style}" srcdoc="{source}"></iframe>'
    )


def _static(*names: str) -> Markup:
    folder = files(__package__) / "static"
    return Markup("\n".join((folder / name).read_text(encoding="utf-8") for name in names))


@cache
def _packed_plotly() -> Markup:
    """Compressed, since every page and every notebook cell carries its own copy."""
    from plotly.offline import get_plotlyjs

    return Markup(base64.b64encode(gzip.compress(get_plotlyjs().encode(), compresslevel=4, mtime=0)).decode())
