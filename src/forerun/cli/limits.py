"""The flags that make a command exit with 1: limits on a result, and thresholds on a diff."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import TYPE_CHECKING, Annotated, NamedTuple

from click.exceptions import Exit

from forerun import units
from forerun.cli.output import say
from forerun.cli.parameters import Option
from forerun.errors import InputError

if TYPE_CHECKING:
    from forerun.results.diff import Diff
    from forerun.results.prediction import Prediction


MustFit = Annotated[
    bool, Option(help="Exit with 1 if the model does not fit in memory, or if that cannot be checked.")
]
AllowInaccurate = Annotated[
    bool,
    Option(
        help="Check the limits even if the prediction rests on guesses. Without this, such a check fails."
    ),
]


def unfit(faults: Iterable[str | None]) -> list[str]:
    return [f"--must-fit: {fault}" for fault in faults if fault]


def unchecked(flag: str, doubt: str) -> str:
    return f"{flag} cannot be checked, since {doubt}; see the warnings, or pass --allow-inaccurate"


def fail_on(breaches: Sequence[str]) -> None:
    for breach in breaches:
        say("failed", breach)
    if breaches:
        raise Exit(1)


def time_limit(flag: str, text: str) -> int:
    time_ns = units.parse_time_ns(text)
    if text.strip()[-1].isdigit():
        say("warning", f"{flag} {text} has no unit, and is read as {units.format_time(time_ns)}")
    return time_ns


@dataclass(frozen=True)
class Limits:
    max_latency: Annotated[
        int | None,
        Option(
            metavar="5ms",
            parser=partial(time_limit, "--max-latency"),
            help="Exit with 1 if the latency is over this limit.",
        ),
    ] = None
    max_memory: Annotated[
        int | None,
        Option(
            metavar="2GiB",
            parser=units.parse_bytes,
            help="Exit with 1 if any device's peak memory is over this limit.",
        ),
    ] = None
    must_fit: MustFit = False
    allow_inaccurate: AllowInaccurate = False

    def breaches(self, result: "Prediction") -> list[str]:
        return [] if self == Limits() else list(self._breaches(result))

    @contextmanager
    def failing_without_room(self) -> Iterator[None]:
        """A search that finds nothing that fits has failed `--must-fit`, and had no bad input."""
        from forerun.search import NoFitError

        try:
            yield
        except NoFitError as error:
            fail_on(unfit([str(error)] if self.must_fit else ()))
            raise

    def _breaches(self, result: "Prediction") -> Iterator[str]:
        from forerun.results.limits import doubts, fit_fault, overflow

        doubted = {} if self.allow_inaccurate else doubts(result)
        if self.max_latency is not None:
            found, limit = units.format_time(result.latency_ns), units.format_time(self.max_latency)
            if result.latency_ns > self.max_latency:
                yield f"the latency of {found} is over --max-latency {limit}"
            elif full := overflow(result):
                yield f"--max-latency is not met, since {full}"
            elif "latency_ns" in doubted:
                yield unchecked("--max-latency", doubted["latency_ns"])
        if self.max_memory is not None:
            peaks = {name: device.peak_bytes for name, device in result.devices.items()}
            for name, peak in peaks.items():
                if peak > self.max_memory:
                    found, limit = units.format_bytes(peak), units.format_bytes(self.max_memory)
                    yield f"the peak memory of {found} on {name} is over --max-memory {limit}"
            if "peak_bytes" in doubted and max(peaks.values()) <= self.max_memory:
                yield unchecked("--max-memory", doubted["peak_bytes"])
        if self.must_fit:
            yield from unfit([fit_fault(result)])


_THRESHOLDS = {
    "latency_ns": (units.parse_time_ns, "2ms"),
    "peak_bytes": (units.parse_bytes, "64MiB"),
    "flops": (units.parse_flops, "1GFLOP"),
}


def _option(key: str, what: str) -> Option:
    return Option(
        metavar=f"5%|{_THRESHOLDS[key][1]}",
        help=f"Exit with 1 if the {what} rose by more than this percentage or amount.",
    )


class Allowance(NamedTuple):
    key: str
    typed: str
    amount: float = 0
    share: Fraction = Fraction(0)
    """Exact, so that a rise of just the threshold passes."""

    def breach(self, diff: "Diff", allow_inaccurate: bool) -> str | None:
        from forerun.report.diffs import FIGURES, relative, signed

        figure, (label, write) = getattr(diff, self.key), FIGURES[self.key]
        if figure.change > max(self.amount, self.share * figure.old):
            rise = ", ".join(filter(None, (signed(figure, write), relative(figure))))
            return f"{label} rose from {write(figure.old)} to {write(figure.new)} ({rise}), over {self.typed}"
        if diff.mismatches:
            return f"{self.typed} cannot be checked, since the sides differ in {diff.mismatches[0]}"
        if self.key == "latency_ns" and not diff.new.fits:
            return f"{self.typed} is not met, since the new side does not fit"
        doubt = diff.new.doubts.get(self.key) or diff.old.doubts.get(self.key)
        return unchecked(self.typed, doubt) if doubt and not allow_inaccurate else None


@dataclass(frozen=True)
class Thresholds:
    max_latency_increase: Annotated[str | None, _option("latency_ns", "latency")] = None
    max_memory_increase: Annotated[str | None, _option("peak_bytes", "peak memory")] = None
    max_flops_increase: Annotated[str | None, _option("flops", "FLOPs")] = None

    def allowances(self) -> list[Allowance]:
        given = zip(_THRESHOLDS, vars(self).items(), strict=True)
        return [_allowance(key, name, text.strip()) for key, (name, text) in given if text is not None]


def _allowance(key: str, name: str, text: str) -> Allowance:
    flag, (parse, example) = f"--{name.replace('_', '-')}", _THRESHOLDS[key]
    typed, hint = f"{flag} {text}", f"write a share such as 5%, or an amount such as {example}"
    try:
        if text.endswith("%"):
            if not 0 <= (percent := float(text[:-1])) < 1e12:
                raise ValueError
            return Allowance(key, typed, share=Fraction(str(percent)) / 100)
        amount = parse(text)
    except ValueError:
        comma = "the comma is ambiguous; " if "," in text else ""
        raise InputError(f'cannot read {flag} "{text}": {comma}{hint}') from None
    if amount and not text[-1].isalpha():
        raise InputError(f"{typed} has no unit: {hint}")
    return Allowance(key, typed, amount)
