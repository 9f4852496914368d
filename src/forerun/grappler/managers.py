"""Ready-node managers: which of the nodes that could run is taken next."""

import heapq
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Mapping
from types import MappingProxyType

from forerun.errors import InputError, suggest
from forerun.grappler.given import as_priorities
from forerun.grappler.states import NodeState


class ReadyNodeManager(ABC):
    """Holds the names of ready nodes. A scheduler removes the current node before it adds any other."""

    node_states: Mapping[str, NodeState] = MappingProxyType({})

    def start(self, node_states: Mapping[str, NodeState]) -> None:
        """Called before the first `add`. The scheduler keeps the states up to date."""
        self.node_states = node_states

    @abstractmethod
    def add(self, node: str) -> None: ...

    @abstractmethod
    def current(self) -> str: ...

    @abstractmethod
    def remove_current(self) -> None: ...

    @abstractmethod
    def __len__(self) -> int: ...


class _StandingChoice(ReadyNodeManager):
    """Once a node has been named as current, it stays so until it is removed, whatever is added."""

    def __init__(self) -> None:
        self.start(self.node_states)

    def start(self, node_states: Mapping[str, NodeState]) -> None:
        super().start(node_states)
        self._chosen: str | None = None
        self._size = 0
        self._clear()

    def add(self, node: str) -> None:
        self._put(node)
        self._size += 1

    def current(self) -> str:
        if self._chosen is None:
            if not self._size:
                raise RuntimeError("no node is ready")
            self._chosen = self._take()
        return self._chosen

    def remove_current(self) -> None:
        self.current()
        self._chosen = None
        self._size -= 1

    def __len__(self) -> int:
        return self._size

    def _state(self, node: str) -> NodeState:
        if node not in self.node_states:
            raise InputError(f'"{node}" is not among the node states; hand them to start() first')
        return self.node_states[node]

    @abstractmethod
    def _clear(self) -> None: ...

    @abstractmethod
    def _put(self, node: str) -> None: ...

    @abstractmethod
    def _take(self) -> str: ...


class FIFOManager(_StandingChoice):
    """Picks the node that was added first."""

    def _clear(self) -> None:
        self._queue = deque[str]()

    def _put(self, node: str) -> None:
        self._queue.append(node)

    def _take(self) -> str:
        return self._queue.popleft()


class LIFOManager(_StandingChoice):
    """Picks the node that was added last, except that a Merge waits for all the others."""

    def _clear(self) -> None:
        self._stack = deque[str]()

    def _put(self, node: str) -> None:
        if node in self.node_states and self.node_states[node].op in ("Merge", "RefMerge"):
            self._stack.appendleft(node)
        else:
            self._stack.append(node)

    def _take(self) -> str:
        return self._stack.pop()


class FirstReadyManager(_StandingChoice):
    """Picks the node that became ready first. Ties go to the smallest name."""

    _priorities: Mapping[str, int] = MappingProxyType({})

    def _clear(self) -> None:
        self._heap: list[tuple[int, int, str]] = []

    def _put(self, node: str) -> None:
        heapq.heappush(self._heap, (self._priorities.get(node, 0), self._state(node).ready_ns or 0, node))

    def _take(self) -> str:
        return heapq.heappop(self._heap)[-1]


class PriorityReadyManager(FirstReadyManager):
    """Picks the node with the lowest priority, which defaults to 0. Ties are as in `FirstReadyManager`."""

    def __init__(self, priorities: Mapping[str, int] | None = None) -> None:
        self._priorities = as_priorities(priorities or {})
        super().__init__()


class CompositeNodeManager(_StandingChoice):
    """Last in, first out on each device; sends and receives each in the order of their readiness.

    Every queue puts a node forward, and keeps to it even if it loses. The first ready wins; of equals
    a send, then a receive, then the smallest name.
    """

    _TRANSFERS = ("_Send", "_Recv")

    def _clear(self) -> None:
        self._queues: dict[tuple[int, str], ReadyNodeManager] = {}

    def _put(self, node: str) -> None:
        state = self._state(node)
        transfers = state.op in self._TRANSFERS
        key = (self._TRANSFERS.index(state.op), "") if transfers else (len(self._TRANSFERS), state.device)
        if key not in self._queues:
            self._queues[key] = FirstReadyManager() if transfers else LIFOManager()
            self._queues[key].start(self.node_states)
        self._queues[key].add(node)

    def _take(self) -> str:
        nominees = [(queue.current(), key) for key, queue in self._queues.items() if len(queue)]
        *_, node, key = min((self._state(node).ready_ns or 0, key[0], node, key) for node, key in nominees)
        self._queues[key].remove_current()
        return node


_BY_NAME: dict[str, type[_StandingChoice]] = {
    "FIFO": FIFOManager,
    "LIFO": LIFOManager,
    "FirstReady": FirstReadyManager,
    "Composite": CompositeNodeManager,
    "Priority": PriorityReadyManager,
}


def ready_node_manager(name: str) -> ReadyNodeManager:
    """A new manager, by Grappler's name for it ("FirstReady") or by that of its policy ("first-ready")."""
    for known, manager in _BY_NAME.items():
        if "".join(filter(str.isalpha, name)).casefold() == known.casefold():
            return manager()
    raise InputError(f'unknown ready-node manager "{name}"{suggest(name, _BY_NAME)}')
