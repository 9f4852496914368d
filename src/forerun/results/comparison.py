"""A prediction beside a measurement of the same model."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from forerun.costs.profile import apportion
from forerun.results.displayable import Displayable
from forerun.results.measurement import Measurement
from forerun.results.prediction import SCHEMA, Prediction
from forerun.results.records import NodeResult, plain


@dataclass(frozen=True)
class Miss:
    """One node, or the nodes of one op type or layer. A positive `miss_ns` was predicted too slow."""

    name: str
    nodes: int
    predicted_ns: int
    measured_ns: int
    miss_ns: int


@dataclass(frozen=True, eq=False)
class Comparison(Displayable):
    """What `compare` answers. Each kernel that ran is compared with the predicted nodes fused into it."""

    predicted: Prediction
    measured: Measurement

    @property
    def error(self) -> float:
        """The error of the predicted latency, as a share of the measured one."""
        return self.predicted.latency_ns / max(self.measured.latency_ns, 1) - 1

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys([*self.predicted.warnings, *self.measured.warnings]))

    @cached_property
    def op_types(self) -> list[Miss]:
        return self._misses(lambda node: node.op)

    @cached_property
    def layers(self) -> list[Miss]:
        return self._misses(lambda node: node.layer or (node.origins or (node.name,))[0])

    @cached_property
    def nodes(self) -> list[Miss]:
        return self._misses(lambda node: node.name)

    @cached_property
    def _pairs(self) -> list[tuple[NodeResult, int, int]]:
        """Each node with its predicted and its measured time."""
        kernels = {node.name: node for node in self.measured.nodes if _time_ns(node)}
        doing: dict[str, list[str]] = defaultdict(list)
        for kernel in kernels.values():
            for origin in kernel.origins or (kernel.name,):
                doing[origin].append(kernel.name)
        predicted_ns, never_ran = dict.fromkeys(kernels, 0), []
        for node in filter(_time_ns, self.predicted.nodes):
            if (twin := kernels.get(node.name)) and (twin.op, twin.origins) == (node.op, node.origins):
                predicted_ns[node.name] += _time_ns(node)
            elif names := [name for origin in node.origins or (node.name,) for name in doing[origin]]:
                weights = {name: _time_ns(kernels[name]) for name in names}
                for name, share in apportion(_time_ns(node), weights).items():
                    predicted_ns[name] += share
            else:
                never_ran.append((node, _time_ns(node), 0))
        return [(node, predicted_ns[name], _time_ns(node)) for name, node in kernels.items()] + never_ran

    def _misses(self, key: Callable[[NodeResult], str]) -> list[Miss]:
        """Largest first, whichever their sign."""
        nodes, predicted, measured = Counter[str](), Counter[str](), Counter[str]()
        for node, predicted_ns, measured_ns in self._pairs:
            nodes[name := key(node)] += 1
            predicted[name] += predicted_ns
            measured[name] += measured_ns
        misses = (Miss(n, nodes[n], predicted[n], measured[n], predicted[n] - measured[n]) for n in nodes)
        return sorted(misses, key=lambda miss: -abs(miss.miss_ns))

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints.

        In place of the two results, it has `model`, `cost_model`, `predicted_ns`, `predicted_range_ns`,
        `predicted_peak_bytes`, `measured_ns`, `measured_range_ns`, `measured_peak_bytes` and `noisy`.
        """
        return {
            "schema": SCHEMA,
            "model": self.measured.model,
            "cost_model": self.predicted.cost_model,
            "predicted_ns": self.predicted.latency_ns,
            "predicted_range_ns": plain(self.predicted.latency_range_ns),
            "measured_ns": self.measured.latency_ns,
            "measured_range_ns": plain(self.measured.latency_range_ns),
            "error": self.error,
            "predicted_peak_bytes": peak_bytes(self.predicted),
            "measured_peak_bytes": peak_bytes(self.measured) if self.measured.memory_measured else None,
            "noisy": self.measured.noisy,
            "warnings": self.warnings,
        } | {key: plain(getattr(self, key)) for key in ("op_types", "layers", "nodes")}


def peak_bytes(result: Prediction) -> int:
    return max(device.peak_bytes for device in result.devices.values())


def _time_ns(node: NodeResult) -> int:
    return node.end_ns - node.start_ns
