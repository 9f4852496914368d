"""A whole step as a small graph: each micro-batch's passes on each stage, and data parallelism's traffic.

A task has the time of its ops, and outputs as large as what they save and what they need at their peak.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from forerun.estimate.training.schedules import Action, actions_of, chunks_of
from forerun.estimate.training.state import State
from forerun.estimate.training.tasks import Tasks
from forerun.estimate.training.units import MicroBatch, Parameter, Unit, joined
from forerun.graph.graph import CONTROL, Graph, Phase, Port, Role
from forerun.graph.recipe import Layout, Recipe
from forerun.graph.work import Collective, Constant, Copy, Given, Work
from forerun.passes.training.overlapping import NETWORK
from forerun.results.stages import pass_label
from forerun.results.training import Passes

PACK = "pack"
"""The type of a task that copies a layer's weights out of a gather, or its gradients into one buffer."""
_MOST_UNROLLED = 4
_INSTANT = Given(0)


class Plan(NamedTuple):
    """All that decides a step, besides its micro-batch."""

    recipe: Recipe
    layout: Layout
    micro_batches: int
    host_ns: int = 0
    pass_ns: int = 0
    """What the host adds to each step, and to each pass of a pipeline."""

    @property
    def virtual_stages(self) -> int:
        is_interleaved = self.recipe.schedule == "interleaved" and self.layout.pp > 1
        return (self.recipe.virtual_stages or 2) if is_interleaved else 1

    @property
    def repeats(self) -> list[int]:
        """Of each micro-batch that is simulated. Without a pipeline, those in the middle are alike."""
        count = self.micro_batches
        return [1, count - 2, 1] if self.layout.pp == 1 and count > _MOST_UNROLLED else [1] * count

    def actions(self, stage: int) -> list[Action]:
        schedule = self.recipe.schedule if self.layout.pp > 1 else "1f1b"
        return actions_of(schedule, stage, self.layout.pp, self.virtual_stages, len(self.repeats))

    def chunks(self, units: int) -> list[range]:
        return chunks_of(units - 2, self.layout.pp * self.virtual_stages)


def step_graph(micro_batch: MicroBatch, plan: Plan, devices: Sequence[str]) -> Graph:
    tasks, chunks = Tasks(), plan.chunks(len(micro_batch.units))
    stages = [_Stage(tasks, micro_batch, plan, chunks, stage) for stage in range(plan.layout.pp)]
    ends = {action: nodes for stage in stages for action, nodes in stage.run().items()}
    for (is_backward, chunk, batch), (first, _) in ends.items():
        if source := ends.get(Action(is_backward, chunk + (1 if is_backward else -1), batch)):
            tasks.connect(Port(source[1], 0), first)
    _share_tied_gradients(tasks, stages, plan.layout)
    for stage in stages:
        stage.finish()
    # The next step cannot begin before the slowest stage has its gradient norm.
    waits = [port for stage in stages for port in tasks.after((stage.index, ""))]
    for stage in stages:
        stage.update(waits)
    return tasks.graph(devices)


def _share_tied_gradients(tasks: Tasks, stages: Sequence["_Stage"], layout: Layout) -> None:
    """An embedding that is also the head has a copy on the first stage and on the last."""
    first, last = stages[0], stages[-1]
    tied = [each for each in first.state.trained if first is not last and each.units[-1] in last.units]
    if size := sum(map(first.state.gradient_bytes, tied)):
        waits = [*tasks.after((first.index, "")), *tasks.after((last.index, ""))]
        for stage in (first, last):
            work = Collective("all_reduce", size, 2, layout.devices // 2)
            stage.add("tied weights", work.kind, work, waits)


class _Stage:
    def __init__(
        self, tasks: Tasks, micro_batch: MicroBatch, plan: Plan, chunks: Sequence[range], index: int
    ) -> None:
        self._tasks, self._plan, self._chunks, self.index = tasks, plan, chunks, index
        self._all_units, self._repeats = micro_batch.units, plan.repeats
        self.units = {unit for chunk in chunks[index :: plan.layout.pp] for unit in chunk}
        own = [each for each in micro_batch.parameters if not self.units.isdisjoint(each.units)]
        self.state = state = State(own, plan.recipe, plan.layout, plan.micro_batches)
        self._stream = NETWORK if "dp" in plan.recipe.overlap else ""
        self._names, self._times = set[str](), 1
        self._spans: dict[range, Unit] = {}
        self._saved: dict[tuple[range, int], Port] = {}
        self._gradients: list[Port] = []
        self._whole: dict[int, list[Port]] = {}
        """By unit: its weights, while they are gathered."""
        self._gathering: dict[int, list[Port]] = {}
        self._received: list[Port] = []
        """The forward pass keeps the buffer of a gather until it has copied out the next."""
        self._reducing: list[Port] = []
        self._summing: list[Port] = []
        """Shards that go to other replicas, which are kept until the backward pass ends."""
        self._unreduced: list[Port] = []
        # As FSDP's root module does, the first unit owns the weights of the last, and any that layers share.
        self._owned = defaultdict[int, list[Parameter]](list)
        for each in own:
            is_root = len(each.units) > 1 or each.units[0] == len(self._all_units) - 1
            self._owned[0 if is_root and state.reduces_each else min(self.units & {*each.units})].append(each)
        self._buckets = defaultdict[int, list[list[Parameter]]](list)
        """By the unit whose backward pass completes them."""
        for bucket in state.buckets():
            self._buckets[min(min(self.units & {*each.units}) for each in bucket)].append(bucket)

    def add(
        self,
        name: str,
        op_type: str,
        work: Work,
        inputs: Sequence[Port] = (),
        outputs: Sequence[int] = (),
        stream: str = "",
        phase: Phase = "",
        role: Role = "",
    ) -> int:
        name = f"stage {self.index}/{name}"
        if name in self._names:
            name = f"{name} #{len(self._names)}"
        self._names.add(name)
        roles = (role,) * bool(role) * len(outputs)
        queue = self.index, stream
        return self._tasks.add(
            name, op_type, work, queue, inputs, outputs, phase=phase, roles=roles, repeats=self._times
        )

    def run(self) -> dict[Action, tuple[int, int]]:
        """The first and the last task of each of its passes."""
        sizes = self.state.resident_bytes().items()
        kept = [
            Port(self.add(role or "weights", "state", Constant(), (), [size], role=role), 0)
            for role, size in sizes
            if size
        ]
        self.add("start", "hold", _INSTANT, kept)
        if not self.state.gathers_each:
            self._gather_updated_weights()
        return {action: self._pass(action) for action in self._plan.actions(self.index)}

    def _pass(self, action: Action) -> tuple[int, int]:
        is_backward, chunk, batch = action
        self._times, units = self._repeats[batch], self._chunks[chunk]
        first = sum(self._repeats[:batch]) if self._plan.layout.pp == 1 else batch
        batches = f"{first}" if self._times == 1 else f"{first} to {first + self._times - 1}"
        # Layers are tasks of their own where something may happen between them.
        is_fine = self.state.reduces_each or batch in (0, len(self._repeats) - 1)
        spans = [range(unit, unit + 1) for unit in units] if is_fine else [units]
        nodes = []
        if self._plan.pass_ns and self._plan.layout.pp > 1:
            name = f"{'backward' if is_backward else 'forward'} {batches}/receive {chunk}"
            nodes.append(self.add(name, "host", Given(self._plan.pass_ns)))
        for span in reversed(spans) if is_backward else spans:
            if span not in self._spans:
                self._spans[span] = joined(self._all_units[span.start : span.stop])
            name = f"{'backward' if is_backward else 'forward'} {batches}/{self._spans[span].name}"
            nodes.append((self._backward if is_backward else self._forward)(name, span, action))
        self._tasks.group(nodes, pass_label(is_backward, chunk, first))
        return nodes[0], nodes[-1]

    def _sent_bytes(self, unit: int) -> int:
        """To the other stage. Megatron's ranks each send a part, even of a tensor that all have whole."""
        recipe = self._plan.recipe
        is_scattered = recipe.style == "megatron" and not recipe.sequence_parallel
        return self._all_units[unit].sent_bytes // (self._plan.layout.tp if is_scattered else 1)

    def _forward(self, name: str, span: range, action: Action) -> int:
        unit, last = self._spans[span], len(self._all_units) - 1
        weights = self._weights(span.start, span.start + 1)
        sent = self._sent_bytes(span[-1]) if self._chunks[action.chunk][-1] == span[-1] < last else 0
        sizes = sent, unit.saved_bytes, max(unit.forward.rise_bytes - unit.saved_bytes - sent, 0)
        node = self.add(name, "forward", _timed(unit, action), weights, sizes)
        self._saved[span, action.micro_batch] = Port(node, 1)
        if self._plan.recipe.zero == 3 and span.start:
            self._whole.pop(span.start, None)
        return node

    def _backward(self, name: str, span: range, action: Action) -> int:
        unit, state, batch = self._spans[span], self.state, action.micro_batch
        inputs = [self._saved.pop((span, batch)), *self._weights(span.start, span.start - 1)]
        sent = self._sent_bytes(span.start - 1) if self._chunks[action.chunk].start == span.start > 0 else 0
        sizes = sent, max(unit.backward.rise_bytes - sent, 0)
        node = self.add(name, "backward", _timed(unit, action), inputs, sizes, phase="backward")
        self._whole.pop(span.start, None)
        if not state.accumulates:
            made = sum(each.weight_bytes for each in state.trained if each.units[0] == span.start)
            gradients = Port(
                self.add(f"{name} (gradients)", "hold", _INSTANT, (), [made], role="gradient"), 0
            )
            (self._unreduced if state.reduces_each else self._gradients).append(gradients)
        if state.reduces_each:
            self._reduce_layer(name, span.start, is_first=not batch)
            if not span.start:  # the backward pass does not return before its gradients are reduced
                self._wait_for_traffic(f"{name} (end)")
        elif batch == len(self._repeats) - 1 and self._stream:
            for bucket in self._buckets.pop(span.start, ()):
                self._send(name, state.reductions(bucket))
        return node

    def _send(self, name: str, works: Iterable[Collective], inputs: Sequence[Port] = ()) -> list[Port]:
        """They start once the device has come this far, each after the one before."""
        waits, results = [*inputs, *self._tasks.after((self.index, ""))], []
        for work in works:
            # Between the copies of a sharded model, traffic has other ports, and holds up no gather.
            stream = self._stream and (
                "replicas" if work.kind == "all_reduce" and self._plan.recipe.zero else NETWORK
            )
            label = f"{name} ({work.kind.replace('_', '-')})"
            waits = [Port(self.add(label, work.kind, work, waits, (), stream), CONTROL)]
            results += waits
        return results

    def _gather_updated_weights(self) -> None:
        """Each rank updated its shard. Megatron gathers them beside the next step's first forward pass."""
        stream, is_hidden = self._stream, self._plan.recipe.style == "megatron" or self._plan.recipe.zero == 3
        self._stream = stream if is_hidden else ""
        groups = (
            {unit: [own] for unit, own in self._owned.items()}
            if self._plan.recipe.zero == 3
            else self._buckets
        )
        for unit in sorted(groups):
            gathers = (work for bucket in groups[unit] for work in self.state.gathers(bucket))
            self._gathering[unit] = self._send(f"weights/{self._all_units[unit].name}", gathers)
        self._stream = stream

    def _weights(self, unit: int, following: int) -> list[Port]:
        """What a unit's pass waits for and holds. The gather for the following one starts beside it."""
        if not self.state.gathers_each:
            return self._gathering.pop(unit, [])
        is_forward = following > unit
        if unit not in self._whole and self._owned[unit]:
            size, name = sum(each.weight_bytes for each in self._owned[unit]), self._all_units[unit].name
            inputs = [*(self._gathering.pop(unit, None) or self._gather(unit, is_forward)), *self._received]
            sizes = size, sum(work.bytes for work in self.state.gathers(self._owned[unit])) * is_forward
            work = Copy(moved_bytes=2 * size)
            node = self.add(f"weights/{name} (copy)", PACK, work, inputs, sizes, role="buffer")
            self._whole[unit], self._received = [Port(node, 0)], [Port(node, 1)] * is_forward
        if following not in self._whole and following in self.units and self._stream:
            self._gathering[following] = self._gather(following, is_forward)
        if is_forward and following not in self.units:
            received, self._received = self._received, []
            return [*self._whole.get(unit, []), *received]
        return self._whole.get(unit, [])

    def _gather(self, unit: int, is_forward: bool) -> list[Port]:
        """The forward pass takes its buffer on coming to the unit, and the backward pass a unit ahead."""
        name, works = f"weights/{self._all_units[unit].name}", list(self.state.gathers(self._owned[unit]))
        if is_forward or not works:
            return self._send(name, works)
        size = sum(work.bytes for work in works)
        buffer = Port(self.add(f"{name} (buffer)", "hold", _INSTANT, (), [size], role="buffer"), 0)
        return [buffer, *self._send(name, works, [buffer])]

    def _reduce_layer(self, name: str, unit: int, is_first: bool) -> None:
        """Its gradients are copied into one buffer, which is kept until the next layer's are."""
        if not (trained := [each for each in self._owned[unit] if each.state_bytes]):
            return
        state, fresh = self.state, self._unreduced[-1:] if unit else self._unreduced
        self._unreduced = self._unreduced[: -len(fresh)]
        self.add(f"{name} (wait)", "hold", _INSTANT, self._reducing)
        size = sum(map(state.gradient_bytes, trained))
        work = Copy(moved_bytes=size + sum(each.weight_bytes for each in trained))
        buffer = Port(
            self.add(f"{name} (copy)", PACK, work, fresh, [size], phase="backward", role="buffer"), 0
        )
        size = state.reduced_bytes(trained)
        shards = Port(self.add(f"{name} (shards)", "hold", _INSTANT, (), [size], role="gradient"), 0)
        if is_first:  # later ones are added to them
            self._gradients.append(shards)
        elif state.has_replicas:
            self._summing.append(shards)
        self._reducing = [buffer, *self._send(name, state.reductions(trained), [buffer])[:1]]

    def finish(self) -> None:
        """Reduce what is left, and wait for all traffic."""
        self._times = 1
        for unit in () if self.state.reduces_each else sorted(self._buckets, reverse=True):
            for bucket in self._buckets[unit]:
                self._send("gradients", self.state.reductions(bucket))
        self._wait_for_traffic("gradients (wait)")

    def _wait_for_traffic(self, name: str) -> None:
        waits = [port for stream in (NETWORK, "replicas") for port in self._tasks.after((self.index, stream))]
        self.add(name, "hold", _INSTANT, list(dict.fromkeys([*self._reducing, *self._summing, *waits])))
        self._reducing, self._summing = [], []

    def update(self, waits: Sequence[Port]) -> None:
        self.add("update", "update", Given(self.state.update_ns), [*self._gradients, *waits], phase="update")
        if self._plan.host_ns:
            self.add("host", "host", Given(self._plan.host_ns), phase="update")


def _timed(unit: Unit, action: Action) -> Passes:
    time = (unit.backward if action.is_backward else unit.forward).time
    return Passes(time.total_ns, time)
