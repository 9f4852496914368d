"""Which rendering each kind of result gets. All but a prediction's text is imported late, to start sooner."""

from collections.abc import Sequence
from typing import Any

from rich.console import RenderableType

from forerun.report import wording
from forerun.report.summary import summary
from forerun.report.terminal import rendered, table
from forerun.results.prediction import Prediction, outcome_of
from forerun.results.stepped import SteppedPrediction

_MOST_NODES_IN_A_NOTEBOOK = 100_000
_MOST_WARNINGS = 20


def text(result: Any) -> str:
    """With the warnings, which a command gives on standard error."""
    warnings = [("warning", warning) for warning in result.warnings[:_MOST_WARNINGS]]
    return rendered(*blocks(result), table((), warnings))


def blocks(result: Any, on: str | None = None, details: bool = False) -> list[RenderableType]:
    if isinstance(result, Prediction):
        return summary(result, on or wording.target(result.devices), details)
    from forerun.report.comparison import comparison_summary
    from forerun.report.diffs import diff_summary
    from forerun.report.layouts import layouts_summary
    from forerun.report.serving import recommendation_summary, serving_summary
    from forerun.report.sweeps import sweep_summary
    from forerun.results.comparison import Comparison
    from forerun.results.diff import Diff
    from forerun.results.layouts import TrainingRecommendation
    from forerun.results.serving import Recommendation, Serving
    from forerun.results.sweep import Sweep

    match result:
        case Comparison():
            return comparison_summary(result, details)
        case Diff():
            return diff_summary(result, details)
        case Sweep():
            return sweep_summary(result, details)
        case Serving():
            return serving_summary(result, details)
        case Recommendation():
            return recommendation_summary(result, details)
        case TrainingRecommendation():
            return layouts_summary(result, details)
    from forerun.plans.running import PlanRun
    from forerun.report.plans import plan_summary, run_summary

    if isinstance(result, PlanRun):
        return run_summary(result)
    return plan_summary(result, wording.target(result.devices), None, details)


def page(result: Any, breaches: Sequence[str] = ()) -> str:
    """`breaches` are why the command fails."""
    from forerun.report.html.report import report, serving_report, sweep_report
    from forerun.results.serving import Serving
    from forerun.results.sweep import Sweep

    if isinstance(result, Serving):
        return serving_report(result, breaches)
    return sweep_report(result, breaches) if isinstance(result, Sweep) else report(result, breaches)


def notebook_page(result: Any) -> str | None:
    """None, so that the notebook falls back on text, for a result that would bloat its file."""
    from forerun.report.html.page import framed
    from forerun.report.html.report import node_count
    from forerun.results.serving import Serving
    from forerun.results.sweep import Sweep

    is_small = isinstance(result, Sweep | Serving) or node_count(result) <= _MOST_NODES_IN_A_NOTEBOOK
    if isinstance(result, SteppedPrediction):
        is_small &= len(outcome_of(result).graph) <= _MOST_NODES_IN_A_NOTEBOOK
    return framed(page(result)) if is_small else None
