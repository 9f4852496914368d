"""What the summaries and the page say of a server under a load, and of the choices for one."""

import shlex
from collections.abc import Iterator, Mapping

from rich.console import RenderableType
from rich.segment import Segment, Segments
from rich.text import Text

from forerun.graph.mesh import Mesh
from forerun.report.language import as_run_by, per_second
from forerun.report.summary import labelled
from forerun.report.terminal import literal, printable, table
from forerun.report.wording import Verdict, counted, more_in_json, note_lines, percent, styled
from forerun.results.serving import Choice, Percentiles, Recommendation, Serving
from forerun.units import format_bytes, format_time

_MOST_CHOICES = 8
_PERCENTILES = ("mean", "p50", "p90", "p99")


def _fleet(count: int, device: str) -> str:
    return f"{count:,} x {device}"


def flags(settings: Mapping[str, float]) -> str:
    def flag(name: str, value: float) -> str:
        if isinstance(value, bool):
            return f"--{name}" if value else f"--no-{name}"
        return f"--{name} {value}"

    return " ".join(flag(name.replace("_", "-"), value) for name, value in settings.items())


def title(result: Serving) -> str:
    return f"{result.model} on {_fleet(Mesh(**result.layout).devices, result.device)}"


def setting(result: Serving) -> str:
    mesh = Mesh(**result.layout)
    layout = f", with {mesh.flags}" if mesh.devices > 1 else ""
    return as_run_by(result.engine) + layout + (f"; {result.network}" if result.network else "")


def verdict(result: Serving) -> Verdict:
    if result.offered_rate is None:
        carried = f"serves {per_second(result.requests_per_second)} requests/s"
    elif result.overloaded:
        offered, most = map(per_second, (result.offered_rate, result.capacity_rate))
        excess = f"{offered} requests/s arrive but only {most} are served"
        return Verdict(f"overloaded: {excess}, so the queue keeps growing", "bad")
    else:
        carried = f"keeps up with {per_second(result.offered_rate)} requests/s"
    if result.misses:
        return Verdict(f"{carried}, but misses {'its limits' if result.misses[1:] else 'a limit'}", "bad")
    if result.inaccurate:
        return Verdict(f"{carried}, but some of the times are guesses", "doubtful")
    return Verdict(f"{carried}, and meets its limits" if limits(result) else carried, "good")


def limits(result: Serving) -> str:
    given = (("time to first token", result.max_ttft_ns), ("time per output token", result.max_tpot_ns))
    return ", ".join(f"p99 {what} at most {format_time(limit)}" for what, limit in given if limit is not None)


def latencies(result: Serving) -> Iterator[tuple[str, Percentiles, str]]:
    """Each with its label and the range of its mean."""
    for label, key in (("first token", "ttft_ns"), ("per token", "tpot_ns"), ("whole request", "request_ns")):
        if times := getattr(result, key):
            yield label, times, _span(result, key)


def _span(result: Serving, key: str) -> str:
    return " to ".join(dict.fromkeys(map(format_time, result.ranges.get(key, ()))))


def capacity(result: Serving) -> Iterator[str]:
    most, highest = map(per_second, (result.capacity_rate, result.highest_rate))
    yield f"at most {most} requests/s, limited by {result.limited_by}"
    if not result.highest_rate:
        yield "the limits are missed at any rate"
    elif result.highest_rate < result.capacity_rate:
        yield f"the limits are met up to {highest} requests/s"


def details(result: Serving) -> Iterator[tuple[str, str]]:
    yield from _memory(result)
    yield from _simulation(result)


def _memory(result: Serving) -> Iterator[tuple[str, str]]:
    mesh = Mesh(**result.layout)
    fullest, device = (" on the fullest device", " per device") if mesh.devices > 1 else ("", "")
    yield "weights", format_bytes(result.weight_bytes) + fullest
    replica = " per replica" if mesh.dp > 1 else ""
    yield "KV cache", f"{result.cache_tokens:,} tokens{replica}, {format_bytes(result.cache_bytes)}{device}"
    if result.prefix_hit_share:
        yield "", f"{percent(result.prefix_hit_share)} of the prompt tokens hit the prefix cache"
    if result.preemptions:
        yield "", f"it fills up, which causes {counted(result.preemptions, 'preemption')}"


def _simulation(result: Serving) -> Iterator[tuple[str, str]]:
    run = f"{counted(result.requests, 'request')} in {format_time(result.duration_ns)}"
    span = f" (likely {span})" if " to " in (span := _span(result, "duration_ns")) else ""
    yield "simulated", f"{run}{span}, {counted(result.steps, 'step')}"
    tokens, sequences = (result.settings[key] for key in ("max_num_batched_tokens", "max_num_seqs"))
    yield "batching", f"a step has at most {tokens:,} tokens, from at most {sequences:,} requests"


def _ways_to_keep_up(result: Serving) -> Iterator[tuple[str, str]]:
    if result.overloaded or result.misses:
        yield "try", "`forerun recommend` with the same load and limits, to find devices that serve it"


def serving_summary(result: Serving, in_detail: bool = False) -> list[RenderableType]:
    times = [
        (label, *(format_time(times[key]) for key in _PERCENTILES), span)
        for label, times, span in latencies(result)
    ]
    tokens, requests = map(per_second, (result.output_tokens_per_second, result.requests_per_second))
    lines = [
        ("throughput", f"{tokens} output tokens/s and {requests} requests/s, averaged over the run"),
        *labelled("capacity", list(capacity(result))),
        *[("limits", limits(result))] * bool(limits(result)),
        *_ways_to_keep_up(result),
        *(details(result) if in_detail else _memory(result)),
        ("setup", setting(result)),
        *[("settings", flags(result.settings))] * in_detail,
        *note_lines(result.notes, in_detail),
    ]
    return [
        Text("\n").join([literal(title(result), "bold"), styled(verdict(result))]),
        table(("", *_PERCENTILES, "likely range of the mean"), times, left=(0, 5), whole=True),
        table((), lines),
    ]


def command(heading: str, command: str) -> RenderableType:
    """It is never wrapped, so that it can be copied."""
    lines = (heading, *(f"  {printable(line)}" for line in command.splitlines()))
    return Segments(Segment(f"{line}\n") for line in lines)


def _row(choice: Choice, is_priced: bool) -> list[str]:
    cost = "" if choice.cost_per_hour is None else f"{choice.cost_per_hour:,.2f}"
    return [
        _fleet(choice.devices, choice.device),
        *[cost] * is_priced,
        *(format_time(times["p99"]) if times else "" for times in (choice.ttft_ns, choice.tpot_ns)),
        f"{per_second(choice.capacity_rate)}/s",
        "yes" if choice.is_sure else "no",
        _choice_flags(choice),
    ]


def _choice_flags(choice: Choice) -> str:
    return f"{Mesh(**choice.layout).flags} {flags(choice.settings)}".strip()


def _doubts(result: Recommendation) -> Iterator[tuple[str, str]]:
    if result.choices[1:]:
        yield (
            "order",
            (
                "the first choice stays ahead even allowing for prediction error"
                if result.order_is_sure
                else "the top choices are within prediction error of each other, so measure them"
            ),
        )
    if not all(choice.is_sure for choice in result.choices[:_MOST_CHOICES]):
        yield "sure", '"no" means that it would miss the limits at the slow end of its likely range'
    if more := len(result.choices[_MOST_CHOICES:]):
        yield "choices", more_in_json(more)


def recommendation_summary(result: Recommendation, in_detail: bool = False) -> list[RenderableType]:
    notes = note_lines(result.notes, in_detail)
    if not result.choices:
        return [
            literal(f"{result.model}: none of these devices can serve this load", "bold red"),
            table((), notes),
        ]
    best, is_priced = result.choices[0], any(each.cost_per_hour is not None for each in result.choices)
    cost = "" if best.cost_per_hour is None else f", at {best.cost_per_hour:,.2f} per hour"
    headings = (
        "devices",
        *["per hour"] * is_priced,
        "p99 TTFT",
        "p99 TPOT",
        "saturates at",
        "sure",
        "flags",
    )
    rows = [_row(choice, is_priced) for choice in result.choices[:_MOST_CHOICES]]
    where = f"{_fleet(best.devices, best.device)} with {Mesh(**best.layout).flags}"
    lines = [*_doubts(result), *notes]
    return [
        literal(f"Serve {result.model} on {where}{cost}", "bold"),
        table(headings, rows, left=(0, len(headings) - 2, len(headings) - 1), whole=True),
        *[table((), lines)] * bool(lines),
        *[command("To launch it:", best.launch)] * bool(best.launch),
        command("To see the full prediction:", shlex.join(["forerun", *best.arguments])),
    ]
