"""A slow, obvious simulator of task graphs, after the manual. It shares no code with the kernels.

Tasks come in a topological order, each pinned to a device by name. A host queues them in that order.
"""

import math
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise


@dataclass(eq=False)
class Step:
    name: str
    duration: int
    device: str
    source: str | None = None  # of a transfer
    tensor_number: int = 0
    stream: str = ""
    queued: int = 0
    needs: list = field(default_factory=list)
    unlocks: list = field(default_factory=list)
    start: int | None = None
    end: int | None = None

    @property
    def ready(self):
        return max([self.queued, *(step.end for step in self.needs)])

    @property
    def queue(self):
        return "sends" if self.source else (self.device, self.stream)


@dataclass
class Buffer:
    size: int
    device: str
    writer: Step
    readers: list


class Reference:
    def __init__(self, tasks, cluster, policy, host_ns):
        self.cluster, self.devices = cluster, {device.name: device for device in cluster.devices}
        self.nodes = [
            Step(
                task["name"],
                task["time_ns"],
                task["device"],
                stream=task["stream"],
                queued=sum(host_ns[: index + 1]),
            )
            for index, task in enumerate(tasks)
        ]
        self.queues = sorted({(name, node.stream) for name in self.devices for node in self.nodes})
        self.transfers, self.buffers, self.log = [], [], []
        self._connect(tasks)
        self._find_slack()
        if policy in ("in-order", "priority"):
            self._run_in_time(policy)
        else:
            self._run_as_listed(policy)

    def link(self, step):
        return self.cluster.link(self.cluster.names.index(step.source), self.cluster.names.index(step.device))

    def _connect(self, tasks):
        for producer in self.nodes:
            edges = [
                (edge, reader)
                for task, reader in zip(tasks, self.nodes, strict=True)
                for edge in task["inputs"]
            ]
            output = tasks[self.nodes.index(producer)]["output_bytes"]
            tensors = [(output, [reader for edge, reader in edges if edge == producer.name])]
            tensors += [
                (edge["bytes"], [reader])
                for edge, reader in edges
                if isinstance(edge, dict) and edge["task"] == producer.name
            ]
            for port, (size, readers) in enumerate(tensors):
                self._route(producer, f"{producer.name}:{port}" if port else producer.name, size, readers)

    def _route(self, producer, tensor, size, readers):
        copies = {producer.device: Buffer(size, producer.device, producer, [])}
        for reader in readers:
            if reader.device not in copies:
                send = Step(
                    f"{tensor} -> {reader.device}", 0, reader.device, producer.device, len(self.buffers)
                )
                link = self.link(send)
                send.duration = link.latency_ns + math.ceil(size * 10**9 / Fraction(link.bandwidth))
                self._read(send, copies[producer.device])
                self.transfers.append(send)
                copies[reader.device] = Buffer(size, reader.device, send, [])
            self._read(reader, copies[reader.device])
        self.buffers += copies.values()

    @staticmethod
    def _read(step, buffer):
        step.needs.append(buffer.writer)
        buffer.writer.unlocks.append(step)
        buffer.readers.append(step)

    def _find_slack(self):
        def before(step):
            return max((before(other) + other.duration for other in step.needs), default=0)

        def after(step):
            return step.duration + max(map(after, step.unlocks), default=0)

        self.longest_path = max(map(after, self.nodes))
        self.earliest = {step.name: before(step) for step in self.nodes + self.transfers}
        self.slack = {
            step.name: self.longest_path - after(step) - before(step) for step in self.nodes + self.transfers
        }

    def _released_by(self, step):
        for other in step.unlocks:
            self.signals[other] += 1
            if self.signals[other] == len(other.needs):
                yield other

    def _start(self):
        self.signals = dict.fromkeys(self.nodes + self.transfers, 0)
        return [node for node in self.nodes if not node.needs]

    def _blocked_ends(self, send):
        return [name for name in (send.source, send.device) if self.devices[name].transfers == "blocking"]

    def _run_as_listed(self, policy):
        ready, nominees, order = self._start(), {}, []
        slots = {queue: [0] * self.devices[queue[0]].slots for queue in self.queues}
        links = {}

        def first_ready(step):
            if step.source:
                return step.ready, 0, step.tensor_number, step.device
            return step.ready, 1, step.name

        while ready or nominees:
            if policy == "composite":
                for queue in ["sends", *self.queues]:
                    waiting = [step for step in ready if step.queue == queue]
                    if waiting and queue not in nominees:
                        nominees[queue] = min(waiting, key=first_ready) if queue == "sends" else waiting[-1]
                        ready.remove(nominees[queue])
                step = nominees.pop(min(nominees, key=lambda queue: first_ready(nominees[queue])))
            else:
                step = {"fifo": ready[0], "lifo": ready[-1], "first-ready": min(ready, key=first_ready)}[
                    policy
                ]
                ready.remove(step)
            if step.source:
                blocked = [queue for queue in self.queues if queue[0] in self._blocked_ends(step)]
                waits = [max(slots[queue]) for queue in blocked]
                waits.append(links.get((step.source, step.device), 0) if self.link(step).contention else 0)
                step.start = max(step.ready, *waits)
                step.end = links[step.source, step.device] = step.start + step.duration
                for queue in blocked:
                    slots[queue] = [step.end] * len(slots[queue])
            else:
                clocks = slots[step.queue]
                step.start = max(step.ready, min(clocks))
                step.end = clocks[clocks.index(min(clocks))] = step.start + step.duration
            order.append(step)
            ready += self._released_by(step)
        moments = [(step.start, 1, place, "a start", step) for place, step in enumerate(order)]
        moments += [
            (step.end, int(not step.duration), place, "an end", step) for place, step in enumerate(order)
        ]
        self.log = [
            (kind == "a start", step) for *_, kind, step in sorted(moments, key=lambda entry: entry[:4])
        ]

    def _run_in_time(self, policy):
        ready, running, now = self._start(), [], 0
        age = list(self.nodes)

        def taken_slots(queue):
            if any(step.source and queue[0] in self._blocked_ends(step) for step in running):
                return self.devices[queue[0]].slots
            return sum(step.queue == queue for step in running)

        def start(step):
            step.start, step.end = now, now + step.duration
            ready.remove(step)
            running.append(step)
            self.log.append((True, step))

        def fill_slots(with_timed):
            for queue in self.queues:
                if policy == "priority":
                    line = [step for step in ready if step.queue == queue and step.queued <= now]
                    line.sort(key=lambda step: self.slack[step.name])
                else:
                    line = [node for node in self.nodes if node.queue == queue and node.start is None]
                for node in line:
                    is_full = taken_slots(queue) == self.devices[node.device].slots
                    if (
                        node not in ready
                        or node.queued > now
                        or is_full
                        or (node.duration and not with_timed)
                    ):
                        break
                    start(node)

        while True:
            for send in [step for step in ready if step.source]:
                shares_link = any(
                    (step.source, step.device) == (send.source, send.device) for step in running
                )
                blocked = [queue for queue in self.queues if queue[0] in self._blocked_ends(send)]
                if not any(map(taken_slots, blocked)) and not (shares_link and self.link(send).contention):
                    start(send)
            if policy == "priority":
                fill_slots(with_timed=False)
            if policy == "in-order" or all(step.end > now for step in running):
                fill_slots(with_timed=True)
            coming = [step.end for step in running] + [step.queued for step in ready if step.queued > now]
            if not coming:
                return
            now = min(coming)
            for step in sorted((step for step in running if step.end == now), key=age.index):
                running.remove(step)
                self.log.append((False, step))
                for released in self._released_by(step):
                    ready.append(released)
                    if released.source:
                        age.append(released)

    def busy(self, device):
        here = [node for node in self.nodes if node.device == device]
        times = sorted({time for node in here for time in (node.start, node.end)})
        return sum(
            (until - since)
            * min(sum(node.start <= since < node.end for node in here), self.devices[device].slots)
            for since, until in pairwise(times)
        )

    def interval(self):
        loads = [self.nodes[-1].queued]
        for device, stream in self.queues:
            work = sum(node.duration for node in self.nodes if node.queue == (device, stream))
            blocked = sum(send.duration for send in self.transfers if device in self._blocked_ends(send))
            loads.append(math.ceil(Fraction(work, self.devices[device].slots)) + blocked)
        for ends in {(send.source, send.device) for send in self.transfers if self.link(send).contention}:
            loads.append(sum(send.duration for send in self.transfers if (send.source, send.device) == ends))
        return max(loads)

    def peak(self, device):
        started, ended, peak = set(), set(), 0
        for is_start, step in self.log:
            (started if is_start else ended).add(step)
            live = [
                buffer.size
                for buffer in self.buffers
                if buffer.device == device
                and buffer.writer in started
                and not ended >= {buffer.writer, *buffer.readers}
            ]
            peak = max(peak, sum(live))
        return peak
