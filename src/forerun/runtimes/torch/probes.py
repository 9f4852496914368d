"""Single ATen ops of random shapes, to calibrate torch by. No shape here is taken from a model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, zip_longest
from math import prod
from typing import Any

from forerun.formats.torch.outline import ATEN
from forerun.graph.op import Op
from forerun.graph.tensor import TensorSpec
from forerun.runtimes.calibration.draws import Draw
from forerun.runtimes.torch.kernels import BINARY, HALVES, MODULE_CALLS, UNARY
from forerun.runtimes.torch.layouts import dense_strides

_MOST_MULTIPLY_ADDS = 3e8
_MOST_IN_HALVES = 1.2e7  # multiply-adds; many processors have only slow code for these types
_MOST_HALF_ELEMENTS = 200_000
_RUN, _TURNS = 6, 12


class _Tensor:
    """`order` names the axes from the outermost in memory to the innermost."""

    def __init__(
        self, *dims: int, order: Sequence[int] = (), dtype: str = "float32", weight: bool = False
    ) -> None:
        order = order or range(len(dims))
        steps = dict(zip(order, dense_strides([dims[axis] for axis in order]), strict=True))
        self.spec, self.weight = TensorSpec(dims, dtype), weight
        self.strides = tuple(steps[axis] for axis in range(len(dims)))


def _weight(*dims: int, order: Sequence[int] = ()) -> _Tensor:
    return _Tensor(*dims, order=order, weight=True)


def _op(op_type: str, /, **arguments: Any) -> Op:
    """Its outputs and work are left open: they follow from its first run."""
    listed = {name: each if isinstance(each, list) else [each] for name, each in arguments.items()}
    tensors = [(name, t) for name, each in listed.items() for t in each if isinstance(t, _Tensor)]
    operands = tuple(name for name, _ in tensors)
    plain = {name: value for name, value in arguments.items() if name not in operands}
    return Op(
        op_type,
        tuple(tensor.spec for _, tensor in tensors),
        domain=ATEN,
        attributes={**plain, "operands": operands, "strides": tuple(t.strides for _, t in tensors)},
        constant_inputs=frozenset(at for at, (_, tensor) in enumerate(tensors) if tensor.weight),
    )


def _in(dtype: str, op: Op) -> Op:
    inputs = (replace(spec, dtype=dtype) if spec and spec.dtype == "float32" else spec for spec in op.inputs)
    return replace(op, inputs=tuple(inputs))


def probes(seed: int = 0) -> list[Op]:
    """A dozen op types take turns, as in the layers of a model, which leaves their code as warm as there."""
    draw = Draw(seed)
    ops = [*_products(draw, 120, _MOST_MULTIPLY_ADDS), *_attention(draw, 48, _MOST_MULTIPLY_ADDS / 2)]
    ops += [*_convolutions(draw), *_pictures(draw), *_backward(draw), *_views()]
    ops += [*_elementwise(draw), *_rows(draw), *_copies(draw)]
    for dtype in HALVES:
        small = [op for op in (*_elementwise(draw), *_rows(draw)) if op.input(0).size < _MOST_HALF_ELEMENTS]
        casts = [_op("_to_copy", self=_Tensor(*shape), dtype="float32") for shape in draw.sizes(5)]
        matrices = chain(_products(draw, 42, _MOST_IN_HALVES), _attention(draw, 15, _MOST_IN_HALVES))
        ops += [_in(dtype, op) for op in (*small, *casts, *matrices)]
    ops = sorted((ops[at] for at in draw.random.permutation(len(ops))), key=lambda op: op.type)
    runs = [ops[start : start + _RUN] for start in draw.random.permutation(range(0, len(ops), _RUN))]
    turns = (zip_longest(*runs[start : start + _TURNS]) for start in range(0, len(runs), _TURNS))
    return [op for turn in chain.from_iterable(turns) for op in turn if op]


def _views() -> Iterator[Op]:
    for _ in range(12):
        yield _op("transpose", self=_Tensor(4, 4), dim0=0, dim1=1)
        yield _op("view", self=_Tensor(4, 4), size=(2, 8))
        yield from [Op("Module", attributes={MODULE_CALLS: 1}, implicit=True)] * 2


def _products(draw: Draw, count: int, most: float) -> Iterator[Op]:
    for index in range(count):
        m = 1 if index % 7 < 2 else draw.size(2, 24) if index % 7 == 2 else draw.size(16, 2048)
        n = k = 1 << 20
        while m * n * k > most or n * k > min(most / 8, 5e6):
            n, k = draw.channels(32, 4096), draw.channels(32, 4096)
        bias = draw.one_of({}, {"bias": _weight(n)})
        if index % 6 < 3:
            yield _op("linear", input=_Tensor(1, m, k), weight=_weight(n, k), **bias)
        elif index % 6 == 3:
            yield _op("addmm", self=_weight(n), mat1=_Tensor(m, k), mat2=_weight(k, n))
        elif index % 6 == 4:
            right = _Tensor(k, n, order=draw.one_of((0, 1), (0, 1), (1, 0)), weight=draw.one_of(True, False))
            yield _op("mm", self=_Tensor(m, k, order=draw.one_of((0, 1), (1, 0))), mat2=right)
        else:
            batch, n, k = draw.size(2, 16), draw.size(16, 256), draw.size(16, 256)
            m = min(m, max(int(most / 4 / (batch * n * k)), 2))
            right = _Tensor(batch, k, n, order=draw.one_of((0, 1, 2), (0, 2, 1)))
            yield _op("bmm", self=_Tensor(batch, m, k), mat2=right)


def _attention(draw: Draw, count: int, most: float) -> Iterator[Op]:
    while count:
        heads, size, keys = draw.size(2, 32), draw.one_of(32, 64, 64, 96, 128), draw.size(16, 1600)
        queries = 1 if count % 3 == 0 else draw.one_of(keys, keys, draw.size(4, keys))
        if 2 * heads * max(queries, 8) * keys * size > most:
            continue
        count -= 1
        order = draw.one_of((0, 2, 1, 3), (0, 1, 2, 3))
        q, k, v = (_Tensor(1, heads, length, size, order=order) for length in (queries, keys, keys))
        how = draw.one_of({}, {"attn_mask": _Tensor(1, 1, queries, keys)}, {"is_causal": queries == keys})
        yield _op("scaled_dot_product_attention", query=q, key=k, value=v, **how)


def _convolution(draw: Draw, kind: str, order: Sequence[int]) -> Op | None:
    batch, side, _, channels = draw.image()
    kernel, stride, filters, groups = draw.one_of(3, 3, 3, 3, 5, 2), draw.one_of(1, 1, 2), draw.channels(), 1
    if "pointwise" in kind:
        kernel, stride = 1, 1 + (kind != "pointwise")
    elif kind in ("stem", "patch"):
        side, channels, filters = draw.size(96, 320), 3, draw.channels(16, 128 if kind == "stem" else 768)
        stems = (3, 1), (3, 2), (7, 2), (4, 4), (5, 2)
        kernel, stride = draw.one_of(*stems) if kind == "stem" else [draw.one_of(8, 14, 16, 32)] * 2
    elif kind == "depthwise":
        kernel, filters, groups = draw.one_of(3, 3, 5, 7), channels, channels
    elif kind == "grouped":
        groups = draw.one_of(2, 4, 8, 32)
        channels = filters = groups * draw.one_of(4, 8, 16, 24, 32, 64)
    elif kind == "unfolded":
        batch, side, kernel = 1, draw.size(4, 20), 3
    x, weight = (batch, channels, side, side), (filters, channels // groups, kernel, kernel)
    positions = batch * (side // stride) ** 2
    most = _MOST_MULTIPLY_ADDS / (12 if kind == "depthwise" else 1)
    too_large = max(prod(x), prod(weight), positions * filters) > 2_500_000
    if (
        too_large
        or not most / 100 < positions * prod(weight) < most
        or (kind == "unfolded") != (prod(x) <= 20480)
    ):
        return None
    window = {"stride": (stride,) * 2, "padding": (0 if kernel == stride else (kernel - 1) // 2,) * 2}
    if kind == "transposed":
        small = _Tensor(batch, filters, side // stride, side // stride)
        return _op("conv_transpose2d", input=small, weight=_weight(*weight), **window)
    tensors = {"input": _Tensor(*x, order=order), "weight": _weight(*weight)}
    return _op("conv2d", **tensors, **draw.one_of({}, {"bias": _weight(filters)}), groups=groups, **window)


def _convolutions(draw: Draw) -> Iterator[Op]:
    counts = {"pointwise": 30, "window": 36, "depthwise": 24, "stem": 12, "strided pointwise": 10}
    counts |= {"patch": 8, "grouped": 10, "unfolded": 10, "transposed": 8}
    last = {"pointwise": 12, "window": 12, "depthwise": 24}
    for order, wanted in ((0, 1, 2, 3), counts), ((0, 2, 3, 1), last):
        for kind, count in wanted.items():
            while count:
                if op := _convolution(draw, kind, order):
                    count -= 1
                    yield op


def _pictures(draw: Draw) -> Iterator[Op]:
    for index in range(12):
        batch, side, _, channels = draw.image(1_200_000)
        x = _Tensor(batch, channels, side, side)
        vectors = dict.fromkeys(("weight", "bias", "running_mean", "running_var"), _weight(channels))
        for training in (False, True)[: 1 + index % 2]:
            yield _op(
                "batch_norm",
                input=x,
                **vectors,
                training=training,
                momentum=0.1,
                eps=1e-5,
                cudnn_enabled=False,
            )
        yield _op("mean", self=x, dim=(2, 3))
        yield _op("mul", self=x, other=_Tensor(1, channels, 1, 1))
        yield _op("add", self=x, other=_Tensor(batch, channels, side, side, order=(0, 2, 3, 1)))
        batch, side, _, channels = draw.image(300_000)
        window, stride = draw.one_of((2, 2), (3, 2), (3, 1))
        x = _Tensor(batch, channels, side, side, order=(0, 2, 3, 1) if index % 3 == 0 else ())
        for op_type in ("max_pool2d", "avg_pool2d"):
            yield _op(op_type, self=x, kernel_size=(window,) * 2, stride=(stride,) * 2)
        if index % 3:
            yield _op("constant_pad_nd", self=x, pad=(draw.one_of(0, 1), 1) * 2)
            yield _op("group_norm", input=x, num_groups=1)
            yield _op("upsample_nearest2d", self=x, output_size=(2 * side,) * 2)
            yield _op("upsample_bilinear2d", self=x, output_size=(2 * side,) * 2, align_corners=False)


def _elementwise(draw: Draw) -> Iterator[Op]:
    for name, types in UNARY.items():
        for shape in draw.sizes(14 if name == "simple" else 7):
            yield _op(types.split()[0], self=_Tensor(*shape))
    for name, types in BINARY.items():
        for rows, width in draw.sizes(14 if name == "arithmetic" else 4):
            for other in (_Tensor(rows, width), draw.one_of(_weight(width), _Tensor(rows, 1)), _Tensor()):
                yield _op(types.split()[0], self=_Tensor(rows, width), other=other)
    for shape in draw.sizes(8):
        x = _Tensor(*shape)
        yield from (_op("gelu", self=x, approximate=form) for form in ("none", "tanh"))
        yield _op("where", condition=_Tensor(*shape, dtype="bool"), self=x, other=x)
    yield from (_op("pow", self=_Tensor(rows // 8 + 1, width), exponent=1.7) for rows, width in draw.sizes(4))


def _rows(draw: Draw) -> Iterator[Op]:
    for rows, width in draw.sizes(12):
        x, scale = _Tensor(rows, width), _weight(width)
        yield _op("layer_norm", input=x, normalized_shape=(width,), weight=scale, bias=scale)
        yield _op("softmax", self=x, dim=-1)
        yield _op("mean", self=x, dim=(-1,))
    for rows, width in draw.sizes(5):
        yield _op("log_softmax", self=_Tensor(rows, width), dim=-1)
        yield _op("rms_norm", input=_Tensor(rows, width), normalized_shape=(width,), weight=_weight(width))


def _copies(draw: Draw) -> Iterator[Op]:
    for rows, width in draw.sizes(12):
        heads, x = draw.one_of(2, 4, 8), _Tensor(rows, width)
        split = _Tensor(heads, rows, width // heads, order=(1, 0, 2))
        yield _op("clone", self=x)
        yield _op("contiguous", self=split)
        yield _op("contiguous", self=_Tensor(2, rows // 2 + 2, width, order=(0, 2, 1)))
        yield _op("cat", tensors=[_Tensor(heads, length, width // heads) for length in (rows, 1)], dim=1)
        yield _op("cat", tensors=[split, _Tensor(heads, rows, width // heads)], dim=draw.one_of(1, 2))
        yield _op("zeros_like", self=x)
    for rows, width in draw.sizes(6):
        yield _op("_to_copy", self=_Tensor(rows, width, dtype="int32"), dtype="float32")
        yield _op("embedding", weight=_weight(2048, width), indices=_Tensor(rows, dtype="int64"))
        yield _op("gather", self=_Tensor(rows, width), dim=1, index=_Tensor(rows, width // 2, dtype="int64"))


def _backward(draw: Draw) -> Iterator[Op]:
    for rows, width in draw.sizes(6):
        x, vector, each = _Tensor(rows, width), _weight(width), _Tensor(rows, 1)
        yield _op("bernoulli_", self=_Tensor(rows // 4 + 1, width), p=0.9)
        yield from (
            _op("gelu_backward", grad_output=x, self=x, approximate=form) for form in ("none", "tanh")
        )
        yield _op("silu_backward", grad_output=x, self=x)
        for op_type in ("_softmax_backward_data", "_log_softmax_backward_data"):
            yield _op(op_type, grad_output=x, output=x, dim=-1, input_dtype="float32")
        norm = {"normalized_shape": (width,), "mean": each, "rstd": each, "weight": vector, "bias": vector}
        yield _op("native_layer_norm_backward", grad_out=x, input=x, **norm, output_mask=(True,) * 3)
        yield replace(_op("adamw", tensors=[_weight(rows, width)] * 4), domain="forerun")
    for _ in range(8):
        heads, length, size = draw.size(2, 8), draw.size(32, 256), draw.one_of(32, 64, 128)
        tensors = dict.fromkeys(("grad_out", "query", "key", "value", "out"), _Tensor(1, heads, length, size))
        how = {
            "logsumexp": _Tensor(1, heads, length),
            "dropout_p": 0.0,
            "is_causal": draw.one_of(True, False),
        }
        yield _op("_scaled_dot_product_flash_attention_for_cpu_backward", **tensors, **how)
    for index in range(16):
        batch, side, _, channels = draw.image(150_000)
        kernel, groups = (draw.one_of(3, 5), channels) if index < 6 else (draw.one_of(1, 3), 1)
        filters = channels if groups > 1 else min(draw.channels(), 96)
        x, y = (_Tensor(batch, count, side, side) for count in (channels, filters))
        how = dict.fromkeys(("stride", "dilation"), (1, 1)) | {
            "padding": (kernel // 2,) * 2,
            "groups": groups,
        }
        how |= {"transposed": False, "output_padding": (0, 0), "output_mask": (True, True, False)}
        weight = _weight(filters, channels // groups, kernel, kernel)
        yield _op("convolution_backward", grad_output=y, input=x, weight=weight, **how)
        if index % 2:
            names = ("weight", "running_mean", "running_var", "save_mean", "save_invstd")
            vectors = dict.fromkeys(names, _weight(channels))
            how = {"train": True, "eps": 1e-5, "output_mask": (True,) * 3}
            yield _op("native_batch_norm_backward", grad_out=x, input=x, **vectors, **how)
