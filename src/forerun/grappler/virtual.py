"""Grappler's virtual scheduler, one step at a time."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import numpy as np

from forerun.collector import collector_paused
from forerun.compiled import Indices
from forerun.costs.grappler.model import is_persistent
from forerun.costs.grappler.placer import GrapplerPlacer
from forerun.costs.model import CostModel, Costs
from forerun.costs.prices import Prices
from forerun.errors import InputError, some_of
from forerun.estimate.priced import Priced
from forerun.estimate.pricing import Pricing
from forerun.estimate.sources import grappler_source
from forerun.graph.graph import CONTROL, Graph, per_op
from forerun.graph.op import Op
from forerun.graph.tensor import TensorSpec
from forerun.graph.work import Copy, Given
from forerun.graph.workload import Workload
from forerun.grappler.given import as_costs, as_workload
from forerun.grappler.managers import PriorityReadyManager, ReadyNodeManager, ready_node_manager
from forerun.grappler.states import DeviceState, NodeState, record_run
from forerun.hardware.cluster import Cluster, Device
from forerun.hardware.targets import load_cluster
from forerun.results.cost_graph import Output, costs_in, repeated, transfer_costs
from forerun.results.prediction import Prediction
from forerun.schedule.machine import MOST_NS
from forerun.schedule.program import Program
from forerun.schedule.run import RELEASED, STARTED, new_run
from forerun.schedule.stepper import execute, new_clocks
from forerun.schedule.timeline import Timeline

_CONTROL_TENSOR = TensorSpec((1,), "float32")


@dataclass(frozen=True)
class OpContext:
    """All that the price of the current node may depend on."""

    name: str
    op: Op
    """Its type, attributes, input and output tensors, and work."""
    device: Device
    """Of a send, a channel: a device of kind "channel" without rates."""
    repeats: int
    """The costs of one run are multiplied by this."""
    _price: Costs | InputError = field(repr=False, compare=False)

    def predict_costs(self) -> Costs:
        """The price of one run by Grappler's rules, or the time that a task graph gives."""
        if isinstance(self._price, InputError):
            raise self._price
        return self._price


class _CallersCosts(CostModel):
    """Stands for the caller in a summary, which then makes no remarks on Grappler's rules."""

    name = "given"

    def price(self, op: Op, device: Device) -> Costs:
        raise InputError("these costs were given node by node, and cannot price another op")


class VirtualScheduler:
    """Ask for the current node, price it, and mark it executed, until none is left.

    `rules` is "grappler" or "grappler-2018". Without `static_shapes`, shapes come from one real run.

    Every node is handed to you, including inputs, weights, sends and receives. Give the costs of one run,
    since a node in a loop is charged `repeats` times. States and `peak_memory()` can be read at any step, and
    `summary()` at the end. A summary books transfers as compute time. As in Grappler, memory is counted in
    the order of the steps, nothing is aliased, and an output that nothing reads takes no room.

    Under these rules an op takes `ceil(operations / rate) + ceil(bytes / bandwidth)`. Constants, variables,
    placeholders, identities, reshapes, sends and receives take 1 ns. An op without a rule, such as a function
    call, costs its bytes, and an unknown dimension counts as 1. Ops of other formats are charged their own
    FLOPs and bytes, but `Softmax` and functions that Grappler knows by name get Grappler's counts. Links and
    `flops` are not read. In operations and bytes for each nanosecond:

    - A `cpu` does `cores` times GHz, or 1 if either is unset, and moves its `bandwidth`, or 32.
    - A `gpu` with an `architecture` does `cores` times GHz times 2 for each lane, and moves its `bandwidth`,
      or 100. A core has 32 lanes below architecture 3, 192 below 4, 128 below 6, and otherwise 64.
    - A `gpu` without one does 100 and moves 12. Any other kind does 1 and moves 12.

    A node goes to the device that its device string gives, in any spelling that TensorFlow takes. Otherwise
    it goes to the GPU with the lowest index, or else to such a CPU. Colocation plays no part. Devices count
    by kind, so `/device:GPU:1` is the second of `4xl4`.

    "grappler-2018" follows TensorFlow 1.12. Constants and variables take 0 ns, and `Squeeze` 1 ns. `Sigmoid`
    counts 8 operations rather than 40, and `Inv` and `Reciprocal` 1 rather than 4. A control edge between
    devices has a send and a receive, with `minus1` as the port in their names. Release 1.12 also charged
    slightly more for a pool whose window is shorter than its stride, which is left out. These ops have no
    rule: `Softmax`, `AddV2`, `AddN`, `Sum`, `Prod`, `Max`, `Min`, `All`, `ArgMax`, `TopKV2`, `Cast`,
    `Select`, `Relu6`, `SquaredDifference`, `GatherNd`, `StridedSlice`, `ScatterAdd`,
    `SparseTensorDenseMatMul`, `ResizeBilinear`, `ShapeN`, `ReadVariableOp`, `AssignAddVariableOp`,
    `AssignSubVariableOp`, `Switch`, `Merge`, `Enter`, `Exit` and `NextIteration`.
    """

    @collector_paused()
    def __init__(
        self,
        workload: Workload | Graph,
        cluster: Cluster,
        *,
        ready_nodes: ReadyNodeManager | str = "FirstReady",
        static_shapes: bool = True,
        rules: str = "grappler",
    ) -> None:
        self._ready = ready_node_manager(ready_nodes) if isinstance(ready_nodes, str) else ready_nodes
        if not isinstance(self._ready, ReadyNodeManager):
            raise InputError(f"ready_nodes must be a ReadyNodeManager or its name, not {ready_nodes!r}")
        workload, cluster = as_workload(workload), load_cluster(cluster)
        if not static_shapes:
            from forerun.runtimes.shapes import with_real_shapes

            workload = with_real_shapes(workload)
        priced = Priced.of(workload, cluster, Pricing.of(grappler_source(rules), cluster))
        self._priced = priced = replace(priced, placer=GrapplerPlacer(cluster, warns_of_rates=False))
        self._program = program = priced.program
        # The caller may price what the rules cannot; only a task's own times rule a device out.
        open_to_all = per_op(program.graph, lambda op: not isinstance(op.work, Given))
        placement = priced.placer.place(program.graph, priced.can_run | open_to_all[:, None])
        self._run = new_run(program.wiring, program.machine, placement, np.zeros(len(placement), np.int64))
        self._clocks = new_clocks(program.machine)
        self._nodes = _node_states(program, placement)
        self._devices = _device_states(program, self._nodes)
        self._hardware = {name: Device(name, kind="channel") for name in self._devices}
        self._hardware |= {device.name: device for device in cluster.devices}
        self._given: dict[int, Costs] = {}
        self._waiting: dict[str, int] = {}
        self._current: str | None = None
        self._queued = 0
        ranked = self._ready._priorities if isinstance(self._ready, PriorityReadyManager) else ()
        if unknown := [name for name in ranked if name not in self._nodes and name not in workload.graph]:
            warning = f"the priorities name nodes that the graph does not have: {some_of(unknown)}"
            logging.getLogger("forerun").warning(warning)
            self._priced = replace(priced, workload=priced.workload.with_warnings(warning))
        self._ready.start(self.node_states)
        self._queue_released()

    @property
    def node_states(self) -> Mapping[str, NodeState]:
        """Of all nodes that the fetches need, sends and receives included."""
        return MappingProxyType(self._nodes)

    @property
    def device_states(self) -> Mapping[str, DeviceState]:
        """Of the devices and channels that have a node."""
        return MappingProxyType(self._devices)

    def current_node(self) -> OpContext:
        name = self._choose()
        step, state, program = self._waiting[name], self._nodes[name], self._program
        device = self._hardware[state.device]
        if step >= len(program.nodes):
            specs = tuple(state.tensors.values())
            op = Op(state.op, specs, specs, Copy(), domain="tensorflow")
            price = transfer_costs(program.machine.receive_ns, specs, grappler=True)
            return OpContext(name, op, device, self._repeats(step), price)
        prices, cell = self._priced.prices, (program.graph.op_index[step], self._run.placement[step])
        own_price = prices.refusals.get(cell) or costs_in(prices, *cell)
        return OpContext(name, program.graph.op_at(step), device, self._repeats(step), own_price)

    def mark_executed(self, costs: Costs | int) -> bool:
        """Run the current node, at these costs or in so many nanoseconds. Returns whether any is left."""
        name, run = self._choose(), self._run
        step, state, once = self._waiting[name], self._nodes[name], as_costs(costs, name)
        in_all = repeated(once, self._repeats(step))
        if max(state.ready_ns or 0, self._devices[state.device].clock_ns) + in_all.execution_ns >= MOST_NS:
            raise InputError(f'with "{name}" the total time is beyond int64 nanoseconds (at most 146 years)')
        self._ready.remove_current()
        self._current = None
        del self._waiting[name]
        execute(self._program.wiring, self._program.machine, run, self._clocks, step, in_all.execution_ns)
        if step < len(run.duration_ns):
            run.duration_ns[step], self._given[step] = in_all.execution_ns, once
        state.scheduled_ns, state.finished_ns = int(run.start_ns[step]), int(run.end_ns[step])
        record_run(state, in_all, self._nodes, self._devices)
        self._queue_released()
        return bool(self._waiting)

    def peak_memory(self) -> dict[str, int]:
        """The most temporary bytes so far, by device. Persistent bytes are in `device_states`."""
        return {name: device.peak_bytes for name, device in self._devices.items()}

    def summary(self) -> Prediction:
        if self._waiting:
            left = len(self._nodes) - self._run.counts[STARTED]
            raise RuntimeError(f"{left:,} of the nodes have not run; call mark_executed() until it is False")
        # Prices go by op, and the caller's may differ from node to node: so each node gets its own entry.
        graph, placement = self._program.graph, self._run.placement
        ops = list(map(graph.op_at, range(len(graph))))
        graph = replace(graph, ops=ops, op_index=np.arange(len(graph), dtype=np.int32))
        prices = Prices.blank(graph, len(self._program.cluster.devices))
        for node, costs in self._given.items():
            prices.enter(node, [placement[node]], costs)
        program = replace(self._program, graph=graph)
        cut = self._priced.cut._replace(graph=graph)
        priced = replace(self._priced, cut=cut, model=_CallersCosts(), prices=prices, program=program)
        outcome = priced.outcome(Timeline(program, self._run), placement)
        return priced.prediction(outcome, type(self._ready).__name__)

    def _choose(self) -> str:
        if not self._waiting:
            raise RuntimeError("every node has run; stop when mark_executed() returns False")
        if self._current is None:
            name = self._ready.current() if len(self._ready) else None
            if not isinstance(name, str) or name not in self._waiting:
                lost = "has lost nodes that were added"
                fault = lost if name is None else f"chose {name!r}, not a ready node"
                raise RuntimeError(f"{type(self._ready).__name__} {fault}")
            self._current = name
        return self._current

    def _repeats(self, step: int) -> int:
        wiring, transfer = self._program.wiring, step - len(self._program.nodes)
        node = step if transfer < 0 else wiring.tensor_node[self._run.transfer_tensor[transfer]]
        return int(wiring.repeats[node])

    def _queue_released(self) -> None:
        program, run = self._program, self._run
        for step in run.released[self._queued : run.counts[RELEASED]].tolist():
            if (transfer := step - len(program.nodes)) < 0:
                name = program.names[step]
            else:
                (name,) = program.transfer_names(run, slice(transfer, transfer + 1))
            self._waiting[name] = step
            self._nodes[name].ready_ns = int(run.ready_ns[step])
            self._ready.add(name)
        self._queued = int(run.counts[RELEASED])


def _node_states(program: Program, placement: Indices) -> dict[str, NodeState]:
    """The graph with its sends and receives spelt out, which the kernels only make as they go."""
    wiring, graph, names, devices = program.wiring, program.graph, program.names, program.cluster.names
    placed, reader_start = placement.tolist(), wiring.reader_start.tolist()
    states: dict[str, NodeState] = {}
    for node, name in enumerate(names):
        op = graph.op_at(node)
        states[name] = NodeState(name, op.type, devices[placed[node]], persistent=is_persistent(op))

    def add_transfer(name: str, op_type: str, device: str, source: Output) -> Output:
        if name in states:
            raise InputError(f'a transfer needs the name "{name}", which another node has')
        port, spec = min(source.port, 0), states[source.node].tensors[source.port]
        states[name] = NodeState(
            name, op_type, device, inputs=[source], readers={port: []}, tensors={port: spec}
        )
        states[source.node].readers[source.port].append(name)
        return Output(name, port)

    found_on: dict[tuple[int, int], Output] = {}
    ports = program.storage.port.tolist()
    for tensor, (node, port) in enumerate(zip(wiring.tensor_node.tolist(), ports, strict=True)):
        state, made, home = states[names[node]], Output(names[node], port), placed[node]
        state.tensors[port] = _CONTROL_TENSOR if port == CONTROL else graph.op_at(node).outputs[port]
        state.readers[port] = []
        for reader in wiring.reader_node[reader_start[tensor] : reader_start[tensor + 1]].tolist():
            target = placed[reader]
            if (tensor, target) not in found_on:
                found_on[tensor, target] = made
                if target != home and wiring.tensor_travels[tensor]:
                    send = program.grappler_name(tensor, home, target, False)
                    receive = program.grappler_name(tensor, home, target, True)
                    sent = add_transfer(send, "_Send", program.link_name(home, target), made)
                    found_on[tensor, target] = add_transfer(receive, "_Recv", devices[target], sent)
            source = found_on[tensor, target]
            states[source.node].readers[source.port].append(names[reader])
    for node, name in enumerate(names):
        tensors = wiring.input_tensor[wiring.input_start[node] : wiring.input_start[node + 1]].tolist()
        states[name].inputs = [found_on[tensor, placed[node]] for tensor in tensors]
    return states


def _device_states(program: Program, nodes: Mapping[str, NodeState]) -> dict[str, DeviceState]:
    names = dict.fromkeys(node.device for node in nodes.values())
    devices = {name: DeviceState(name, _nodes=nodes) for name in names}
    for node in nodes.values():
        for port, spec in node.tensors.items() if node.persistent else ():
            if port != CONTROL:
                devices[node.device].persistent_tensors[Output(node.name, port)] = spec.bytes
    for node, size in zip(program.residents.node.tolist(), program.residents.bytes.tolist(), strict=True):
        devices[nodes[program.names[node]].device].persistent_bytes += size
    return devices
