"""plan.json, and how a plan's folder is read back as a placed and ordered workload."""

import hashlib
import json
from collections import Counter
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, GetPydanticSchema
from typing_extensions import TypedDict

from forerun.errors import InputError, suggest
from forerun.estimate.estimator import is_all_cpus
from forerun.estimate.options import Options, PlannedWorkload
from forerun.files import about, is_beside
from forerun.formats.open import open_model
from forerun.graph.graph import Graph
from forerun.graph.workload import Bindings, Policy, Workload
from forerun.hardware.cluster import MAX_DEVICES, Cluster, Device, Link
from forerun.hardware.local import core_count
from forerun.optimizers.projection import arranged, idle_weight_devices, only_holds, own_nodes
from forerun.overwriting import note_inputs
from forerun.passes.driver import bind
from forerun.passes.engines import UNFUSED
from forerun.plans.location import PLAN_FILE, WRITER, plan_folder
from forerun.runtimes.pipeline import Stage
from forerun.search import Goal
from forerun.validation import read_stored

_MOST_BYTES = 2 << 30


def inside(name: str) -> str:
    path = PurePosixPath(name.replace("\\", "/"))
    if path.is_absolute() or Path(name).anchor or ".." in path.parts or not path.parts or "\0" in name:
        raise InputError(f'"{name}" is not a file in the plan\'s folder')
    return name


_File = Annotated[str, AfterValidator(inside)]
_Figure = Annotated[int, Field(ge=0)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")


class ModelFile(_Record):
    """A model in the plan's folder."""

    file: _File
    sha256: str | None = None
    """Of a single file. External weights are left out."""
    bindings: Bindings = Bindings()
    as_read: bool = True
    """False if forerun wrote the file, which then lacks the nodes that no fetch needs."""


_Threads = Annotated[int, Field(ge=0, le=4096)]
# By the names that ONNX Runtime and TensorFlow give them.
_SessionOptions = TypedDict(
    "_SessionOptions",
    {
        "graph_optimization_level": Literal["ORT_ENABLE_ALL", "ORT_DISABLE_ALL"],
        "execution_order": Literal["DEFAULT", "PRIORITY_BASED"],
        "enable_mem_reuse": bool,
        "intra_op_num_threads": _Threads,
        "session.intra_op.allow_spinning": Literal["0", "1"],
        "device_count": dict[str, Annotated[int, Field(ge=0, le=MAX_DEVICES)]],
        "inter_op_parallelism_threads": _Threads,
        "intra_op_parallelism_threads": _Threads,
    },
    total=False,
)


class StageFile(_Record):
    file: _File
    device: str
    inputs: list[str]
    outputs: list[str]
    session_options: Annotated[dict[str, Any], GetPydanticSchema(lambda _, of: of(_SessionOptions))] = {}


class Tie(_Record):
    """Stages cut from a runtime's own rewriting hold kernels and layouts that it chose for one processor."""

    runtime: str
    version: str
    processor: str


class PlanFile(_Record):
    format: Literal["forerun-plan"] = "forerun-plan"
    version: int = 1
    model: str
    model_format: str
    goal: Goal
    unit: str
    before: _Figure
    after: _Figure
    lower_bound: _Figure
    optimal: bool
    scope: str = ""
    original: ModelFile
    rewritten: ModelFile | None = None
    """The model that is placed and ordered, where optimizers changed its nodes."""
    devices: list[Device]
    links: list[Link] = []
    processor: str | None = None
    """Of the machine that "local" meant."""
    engine: str = UNFUSED
    """Empty for the usual one of the format. A plan of 0.1.0 has none."""
    costs: str
    costs_file: _File | None = None
    probe: bool = False
    runtime_graph: bool = False
    """Whether the costs apply to the graph that ONNX Runtime runs, though they do not ask for that."""
    policy: Policy
    keeps_order: bool
    tied_to: Tie | None = None
    stages: list[StageFile] = []
    files: list[_File] = []
    device_map: dict[str, int | str] | None = None
    placement: dict[str, str]
    order: list[str]
    digests: dict[str, str] = {}
    """Of the keys as they were written, by which an edit that cannot be obeyed is told."""

    def digest(self, key: str) -> str:
        value = getattr(self, key)
        if key == "placement":  # a device may be renamed
            numbers: dict[str, int] = {}
            value = {node: numbers.setdefault(value[node], len(numbers)) for node in sorted(value)}
        return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]

    def sealed(self) -> "PlanFile":
        keys = ("placement", "order", "device_map", "costs")
        return self.model_copy(update={"digests": {key: self.digest(key) for key in keys}})

    def is_edited(self, key: str) -> bool:
        return key in self.digests and self.digests[key] != self.digest(key)


_KEYS = [
    key
    for kind in (PlanFile, ModelFile, StageFile, Device, Link, Bindings, _SessionOptions)
    for key in kind.__annotations__
]


@dataclass(frozen=True, eq=False)
class SavedPlan:
    folder: Path
    document: PlanFile
    cluster: Cluster

    @property
    def options(self) -> Options:
        document = self.document
        costs = self.folder / document.costs_file if document.costs_file else document.costs
        return Options(costs, probe=document.probe, runtime_graph=document.runtime_graph, of_plan=True)

    def stage(self, listed: StageFile, slots: int, **defaults: int) -> Stage:
        options, slots = defaults | listed.session_options, min(slots, core_count())
        return Stage(self.folder / listed.file, listed.device, listed.inputs, listed.outputs, options, slots)

    def bound(self, source: ModelFile) -> Workload:
        """One of the plan's models, at the plan's sizes and not yet placed."""
        path = self.folder / source.file
        if self.document.model_format != "hf":
            document, bindings = self.document, source.bindings
            is_moot = document.engine == UNFUSED and is_all_cpus(self.cluster)
            if document.model_format in ("onnx", "tensorflow") and not (bindings.engine or is_moot):
                bindings = replace(bindings, engine=document.engine or None)
            return bind(open_model(path), bindings)
        from forerun.formats import hf

        with about(path):
            path.stat()  # or else the name would be sought on the hub
        model = replace(hf.read(str(path)), name=self.document.model)
        return bind(model.on_processor(source.bindings, on_cpu=is_all_cpus(self.cluster)), source.bindings)

    def workload(self) -> Workload:
        document = self.document
        source = document.rewritten or document.original
        # An hf: model is traced anew, and an earlier release may have named its ops otherwise.
        is_retraced = document.model_format == "hf" and not document.is_edited("placement")
        is_whole = (source.as_read or document.model_format == "tasks") and not is_retraced
        return self.applied_to(self.bound(source), exact=is_whole, resized=is_retraced)

    def applied_to(self, workload: Workload, *, exact: bool = False, resized: bool = True) -> Workload:
        """The plan's model, at any size, placed and ordered as planned."""
        document = self.document
        with about(self.folder / PLAN_FILE):
            graph = _arranged(workload, document, self.cluster, exact=exact, resized=resized)
        return PlannedWorkload.of(
            workload,
            graph=graph,
            name=document.model,
            policy=document.policy,
            keeps_order=document.keeps_order,
            cluster=self.cluster,
            options=self.options,
            arrange=self.applied_to,
        )


def read_plan(source: str | PathLike[str]) -> SavedPlan:
    folder = plan_folder(source)
    path = folder / PLAN_FILE
    document = read_stored(path, PlanFile, what="a plan", writer=WRITER, most_bytes=_MOST_BYTES, keys=_KEYS)
    note_inputs(lambda: (folder / name for name in (*document.files, *(s.file for s in document.stages))))
    with about(path):
        _check_edits(document)
        calibrations = [inside(str(each.calibration)) for each in document.devices if each.calibration]
        parts = [part.file for part in (document.original, document.rewritten, *document.stages) if part]
        for name in filter(None, (*parts, *calibrations, document.costs_file)):
            if not is_beside(folder / name, path):
                raise InputError(f'"{name}" is a link out of the plan\'s folder; put the file itself there')
        devices = [
            replace(each, calibration=each.calibration and folder / each.calibration)
            for each in document.devices
        ]
        return SavedPlan(folder, document, Cluster(devices, document.links))


def _check_edits(document: PlanFile) -> None:
    if not document.keeps_order and document.is_edited("order"):
        remedy = 'set "keeps_order" to true and "policy" to "in-order"'
        raise InputError(f"the order was edited, but the plan leaves that to the runtime; {remedy}")
    if document.device_map and document.is_edited("device_map"):
        raise InputError("the device_map was edited, but it is derived from the placement; edit that instead")
    if document.costs_file and document.is_edited("costs"):
        raise InputError(
            f'"costs" was edited, but {document.costs_file} holds them; set "costs_file" to null'
        )


def _arranged(
    workload: Workload, document: PlanFile, cluster: Cluster, *, exact: bool, resized: bool
) -> Graph:
    """Unless `exact`, the plan may have nodes that this graph lacks. If `resized`, edges may differ too."""
    graph = workload.graph
    named = {*document.placement.values(), *(stage.device for stage in document.stages)}
    if (device := min(named.difference(cluster.names), default=None)) is not None:
        raise InputError(f'it names an unknown device "{device}"{suggest(device, cluster.names)}')
    placement = {name: device for name, device in document.placement.items() if exact or name in graph}
    order = [name for name in document.order if exact or name in graph]
    if len(set(order)) < len(order):
        raise InputError(f'the order has "{Counter(order).most_common(1)[0][0]}" twice')
    placement = idle_weight_devices(workload, placement) | placement
    ordered = arranged(graph, placement, order)
    # A reader may know of more stored tensors than that of the release which wrote the plan.
    nodes = [node for node in own_nodes(graph) if not only_holds(graph, node)]
    if (groups := graph.groups) and resized and not document.keeps_order:  # a new node goes with its group
        placed = {groups[graph.position(name)] for name in placement} - {""}
        nodes = [node for node in nodes if groups[node] not in placed]
    wanted = {*document.placement, *document.order, *(graph.names[node] for node in nodes)}
    for part in ("placement", "order"):
        if (name := min(wanted.difference(getattr(document, part)), default=None)) is not None:
            graph.position(name)  # refuses a name that is not there
            raise InputError(f'the {part} lacks node "{name}"')
    listed = set(order)
    for found, name in zip((name for name in ordered.names if name in listed), order, strict=True):
        if found != name and not resized:
            raise InputError(f'the order has "{name}" before "{found}", which it needs')
    return ordered if document.keeps_order else graph.with_devices(placement)
