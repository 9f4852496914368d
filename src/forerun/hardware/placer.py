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
        """The devices that satisfy a node's request."""
        if found := self.cluster.matching(request):
            return found
        # TensorFlow writes /job:localhost/device:GPU:1. Its files name devices of the machine that
        # saved them, so a request that cannot be met is no error.
        if request.startswith("/") or request.partition(":")[0] in ("CPU", "GPU"):
            if found := self.cluster.matching(request.rpartition("/")[2].removeprefix("device:")):
                return found
            self.warnings.append(f'the cluster has no "{request}", so its nodes are on the default device')
            return self.preference()
        raise InputError(f'unknown device "{request}"{suggest(request, self.cluster.names)}')

    def allowed(self, graph: Graph, can_run: Flags) -> Flags:
        """Where each node may go, by [node, device], given its request, its group and `can_run`."""
        self.warnings = []
        asked = np.ones((len(graph.device_names), len(self.cluster.devices)), np.bool_)
        for index in np.flatnonzero(np.bincount(graph.device_index)).tolist():
            if request := graph.device_names[index]:
                asked[index] = False
                try:
                    asked[index, list(self.matching(request))] = True
                except InputError as error:
                    node = graph.names[int((graph.device_index == index).argmax())]
                    raise InputError(f'"{node}" asks for an {error} (--on sets the devices)') from None
        allowed: Flags = asked[graph.device_index] & can_run
        for node in np.flatnonzero(~allowed.any(axis=1))[:1].tolist():
            where = graph.device_names[graph.device_index[node]] or some_of(self.cluster.names)
            raise InputError(f'"{graph.names[node]}" has no time for {where}, so it cannot run')
        for group, members in groups_of(graph).items():
            allowed[members] = shared = allowed[members].all(axis=0)
            if not shared.any():
                names = some_of(graph.names[node] for node in members)
                raise InputError(f'no one device suits all of group "{group}" ({names})')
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
