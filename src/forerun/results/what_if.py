"""What would help: the same placement, simulated again with one thing changed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from forerun.compiled import Flags, Int64s
from forerun.costs.prices import BASES, Prices, price_graph
from forerun.hardware.cluster import Cluster, Device
from forerun.results.outcome import Outcome
from forerun.results.records import Share
from forerun.schedule.simulate import POLICIES, simulate_again
from forerun.schedule.timeline import Rule, Timeline

Change = Literal["compute", "bandwidth", "launch", "link", "transfers", "op", "host", "parallel"]

_MOST_OP_TYPES = 3
_LEAST_OP_SHARE = 0.1
# Nothing says how a time of these kinds would move with a device's rates.
_OPAQUE = [BASES.index("measured"), BASES.index("given")]
_MOST_OPAQUE_SHARE = 0.5
_LEAST_WAITING = 0.05
_WAITING = "the device then waits for the host to launch its kernels, which cancels some of the gain"
_SCALED = "rough: these times are not derived from the device's rates, so the affected part of each is scaled"


@dataclass(frozen=True)
class WhatIf:
    """The same graph, placement and policy, simulated again with one change.

    Under a roofline, the GPU model or Grappler's rules, a changed device is priced again. Calibrated curves
    do not follow a device's rates, so the compute, memory or call part of each time is scaled instead, and
    the row is marked rough. Measured and given times stay as they are, and if they are over half of the
    total, the rows for changed devices are left out.
    """

    change: Change
    """`compute`, `bandwidth` and `link` double that rate. `launch`, `transfers` and `host` remove that cost.
    `op` removes the costliest op type, or one of the next two if it has a tenth of the time. `parallel`
    leaves only the critical path.
    """
    description: str
    """The change, in words."""
    latency_ns: int
    """The latency after the change."""
    interval_ns: int | None
    """The time between pipelined runs after the change, or None if that is not known."""
    saving: float
    """The share of the latency that is saved. It is negative if the schedule happens to get worse."""
    caveat: str = ""
    """Why the saving is only approximate, or empty."""


@dataclass(frozen=True)
class _Upgrade:
    change: Change
    description: str
    device: Callable[[Device], Device]
    saved_ns: Callable[[Prices], Int64s]
    """For a cost model that does not read the device's rates, and whose parts add up."""


_UPGRADES = (
    _Upgrade(
        "compute",
        "twice the compute",
        lambda device: replace(
            device,
            flops={dtype: 2 * rate for dtype, rate in device.flops.items()},
            frequency=device.frequency and 2 * device.frequency,
        ),
        lambda prices: prices.compute_ns // 2,
    ),
    _Upgrade(
        "bandwidth",
        "twice the memory bandwidth",
        lambda device: replace(device, bandwidth=device.bandwidth and 2 * device.bandwidth),
        lambda prices: prices.memory_ns // 2,
    ),
    _Upgrade(
        "launch",
        "no launch overhead",
        lambda device: replace(device, launch_ns=0),
        lambda prices: np.maximum(prices.execution_ns - prices.compute_ns - prices.memory_ns, 0),
    ),
)


def what_would_help(
    outcome: Outcome, policy: str, op_types: Sequence[Share], least_saving: float = 0
) -> list[WhatIf]:
    """Largest saving first. A change whose effect cannot be told has no row.

    One that cannot possibly save `least_saving` may be left out, which spares simulating it.
    """
    if not outcome.timeline.makespan_ns:
        return []
    trials = _Trials(outcome, policy)
    rows = [*trials.of_devices(), *trials.of_links(least_saving), *trials.of_ops(op_types)]
    rows += [*trials.of_host(), *trials.of_branches()]
    return sorted(rows, key=lambda row: row.latency_ns)


def _is_opaque(basis: NDArray[Any], compute_ns: NDArray[Any], memory_ns: NDArray[Any]) -> Flags:
    opaque: Flags = np.isin(basis, _OPAQUE) | (compute_ns + memory_ns == 0)
    return opaque


def _parts(prices: Prices) -> Int64s:
    """By [part, op, device]."""
    return np.stack((prices.execution_ns, prices.compute_ns, prices.memory_ns))


class _Trials:
    def __init__(self, outcome: Outcome, policy: str) -> None:
        self._outcome, self._policy = outcome, policy
        self._timeline, self._prices = outcome.timeline, outcome.prices
        self._program = outcome.timeline.program

    def of_devices(self) -> Iterator[WhatIf]:
        outcome, prices, cluster = self._outcome, self._prices, self._program.cluster
        tables: Any = prices.basis, prices.compute_ns, prices.memory_ns
        opaque_share = outcome.share(_is_opaque(*(outcome.placed(table) for table in tables)))
        if opaque_share > _MOST_OPAQUE_SHARE:
            return
        opaque = _is_opaque(*tables)
        calibrated = (prices.basis == BASES.index("calibrated")).any(axis=0)
        for upgrade in _UPGRADES:
            devices = [upgrade.device(device) for device in cluster.devices]
            again = prices if calibrated.all() else self._priced_on(devices)
            responds = (_parts(again) != _parts(prices)).any(axis=(0, 1)) & ~calibrated
            scaled_ns = np.where(responds | opaque, 0, upgrade.saved_ns(prices))
            execution_ns = np.where(responds, again.execution_ns, prices.execution_ns - scaled_ns)
            if upgrade.change == "launch" and not outcome.placed(execution_ns < prices.execution_ns).any():
                continue
            caveats = [_SCALED] if outcome.placed(scaled_ns).any() else []
            if opaque_share >= 0.01:
                caveats.append(f"{opaque_share:.0%} of the time does not follow the device's rates")
            duration_ns = replace(prices, execution_ns=execution_ns).durations()[self._program.nodes]
            yield from self._row(upgrade.change, upgrade.description, caveats, duration_ns=duration_ns)

    def _priced_on(self, devices: Sequence[Device]) -> Prices:
        graph, cluster = self._outcome.graph, Cluster(devices, self._program.cluster.links)
        return price_graph(graph, cluster, self._outcome.model)

    def of_links(self, least_saving: float) -> Iterator[WhatIf]:
        machine, timeline = self._program.machine, self._timeline
        busiest_ns = (timeline.loads.queue_ns.max(axis=1) // machine.slots).max()
        if 1 - int(busiest_ns) / timeline.makespan_ns < least_saving:
            return
        # Under Grappler's conventions a transfer takes a flat time, whatever the link.
        if self._timeline.loads.link_ns.any() and not self._program.conventions:
            faster = machine._replace(bandwidth=2 * machine.bandwidth)
            yield from self._row("link", "twice the link bandwidth", machine=faster)
            instant = machine._replace(
                bandwidth=np.full_like(machine.bandwidth, np.inf), latency_ns=0 * machine.latency_ns
            )
            yield from self._row("transfers", "transfers made free", machine=instant)

    def of_ops(self, op_types: Sequence[Share]) -> Iterator[WhatIf]:
        total_ns, program = sum(share.time_ns for share in op_types), self._program
        for rank, share in enumerate(op_types[:_MOST_OP_TYPES] if len(op_types) > 1 else ()):
            if rank == 0 or share.time_ns >= _LEAST_OP_SHARE * total_ns:
                free = np.array([op.type == share.name for op in program.graph.ops])
                paid = ~free[program.graph.op_index[program.nodes], None]
                host_ns = None if program.host_ns is None else program.host_ns * paid
                description = f"{share.name} made free"
                yield from self._row(
                    "op", description, duration_ns=program.duration_ns * paid, host_ns=host_ns
                )

    def of_host(self) -> Iterator[WhatIf]:
        if self._outcome.waiting_share:
            yield self._what_if("host", "no waiting for the host", self._outcome.without_host)

    def of_branches(self) -> Iterator[WhatIf]:
        timeline, slack = self._timeline, self._timeline.slack
        # From the moment that the host has queued a node, its longest path to the end is still to come.
        path_ns = int((timeline.run.queued_ns + slack.makespan_ns - slack.latest_ns).max())
        if path_ns < timeline.makespan_ns:
            caveat = "a lower bound: the critical path, as if each op had a device to itself"
            saving = 1 - path_ns / timeline.makespan_ns
            yield WhatIf("parallel", "all branches at once", path_ns, None, saving, caveat)

    def _row(
        self, change: Change, description: str, caveats: Sequence[str] = (), **changes: object
    ) -> Iterator[WhatIf]:
        if self._rule:
            changed = simulate_again(self._timeline, self._rule, **changes)
            if self._waits_more(changed, self._rule):
                caveats = [*caveats, _WAITING]
            yield self._what_if(change, description, changed, "; ".join(caveats))

    def _what_if(self, change: Change, description: str, changed: Timeline, caveat: str = "") -> WhatIf:
        saving = 1 - changed.makespan_ns / self._timeline.makespan_ns
        return WhatIf(change, description, changed.makespan_ns, changed.interval_ns, saving, caveat)

    def _waits_more(self, changed: Timeline, rule: Rule) -> bool:
        if not changed.host_ns:
            return False
        waiting_ns = changed.makespan_ns - simulate_again(changed, rule, host_ns=None).makespan_ns
        return waiting_ns / self._timeline.makespan_ns > self._outcome.waiting_share + _LEAST_WAITING

    @cached_property
    def _rule(self) -> Rule | None:
        """One that gives the present latency; without one, no gain could be trusted.

        A caller's ready manager cannot be asked again, so the order that it led to stands in.
        """
        timeline, order = self._timeline, self._timeline.order
        if timeline.rule and (timeline.rule.priorities is None or timeline.host_ns):
            return timeline.rule
        rules = [Rule(name) for name in POLICIES if name == self._policy]
        rules.append(Rule("in-order", order=order[order < len(self._program.nodes)].astype(np.int64)))
        return next(
            (r for r in rules if simulate_again(timeline, r).makespan_ns == timeline.makespan_ns), None
        )
