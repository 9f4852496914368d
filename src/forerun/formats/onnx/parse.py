"""From a ModelProto to its `Outline`, refusing what is not a sound graph."""

import re
from collections import ChainMap
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx
from onnx import FunctionProto

from forerun.errors import InputError, suggest
from forerun.formats.onnx.functions import Functions
from forerun.formats.onnx.outline import Body, Names, Outline, Step
from forerun.formats.onnx.rules.common import BLOCKED
from forerun.formats.onnx.stored_forms import tables_in
from forerun.formats.onnx.tensors import (
    Attributes,
    Declared,
    Stored,
    constant_value,
    declared,
    plain_attributes,
    stored,
    text,
)
from forerun.graph.graph import cycle_error
from forerun.graph.op import ONNX_DOMAIN
from forerun.graph.walks import order_of_lists

OLDEST_OPSET = 7


@dataclass(frozen=True)
class _Scope:
    """Where a node stands: in the main graph, a subgraph, or one call of a function."""

    tensors: MutableMapping[str, str]
    """From the names in the file to the unique ones."""
    opsets: Mapping[str, int]
    prefix: str = ""
    layer: str = ""
    arguments: Attributes = field(default_factory=dict)


def parse(model: onnx.ModelProto, source: Path | None) -> Outline:
    if not model.HasField("graph"):
        raise InputError("it is not an ONNX model, or is truncated: it holds no graph")
    opsets = _opsets(model.opset_import)
    if not opsets:
        raise InputError("it names no opset, so it is truncated or is not an ONNX model")
    opset, newest = opsets.get(ONNX_DOMAIN, OLDEST_OPSET), onnx.defs.onnx_opset_version()
    if opset < OLDEST_OPSET:
        raise InputError(
            f"it has opset {opset}, and the oldest that forerun reads is {OLDEST_OPSET}; try "
            "onnx.version_converter"
        )
    too_new = f"opset {opset} is read as {newest}, the newest that the installed onnx package knows"
    warnings = [too_new] if opset > newest else []
    parser = _Parser(model, source)
    main = parser.body(model.graph, _Scope({}, opsets))
    _add_block_size(main, parser.stored)
    # Up to version 3 of the format, every initializer had to be listed as an input.
    listed = {text(info.name) for info in model.graph.input if model.ir_version > 3}
    tensors = parser.stored, parser.tables, listed.intersection(main.initializers), parser.declared
    names = parser.node_names, parser.tensor_names
    return Outline(main, *tensors, *names, warnings, text(model.producer_name))


class _Parser:
    def __init__(self, model: onnx.ModelProto, source: Path | None) -> None:
        self._source = source
        self._functions = Functions(model)
        self._kinds: dict[Hashable, tuple[int, Mapping[str, Any]]] = {}
        # Names in the main graph are set aside, so that no made-up name takes one.
        self._reserved = {text(node.name) for node in model.graph.node} - {""}
        self.node_names = Names(dict.fromkeys(sorted(self._reserved), 1))
        self.tensor_names = Names()
        self.stored: dict[str, Stored] = {}
        self.tables: dict[str, int] = {}
        self.declared: dict[str, Declared] = {}

    def body(self, graph: onnx.GraphProto, scope: _Scope) -> Body:
        tensors: dict[str, onnx.TensorProto | onnx.SparseTensorProto] = {t.name: t for t in graph.initializer}
        tensors |= {sparse.values.name: sparse for sparse in graph.sparse_initializer}
        inputs = [info.name for info in graph.input if info.name not in tensors]
        if "" in tensors or "" in inputs:
            raise InputError(f'graph "{text(graph.name)}" has an input or an initializer without a name')
        self._define([*inputs, *tensors, *(name for node in graph.node for name in node.output)], scope)
        for name, tensor in tensors.items():
            self.stored[scope.tensors[name]] = stored(tensor, self._source)
        self._declare([*graph.value_info, *graph.output, *graph.input], scope)
        steps = _in_order(self._steps(graph.node, scope))
        fault = f'graph "{text(graph.name)}" has a dangling output'
        outputs = [_find(info.name, scope, fault) for info in graph.output]
        return Body([scope.tensors[n] for n in inputs], [scope.tensors[n] for n in tensors], steps, outputs)

    def _define(self, names: Iterable[str], scope: _Scope) -> None:
        seen = set()
        for name in filter(None, names):
            if name in seen:
                raise InputError(f'tensor "{text(name)}" is defined twice')
            seen.add(name)
            scope.tensors[name] = self.tensor_names.claim(scope.prefix + text(name))

    def _declare(self, infos: Iterable[onnx.ValueInfoProto], scope: _Scope) -> None:
        for info in infos:
            if (tensor := scope.tensors.get(info.name)) and info.HasField("type"):
                self.declared[tensor] = declared(info.type)

    def _steps(self, nodes: Sequence[onnx.NodeProto], scope: _Scope) -> list[Step]:
        steps = []
        for index, node in enumerate(nodes):
            name = scope.prefix + text(node.name or f"{text(node.op_type)}_{index}")
            if node.name and name in self._reserved and not scope.layer:
                self._reserved.remove(name)
            else:
                name = self.node_names.claim(name)
            fault = f'node "{name}" has a dangling input'
            inputs = _trimmed([tensor and _find(tensor, scope, fault) for tensor in node.input])
            outputs = _trimmed([tensor and scope.tensors[tensor] for tensor in node.output])
            domain = text(node.domain) or ONNX_DOMAIN
            step = Step(name, domain, text(node.op_type), inputs, outputs, {}, _layer(node, scope.layer))
            attributes = {
                text(attribute.name): scope.arguments[attribute.ref_attr_name]
                if attribute.ref_attr_name
                else attribute
                for attribute in node.attribute
                if not attribute.ref_attr_name or attribute.ref_attr_name in scope.arguments
            }
            if function := self._functions.called_by(node):
                made = self._inline(function, step, attributes, scope)
            else:
                made = [self._completed(step, attributes, scope)]
            for each in made:
                each.index = index
            steps += made
        return steps

    def _completed(self, step: Step, attributes: Attributes, scope: _Scope) -> Step:
        if step.standard_type == "Constant":
            if len(step.outputs) != 1 or not (value := constant_value(attributes, self._source)):
                raise InputError(f'node "{step.name}" is a Constant without one value and one output')
            self.stored[step.outputs[0]], attributes = value, {}
        plain = {"opset": scope.opsets.get(step.domain, 1), **plain_attributes(attributes, self._source)}
        if step.domain == ONNX_DOMAIN and ONNX_DOMAIN not in scope.opsets:
            raise InputError(f'node "{step.name}" is a standard op, but the model names no standard opset')
        kind = (step.domain, step.type, tuple(plain.items()), tuple(map(bool, step.outputs)))
        step.kind, step.attributes = self._kinds.setdefault(kind, (len(self._kinds), plain))
        for name, spec, parameters in tables_in(step, attributes):
            step.tables += (table := self.tensor_names.claim(f"{step.name}/{name}"),)
            self.stored[table], self.tables[table] = Stored(spec), parameters
        if graphs := {name: value.g for name, value in attributes.items() if value.HasField("g")}:
            layer = _inside(step)
            step.bodies = {
                name: self.body(graph, replace(scope, tensors=ChainMap({}, scope.tensors), layer=layer))
                for name, graph in graphs.items()
            }
            free = (tensor for body in step.bodies.values() for tensor in body.free_tensors())
            step.captured = tuple(dict.fromkeys(free))
        return step

    def _inline(self, function: FunctionProto, call: Step, given: Attributes, outer: _Scope) -> list[Step]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise InputError(f'node "{call.name}" has more inputs or outputs than function {call.type}')
        scope = _Scope(
            dict.fromkeys(function.input, "") | dict(zip(function.input, call.inputs, strict=False)),
            {**outer.opsets, **_opsets(function.opset_import)},
            prefix=f"{call.name}/",
            layer=_inside(call),
            arguments={**{default.name: default for default in function.attribute_proto}, **given},
        )
        made = [name for node in function.node for name in node.output]
        results = [pair for pair in zip(function.output, call.outputs, strict=False) if pair[1]]
        renamed = {inner: actual for inner, actual in results if inner in made}
        self._define([name for name in made if name not in renamed], scope)
        scope.tensors.update(renamed)
        self._declare([info for info in function.value_info if info.name not in function.input], scope)
        steps = self._steps(function.node, scope)
        for inner, actual in results:
            source = _find(inner, scope, f"function {call.type} has a dangling output")
            if source != actual:  # an input handed back, or one tensor returned twice
                name = self.node_names.claim(f"{call.name}/Identity")
                copy = Step(name, ONNX_DOMAIN, "Identity", (source,), (actual,), {}, scope.layer)
                steps.append(self._completed(copy, {}, scope))
        return steps


def _add_block_size(main: Body, tensors: Mapping[str, Stored]) -> None:
    """ONNX Runtime pads channels to blocks of 8 or 16, by processor. Only its padded weights tell which."""
    blocked = [step for step in main.all_steps() if step.domain == BLOCKED]
    weights = (tensors.get(name) for step in blocked if step.type == "Conv" for name in step.inputs[1:2])
    channels = [count for weight in weights if weight for count in weight.spec.dims[:2]]
    block = 16 if channels and all(count % 16 != 8 for count in channels) else 8
    for step in blocked:
        if step.type == "ReorderInput":
            step.attributes = {**step.attributes, "block": block}


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {text(entry.domain) or ONNX_DOMAIN: entry.version for entry in imports}


def _find(name: str, scope: _Scope, fault: str) -> str:
    try:
        return scope.tensors[name]
    except KeyError:
        nearest = suggest(text(name), map(text, scope.tensors))
        raise InputError(f'{fault}: no tensor is named "{text(name)}"{nearest}') from None


def _trimmed(names: list[str]) -> tuple[str, ...]:
    while names and not names[-1]:
        names.pop()
    return tuple(names)


def _layer(node: onnx.NodeProto, outer: str) -> str:
    """The module that a node came from, as torch's two exporters and most converters record it."""
    own = text(node.name).rpartition("/")[0].strip("/")
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes":
            # Such as ['', 'blocks.0', 'blocks.0.mlp', 'linear_3'], where the last is the op itself.
            modules = re.findall(r"'([^']*)'", text(entry.value))[:-1]
            own = re.sub(r"\.(?!\d+(\.|$))", "/", modules[-1]) if modules else ""
    # Exporters name the nodes of a subgraph by their whole path, or by none.
    if not outer or (own and own.partition("/")[0] == outer.partition("/")[0]):
        return own
    return f"{outer}/{own}".rstrip("/")


def _inside(step: Step) -> str:
    """The layer of the nodes that a call or a subgraph adds."""
    return f"{step.layer}/{step.name.rpartition('/')[2] or step.type}".lstrip("/")


def _in_order(steps: list[Step]) -> list[Step]:
    makers = {tensor: index for index, step in enumerate(steps) for tensor in step.outputs}
    if all(makers.get(tensor, -1) < index for index, step in enumerate(steps) for tensor in step.reads):
        return steps
    sources = [[makers[tensor] for tensor in step.reads if tensor in makers] for step in steps]
    order, acyclic = order_of_lists(sources)
    if not acyclic:
        raise cycle_error([steps[index].name for index in order])
    return [steps[index] for index in order]
