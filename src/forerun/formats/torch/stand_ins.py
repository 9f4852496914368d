"""Stand-ins for what torch.export does not take: quantised modules of torch.ao, and packed sequences."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.ao.nn import quantized
from torch.ao.nn.quantized.dynamic.modules import rnn as dynamic

from forerun.formats.torch.outline import Storage

_ROW_BYTES = 8  # a scale and a zero point
_CONVOLUTION = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")
_RECURRENT = ("input_size", "hidden_size", "num_layers", "bias", "batch_first", "bidirectional")
_FULL_LENGTH = "packed sequences count at their padded length, which is an upper bound"
_FLOAT_ACTIVATIONS = (
    "tensors between statically quantised modules count as float32, at four times their real size"
)


@contextmanager
def exportable(module: Any, doubts: list[str]) -> Iterator[Any]:
    """The module, with parts in floats that do the same work. Their weights have a `stored_as`."""
    root = nn.ModuleList([module])
    with ExitStack() as stack:
        for parent in list(root.modules()):
            parts = {name: _in_floats(part, doubts) for name, part in parent._modules.items()}
            if any(part is not parent._modules[name] for name, part in parts.items()):
                stack.enter_context(patch.dict(parent._modules, parts))
        for name, stand_in in {
            "_pack_padded_sequence": partial(_pack, doubts),
            "_pad_packed_sequence": _pad,
            **{
                cell: partial(_recurrent, getattr(torch, cell))
                for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")
            },
        }.items():
            stack.enter_context(patch.object(torch._VF, name, stand_in))
        yield root[0]


def _weight(real: Any, float16: bool = False, product_dtype: str = "int8") -> Any:
    """Its memory is never touched."""
    bits = 16 if float16 else {torch.quint4x2: 4, torch.quint2x4: 2}.get(real.dtype, 8)
    by_row = real.is_quantized and real.qscheme() not in (torch.per_tensor_affine, torch.per_tensor_symmetric)
    size = real.numel() * bits // 8 + (_ROW_BYTES * len(real) if by_row else 0)
    weight = nn.Parameter(torch.empty(real.shape), requires_grad=False)
    weight.stored_as = Storage(size, product_dtype="float32" if float16 else product_dtype)
    return weight


def _bias(real: Any) -> Any:
    return None if real is None else nn.Parameter(real.detach(), requires_grad=False)


class _Layer(nn.Module):  # type: ignore[misc]
    """A linear layer or a convolution, with the addition and the activation that are fused into it."""

    def __init__(self, real: Any) -> None:
        super().__init__()
        self.weight = _weight(real.weight(), getattr(real._packed_params, "dtype", None) == torch.float16)
        self.bias, self.name = _bias(real.bias()), type(real).__name__
        self.grid = [getattr(real, key) for key in _CONVOLUTION] if hasattr(real, "stride") else []

    def forward(self, x: Any, *added: Any) -> Any:
        y = (torch.convolution if self.grid else nn.functional.linear)(x, self.weight, self.bias, *self.grid)
        y = y.add_(*added) if added else y
        return y.relu_() if self.name.endswith(("ReLU", "ReLU1d", "ReLU2d", "ReLU3d", "Tanh")) else y


def _in_floats(part: Any, doubts: list[str]) -> Any:
    home, name = type(part).__module__, type(part).__name__
    if not home.startswith("torch.ao.nn.") or ".quantized." not in home or ".reference." in home:
        return part
    if isinstance(part, quantized.Linear | quantized.modules.conv._ConvNd):
        if ".dynamic." not in home:
            doubts.append(_FLOAT_ACTIVATIONS)
        return _Layer(part)
    if isinstance(part, quantized.Embedding):
        mode = {"mode": "sum", "include_last_offset": part.include_last_offset} if "Bag" in name else {}
        table = getattr(nn, name)(part.num_embeddings, part.embedding_dim, device="meta", **mode)
        table.weight = _weight(part.weight(), product_dtype="float32")
        return table
    if isinstance(part, dynamic.RNNBase | dynamic.RNNCellBase):
        layers = getattr(nn, name)(
            device="meta", **{k: getattr(part, k) for k in _RECURRENT if hasattr(part, k)}
        )
        for key, real in part.get_weight().items():
            setattr(layers, key, _weight(real, not real.is_quantized))
        for key, real in part.get_bias().items() if part.bias else ():
            setattr(layers, key, _bias(real))
        return layers.eval()
    if isinstance(part, quantized.Quantize | quantized.DeQuantize):
        return nn.Identity()
    if isinstance(part, quantized.QFunctional):
        return quantized.FXFloatFunctional()
    # The others are subclasses of their float forms.
    base = next(base for base in type(part).__mro__ if base.__module__.startswith("torch.nn."))
    if base is nn.Module:
        return part
    (plain := copy(part)).__class__ = nn.SyncBatchNorm if base is nn.modules.batchnorm._BatchNorm else base
    return plain


class _BatchSizes(list[Any]):
    """Of a packed sequence at full length, as far as torch's Python code reads them."""

    device = torch.device("cpu")

    def size(self, _: int) -> int:
        return len(self)


def _pack(doubts: list[str], x: Any, lengths: Any, batch_first: bool) -> tuple[Any, _BatchSizes]:
    doubts.append(_FULL_LENGTH)
    x = x.transpose(0, 1) if batch_first else x
    return x.flatten(0, 1), _BatchSizes([x.shape[1]] * x.shape[0])


def _pad(data: Any, sizes: _BatchSizes, batch_first: bool, *_: Any) -> tuple[Any, Any]:
    x = data.unflatten(0, (len(sizes), sizes[0])).clone()
    return x.transpose(0, 1) if batch_first else x, torch.full((sizes[0],), len(sizes))


def _recurrent(real: Any, x: Any, *rest: Any) -> Any:
    if not isinstance(sizes := rest[0], _BatchSizes):
        return real(x, *rest)
    y, *states = real(x.unflatten(0, (len(sizes), sizes[0])), *rest[1:], False)
    return y.flatten(0, 1), *states
