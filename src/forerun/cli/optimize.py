"""`forerun optimize` and `forerun run`."""

from pathlib import Path
from typing import Annotated

from click.exceptions import Exit

from forerun.cli import options
from forerun.cli.limits import Limits, fail_on
from forerun.cli.output import Report, claim, print_result, write_report
from forerun.cli.parameters import Argument, Option
from forerun.errors import InputError
from forerun.files import user_path
from forerun.units import format_bytes


def optimize(
    model: options.Model,
    *,
    goal: Annotated[
        str, Option(metavar="GOAL", help="What to optimize: latency, throughput or memory.")
    ] = "latency",
    on: options.On = None,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="PLAN_DIR", help="Write the plan and its models to this folder."),
    ] = None,
    time_limit: Annotated[
        str | None,
        Option(
            metavar="SECONDS",
            help="How long to search. The default is 5 seconds, or no limit with --iterations.",
        ),
    ] = None,
    seed: Annotated[
        int,
        Option(
            least=0,
            metavar="N",
            help="The random seed. With --iterations, the same seed gives the same plan.",
        ),
    ] = 0,
    iterations: Annotated[
        int | None, Option(least=0, metavar="N", help="Stop the search after this many moves.")
    ] = None,
    unrestricted: Annotated[
        bool,
        Option(help="With --goal throughput, also try splits in which data returns to an earlier device."),
    ] = False,
    optimizer: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="Run a graph optimizer before the search: prune, identity, cse or a plug-in. Can be "
            "repeated.",
        ),
    ] = None,
    portable: Annotated[
        bool,
        Option(
            help="Write the plan with the model's own nodes, never with the graph as ONNX Runtime rewrote it."
        ),
    ] = False,
    binding: options.Binding,
    pricing: options.Pricing,
    limits: Limits,
    report: Report = None,
    details: options.Details = False,
    as_json: options.Json = False,
) -> None:
    """Search for a better placement, pipeline split or op order.

    The result is a plan, with a lower bound that shows how far from optimal it can be. Save it with -o,
    then simulate it with `forerun predict` or run it with `forerun run`.
    """
    from rich.console import Console

    from forerun.api.optimizing import optimize
    from forerun.optimizers.interface import goal_named, shortfalls
    from forerun.plans.location import check_plan_destination, page_name_in
    from forerun.plans.writing import write_plan
    from forerun.report.plans import plan_summary, search_progress
    from forerun.report.results import page

    if portable and not output:
        raise InputError("--portable says how a plan is written, so it needs -o PLAN_DIR")
    if output:
        check_plan_destination(user_path(output), (model, on, pricing.costs))
    page_name = report and output and page_name_in(user_path(output), user_path(report))
    claim({"--report": None if page_name else report}, folder=output)
    with limits.failing_without_room(), search_progress(goal_named(goal)) as show_progress:
        plan = optimize(
            model,
            on,
            goal=goal,
            time_limit=None if time_limit is None else options.seconds("--time-limit", time_limit),
            seed=seed,
            iterations=iterations,
            contiguous=not unrestricted,
            optimizers=optimizer or (),
            on_progress=show_progress,
            **pricing.options(),
            **binding.options(),
        )
    breaches = [
        f"the best plan found does not fit: {device} is {format_bytes(size)} short"
        for device, size in shortfalls(plan.prediction_after).items()
    ] + limits.breaches(plan.prediction_after)
    if output:
        with Console(stderr=True).status("writing the plan"):
            pages = {page_name: page(plan, breaches)} if page_name else {}
            write_plan(plan, user_path(output), portable, pages)
    write_report(None if page_name else report, plan, breaches)
    print_result(plan, as_json, lambda: plan_summary(plan, on, output, details))
    fail_on(breaches)
    if not plan.fits:
        raise Exit(1)


def run(
    plan: Annotated[Path, Argument(metavar="PLAN_DIR", help="A plan's folder, or its plan.json.")],
    *,
    steps: options.Steps = None,
    inputs: options.Inputs = None,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT,
    must_fit: Annotated[
        bool, Option(help="Exit with 1 unless each device's measured memory is within its capacity.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Run a saved plan on this machine and measure it.

    The plan's outputs are checked against those of the original model, and the command exits with 1 if they
    differ.
    """
    from rich.console import Console

    from forerun.api.optimizing import run
    from forerun.report.plans import run_summary

    seconds = options.seconds("--timeout", timeout)
    with Console(stderr=True).status("reading") as status:
        result = run(plan, steps=steps, inputs=inputs, timeout=seconds, on_progress=status.update)
    print_result(result, as_json, lambda: run_summary(result))
    differing = [check.name for check in result.outputs if check.matches is False]
    breaches = [f'output "{name}" differs from the original model\'s' for name in differing]
    for name, device in result.devices.items() if must_fit else ():
        if device.measured_bytes is None:
            breaches.append(f"--must-fit cannot be checked, since the memory of {name} was not measured")
        elif not device.fits:
            taken, capacity = format_bytes(device.measured_bytes), format_bytes(device.capacity_bytes)
            breaches.append(f"the plan does not fit on {name}: it took {taken} of {capacity}")
    fail_on(breaches)
