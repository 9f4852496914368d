"""Build a graph node by node."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from forerun.checks import check_fields, checked, conformed
from forerun.errors import InputError
from forerun.graph.graph import (
    LABELS,
    Graph,
    Node,
    Port,
    check_node_count,
    default_tensor_name,
    find_port,
    named_tensors,
    positions_by_name,
)
from forerun.graph.op import ONNX_DOMAIN, Op
from forerun.graph.registry import checked_work, shape_rule, with_work
from forerun.graph.tensor import Shape, TensorSpec
from forerun.graph.walks import offsets
from forerun.graph.work import Constant, Input, Weight, Work


def graph_of(nodes: Iterable[Node]) -> Graph:
    """The graph of these nodes, which may come in any order."""
    rows = list(conformed(nodes, Iterable, "nodes"))
    for node in rows:
        if not _is_plainly_sound(node):
            check_fields(conformed(node, Node, "each of nodes"), owner=f'node "{getattr(node, "name", "")}"')
    check_node_count(len(rows))
    names = [node.name for node in rows]
    output_names = [node.outputs[: len(node.op.outputs)] for node in rows]  # it may have got another op
    positions, named = positions_by_name(names), named_tensors(output_names)
    sources: list[Port] = []
    for node in rows:
        try:
            for tensor in (*node.inputs, *(f"^{name}" for name in node.after)):
                sources.append(find_port(tensor, named, positions, lambda position: rows[position].op))
        except InputError as error:
            raise InputError(f'node "{node.name}" has a dangling input: {error}') from None
        if not 0 < node.repeats < 2**63:
            raise InputError(f'node "{node.name}" would run {node.repeats:,} times, which cannot be counted')
    ops = {op: index for index, op in enumerate(dict.fromkeys(node.op for node in rows))}
    devices = {name: index for index, name in enumerate(dict.fromkeys(["", *(node.device for node in rows)]))}
    labels: dict[str, Any] = {name: [getattr(node, key) for node in rows] for name, key in LABELS.items()}
    return Graph(
        names=names,
        ops=list(ops),
        op_index=np.array([ops[node.op] for node in rows], np.int32),
        input_start=offsets([len(node.inputs) + len(node.after) for node in rows]),
        input_node=np.array([source.node for source in sources], np.int32),
        input_port=np.array([source.port for source in sources], np.int32),
        repeats=np.array([node.repeats for node in rows], np.int64),
        device_index=np.array([devices[node.device] for node in rows], np.int32),
        device_names=list(devices),
        output_names=output_names if named else None,
        **{name: column for name, column in labels.items() if any(column)},
    ).sorted()


def _is_plainly_sound(node: Node) -> bool:
    """A quick test, which spares the readers' nodes the full one."""
    return (
        type(node) is Node
        and type(node.op) is Op
        and type(node.repeats) is int
        and {type(node.inputs), type(node.outputs), type(node.after)} <= {tuple, list}
        and type(node.name) is type(node.device) is type(node.group) is type(node.stream) is str
    )


class GraphBuilder:
    """Each call adds a node and returns the name of its first output; further ones are `name:1` and so on.

    `domain` says whose op types are meant: "ai.onnx", "tensorflow" or one of your own.

    A TensorFlow `Switch` takes the side that a constant predicate chooses, or that `branches={"NAME": True}`
    does, where NAME is that of the `Switch`, its predicate or its `Merge`. Otherwise both sides run, and the
    prediction is inaccurate. A built graph can be predicted and scheduled, but not measured.
    """

    @checked
    def __init__(self, domain: str = ONNX_DOMAIN) -> None:
        self._domain = domain
        self._nodes: list[Node] = []
        self._specs: dict[str, TensorSpec] = {}
        self._values: dict[str, Any] = {}
        self._constants: set[str] = set()

    def input(
        self, name: str, shape: Sequence[int | None], dtype: str = "float32", *, device: str = ""
    ) -> str:
        spec = TensorSpec(conformed(shape, Shape, f'the shape of "{name}"'), dtype)
        return self.add(name, "Placeholder", outputs=[spec], work=Input(), device=device)

    def weight(self, name: str, shape: Sequence[int], dtype: str = "float32", *, device: str = "") -> str:
        spec = TensorSpec(conformed(shape, Shape, f'the shape of "{name}"'), dtype)
        return self.add(name, "VariableV2", outputs=[spec], work=Weight(spec.size), device=device)

    def constant(self, name: str, value: Any, dtype: str = "int64", *, device: str = "") -> str:
        """A small literal, such as a shape or an axis."""
        try:
            self._values[name] = np.array(value, dtype := TensorSpec((), dtype).dtype)
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f'constant "{name}" cannot be {dtype}: {error}') from None
        spec = TensorSpec(self._values[name].shape, dtype)
        return self.add(name, "Const", outputs=[spec], work=Constant(), device=device)

    @checked
    def add(
        self,
        name: str,
        op_type: str,
        inputs: Sequence[str] = (),
        *,
        outputs: Sequence[TensorSpec] | None = None,
        attributes: Mapping[str, Any] | None = None,
        work: Work | None = None,
        after: Sequence[str] = (),
        device: str = "",
        group: str = "",
        repeats: int = 1,
        stream: str = "",
    ) -> str:
        """`outputs` and `work` come from the op type's rules unless they are given."""
        for tensor in inputs:
            if tensor not in self._specs:
                raise InputError(f'node "{name}" reads "{tensor}", which has not been added')
        op = Op(
            op_type,
            inputs=tuple(self._specs[tensor] for tensor in inputs),
            outputs=(TensorSpec(None, "unknown"),),
            domain=self._domain,
            attributes=dict(attributes or {}),
            values={i: self._values[tensor] for i, tensor in enumerate(inputs) if tensor in self._values},
            constant_inputs=frozenset(i for i, tensor in enumerate(inputs) if tensor in self._constants),
            # TensorFlow alone has ops for inputs and stored tensors.
            implicit=isinstance(work, Input | Weight | Constant) and self._domain != "tensorflow",
        )
        if outputs is None and (outputs := shape_rule.apply(op)) is None:
            raise InputError(f'node "{name}": {op_type} has no shape rule, so its outputs must be given')
        op = replace(op, outputs=tuple(outputs))
        op = with_work(op) if work is None else replace(op, work=checked_work(work, f'node "{name}"'))
        for port, spec in enumerate(op.outputs):
            self._specs[default_tensor_name(name, port)] = self._specs[f"{name}:{port}"] = spec
        if isinstance(op.work, Weight | Constant):
            self._constants.add(name)
        self._nodes.append(
            Node(name, op, tuple(inputs), (), tuple(after), device, group, "", repeats, stream)
        )
        return name

    def build(self) -> Graph:
        return graph_of(self._nodes)
