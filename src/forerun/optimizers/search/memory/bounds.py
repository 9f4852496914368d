"""Lower bounds on the peak."""

import numpy as np

from forerun.graph.walks import owners
from forerun.optimizers.search.flow import UNCUTTABLE, Network
from forerun.optimizers.search.memory.buffers import Buffers, live_bytes
from forerun.optimizers.search.space import Space, largest
from forerun.optimizers.search.tracker import Tracker
from forerun.schedule.residents import resident_bytes


def step_bound(space: Space) -> int:
    """Residents, and the most that one node reads and writes."""
    persistent, inputs = resident_bytes(space.program.residents, space.placement, space.devices)
    return int((persistent + inputs + largest(space.placement, space.step_bytes, space.devices)).max())


class CutBound:
    """When a node starts, its ancestors have run and its descendants have not.

    The least that can be live then, whichever of the other nodes have run, is a minimum cut.
    """

    def __init__(self, buffers: Buffers) -> None:
        self.buffers, edges = buffers, buffers.edges
        self.end = len(buffers.made_bytes)
        hubs = self.end + 1 + np.arange(len(buffers.size))
        self.network = Network(
            self.end + 1 + len(hubs),
            [
                (edges.target, edges.source, UNCUTTABLE),
                (buffers.maker, hubs, buffers.size),
                (hubs[owners(buffers.users.start)], buffers.users.item, UNCUTTABLE),
            ],
        )
        self.tried = np.zeros(self.end, np.bool_)

    def prove(self, tracker: Tracker, share: float) -> None:
        """Only a node whose step is above the bound in the best order can raise it; the highest go first."""
        buffers, order, edges = self.buffers, tracker.best.order, self.buffers.edges
        during = live_bytes(buffers, order)[0] + buffers.resident_bytes
        places = np.argsort(-during, kind="stable")
        for place, _ in zip(places[~self.tried[order[places]]], tracker.turns(share, least=32), strict=False):
            if during[place] <= tracker.bound:
                return
            node = order[place]
            self.tried[node] = True
            inputs = edges.source[edges.in_start[node] : edges.in_start[node + 1]]
            waiting = self.network.least_cut(inputs, np.array([node, self.end]))
            tracker.prove(buffers.resident_bytes + waiting + buffers.made_bytes[node])
