"""The answer: how long, whether it fits, where time and memory go, and how sure that is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from forerun import __version__
from forerun.costs.model import Costs
from forerun.costs.prices import BASES
from forerun.errors import InputError, some_of, suggest
from forerun.graph.graph import Port, per_op
from forerun.graph.tensor import Shape
from forerun.graph.work import Input
from forerun.graph.workload import Bindings
from forerun.hardware.cluster import Cluster
from forerun.hardware.targets import stated_network
from forerun.results import cost_graph as graph_costs
from forerun.results import shares, what_if
from forerun.results.devices import device_results, link_results
from forerun.results.displayable import Displayable
from forerun.results.language import Answers, LanguageAnswer
from forerun.results.nodes import node_results
from forerun.results.outcome import BOUNDS, Outcome
from forerun.results.records import DeviceResult, LinkResult, NodeResult, Share, Totals, plain
from forerun.results.training import TrainingAnswer
from forerun.units import format_time

SCHEMA = 1
NAMED_ENGINES = ("eager", "onnxruntime", "tensorflow")
"""Those that run a model unless another is asked for."""

_KEYS = (
    *(
        "model",
        "cost_model",
        "engine",
        "tf32",
        "policy",
        "latency_ns",
        "latency_range_ns",
        "interval_ns",
        "fits",
    ),
    *("input_shapes", "ops", "flops", "matrix_flops", "parameters", "parameter_bytes"),
    *("inaccurate", "ops_with_unknown_shapes", "unknown_ops", "warnings", "notes"),
    *("share_by_basis", "share_by_bound", "op_types", "layers", "what_would_help"),
    *("settings", "devices", "links", "critical_path", "nodes"),
)


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Displayable):
    """What `predict` answers. Details are worked out when they are first read, so searches skip them."""

    model: str
    """The name of the model."""
    cost_model: str
    """What `--costs` came to: one of its names, `profile`, `measured` or `given`, joined by "and"."""
    policy: str
    """The rule that decided which ready op ran next."""
    latency_ns: int
    """The time of one run."""
    _totals: Totals
    _outcome: Outcome
    notes: Sequence[str] = ()
    """The assumptions behind this prediction."""
    _warnings: Sequence[str] = field(default=())
    _cluster: Cluster | None = field(default=None, kw_only=True)
    """With all its devices, of which the timeline may have only some."""
    _doubts: Sequence[str] = field(default=(), kw_only=True)
    _answers: Answers | None = field(default=None, kw_only=True)
    _training: Callable[[], TrainingAnswer] | None = field(default=None, kw_only=True)
    _bindings: Bindings = field(default_factory=Bindings, kw_only=True)
    _pricing: Mapping[str, object] = field(default_factory=dict, kw_only=True)

    def __repr__(self) -> str:
        return f"<Prediction for {self.model}: {format_time(self.latency_ns)}>"

    @cached_property
    def language_model(self) -> LanguageAnswer | None:
        """Token rates and memory by kind, for an `hf:` model. Reading it makes further predictions."""
        return self._answers.in_full() if self._answers else None

    @cached_property
    def training(self) -> TrainingAnswer | None:
        """For a training step: its speed in tokens, its utilisation, and where its time and memory go."""
        return self._training() if self._training else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """What `diff` needs to predict another model in the same way: the version of `forerun`, and the
        `bindings`, `pricing` and `cluster`. A cluster with `usual_network` has the catalogue's links.

        A cluster with the catalogue's own network has `usual_network` in place of its links.
        """
        cluster, usual = self._cluster or self._outcome.timeline.program.cluster, plain(Bindings())
        devices = [
            vars(device) | {"calibration": device.calibration and str(device.calibration)}
            for device in cluster.devices
        ]
        return {
            "forerun": __version__,
            "bindings": {key: value for key, value in plain(self._bindings).items() if value != usual[key]},
            "pricing": dict(self._pricing),
            "cluster": plain({"devices": devices, **stated_network(cluster)}),
        }

    @cached_property
    def latency_range_ns(self) -> tuple[int, int] | None:
        """The range that should hold the real latency 90% of the time. None if there is no error data."""
        factors = self._outcome.relative_range()
        return factors and (round(self.latency_ns * factors[0]), round(self.latency_ns * factors[1]))

    @property
    def engine(self) -> str | None:
        """The engine assumed to run the model on the busiest device. None if each op is one kernel."""
        outcome = self._outcome
        name = outcome.engines[int(np.bincount(outcome.placement, outcome.duration_ns + 1.0).argmax())].name
        return self._bindings.engine or (name if name in NAMED_ENGINES else None)

    @property
    def tf32(self) -> bool:
        """Whether any float32 matrix multiply or convolution is predicted to use TF32."""
        return any(self._outcome.uses_tf32)

    @property
    def ops(self) -> int:
        """The number of ops in the model as written, counting only those that the outputs need."""
        return self._totals.ops

    @property
    def flops(self) -> int:
        """The FLOPs of one run of the model as written."""
        return self._totals.flops

    @property
    def matrix_flops(self) -> int:
        """The FLOPs of products, convolutions, attention and recurrent cells."""
        return self._totals.matrix_flops

    @property
    def parameters(self) -> int:
        """The number of parameters."""
        return self._totals.parameters

    @property
    def parameter_bytes(self) -> int:
        """The size of the parameters."""
        return self._totals.parameter_bytes

    @property
    def interval_ns(self) -> int:
        """The time between runs, each of the whole batch, in a full pipeline."""
        return self._outcome.timeline.interval_ns

    @cached_property
    def input_shapes(self) -> dict[str, Shape | None]:
        """By input name, as they were bound."""
        graph = self._outcome.graph
        inputs = np.flatnonzero(per_op(graph, lambda op: isinstance(op.work, Input) and bool(op.outputs)))
        return {
            graph.tensor_name(Port(node, 0)): graph.op_at(node).outputs[0].shape for node in inputs.tolist()
        }

    @property
    def fits(self) -> bool:
        """Whether the model fits on every device."""
        return all(device.fits for device in self.devices.values())

    @cached_property
    def inaccurate(self) -> bool:
        """Whether any figure rests on a guess."""
        return bool(self._doubts or self._outcome.placed(self._outcome.prices.inaccurate).any())

    @cached_property
    def ops_with_unknown_shapes(self) -> int:
        """The number of ops with an unknown dimension, which counts as 1."""
        outcome = self._outcome
        return int((outcome.placed(outcome.prices.unknown_shapes) & outcome.listed).sum())

    @cached_property
    def unknown_ops(self) -> list[str]:
        """The op types that have no rule."""
        outcome = self._outcome
        ops = np.unique(outcome.graph.op_index[outcome.placed(outcome.prices.no_rule) & outcome.listed])
        return sorted({outcome.graph.ops[op].type for op in ops.tolist()})

    @cached_property
    def warnings(self) -> list[str]:
        """The reasons to doubt this prediction."""
        warnings = [*self._doubts, *self._warnings]
        if self.unknown_ops:
            warnings.append(
                f"there is no rule for {some_of(self.unknown_ops)}, so its time is a guess from the bytes "
                "that it moves"
            )
        if count := self.ops_with_unknown_shapes:
            ops = f"{count:,} ops have" if count > 1 else "1 op has"
            warnings.append(f"{ops} unknown dimensions, counted as 1: time, FLOPs and memory may be far off")
        return list(dict.fromkeys(warnings))

    @cached_property
    def share_by_basis(self) -> dict[str, float]:
        """The share of the time on each basis. Time spent waiting for the host counts as "assumed"."""
        return self._outcome.shares(self._outcome.placed(self._outcome.prices.basis), BASES, "assumed")

    @cached_property
    def share_by_bound(self) -> dict[str, float]:
        """The share of the time that is bound by compute, memory, launches, the network or the host."""
        return self._outcome.shares(self._outcome.bound, BOUNDS, "host")

    @cached_property
    def op_types(self) -> list[Share]:
        """The time and FLOPs of each op type."""
        return shares.by_op_type(self._outcome)

    @property
    def layers(self) -> list[Share]:
        """The time and FLOPs of the costliest name scopes, none of which lies inside another.

        A scope with over half of the time is replaced by its parts, unless a smaller scope that also has
        parts would then come first. Only ops that take time count, and transfers belong to no layer.
        """
        return self._layers.costliest

    @cached_property
    def _layers(self) -> shares.Layers:
        return shares.by_layer(self._outcome)

    @cached_property
    def what_would_help(self) -> list[what_if.WhatIf]:
        """The simulated effect of changes such as twice the bandwidth, largest saving first."""
        return what_if.what_would_help(self._outcome, self.policy, self.op_types)

    @cached_property
    def devices(self) -> dict[str, DeviceResult]:
        """The result for each device, by name."""
        return device_results(self._outcome)

    @cached_property
    def links(self) -> dict[str, LinkResult]:
        """The result for each direction of a link that carries data."""
        return link_results(self._outcome)

    @cached_property
    def critical_path(self) -> list[str]:
        """The longest chain of dependencies, counting transfer times but no waiting for a device or link."""
        outcome = self._outcome
        names, listed = outcome.timeline.program.names, outcome.step_listed
        return [names[node] for node in outcome.timeline.slack.critical_path() if listed[node]]

    @cached_property
    def nodes(self) -> list[NodeResult]:
        """What runs, after fusion and with transfers."""
        return node_results(self._outcome)

    @cached_property
    def costs(self) -> Costs:
        """The total costs of the graph, over all devices."""
        return graph_costs.total_costs(self._outcome)

    @cached_property
    def cost_graph(self) -> dict[str, graph_costs.CostNode]:
        """Each node by name, as in Grappler's `CostGraphDef`."""
        return graph_costs.cost_graph(self._outcome)

    @cached_property
    def costs_by_device(self) -> dict[str, Costs]:
        """The total costs on each device."""
        return graph_costs.costs_by_device(self.cost_graph)

    @cached_property
    def costs_by_signature(self) -> dict[graph_costs.OpSignature, Costs]:
        """The total costs for each combination of op type and input shapes."""
        return graph_costs.costs_by_signature(self.cost_graph)

    def to_run_metadata(self) -> Any:
        """TensorFlow's RunMetadata message, with step stats and a cost graph."""
        from forerun.results.run_metadata import run_metadata

        return run_metadata(self.cost_graph)

    def memory_over_time(self, device: str) -> list[tuple[int, int]]:
        """Pairs of a time in ns and the bytes of live tensors, at each change. Weights are left out."""
        timeline = self._outcome.timeline
        names = timeline.program.cluster.names
        if device not in names:
            raise InputError(f'unknown device "{device}"{suggest(device, names)}')
        times, live = timeline.live_over_time(names.index(device))
        inputs = int(timeline.input_bytes[names.index(device)])
        return [(0, inputs), *zip(times.tolist(), (live + inputs).tolist(), strict=True)]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        optional = [*["language_model"] * bool(self._answers), *["training"] * bool(self._training)]
        return {"schema": SCHEMA} | {key: plain(getattr(self, key)) for key in (*_KEYS, *optional)}


def outcome_of(prediction: Prediction) -> Outcome:
    """The arrays behind a prediction, for forerun's own packages."""
    return prediction._outcome


def layers_of(prediction: Prediction) -> shares.Layers:
    return prediction._layers


def quick_answer(prediction: Prediction) -> LanguageAnswer | None:
    """`prediction.language_model` without the searches for the largest sizes."""
    return prediction._answers.at_this_size() if prediction._answers else None
