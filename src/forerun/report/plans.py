"""A plan, its search and its run on one screen."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from rich.console import Console, RenderableType
from rich.progress import BarColumn, TextColumn, TimeElapsedColumn
from rich.progress import Progress as Display
from rich.table import Table
from rich.text import Text

from forerun.errors import some_of
from forerun.files import user_path
from forerun.optimizers.interface import shortfalls
from forerun.plans.plan import Plan
from forerun.plans.running import PlanRun
from forerun.report.summary import Line
from forerun.report.terminal import literal, shortened, table
from forerun.report.wording import note_lines
from forerun.search import Goal, Progress
from forerun.units import format_bytes, format_time

_FIGURES = {"latency": "latency", "throughput": "time per run", "memory": "peak memory"}
_MOST_ROWS = 16
_LOG_EVERY_S = 2.0


def _formatted(amount: float, goal: Goal) -> str:
    return format_bytes(amount) if goal == "memory" else format_time(amount)


@contextmanager
def search_progress(goal: Goal) -> Iterator[Callable[[Progress], None]]:
    """On standard error: a bar in a terminal, and elsewhere a line every few seconds."""
    console, due = Console(stderr=True), time.monotonic() + _LOG_EVERY_S
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    display = Display(*columns, console=console, transient=True, redirect_stdout=False)
    task = display.add_task("reading and pricing", total=None)

    def report(progress: Progress) -> None:
        nonlocal due
        best = "nothing fits yet" if progress.value is None else f"best {_formatted(progress.value, goal)}"
        hint = "Ctrl-C keeps the best so far" if progress.fraction < 1 else "predicting the plan"
        line = f"{best}, lower bound {_formatted(progress.lower_bound, goal)}; {hint}"
        display.update(task, description=line, total=1, completed=progress.fraction)
        if not console.is_terminal and time.monotonic() > due:
            due = time.monotonic() + _LOG_EVERY_S
            print(f"forerun: searching, {progress.fraction:.0%}: {line}", file=sys.stderr, flush=True)

    with display if console.is_terminal else nullcontext():
        yield report


def plan_summary(
    plan: Plan, target: str | None, folder: Path | None, details: bool = False
) -> list[RenderableType]:
    title = f"{plan.model} on {target or ', '.join(plan.devices)}, optimized for {_FIGURES[plan.goal]}"
    lines = list(plan_lines(plan, details))
    if folder:
        has_models = any(path.suffix in (".onnx", ".pb") for path in user_path(folder).iterdir())
        runs = ", and `forerun run` runs it" if has_models else ""
        lines.append(("plan", f"written to {folder}; `forerun predict` simulates it{runs}"))
    blocks: list[RenderableType] = [literal(title, "bold"), table((), lines)]
    return [*blocks, _devices(plan)] if len(plan.devices) > 1 or not plan.fits else blocks


def _change(before: int, after: int, goal: Goal) -> str:
    if after >= before:
        return "no change" if after == before else f"{after / max(before, 1) - 1:.0%} worse"
    if goal == "memory" or not after:
        return f"{_formatted(before - after, goal)} less, {1 - after / before:.1%}"
    if before < 1.01 * after:
        return f"{_formatted(before - after, goal)} less"
    return f"{before / after:.2f} times {'the throughput' if goal == 'throughput' else 'as fast'}"


def plan_lines(plan: Plan, details: bool = True) -> Iterator[Line]:
    goal = plan.goal
    before = _formatted(plan.before, goal)
    yield "before", before if plan.prediction_before.fits else f"{before}, but it does not fit"
    after = literal(_formatted(plan.after, goal), "bold")
    after.append(f" ({_change(plan.before, plan.after, goal)})", "not bold")
    if goal == "throughput":
        rate = f"{1e9 / plan.after:,.1f} runs/s, " if plan.after else ""
        after.append(f"; {rate}each taking {format_time(plan.prediction_after.latency_ns)}", "not bold")
    yield "after", after
    within = f" among {plan.scope}" if plan.scope else ""
    bound = literal(f"{_formatted(plan.lower_bound, goal)}{within}: ")
    if plan.optimal:
        yield (
            "lower bound",
            bound
            + literal(
                "the model is already optimal" if plan.after == plan.before else "this plan is optimal",
                "green",
            ),
        )
    elif any(each.peak_bytes <= plan.lower_bound for each in plan.suggestions):
        yield (
            "lower bound",
            bound + literal("the order is already optimal; only the option below saves more", "green"),
        )
    else:
        share = f"{plan.gap:.1%}" if plan.gap >= 0.001 else "0.1%"
        yield "lower bound", bound + literal(f"no plan can improve on this one by more than {share}")
    for each in plan.suggestions:
        saved, peak = format_bytes(plan.after - each.peak_bytes), format_bytes(each.peak_bytes)
        yield "try", f"the session option {each.option} would save {saved}, for a peak of {peak}"
    if plan.device_map and len(plan.devices) > 1:
        yield "device_map", _modules_by_device(plan.device_map)
    if plan.method != "start":
        yield "found by", plan.method
    if plan.interrupted:
        yield "note", literal("the search was interrupted; this is its best plan so far", "yellow")
    verdicts: dict[str, str] = {}
    for attempt in plan.attempts:
        if attempt.optimizer != plan.goal and verdicts.get(attempt.optimizer) != "kept":
            verdicts[attempt.optimizer] = attempt.verdict
    if verdicts:
        yield "optimizers", "; ".join(f"{name}: {verdict}" for name, verdict in verdicts.items())
    yield from note_lines(plan.notes, details)


def _modules_by_device(device_map: dict[str, int | str]) -> str:
    """Numbered layers that follow each other are one entry."""
    runs: dict[int | str, list[list[str]]] = {}
    for module, device in device_map.items():
        own, (stem, _, number) = runs.setdefault(device, []), module.rpartition(".")
        if number.isdecimal() and own and own[-1][-1] == f"{stem}.{int(number) - 1}":
            own[-1].append(module)
        else:
            own.append([module])

    def entry(run: list[str]) -> str:
        return run[0] if len(run) == 1 else f"{run[0]}-{run[-1].rpartition('.')[2]}"

    return "; ".join(f"{device}: {some_of(map(entry, own))}" for device, own in runs.items())


def _devices(plan: Plan) -> Table:
    after, nodes = plan.prediction_after, Counter(plan.placement.values())
    span_ns, short = (after.interval_ns if plan.goal == "throughput" else after.latency_ns), shortfalls(after)
    devices = sorted(after.devices.items(), key=lambda item: (item[1].fits, not nodes[item[0]]))
    links = sorted(after.links.items(), key=lambda item: -item[1].busy_ns)

    def busy(busy_ns: int) -> tuple[str, str]:
        return format_time(busy_ns), f"{busy_ns / (span_ns or 1):.0%}"

    rows: list[tuple[str | Text, ...]] = []
    for name, device in devices[:_MOST_ROWS]:
        room: str | Text = f"of {format_bytes(device.capacity_bytes)}" if device.capacity_bytes else ""
        if name in short:
            room = literal(f"{format_bytes(short[name])} short", "bold red")
        peak = format_bytes(device.peak_bytes)
        rows.append((shortened(name), f"{nodes[name]:,}", *busy(device.busy_ns), peak, room))
    rows += [
        (shortened(name), "", *busy(link.busy_ns), format_bytes(link.bytes), "sent")
        for name, link in links[:4]
    ]
    if hidden := len(devices) + len(links) - len(rows):
        rows.append((f"and {hidden} more",))
    share = "when pipelined" if plan.goal == "throughput" else ""
    return table(("device", "nodes", "busy", share, "peak memory", ""), rows, left=(0, 5))


def run_summary(result: PlanRun) -> list[RenderableType]:
    def row(label: str, predicted: int, measured: int | None) -> list[str]:
        miss = f"{predicted / measured - 1:+.0%}" if measured and result.comparable else ""
        seen = "" if measured is None else _formatted(measured, result.goal)
        return [label, _formatted(predicted, result.goal), seen, miss]

    rows = [row("original", result.predicted_before, result.measured_before)]
    rows.append(row("plan", result.predicted, result.measured))
    lines = list(_outputs(result))
    if result.measured and result.measured_before:
        change = _change(result.measured_before, result.measured, result.goal)
        lines.append(("the plan", f"{change}, as measured"))
    if not result.comparable:
        lines.append(("note", literal("these are not the devices that the plan was predicted for", "yellow")))
    title = f"{result.model} in {result.stages} stage{'s' * (result.stages != 1)}, on this machine"
    headings = (_FIGURES[result.goal], "predicted", "measured", "error" if result.comparable else "")
    return [literal(title, "bold"), table(headings, rows), table((), lines), *_memory(result)]


def _memory(result: PlanRun) -> Iterator[Table]:
    verdicts = {
        True: ("fits", "green"),
        False: ("does not fit", "bold red"),
        None: ("not measured", "yellow"),
    }
    rows: list[list[str | Text]] = []
    worst_first = sorted(result.devices.items(), key=lambda item: item[1].fits is not False)
    for name, device in worst_first[:_MOST_ROWS]:
        sizes = device.predicted_bytes, device.measured_bytes, device.capacity_bytes
        written = ("" if size is None else format_bytes(size) for size in sizes)
        rows.append([shortened(name), *written, literal(*verdicts[device.fits])])
    if rows:
        yield table(("memory", "predicted", "measured", "capacity", ""), rows, left=(0, 4))


def _outputs(result: PlanRun) -> Iterator[Line]:
    error = max((check.error or 0 for check in result.outputs), default=0)
    if not result.outputs_match:
        yield "outputs", literal("differ from the original's", "bold red")
    elif not any(check.matches for check in result.outputs):
        yield "outputs", literal("could not be checked", "yellow")
    else:
        yield "outputs", literal(f"match, within {error:.1e}" if error else "match exactly", "green")
    for check in [check for check in result.outputs if check.remark or not check.matches][:_MOST_ROWS]:
        size = f"differs by {check.error:.2g} of its largest value" if check.error else ""
        remark = (check.matches is False and size) or check.remark or "differs"
        yield "", f"{shortened(check.name)}: {remark}"
