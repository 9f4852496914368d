"""Stepping with the caller's own costs, the states, and the managers on their own."""

import pytest

import forerun
from forerun import (
    Cluster,
    Costs,
    Device,
    GraphBuilder,
    InputError,
    NodeState,
    PriorityReadyManager,
    ReadyNodeManager,
    TensorSpec,
    VirtualScheduler,
    ready_node_manager,
)
from tests.grappler.cases import MANAGERS, run_to_end, trace_of
from tests.samples import RESNET, node, onnx_model, task, task_workload

PAIR = Cluster([Device("cpu:0", kind="cpu"), Device("cpu:1", kind="cpu")])
SEND, RECEIVE = "Send_split_1_from_cpu_0_to_cpu_1", "Recv_split_1_on_cpu_1"


def forked(repeats=1):
    """x and w make two halves. One is read here, with a control reader after it, and one over there."""
    g = GraphBuilder("example")
    halves = [TensorSpec((5,)), TensorSpec((5,)), TensorSpec((7,))]
    g.add("split", "Split", [g.input("x", [10]), g.weight("w", [100])], outputs=halves, repeats=repeats)
    g.add("here", "Act", ["split", "split"], outputs=halves[:1])
    g.add("there", "Act", ["split:1"], outputs=halves[:1], device="cpu:1")
    g.add("last", "Done", outputs=[], after=["here"])
    return g.build()


def finished(price=lambda node: 10, **options):
    scheduler = VirtualScheduler(forked(), PAIR, **options)
    run_to_end(scheduler, price)
    return scheduler


def test_node_states():
    states = finished().node_states
    split = states["split"]
    assert split.inputs == [("x", 0), ("w", 0)]
    assert split.readers == {0: ["here", "here"], 1: [SEND], 2: []}
    assert [split.tensors[port].bytes for port in range(3)] == [20, 20, 28]
    assert (split.ready_ns, split.scheduled_ns, split.finished_ns) == (20, 20, 30)
    assert split.no_references_ns == {0: 40, 1: 40, 2: 30}
    assert states["w"].persistent and states["w"].no_references_ns == {}
    assert (states["last"].inputs, states["here"].readers[-1]) == ([("here", -1)], ["last"])
    assert states["here"].tensors[-1].bytes == 4
    assert (states[SEND].device, states["there"].inputs) == ("Channel_from_cpu_0_to_cpu_1", [(RECEIVE, 0)])


def test_device_states():
    scheduler = finished()
    first = scheduler.device_states["cpu:0"]
    assert first.nodes_executed == ["w", "x", "split", "here", "last"]
    assert first.tensors_at_peak == {("x", 0): 40, ("split", 0): 20, ("split", 1): 20}
    assert (first.persistent_tensors, first.tensors_in_memory) == ({("w", 0): 400}, {})
    assert first.memory_by_op == {"VariableV2": 400, "Placeholder": 40, "Split": 40}
    assert (first.costs.execution_ns, first.costs.ops, first.costs_by_op["Act"].execution_ns) == (50, 5, 10)
    assert scheduler.peak_memory() == {"cpu:0": 80, "cpu:1": 20, "Channel_from_cpu_0_to_cpu_1": 20}


def test_states_can_be_read_on_the_way():
    scheduler = VirtualScheduler(forked(), PAIR)
    while scheduler.current_node().name != "split":
        scheduler.mark_executed(3)
    context, states = scheduler.current_node(), scheduler.node_states
    assert (context.op.type, context.device.name, context.op.inputs[1].shape) == ("Split", "cpu:0", (100,))
    assert (states["split"].ready_ns, states["split"].scheduled_ns, states["here"].ready_ns) == (
        6,
        None,
        None,
    )
    assert scheduler.device_states["cpu:0"].tensors_in_memory == {("x", 0): 40}


def test_summary_by_op_type_and_input_shapes():
    def price(node):
        return Costs(7, 4, 3, inaccurate=node.name == "there") if node.op.type == "Act" else 1

    summary = finished(price).summary()
    by_signature = summary.costs_by_signature
    assert by_signature["Act", ((5,), (5,))] == Costs(7, 4, 3)
    assert by_signature["Act", ((5,),)] == Costs(7, 4, 3, inaccurate=True)
    assert (summary.latency_ns, summary.inaccurate, summary.costs.memory_ns) == (12, True, 6)
    assert summary.to_dict()["devices"]["cpu:0"]["peak_bytes"] == 480
    assert not summary.warnings and not summary.notes


def test_nodes_that_share_an_op_may_cost_differently():
    workload = task_workload(task("a"), task("b"), task("c", 10, "a", "b"))
    scheduler = VirtualScheduler(workload, PAIR)
    run_to_end(scheduler, lambda node: {"a": 1, "b": 20, "c": 300}[node.name])
    assert [node.costs.execution_ns for node in scheduler.summary().cost_graph.values()] == [1, 20, 300]


@pytest.mark.parametrize("manager", MANAGERS)
@pytest.mark.parametrize("rules", ["grappler", "grappler-2018"])
def test_stepping_agrees_with_the_compiled_path(manager, rules):
    resnet = forerun.load(RESNET)
    spread = resnet.graph.with_devices(
        {name: f"cpu:{i // 3 % 2}" for i, name in enumerate(resnet.graph.names)}
    )
    for workload in (resnet.with_graph(spread), forked(repeats=3).with_devices({"last": "cpu:1"})):
        scheduler = VirtualScheduler(workload, PAIR, ready_nodes=manager, rules=rules)
        run_to_end(scheduler)
        compiled = forerun.predict(workload, PAIR, costs=rules, policy=manager)
        assert trace_of(scheduler.summary()) == trace_of(compiled)
        for name, device in compiled.devices.items():
            assert scheduler.peak_memory()[name] == device.peak_bytes - device.persistent_bytes


@pytest.mark.parametrize(("static_shapes", "shape"), [(True, (1, None)), (False, (1, 6))])
def test_shapes_from_a_real_run(static_shapes, shape):
    nodes = [
        node("Exp", "x", "positive"),
        node("NonZero", "positive", "found"),
        node("Cast", "found", "y", to=1),
    ]
    workload = forerun.load(onnx_model(nodes, {"x": [6]}, ["y"]), unknown_as_one=True)
    scheduler = VirtualScheduler(workload, PAIR, static_shapes=static_shapes)
    assert scheduler.node_states["found"].tensors[0].shape == shape


class LargestName(ReadyNodeManager):
    def __init__(self):
        self.ready = []

    def add(self, node):
        assert self.node_states[node].ready_ns is not None
        self.ready.append(node)

    def current(self):
        return max(self.ready)

    def remove_current(self):
        self.ready.remove(self.current())

    def __len__(self):
        return len(self.ready)


def test_a_manager_of_ones_own():
    order = run_to_end(VirtualScheduler(forked(), PAIR, ready_nodes=LargestName()))
    assert order == ["x", "w", "split", "here", "last", SEND, RECEIVE, "there"]


@pytest.mark.parametrize(("method", "message"), [("remove_current", "chose 'x'"), ("add", "has lost nodes")])
def test_a_faulty_manager_is_named(method, message):
    faulty = type("Faulty", (LargestName,), {method: lambda *_: None})
    with pytest.raises(RuntimeError, match=f"Faulty {message}"):
        finished(ready_nodes=faulty())


def test_misuse():
    scheduler = VirtualScheduler(forked(), PAIR)
    with pytest.raises(RuntimeError, match="8 of the nodes have not run"):
        scheduler.summary()
    for costs in (-1, 1.5, None, True, Costs(-5), 2**63):
        with pytest.raises(InputError, match='the time of "w"'):
            scheduler.mark_executed(costs)
    scheduler.mark_executed(2**61)
    with pytest.raises(InputError, match="146 years"):
        scheduler.mark_executed(2**61)
    assert len(run_to_end(scheduler)) == 7
    with pytest.raises(RuntimeError, match="every node has run"):
        scheduler.current_node()
    with pytest.raises(InputError, match='did you mean "FirstReady"'):
        VirtualScheduler(forked(), PAIR, ready_nodes="FirstRedy")
    with pytest.raises(InputError, match="not a str"):
        VirtualScheduler("model.pb", PAIR)
    with pytest.raises(InputError, match="must be a ReadyNodeManager"):
        VirtualScheduler(forked(), PAIR, ready_nodes=LargestName)


def filled(manager, *rows):
    """Rows are (name, op, device, ready time)."""
    manager = ready_node_manager(manager) if isinstance(manager, str) else manager
    manager.start({row[0]: NodeState(*row) for row in rows})
    for name, *_ in rows:
        manager.add(name)
    return manager


def drained(manager):
    order = ""
    while len(manager):
        order += manager.current()
        manager.remove_current()
    return order


@pytest.mark.parametrize(
    ("manager", "order"),
    [
        ("fifo", "bamdrs"),
        ("LIFO", "srdabm"),
        ("first-ready", "mabdrs"),
        ("Composite", "srabmd"),
        (PriorityReadyManager({"s": -1, "m": 1}), "sabdrm"),
    ],
)
def test_orders(manager, order):
    rows = [("b", "Add", "0", 5), ("a", "Add", "0", 5), ("m", "Merge", "0", 1), ("d", "Add", "1", 5)]
    assert drained(filled(manager, *rows, ("r", "_Recv", "1", 5), ("s", "_Send", "c", 5))) == order


@pytest.mark.parametrize("name", [*MANAGERS, "Priority"])
def test_a_choice_stands_until_it_is_removed(name):
    manager = ready_node_manager(name)
    manager.start({"z": NodeState("z", ready_ns=9), "a": NodeState("a", ready_ns=1)})
    manager.add("z")
    assert manager.current() == "z"
    manager.add("a")
    assert drained(manager) == "za"
    with pytest.raises(RuntimeError, match="no node is ready"):
        manager.current()


def test_only_managers_that_read_states_need_them():
    stack = forerun.LIFOManager()
    for name in "abc":
        stack.add(name)
    assert drained(stack) == "cba"
    with pytest.raises(InputError, match="start"):
        forerun.FirstReadyManager().add("a")
