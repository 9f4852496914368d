"""From a function whose parameters are annotated with `Option` and `Argument` to a command of click's."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import is_dataclass
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import click

from forerun.errors import InputError

_log = logging.getLogger("forerun")


class Argument:
    def __init__(self, *, metavar: str, help: str) -> None:
        self.metavar, self.help = metavar, help


class Option:
    """Without `flags`, the flag is named as the parameter is. A list makes it repeatable."""

    def __init__(
        self, *flags: str, least: int | None = None, parser: Callable[[str], Any] | None = None, **shown: str
    ) -> None:
        self.flags, self.least, self.parser, self.shown = flags, least, parser, shown

    def for_click(self, name: str, kind: Any, default: Any) -> click.Option:
        kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
        multiple = get_origin(kind) is list
        kind = get_args(kind)[0] if multiple else kind
        if self.least is not None:
            kind = click.IntRange(min=self.least)
        settings: dict[str, Any] = {"is_flag": True} if kind is bool else {"type": kind, "multiple": multiple}
        if default is None and kind is bool:
            settings["default"] = None
        if default is not None and kind is not bool:
            settings |= {"default": default, "show_default": True}
        if self.parser:
            settings |= {"type": str, "callback": self._parsed}
        settings |= self.shown
        return click.Option([*(self.flags or [f"--{name.replace('_', '-')}"]), name], **settings)

    def _parsed(self, context: click.Context, option: click.Parameter, text: str | None) -> Any:
        try:
            return self.parser(text) if self.parser and text is not None else None
        except InputError as error:
            raise click.BadParameter(str(error)) from None


class Command(click.Command):
    """A parameter that is a dataclass stands for a flag for each of its fields."""

    def __init__(self, function: Callable[..., None]) -> None:
        params: list[click.Parameter] = []
        self.arguments: list[tuple[str, str]] = []
        for parameter in _flat(function):
            name, default, (kind, about) = parameter.name, parameter.default, get_args(parameter.annotation)
            if isinstance(about, Option):
                params.append(about.for_click(name, kind, default))
                continue
            required, kind = default is not None, Path if kind is Path else str
            params.append(click.Argument([name], required=required, type=kind, metavar=about.metavar))
            self.arguments.append((about.metavar, about.help))
        super().__init__(
            function.__name__,
            callback=lambda **values: _called(function, values),
            params=params,
            help=function.__doc__,
        )

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        if self.arguments:
            with formatter.section("Arguments"):
                formatter.write_dl(self.arguments)
        super().format_options(ctx, formatter)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Of a flag that takes one value and is given twice, the parser would silently keep the last."""
        for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if count > 1 and not option.multiple and not getattr(option, "is_flag", False):
                _log.warning(
                    "%s takes one value but was given %d times, so the last is used", option.opts[0], count
                )
        return super().parse_args(ctx, args)


def _flat(function: Any) -> Iterator[inspect.Parameter]:
    for parameter in inspect.signature(function).parameters.values():
        yield from _flat(parameter.annotation) if is_dataclass(parameter.annotation) else [parameter]


def _called(function: Any, values: dict[str, Any]) -> Any:
    arguments = {}
    for name, parameter in inspect.signature(function).parameters.items():
        value = _called(parameter.annotation, values) if is_dataclass(parameter.annotation) else values[name]
        arguments[name] = (list(value) or None) if isinstance(value, tuple) else value
    return function(**arguments)
