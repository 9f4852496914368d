"""When each buffer is live, and the most that is live at once in each place.

Buffer t holds tensor t on its producer's device; buffer `tensors + k` holds what hop k delivers.
A buffer lives from the start of the step that fills it to the end of the last step that reads it or a view
of it. A place is a device or, for a send that has a receive, the channel `devices × (1 + source) + target`.
"""

from typing import NamedTuple

import numpy as np

from forerun.compiled import Indices, Int64s, inlined, kernel
from forerun.schedule.events import Moments
from forerun.schedule.machine import Machine
from forerun.schedule.run import HOPS, STARTED, Run, arrival
from forerun.schedule.wiring import Storage, Wiring


class Memory(NamedTuple):
    home: Indices
    """Per tensor, the buffer that holds it on its producer's device."""
    bytes: Int64s
    place: Indices
    born: Indices
    dead: Indices
    """Moments. A result dies one past the last."""
    peak_bytes: Int64s
    """Per place, without residents."""
    peak_moment: Indices
    """The first at which the peak is reached; -1 where nothing is ever live."""


def moments_in_step_order(run: Run) -> Moments:
    """Each step ends before the next starts, whatever their times: Grappler's accounting."""
    steps = run.counts[STARTED]
    start = np.empty(len(run.order), np.int32)
    start[run.order[:steps]] = np.arange(0, 2 * steps, 2, dtype=np.int32)
    return Moments(start, start + 1)


def moments_in_time_order(run: Run) -> Moments:
    """At equal times, what was running ends first; the rest follows the order of the steps."""
    steps = int(run.counts[STARTED])
    order, keys = run.order[:steps], np.empty((2, steps), np.int64)
    shift = steps.bit_length()
    # Sorting values is several times faster than sorting indices, so the index rides in the low bits.
    packs = int(run.end_ns[:steps].max(initial=0)).bit_length() + 1 + shift < 64
    _sort_keys(run, order, shift if packs else -1, keys)
    if packs:
        keys.sort()
        keys &= (1 << shift) - 1
    else:
        keys = keys.argsort(kind="stable")
    moments = Moments(np.full(steps, -1, np.int32), np.empty(steps, np.int32))
    _merge(run, order, keys[0], keys[1], moments)
    return moments


@kernel
def _sort_keys(run: Run, order: Indices, shift: int, keys: Int64s) -> None:
    for index in range(len(order)):
        start_ns, end_ns = run.start_ns[order[index]], run.end_ns[order[index]]
        keys[0, index], keys[1, index] = start_ns, 2 * end_ns + (start_ns == end_ns)
        for row in range(2 if shift >= 0 else 0):
            keys[row, index] = keys[row, index] << shift | index


@kernel
def _merge(run: Run, order: Indices, by_start: Int64s, by_end: Int64s, moments: Moments) -> None:
    started = 0
    for ended in range(len(order)):
        ending = order[by_end[ended]]
        while started < len(order):
            starting = order[by_start[started]]
            if moments.start[ending] >= 0 and run.start_ns[starting] >= run.end_ns[ending]:
                break
            moments.start[starting] = started + ended
            started += 1
        moments.end[ending] = started + ended


def track_memory(wiring: Wiring, storage: Storage, machine: Machine, run: Run, moments: Moments) -> Memory:
    """O(edges + steps)."""
    tensors, devices = len(wiring.tensor_node), len(machine.slots)
    buffers, places = tensors + run.counts[HOPS], devices * (1 + machine.receives * devices)
    memory = Memory(
        home=np.empty(tensors, np.int32),
        bytes=np.empty(buffers, np.int64),
        place=np.empty(buffers, np.int32),
        born=np.empty(buffers, np.int32),
        dead=np.empty(buffers, np.int32),
        peak_bytes=np.zeros(places, np.int64),
        peak_moment=np.full(places, -1, np.int32),
    )
    find_lifetimes(wiring, storage, machine, run, moments, memory)
    first_change = np.full(2 * run.counts[STARTED] + 1, -1, np.int32)
    find_peaks(memory, first_change, np.empty(2 * buffers, np.int32), np.zeros(places, np.int64))
    return memory


@inlined
def _buffer_on(wiring: Wiring, machine: Machine, run: Run, memory: Memory, tensor: int, device: int) -> int:
    if run.placement[wiring.tensor_node[tensor]] == device or not wiring.tensor_travels[tensor]:
        return int(memory.home[tensor])
    return len(memory.home) + arrival(machine, run, tensor, device)


@kernel
def find_lifetimes(
    wiring: Wiring, storage: Storage, machine: Machine, run: Run, moments: Moments, memory: Memory
) -> None:
    nodes, tensors, devices = len(run.pending), len(memory.home), len(machine.slots)
    for hop in range(run.counts[HOPS]):
        buffer = tensors + hop
        memory.bytes[buffer] = wiring.tensor_bytes[run.hop_tensor[hop]]
        memory.place[buffer] = run.hop_target[hop]
        memory.born[buffer] = moments.start[nodes + hop]
        memory.dead[buffer] = moments.end[nodes + hop]
        if hop & machine.receives:
            memory.place[buffer - 1] += devices * (1 + run.hop_source[hop])
            memory.dead[buffer - 1] = moments.end[nodes + hop]
    for node in range(nodes):
        device, end = run.placement[node], moments.end[node]
        for edge in range(wiring.input_start[node], wiring.input_start[node + 1]):
            buffer = _buffer_on(wiring, machine, run, memory, wiring.input_tensor[edge], device)
            memory.dead[buffer] = max(memory.dead[buffer], end)
        for tensor in range(wiring.output_start[node], wiring.output_start[node + 1]):
            memory.bytes[tensor] = wiring.tensor_bytes[tensor] if storage.held[tensor] else 0
            memory.place[tensor], memory.born[tensor], memory.dead[tensor] = device, moments.start[node], end
            buffer = tensor
            if storage.alias[tensor] >= 0:
                buffer = _buffer_on(wiring, machine, run, memory, storage.alias[tensor], device)
            elif storage.reuse[tensor] >= 0:
                earlier = memory.home[storage.reuse[tensor]]
                if memory.place[earlier] == device and memory.bytes[earlier] >= memory.bytes[tensor]:
                    buffer, memory.bytes[tensor] = earlier, 0
            memory.home[tensor] = buffer
            memory.dead[buffer] = max(
                memory.dead[buffer], 2 * run.counts[STARTED] if storage.kept[tensor] else end
            )
    for hop in range(0, run.counts[HOPS], 1 + machine.receives):
        buffer = memory.home[run.hop_tensor[hop]]
        memory.dead[buffer] = max(memory.dead[buffer], moments.end[nodes + hop])


@kernel
def find_peaks(memory: Memory, first_change: Indices, next_change: Indices, live: Int64s) -> None:
    """Chain the births (2b) and deaths (2b + 1) of each moment, then walk the moments."""
    for buffer in range(len(memory.bytes)):
        if memory.bytes[buffer]:
            next_change[2 * buffer] = first_change[memory.born[buffer]]
            first_change[memory.born[buffer]] = 2 * buffer
            next_change[2 * buffer + 1] = first_change[memory.dead[buffer]]
            first_change[memory.dead[buffer]] = 2 * buffer + 1
    for moment in range(len(first_change)):
        change = first_change[moment]
        while change >= 0:
            place = memory.place[change >> 1]
            live[place] += (1 - 2 * (change & 1)) * memory.bytes[change >> 1]
            if live[place] > memory.peak_bytes[place]:
                memory.peak_bytes[place], memory.peak_moment[place] = live[place], moment
            change = next_change[change]
