"""`forerun predict` and `forerun diff`."""

from typing import Annotated

from forerun.cli import options
from forerun.cli.limits import AllowInaccurate, Limits, MustFit, Thresholds, fail_on, unfit
from forerun.cli.output import Outputs, print_json, say
from forerun.cli.parameters import Argument, Option
from forerun.cli.training import Price, Tokens, Training
from forerun.errors import InputError


def predict(
    model: options.Model,
    *,
    on: options.On = None,
    binding: options.Binding,
    training: Training,
    pricing: options.Pricing,
    tokens: Tokens = None,
    price: Price = None,
    limits: Limits,
    outputs: Outputs,
) -> None:
    """Predict a model's latency and memory without running it.

    The summary gives the latency with its likely range, whether the model fits, and where the time goes.
    For example: forerun predict model.onnx --on h100-sxm --dim batch=8
    """
    from forerun.api.predicting import predict

    outputs.claim()
    prediction = predict(
        model, on, tokens=tokens, price=price, **pricing.options(), **binding.options(), **training.options()
    )
    breaches = limits.breaches(prediction)
    outputs.give(prediction, breaches, on)
    fail_on(breaches)


_SIDE = (
    "The baseline: a model, a plan, a profile from `measure -o`, or the saved --json output of predict or "
    "measure."
)


def diff(
    old: Annotated[str, Argument(metavar="OLD", help=_SIDE)],
    new: Annotated[
        str, Argument(metavar="NEW", help="What to compare with the baseline, in any of the same forms.")
    ],
    *,
    on: options.On = None,
    binding: options.Binding,
    training: Training,
    pricing: options.Pricing,
    thresholds: Thresholds,
    must_fit: MustFit = False,
    allow_inaccurate: AllowInaccurate = False,
    markdown: Annotated[bool, Option(help="Print Markdown for a pull request comment.")] = False,
    details: options.Details = False,
    as_json: options.Json = False,
) -> None:
    """Show how latency, memory and FLOPs changed between two models.

    A threshold such as --max-latency-increase 5% makes the command exit with 1 on a regression, so it can
    gate a CI job. The changes are given in total and by layer.
    """
    if markdown and as_json:
        raise InputError("--markdown and --json both print to standard output; choose one")
    allowances = thresholds.allowances()

    from forerun.api.diffing import diff
    from forerun.report.diffs import diff_markdown, diff_summary
    from forerun.report.terminal import show

    result = diff(old, new, on, **pricing.options(), **binding.options(), **training.options())
    breaches = [breach for allowance in allowances if (breach := allowance.breach(result, allow_inaccurate))]
    if must_fit:
        breaches += unfit([result.new.fit_fault])
    for warning in result.warnings:
        say("warning", warning)
    if as_json or markdown:
        for mismatch in result.mismatches:
            say("warning", f"not comparable: {mismatch}")
    if as_json:
        print_json(result.to_dict() | {"breaches": breaches})
    elif markdown:
        print(diff_markdown(result, breaches))
    else:
        show(*diff_summary(result, details))
    fail_on(breaches)
