"""Annealing of a split. Loads follow each move, at a cost of the moved blocks' tensors.

What is annealed is the total of all loads above the best interval so far, plus a little of all work, which
draws the walk to cheap cuts. The loads are the simulator's; of memory it sees only residents.
"""

from typing import NamedTuple

import numpy as np

from forerun.compiled import Flags, Floats, Indices, Int64s, inlined, kernel
from forerun.optimizers.search.arrays import (
    Dice,
    Edges,
    Integers,
    Lists,
    any_scale,
    below,
    inverse,
    tolerance,
)
from forerun.optimizers.search.scoring import line_of
from forerun.optimizers.search.throughput.blocks import Blocks, Nets
from forerun.optimizers.search.tracker import Plan
from forerun.schedule.machine import MOST_NS, Machine, receive_ns, send_ns
from forerun.schedule.wiring import Wiring

_BUSY, _BLOCKED, _BYTES = range(3)
_BEST, _MOVED, _UNLINKED, _LINKS_OVER, _AIM = range(5)
_LARGEST_CLUSTER = 64
THRIFT = 0.3
AIM = 0.0


class _Split(NamedTuple):
    nets: Nets
    flow: Edges
    holdings: Lists
    time_ns: Int64s
    allowed: Flags
    wiring: Wiring
    machine: Machine
    least_ns: Int64s
    once_ns: Int64s
    """By [device, net] if a sender pays once for a net; otherwise empty."""
    resident_bytes: Int64s
    room: Int64s
    worth: Floats
    """Per device, the price of its time."""
    byte_ns: float
    most_ns: int
    contiguous: bool


class _State(NamedTuple):
    dice: Dice
    counts: Int64s
    device: Indices
    best_device: Indices
    rank: Indices
    """Per device, its place in the line."""
    loads: Int64s
    link_ns: Int64s
    pins: Indices
    """By [net, device]."""
    reached: Indices
    """Per net, the devices that it is sent to."""
    holders: Indices
    moved: Indices
    came_from: Indices


class BalanceChain:
    def __init__(self, blocks: Blocks, room: Int64s, dice: Dice) -> None:
        space, tensors = blocks.space, blocks.nets.tensor
        self.blocks, self.dice, self.value = blocks, dice, MOST_NS
        senders = range(space.devices if space.rules.sent_once else 0)
        once_ns = np.array([space.least_send_ns(device)[tensors] for device in senders], np.int64)
        self.scale = max(float(blocks.time_ns.min(axis=1).mean()), 1.0)
        sends_ns = space.least_send_ns()[tensors]
        paid = sends_ns[(sends_ns > 0) & space.machine.blocking.any()]
        self.scale += 2 * float(np.median(paid)) if len(paid) else 0
        residents = space.program.residents.bytes
        self.split = _Split(
            nets=blocks.nets,
            flow=blocks.flow,
            holdings=blocks.holdings,
            time_ns=blocks.time_ns,
            allowed=blocks.allowed,
            wiring=space.wiring,
            machine=space.machine,
            least_ns=sends_ns,
            once_ns=once_ns.reshape(len(senders), len(tensors)),
            resident_bytes=residents,
            room=room,
            worth=blocks.shares.device / blocks.shares.device.max(),
            byte_ns=16 * self.scale * blocks.count / max(float(residents.sum()), 1.0),
            most_ns=space.most_ns,
            contiguous=space.contiguous,
        )

    def restart(self, plan: Plan) -> None:
        blocks, space = self.blocks, self.blocks.space
        device, nets = blocks.on(plan.placement), len(blocks.nets.tensor)
        line = line_of(space, device[blocks.block]) if space.contiguous else []
        if line is None:
            device[:], line = 0, []
        for idle in sorted(set(range(space.devices)) - set(line)):
            line.insert(int(self.dice[0] >> np.uint64(40 - idle % 32)) % (len(line) + 1), idle)
        self.order, self.value = plan.order, MOST_NS
        self.state = _State(
            dice=self.dice,
            counts=np.array([MOST_NS, 0, 0, 0, MOST_NS, 0, 0, 0]),
            device=np.full(blocks.count, -1, np.int32),
            best_device=device,
            rank=inverse(np.array(line)),
            loads=np.zeros((8, space.devices), np.int64),
            link_ns=np.zeros((space.devices, space.devices), np.int64),
            pins=np.zeros((nets, space.devices), np.int32),
            reached=np.zeros(nets, np.int32),
            holders=np.zeros((len(self.split.resident_bytes) * space.tight, space.devices), np.int32),
            moved=np.zeros(blocks.count, np.int32),
            came_from=np.full(blocks.count, -1, np.int32),
        )
        _load(self.split, self.state)

    def run(self, moves: int, heat: float) -> int:
        _balance(self.split, self.state, moves, heat * self.scale, THRIFT, AIM)
        self.value = int(self.state.counts[_BEST])
        return moves

    def best(self) -> tuple[Integers, Integers]:
        return self.state.best_device[self.blocks.block], self.order


@kernel
def _load(split: _Split, state: _State) -> None:
    for block in range(len(state.device)):
        _settle(split, state, block, state.best_device[block], 1)


@kernel
def _balance(split: _Split, state: _State, moves: int, temperature: float, thrift: float, aim: float) -> None:
    counts, stale, energy = state.counts, True, 0.0
    for _ in range(moves):
        if stale:
            _note_if_best(split, state, aim)
            energy, stale = _energy(split, state, thrift)[0], False
        traded = _propose(split, state)
        if counts[_MOVED] == 0:
            continue
        limit = energy + tolerance(state.dice, temperature)
        for undoing in range(2):
            _carry_out(split, state)
            if undoing:
                break
            trial, interval_ns = _energy(split, state, thrift)
            if trial <= limit:
                energy, stale = trial, interval_ns < counts[_BEST]
                state.rank[traded[0]], state.rank[traded[1]] = state.rank[traded[1]], state.rank[traded[0]]
                break
        for index in range(counts[_MOVED]):
            state.came_from[state.moved[index]] = -1
        counts[_MOVED] = 0
    _note_if_best(split, state, aim)


@inlined
def _energy(split: _Split, state: _State, thrift: float) -> tuple[float, int]:
    """Also the largest load of a device, or MOST_NS if the split is not valid."""
    loads, aim_ns = state.loads, state.counts[_AIM]
    energy, largest_ns = float(state.counts[_LINKS_OVER]), 0
    for device in range(len(split.room)):
        load_ns = loads[_BUSY, device]
        if split.machine.slots[device] > 1:
            load_ns = -(-load_ns // split.machine.slots[device])
        load_ns += loads[_BLOCKED, device]
        excess = max(loads[_BYTES, device] - split.room[device], 0) if loads[_BYTES, device] else 0
        energy += max(load_ns - aim_ns, 0) + thrift * split.worth[device] * load_ns + excess * split.byte_ns
        largest_ns = max(largest_ns, MOST_NS if excess else load_ns)
    if state.counts[_UNLINKED]:
        return 1e20 * state.counts[_UNLINKED], MOST_NS
    return energy, largest_ns


@kernel
def _note_if_best(split: _Split, state: _State, aim: float) -> None:
    counts, devices = state.counts, len(split.room)
    interval_ns = _energy(split, state, 0.0)[1]
    for source in range(devices):
        for target in range(devices):
            interval_ns = max(interval_ns, state.link_ns[source, target])
    if interval_ns >= counts[_BEST]:
        return
    counts[_BEST], counts[_AIM], counts[_LINKS_OVER] = (
        interval_ns,
        interval_ns - 1 - int(aim * interval_ns),
        0,
    )
    for block in range(len(state.device)):
        state.best_device[block] = state.device[block]
    for source in range(devices):
        for target in range(devices):
            counts[_LINKS_OVER] += max(state.link_ns[source, target] - counts[_AIM], 0)


@inlined
def _carry_out(split: _Split, state: _State) -> None:
    """Exchange the device of each listed block with its `came_from`. Twice restores everything."""
    for index in range(state.counts[_MOVED]):
        block = state.moved[index]
        old, new = state.device[block], state.came_from[block]
        state.came_from[block] = old
        for sign in (-1, 1):
            _settle(split, state, block, old if sign < 0 else new, sign)


@inlined
def _settle(split: _Split, state: _State, block: int, device: int, sign: int) -> None:
    """Put a block on a device, or take it off. A net is sent only while its maker is somewhere."""
    nets = split.nets
    state.device[block] = device if sign > 0 else -1
    state.loads[_BUSY, device] += sign * split.time_ns[block, device]
    for entry in range(nets.of_block.start[block], nets.of_block.start[block + 1]):
        net = nets.of_block.item[entry]
        state.pins[net, device] += sign
        source, first, last = state.device[nets.maker[net]], device, device + 1
        if nets.maker[net] == block:
            source, first, last = device, 0, len(split.room)
        elif source < 0 or state.pins[net, device] != (sign > 0):
            continue
        for target in range(first, last):
            if target != source and (nets.maker[net] != block or state.pins[net, target]):
                _charge(split, state, net, source, target, sign)
    for entry in range(split.holdings.start[block], split.holdings.start[block + 1]):
        resident = split.holdings.item[entry]
        state.holders[resident, device] += sign
        if state.holders[resident, device] == (sign > 0):
            state.loads[_BYTES, device] += sign * split.resident_bytes[resident]


@inlined
def _charge(split: _Split, state: _State, net: int, source: int, target: int, sign: int) -> None:
    machine, counts, tensor = split.machine, state.counts, split.nets.tensor[net]
    if machine.bandwidth[source, target] == 0 and split.wiring.tensor_bytes[tensor] > 0:
        counts[_UNLINKED] += sign
    time_ns = sender_ns = sign * min(send_ns(split.wiring, machine, tensor, source, target), split.most_ns)
    state.reached[net] += sign
    if len(split.once_ns):
        sender_ns = sign * split.once_ns[source, net] * (state.reached[net] == (sign > 0))
    state.loads[_BLOCKED, source] += sender_ns * machine.blocking[source]
    state.loads[_BLOCKED, target] += time_ns * machine.blocking[target]
    state.loads[_BUSY, target] += sign * receive_ns(split.wiring, machine, tensor)
    if machine.contention[source, target]:
        counts[_LINKS_OVER] -= max(state.link_ns[source, target] - counts[_AIM], 0)
        state.link_ns[source, target] += time_ns
        counts[_LINKS_OVER] += max(state.link_ns[source, target] - counts[_AIM], 0)


@inlined
def _list(state: _State, block: int, device: int) -> None:
    state.came_from[block], state.moved[state.counts[_MOVED]] = device, block
    state.counts[_MOVED] += 1


@inlined
def _propose(split: _Split, state: _State) -> tuple[int, int]:
    """List blocks to move, with their new devices in `came_from`. Returns two devices to trade ranks."""
    dice, blocks, devices = state.dice, len(state.device), len(split.room)
    block = below(dice, blocks)
    home = state.device[block]
    away = state.device[_neighbour(split.nets, dice, block)]
    if away == home and (below(dice, 4) == 0 or not split.contiguous):
        away = (home + 1 + below(dice, devices - 1)) % devices
    traded, sound = (0, 0), away != home
    if sound and below(dice, 8 * blocks) == 0:
        for block in range(blocks):
            if state.device[block] == home or state.device[block] == away:
                _list(state, block, home + away - state.device[block])
        traded = home, away
    elif sound:
        for _ in range(1 + below(dice, 2) + (below(dice, 8) == 0)):
            if state.device[block] == home and state.came_from[block] < 0:
                sound = sound and _gather(split, state, block, away)
            if split.contiguous:
                break
            # Then something leaves the device that gained: mostly for the one that lost.
            home, away = away, home if below(dice, 4) else below(dice, devices)
            for _ in range(4 * devices):
                block = below(dice, blocks)
                if state.device[block] == home != away:
                    break
    for index in range(state.counts[_MOVED]):
        sound = sound and split.allowed[state.moved[index], state.came_from[state.moved[index]]]
    if not sound:
        for index in range(state.counts[_MOVED]):
            state.came_from[state.moved[index]] = -1
        state.counts[_MOVED] = 0
        return 0, 0
    return traded


@inlined
def _neighbour(nets: Nets, dice: Dice, block: int) -> int:
    first, count = nets.of_block.start[block], nets.of_block.start[block + 1] - nets.of_block.start[block]
    if count == 0:
        return block
    net = nets.of_block.item[first + below(dice, count)]
    return int(
        nets.pins.item[nets.pins.start[net] + below(dice, nets.pins.start[net + 1] - nets.pins.start[net])]
    )


@inlined
def _gather(split: _Split, state: _State, seed: int, away: int) -> bool:
    """List a block, those that dear tensors tie to it, and those that the line forces along."""
    nets, flow, dice, counts = split.nets, split.flow, state.dice, state.counts
    home, index = state.device[seed], counts[_MOVED]
    most, dear_ns, kind = index + 1, 0, below(dice, 8) if len(nets.maker) else 0
    if kind >= 4:
        dear_ns = split.least_ns[below(dice, len(nets.maker))] + below(dice, 2) if kind > 4 else 0
        most = index + (_LARGEST_CLUSTER if kind > 5 else any_scale(dice, _LARGEST_CLUSTER))
    onward = state.rank[away] > state.rank[home]
    _list(state, seed, away)
    if kind == 3:  # a run of blocks from here on, or up to here
        step = 2 * below(dice, 2) - 1
        for block in range(seed + step, seed + step * any_scale(dice, _LARGEST_CLUSTER), step):
            if 0 <= block < len(state.device) and state.device[block] == home and state.came_from[block] < 0:
                _list(state, block, away)
    while index < counts[_MOVED]:
        block = state.moved[index]
        index += 1
        for entry in range(nets.of_block.start[block], nets.of_block.start[block + 1]):
            net = nets.of_block.item[entry]
            if counts[_MOVED] < most and split.least_ns[net] >= dear_ns:
                for pin in range(nets.pins.start[net], nets.pins.start[net + 1]):
                    other = nets.pins.item[pin]
                    if counts[_MOVED] < most and state.device[other] == home and state.came_from[other] < 0:
                        _list(state, other, away)
        if not split.contiguous:
            if counts[_MOVED] == most and kind > 5:  # a cluster cut off at random is not worth trying
                return False
            continue
        start = flow.out_start if onward else flow.in_start
        for entry in range(start[block], start[block + 1]):
            other = flow.target[flow.out_edge[entry]] if onward else flow.source[entry]
            ahead = state.rank[state.device[other]] - state.rank[away]
            if (ahead < 0 if onward else ahead > 0) and state.came_from[other] < 0:
                _list(state, other, away)
        if counts[_MOVED] > 2 * _LARGEST_CLUSTER:
            return False
    return True
