"""The reference pages of the Python API and its results.

Signatures and docstrings are read from the source, so that every version of Python gives the same page.
"""

import ast
import inspect
import json
from collections.abc import Iterator
from dataclasses import is_dataclass
from functools import cache
from importlib import import_module
from pathlib import Path

import forerun
from forerun.cli.main import app
from scripts.manual.markdown import code, page, table

# It says which of a public class's attributes are public. All are, for a class that it does not list.
_RELEASED = json.loads((Path(__file__).parents[2] / "tests/released/surface.json").read_bytes())
_WIDTH = 100
_MADE_BY_USERS = {"Workload", "Node", "Op", "TensorSpec", "Cluster", "Device", "Link", "Costs"}
_COMMAND_OF = {
    "LoadOptions": "predict",
    "PricingOptions": "predict",
    "MeasureOptions": "measure",
    "ServingOptions": "serving",
}

# A name is forerun's own, or else the path of a class that users meet only as a value.
_API = {
    "Functions": "predict serving recommend sweep diff optimize run measure compare calibrate load "
    "load_cluster InputError",
    "Options": "estimate.options.LoadOptions estimate.options.PricingOptions api.measuring.MeasureOptions "
    "serve.asking.ServingOptions",
    "Graphs": "Workload Graph GraphBuilder graph_of Node Op TensorSpec",
    "Hardware": "Cluster Device Link",
    "Estimators and optimizers": "CostEstimator AnalyticalCostEstimator MeasuringCostEstimator CostModel "
    "Costs GraphOptimizer run_optimizers",
    "Rules for ops": "shape_rule work_rule work " + " ".join(f"work.{name}" for name in forerun.work.__all__),
    "Grappler's schedulers": "VirtualScheduler OpContext NodeState DeviceState ReadyNodeManager FIFOManager "
    "LIFOManager FirstReadyManager CompositeNodeManager PriorityReadyManager ready_node_manager "
    "SlackAnalysis GreedyScheduler PriorityScheduler Timeline",
}
_RESULTS = {
    "Predictions": "Prediction results.records.DeviceResult results.records.LinkResult "
    "results.records.NodeResult results.records.OutputResult results.records.Share results.what_if.WhatIf "
    "results.language.LanguageAnswer results.language.MemorySplit results.cost_graph.CostNode",
    "Training steps": "TrainingAnswer results.training.TimeSplit results.training.PeakMemory",
    "Serving a load": "Serving Recommendation results.serving.Choice",
    "Laying out training": "TrainingRecommendation results.layouts.TrainingChoice",
    "Diffs and sweeps": "Diff results.diff.Side results.diff.Difference results.diff.LayerDiff Sweep",
    "Plans": "Plan optimizers.driver.Attempt optimizers.driver.Optimized PlanRun plans.running.DeviceMemory",
    "Measurements": "Measurement Comparison results.comparison.Miss Calibration "
    "costs.calibrated.file.CurveSet costs.calibrated.file.Curve",
}


def _thing(path: str) -> object:
    module, _, name = path.rpartition(".")
    if module in ("", "work"):
        return getattr(forerun.work if module else forerun, name)
    return getattr(import_module(f"forerun.{module}"), name)


def _named(body: list[ast.stmt]) -> Iterator[tuple[str, ast.stmt, str]]:
    """Each definition with its docstring, which for an attribute is the string below it."""
    for node, below in zip(body, [*body[1:], None], strict=True):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node, ast.get_docstring(node) or ""
        elif isinstance(node, ast.AnnAssign | ast.Assign):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            text = below.value.value if isinstance(below, ast.Expr) else ""
            yield ast.unparse(target), node, inspect.cleandoc(text)


@cache
def _definitions(module: str) -> dict[str, tuple[ast.stmt, str]]:
    body = ast.parse(inspect.getsource(import_module(module))).body
    return {name: (node, text) for name, node, text in _named(body)}


def _members(owner: type) -> dict[str, tuple[ast.stmt, str]]:
    """With those that it inherits, unless their class has a section of its own."""
    found = {}
    for base in owner.__mro__:
        has_section = base.__name__ in forerun.__all__ or base is forerun.work.Work
        if base.__module__.startswith("forerun.") and (base is owner or not has_section):
            for name, node, text in _named(_definitions(base.__module__)[base.__name__][0].body):
                own_node, own_text = found.get(name, (node, ""))
                found[name] = own_node, own_text or text
    return found


def _parameters(function: ast.FunctionDef) -> list[str]:
    def shown(argument: ast.arg, default: ast.expr | None) -> str:
        return argument.arg + (f"={ast.unparse(default)}" if default else "")

    stated = function.args
    defaults = [None] * (len(stated.args) - len(stated.defaults)) + stated.defaults
    parameters = [shown(*pair) for pair in zip(stated.args, defaults, strict=True) if pair[0].arg != "self"]
    if stated.vararg or stated.kwonlyargs:
        parameters.append(f"*{stated.vararg.arg if stated.vararg else ''}")
    parameters += [shown(*pair) for pair in zip(stated.kwonlyargs, stated.kw_defaults, strict=True)]
    return [*parameters, f"**{stated.kwarg.arg}"] if stated.kwarg else parameters


def _call(name: str, parameters: list[str], result: str = "") -> str:
    end = f") -> {result}" if result else ")"
    if len(line := f"forerun.{name}({', '.join(parameters)}{end}") > _WIDTH:
        line = "\n".join([f"forerun.{name}(", *(f"    {each}," for each in parameters), end])
    return f"```py\n{line}\n```"


def _type(annotation: ast.expr | None) -> str:
    if isinstance(annotation, ast.Subscript) and ast.unparse(annotation.value) in ("_Deferred", "ClassVar"):
        annotation = annotation.slice
    # In a table, a bar inside code cannot be written in a way that both GitHub and the site read.
    return ast.unparse(annotation).strip("'").replace(" | ", " or ") if annotation else ""


def _member(name: str, node: ast.stmt) -> tuple[str, str]:
    """How it is written, and its type."""
    if not isinstance(node, ast.FunctionDef):
        return code(name), _type(getattr(node, "annotation", None))
    is_property = any("property" in ast.unparse(each) for each in node.decorator_list)
    return code(name if is_property else f"{name}({', '.join(_parameters(node))})"), _type(node.returns)


def _constructor(owner: type, public: list[str]) -> list[str]:
    """The parameters of a class that users make themselves."""
    if function := _members(owner).get("__init__"):
        return _parameters(function[0])
    if not is_dataclass(owner) or not (
        owner.__name__ in _MADE_BY_USERS or issubclass(owner, forerun.work.Work)
    ):
        return []
    parameters = []
    for each in inspect.signature(owner).parameters.values():
        if each.name in public or each.name == "moved_bytes":
            if each.kind is each.KEYWORD_ONLY and "*" not in parameters:
                parameters.append("*")
            default = "" if each.default is each.empty else f"={each.default!r}".replace("<factory>", "...")
            parameters.append(each.name + default)
    return parameters


def _flag_help(owner: type, name: str) -> str:
    """An option that has no docstring is described by its flag."""
    if not (command := _COMMAND_OF.get(owner.__name__)):
        return ""
    for option in app.get_command(None, command).params:
        if name in (option.name, f"{option.name}s", f"{option.name}es"):
            return f"{code(option.opts[0])}: {option.help.removesuffix(' Can be repeated.')}"
    return ""


def _class(path: str, owner: type) -> Iterator[str]:
    members, released = _members(owner), _RELEASED.get(path)
    public = [name for name in members if name[0] != "_" and name in (released or members)]
    public = [name for name in public if name != "model_config"]  # pydantic's
    if parameters := _constructor(owner, public):
        yield _call(path, parameters)
    yield _definitions(owner.__module__)[owner.__name__][1]
    own_bases = [base for base in owner.__mro__ if base.__module__.startswith("forerun.")]
    if bases := [base.__name__ for base in own_bases[1:] if base.__name__ in forerun.__all__]:
        yield f"It has all that [`{bases[0]}`](#{bases[0].lower()}) has."
    given = {each.split("=")[0] for each in parameters}
    rows, others = [], []
    for name in public:
        shown, kind = _member(name, members[name][0])
        if text := members[name][1] or _flag_help(owner, name):
            rows.append((shown, kind and code(kind), text))
        elif name not in given:
            others.append(shown)
    yield table(("Name", "Type", "Meaning"), rows)
    # What is left is set in `__init__`, or comes from a library's class.
    known = given.union(*map(_members, own_bases))
    if others := others + [code(name) for name in released or () if name not in known]:
        yield f"It {'also has' if rows or parameters else 'has'} {', '.join(others)}."


def _entry(path: str) -> Iterator[str]:
    thing = _thing(path)
    yield f"### {path if path.startswith('work.') else path.rpartition('.')[2]}"
    if inspect.isclass(thing):
        yield from _class(path, thing)
    elif inspect.ismodule(thing):
        yield inspect.getdoc(thing)
    else:
        node, text = _definitions(thing.__module__)[path]
        if inspect.isroutine(thing):
            yield _call(path, _parameters(node), _type(node.returns))
        else:  # a registry
            yield _call(path, _parameters(_members(type(thing))["__call__"][0]))
        yield text


def _sections(sections: dict[str, str]) -> Iterator[str]:
    for title, paths in sections.items():
        yield f"## {title}"
        for path in paths.split():
            yield from _entry(path)


def python() -> str:
    return page("Python API", inspect.getdoc(forerun).partition("\n\n")[2], *_sections(_API))


def results() -> str:
    introduction = inspect.getdoc(import_module("forerun.results")).partition("\n\n")[2]
    return page("Results and JSON", introduction, *_sections(_RESULTS))
