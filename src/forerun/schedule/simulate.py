"""Run a program under a placement and a policy."""

from copy import copy
from typing import get_args

import numpy as np

from forerun.compiled import Indices, Int64s
from forerun.errors import InputError, suggest
from forerun.graph.walks import first
from forerun.graph.workload import Policy
from forerun.schedule import stepper
from forerun.schedule.events import new_events, run_events
from forerun.schedule.machine import MOST_NS
from forerun.schedule.program import Program
from forerun.schedule.run import new_run
from forerun.schedule.slack import find_slack
from forerun.schedule.timeline import Rule, Timeline
from forerun.schedule.wiring import in_order

POLICIES: tuple[Policy, ...] = get_args(Policy)
_TOO_LONG = "the total time is beyond the range of int64 nanoseconds (the limit is 146 years)"


def policy_named(name: str) -> Policy:
    for policy in POLICIES:
        if name.strip().lower().replace("-", "").replace("_", "") == policy.replace("-", ""):
            return policy
    raise InputError(f'unknown policy "{name}"{suggest(name, POLICIES)}')


def simulate(
    program: Program,
    placement: Indices,
    policy: Policy = "in-order",
    *,
    priorities: Int64s | None = None,
    order: Int64s | None = None,
) -> Timeline:
    """`order` serves "in-order" and defaults to the graph's; `priorities` serves "priority", by slack.

    A host queues the nodes in that same order, under every policy. A run in a given order is that of a
    graph which lists its nodes so.
    """
    wiring, machine, nodes = program.wiring, program.machine, len(program.nodes)
    # The kernels check no bounds.
    if len(placement) != nodes or ((placement < 0) | (placement >= len(machine.slots))).any():
        raise InputError("a placement must give each node a device of the cluster")
    placement = np.ascontiguousarray(placement, np.int32)
    duration_ns = program.durations(placement)
    if (node := first(duration_ns < 0)) is not None:
        raise InputError(f'"{program.names[node]}" cannot run on {program.cluster.names[placement[node]]}')
    rule = Rule(policy, priorities, order)
    order = np.arange(nodes) if order is None else _checked_order(program, order)
    run = new_run(wiring, machine, placement, duration_ns, _queued_ns(program, placement, order))
    if policy in stepper.POLICIES:
        stepper.run_list(wiring, machine, run, program.ties, policy)
        return _checked(Timeline(program, run, rule=rule))
    ranking, slack = order if policy == "in-order" else priorities, None
    if ranking is None:
        slack = find_slack(wiring, machine, placement, duration_ns)
        ranking = slack.slack_ns
    if len(ranking) != nodes:
        raise InputError("there must be one priority for each node")
    if rule.order is not None and policy == "in-order" and not program.conventions:
        wiring = in_order(wiring, order)
    events = new_events(wiring, machine, run)
    run_events(wiring, machine, run, events, np.ascontiguousarray(ranking, np.int64), policy == "in-order")
    return _checked(Timeline(program, run, events.moments, rule, slack))


def simulate_again(timeline: Timeline, rule: Rule, **changes: object) -> Timeline:
    """The same placement, with these fields of the program changed."""
    program = copy(timeline.program)  # unlike `replace`, it keeps the ranks of names, which are slow to sort
    vars(program).update(changes)
    return simulate(
        program, timeline.run.placement, rule.policy, priorities=rule.priorities, order=rule.order
    )


def _queued_ns(program: Program, placement: Indices, order: Int64s) -> Int64s | None:
    """The host never waits for a device, so its times are known before the run."""
    if program.host_ns is None:
        return None
    host_ns, queued_ns = program.host_ns[order, placement[order]], np.empty(len(order), np.int64)
    if host_ns.sum(dtype=np.float64) >= MOST_NS:
        raise InputError(_TOO_LONG)
    queued_ns[order] = np.cumsum(host_ns)
    return queued_ns


def _checked_order(program: Program, order: Int64s) -> Int64s:
    wiring = program.wiring
    if not np.array_equal(np.sort(order), np.arange(len(program.nodes))):
        raise InputError("an order must list each node once")
    rank = np.argsort(order)
    sources = wiring.tensor_node[wiring.input_tensor]
    if (edge := first(rank[sources] > np.repeat(rank, np.diff(wiring.input_start)))) is not None:
        raise InputError(f'the order has "{program.names[sources[edge]]}" after a node that reads it')
    return order


def _checked(timeline: Timeline) -> Timeline:
    program = timeline.program
    if max(timeline.makespan_ns, timeline.busy_ns.max()) >= MOST_NS:
        raise InputError(_TOO_LONG)
    unknown = (timeline.loads.link_bytes > 0) & (program.machine.bandwidth == 0)
    if unknown.any():
        source, target = np.argwhere(unknown)[0]
        ends = f'"{program.cluster.names[source]}" to "{program.cluster.names[target]}"'
        raise InputError(
            f"data goes from {ends}, but no [[link]] in the cluster gives the bandwidth between them"
        )
    return timeline
