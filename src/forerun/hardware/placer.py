"""Which device each node runs on, when nobody is searching for the best."""

from collections.abc import Sequence

import numpy as np

from forerun.compiled import Flags, Indices
from forerun.errors import InputError, some_of, suggest
from forerun.graph.graph import Graph
from forerun.hardware.cluster import Cluster


class Placer:
    """Nodes go where they ask to. The rest go to the first accelerator that can run them, else a CPU."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.warnings: list[str] = []

    def preference(self) -> list[int]:
        devices = self.cluster.devices
        cpus = self.cluster.matching("cpu")
        return sorted(range(len(devices)), key=lambda index: index in cpus)

    def matching(self, request: str) -> Sequence[int]:
        """The devices that satisfy a node's request. TensorFlow writes /job:localhost/device:GPU:1."""
        short = request.rpartition("/")[2].removeprefix("device:").removesuffix(":*")
        return self.cluster.matching(request) or self.cluster.matching(short)

    def _unmet(self, graph: Graph, node: int, request: str) -> Sequence[int]:
        """TensorFlow's files name devices of the machine that saved them, so there it is no error."""
        if graph.op_at(node).domain != "tensorflow":
            hint = suggest(request, self.cluster.names)
            raise InputError(f'"{graph.names[node]}" asks for an unknown device "{request}"{hint} (see --on)')
        self.warnings.append(f'the cluster has no "{request}", so its nodes are on the default device')
        return self.preference()

    def allowed(self, graph: Graph, can_run: Flags) -> Flags:
        """Where each node may go, by [node, device], given its request, its group and `can_run`."""
        self.warnings = []
        asked = np.ones((len(graph.device_names), len(self.cluster.devices)), np.bool_)
        for index in np.flatnonzero(np.bincount(graph.device_index)).tolist():
            if request := graph.device_names[index]:
                asked[index] = False
                found = self.matching(request)
                found = found or self._unmet(graph, int((graph.device_index == index).argmax()), request)
                asked[index, list(found)] = True
        allowed: Flags = asked[graph.device_index] & can_run
        for node in np.flatnonzero(~allowed.any(axis=1))[:1].tolist():
            where = graph.device_names[graph.device_index[node]] or some_of(self.cluster.names)
            raise InputError(f'"{graph.names[node]}" has no time for {where}, so it cannot run')
        for group, members in groups_of(graph).items():
            allowed[members] = shared = allowed[members].all(axis=0)
            if not shared.any():
                names = some_of(graph.names[node] for node in members)
                raise InputError(
                    f'no single device suits all of group "{group}" ({names}): their pins or times conflict'
                )
        return allowed

    def place(self, graph: Graph, can_run: Flags) -> Indices:
        preference = np.array(self.preference(), np.int32)
        placement: Indices = preference[self.allowed(graph, can_run)[:, preference].argmax(axis=1)]
        return placement


def groups_of(graph: Graph) -> dict[str, list[int]]:
    groups: dict[str, list[int]] = {}
    for node, group in enumerate(graph.groups or ()):
        if group:
            groups.setdefault(group, []).append(node)
    return groups
