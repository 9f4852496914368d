"""Write a plan's folder, which needs nothing outside it."""

import hashlib
import json
import logging
import shutil
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from pkgutil import resolve_name

from forerun.collector import collector_paused
from forerun.costs.calibrated.stored import own_calibration
from forerun.errors import InputError
from forerun.estimate.estimator import estimate
from forerun.estimate.options import Options
from forerun.estimate.pricing import PricingChoice
from forerun.files import user_path
from forerun.graph.graph import Graph
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Device
from forerun.hardware.local import LOCAL, processor_name
from forerun.optimizers.interface import figure
from forerun.passes.driver import bind
from forerun.passes.engines import UNFUSED
from forerun.passes.loading import changes_the_model
from forerun.plans.files import ORIGINAL, HfFiles, ModelFiles, TaskFiles, TorchFiles
from forerun.plans.location import PLAN_FILE, check_plan_destination, files_in, replacing
from forerun.plans.plan import Plan
from forerun.plans.reading import ModelFile, PlanFile, read_plan
from forerun.results.prediction import outcome_of

_FROM_THE_PLAN = (
    *("model", "goal", "unit", "before", "after", "lower_bound", "optimal", "scope"),
    *("device_map", "placement", "order"),
)

_WITH_STAGES = {"onnx": "onnx_files:OnnxFiles", "tensorflow": "tensorflow_files:TensorFlowFiles"}


@collector_paused()
def write_plan(plan: Plan, folder: Path, portable: bool, pages: Mapping[str, str]) -> None:
    """`pages` has the text of reports, by name. They are replaced with the plan that they describe."""
    given, workload, model_format = plan._given, plan.workload, plan._given.format
    options, files = workload.options, files_for(model_format)
    read = [plan._source, options.costs, *(device.calibration for device in workload.cluster.devices)]
    check_plan_destination(folder, [*read, *(given.model.files() if given.model else ())])
    if not given.is_architecture and (flag := changes_the_model(given.bindings)):
        raise InputError(
            f"a plan holds the model as it is stored, so convert the file instead of giving {flag}"
        )
    with replacing(folder) as new:
        if model_format == "tasks":  # the placed graph holds all that the given one does
            original, rewritten = _written(files, workload, new / "tasks.json", new), None
        else:
            original, rewritten = _original(files, given, new), None
            if not _same_nodes(workload.graph, given.graph):
                rewritten = _written(files, plan._searched, new / f"rewritten{files.suffix}", new)
        stages, tied_to = files.stages(plan, new, portable)
        costs_name = outcome_of(plan.prediction_after).model.name
        costs, costs_file = _kept_costs(options.costs, costs_name, new)
        devices = _kept_devices(plan, new, calibrated="calibrated" in costs_name)
        for name, text in pages.items():
            (new / name).write_text(text, "utf-8")
        document = PlanFile(
            model_format=model_format,
            **{key: getattr(plan, key) for key in _FROM_THE_PLAN},
            original=original,
            rewritten=rewritten,
            devices=devices,
            links=list(workload.cluster.links),
            processor=processor_name() if any(device.like == LOCAL for device in devices) else None,
            engine=given.bindings.engine or ("" if given.model else UNFUSED),
            costs=costs,
            costs_file=costs_file,
            probe=options.probe,
            runtime_graph=options.pricing(workload, workload.cluster).runtime_graph,
            policy=workload.policy,
            keeps_order=workload.keeps_order,
            tied_to=tied_to,
            stages=stages,
            files=files_in(new),
        )
        (new / PLAN_FILE).write_text(
            json.dumps(document.sealed().model_dump(mode="json"), indent=1) + "\n", "utf-8"
        )
        if not (rewritten or original).as_read and not (model_format == "tasks" and given.model):
            _check_reads_back(plan, new)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _original(files: ModelFiles, given: Workload, folder: Path) -> ModelFile:
    (folder / ORIGINAL).mkdir()
    if given.model and _is_as_read(given) and (copy := files.copy(given, folder / ORIGINAL)):
        digest = sha256(copy) if copy.is_file() else None
        return ModelFile(file=copy.relative_to(folder).as_posix(), sha256=digest, bindings=given.bindings)
    return _written(files, given, folder / ORIGINAL / f"model{files.suffix}", folder)


def _written(files: ModelFiles, workload: Workload, path: Path, folder: Path) -> ModelFile:
    bindings = files.write(workload, path)
    name = path.relative_to(folder).as_posix()
    return ModelFile(file=name, sha256=sha256(path), bindings=bindings, as_read=False)


def _is_as_read(workload: Workload) -> bool:
    assert workload.model
    read = bind(workload.model, workload.bindings)
    same_ends = (*workload.feeds, "", *workload.fetches) == (*read.feeds, "", *read.fetches)
    return same_ends and _same_nodes(workload.graph, read.graph)


def _same_nodes(first: Graph, second: Graph) -> bool:
    """Whatever their devices and their order."""

    def nodes(graph: Graph) -> Counter[object]:
        ops = {op: (op.domain, op.type, repr(op.attributes), op.outputs, repr(op.work)) for op in graph.ops}
        return Counter((n.name, ops[n.op], n.inputs, n.outputs, n.after, n.repeats) for n in graph)

    return first.structure is second.structure or (
        len(first) == len(second) and nodes(first) == nodes(second)
    )


def _kept_costs(costs: PricingChoice, name: str, folder: Path) -> tuple[str, str | None]:
    """A name or a file that will give the same prices after this machine has been calibrated anew."""
    if not isinstance(costs, str | PathLike):
        return name, None
    if (path := user_path(costs)).is_file() and (isinstance(costs, PathLike) or costs != name):
        shutil.copyfile(path, folder / "costs.json")
        return name, "costs.json"
    return "roofline" if name == "roofline" else str(costs), None


def _kept_devices(plan: Plan, folder: Path, *, calibrated: bool) -> list[Device]:
    """With their calibrations, this machine's included, copied into the plan."""
    copies: dict[Path, Path] = {}
    devices = []
    for device in plan.workload.cluster.devices:
        path = device.calibration or (own_calibration(plan._given, device) if calibrated else None)
        if path and path.is_file() and path not in copies:
            copies[path] = Path(f"calibration-{len(copies)}.json")
            shutil.copyfile(path, folder / copies[path])
        devices.append(replace(device, calibration=copies.get(path) if path else None))
    return devices


def _check_reads_back(plan: Plan, folder: Path) -> None:
    """A graph that was built or rewritten in Python may hold what no file can."""
    try:
        saved = read_plan(folder)
        read = estimate(saved.workload(), saved.cluster, Options(chosen=plan.workload.options.chosen))
    except InputError as error:
        raise InputError(f"the graph cannot be written as a model that reads back: {error}") from None
    if (found := figure(read, plan.goal)) != plan.after:
        logging.getLogger("forerun").warning(
            "a file cannot hold all of this graph: the written plan is predicted at %s %s, not %s",
            *(f"{found:,}", plan.unit, f"{plan.after:,}"),
        )


def files_for(model_format: str) -> ModelFiles:
    if model_format in _WITH_STAGES:  # these import their format's library
        files: ModelFiles = resolve_name(f"forerun.plans.{_WITH_STAGES[model_format]}")()
        return files
    return {"torch": TorchFiles, "hf": HfFiles, "tasks": TaskFiles}.get(model_format, ModelFiles)()
