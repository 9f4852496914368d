"""Exported programs and modules in memory. They are described as a file would be, without their weights."""

import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from forerun.errors import InputError
from forerun.formats.torch.model import TorchModel, first_line
from forerun.formats.torch.outline import Storage
from forerun.formats.torch.parse import parse
from forerun.formats.torch.storage import Held
from forerun.formats.torch.training import TrainingStep

_TRAINING = (
    "the module is in training mode, but only its forward pass is predicted, with no gradients or optimizer "
    'state; for a whole step, add mode="train", and for inference, call .eval() first'
)
# By a word in torch's message.
_REMEDIES = {
    "quantiz": "give the float model, or quantise it with torchao, or with torch.ao module by module",
    "backward|grad": 'give the forward pass alone, and add mode="train" for a training step',
    "nested": "pad the nested tensor, with torch.nested.to_padded_tensor",
    "data-dependent": "write a data-dependent condition with torch.cond, or make it constant",
}


def read_module(module: Any, example_inputs: object, *, to_train: bool = False) -> TorchModel | TrainingStep:
    import torch

    from forerun.formats.torch.stand_ins import exportable

    name = type(module).__name__
    if example_inputs is None:
        raise InputError(f"a {name} has no shapes of its own; pass example_inputs=(tensor, ...)")
    keywords = dict(example_inputs) if isinstance(example_inputs, Mapping) else {}
    arguments = tuple(example_inputs) if isinstance(example_inputs, tuple | list) else (example_inputs,)
    step = TrainingStep(name, module, (() if keywords else arguments, keywords))
    if to_train:  # which needs no export
        return step
    doubts: list[str] = []
    try:
        # The warnings are about running the export, which is ours.
        with warnings.catch_warnings(action="ignore"), exportable(module, doubts) as plain:
            exported = torch.export.export(plain, *step.examples, strict=False)
    except Exception as error:  # the module's own code runs, and may raise anything
        raise InputError(
            f"torch.export cannot trace {name} with these inputs: {_explained(error)}"
        ) from error
    model = read(exported, name)
    return replace(
        model,
        program=model.program._replace(outline=model.program.outline._replace(doubts=doubts)),
        module=module,
        step=step,
        notes=[_TRAINING] if module.training else [],
        has_stand_ins=bool(doubts)
        or any(hasattr(each, "stored_as") for each in exported.state_dict.values()),
    )


def read(exported: Any, name: str = "ExportedProgram") -> TorchModel:
    from unittest.mock import patch

    from torch._export.serde import schema, serialize
    from torch.utils._pytree import tree_leaves

    try:
        # The public way, torch.export.save, would copy every weight.
        serializer = serialize.GraphModuleSerializer(exported.graph_signature, [])
        with patch.object(
            serialize, "serialize_tensor_meta", partial(_described, serialize.serialize_tensor_meta)
        ):
            graph = serializer.serialize(exported.graph_module)
        ranges = serialize.serialize_range_constraints(exported.range_constraints)
        examples = zip(
            exported.graph_signature.user_inputs, tree_leaves(exported.example_inputs), strict=False
        )
        tensors = {**dict(examples), **exported.constants, **exported.state_dict}
        held = {path: _held(tensor) for path, tensor in tensors.items() if hasattr(tensor, "layout")}
    except Exception as error:
        raise InputError(f"torch cannot describe {name}: {_explained(error)}") from error
    document = {
        "schema_version": dict(zip(("major", "minor"), schema.SCHEMA_VERSION, strict=True)),
        "graph_module": serialize._dataclass_to_dict(graph),
        "range_constraints": serialize._dataclass_to_dict(ranges),
    }
    return TorchModel(name, parse(document, held), exported=exported)


def _explained(error: Exception) -> str:
    cause = first_line(error)
    remedies = (remedy for word, remedy in _REMEDIES.items() if re.search(word, cause, re.IGNORECASE))
    return f"{cause}; {next(remedies, 'see that the module runs on its inputs, or export it to ONNX')}"


def _is_sparse(tensor: Any) -> bool:
    return "sparse" in str(tensor.layout)


def _described(describe: Any, tensor: Any) -> Any:
    """torch asks every tensor for its strides, which compressed sparse ones lack."""
    import torch
    from torch._export.serde.schema import Layout

    if not _is_sparse(tensor):
        return describe(tensor)
    dense = describe(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
    return replace(dense, layout=Layout.SparseCoo)


def _parts(tensor: Any) -> list[Any]:
    """The plain tensors in which it is stored. Of a sparse one, the values come last."""
    if hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for each in inner if hasattr(each, "layout") for part in _parts(each)]
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if str(tensor.layout).endswith(("csr", "bsr")):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()] if _is_sparse(tensor) else [tensor]


def _held(tensor: Any) -> Held:
    parts = _parts(tensor)
    storage = getattr(tensor, "stored_as", None)
    if parts and parts[0] is not tensor:
        entries = parts[-1].numel() if _is_sparse(tensor) else None
        storage = Storage(sum(part.numel() * part.element_size() for part in parts), entries)
    place = tuple((part.untyped_storage()._cdata, part.storage_offset(), part.numel()) for part in parts)
    return Held(place or None, storage)


@contextmanager
def contained(failure: str) -> Iterator[None]:
    """torch and a model's code talk much, and raise anything. The user hears one line."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except Exception as error:
        cause = str(error) if isinstance(error, InputError) else first_line(error)
        raise InputError(failure.replace("CAUSE", cause)) from error
    finally:
        logging.disable(disabled)
