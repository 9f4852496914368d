"""Grappler's rules by TensorFlow op type, as of TensorFlow 2.22 and of 1.12."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import zip_longest
from math import prod

from forerun.costs.grappler.counting import Count, Rule, Shapes, flat, no_rule
from forerun.costs.grappler.windows import WINDOW_RULES

_STORED = "Const Variable VariableV2 AutoReloadVariable VarHandleOp _VarHandlesOp"
_READS = "ReadVariableOp _ReadVariablesOp"
PERSISTENT = frozenset(f"{_STORED} {_READS} HostConst".split())

_TYPES_BY_WEIGHT = {
    1: """Add AddV2 Sub Mul Neg Square BiasAdd Maximum Minimum Relu Relu6 ReluGrad Cast Ceil Floor Rint Round
        Erf Erfc Lgamma InvGrad Equal NotEqual Less LessEqual Greater GreaterEqual ApproximateEqual LogicalAnd
        LogicalOr LogicalNot Select SelectV2 Where Sum Prod Max Min All ArgMax TopKV2 Dequantize QuantizedAdd
        QuantizedBiasAdd QuantizedMul""",
    2: "SquaredDifference",
    3: "Sign",
    4: "Inv Reciprocal QuantizeV2",
    5: "Sin Cos Tan Asin Acos Atan Rsqrt QuantizeAndDequantizeV2 QuantizeAndDequantizeV4",
    8: "Sqrt Mod FloorMod TruncateMod",
    14: "Div RealDiv FloorDiv TruncateDiv",
    19: "Atan2",
    34: "Exp Expm1",
    36: "Tanh",
    40: "Sigmoid QuantizedSigmoid",
    50: "Log Log1p",
}
WEIGHTS = {name: weight for weight, names in _TYPES_BY_WEIGHT.items() for name in names.split()}
"""Operations for each element."""
WEIGHTS_2018 = WEIGHTS | {"Sigmoid": 8, "Inv": 1, "Reciprocal": 1}


def _broadcast(shapes: Iterable[Sequence[int | None]]) -> int:
    """The product of the largest extent on each axis, from the right; 0 if an axis has no known one."""
    return prod(max(extent or 0 for extent in axis) for axis in zip_longest(*map(reversed, shapes)))


def _elements(shapes: Shapes) -> int:
    largest = max(map(shapes.count, (*shapes.inputs, *shapes.outputs[:1])), default=0)
    ranked = [spec.shape for spec in shapes.inputs if spec.shape]
    return max(largest, _broadcast(ranked)) if len(ranked) > 1 else largest


def _elementwise(shapes: Shapes, weight: int) -> Count:
    return shapes.moving_all(weight * _elements(shapes))


def _product(shapes: Shapes, flips: tuple[str, str]) -> Count:
    left, right = (shapes.dims(spec, max(2, len(spec.dims))) for spec in shapes.inputs[:2])
    rows, left_depth = left[:-3:-1] if shapes.op.attribute(flips[0]) else left[-2:]
    right_depth, columns = right[:-3:-1] if shapes.op.attribute(flips[1]) else right[-2:]
    agree = left_depth == right_depth or 1 in (left_depth, right_depth)
    depth = max(left_depth, right_depth) if agree else 0
    batch = prod(map(max, zip_longest(left[-3::-1], right[-3::-1], fillvalue=1)))
    return shapes.moving_all(2 * batch * rows * columns * depth)


def _einsum(shapes: Shapes) -> Count:
    """Only what amounts to a batched product of two matrices has a rule."""
    operands, arrow, result = shapes.op.attribute("equation", "").partition("->")
    terms = operands.split(",")
    if not arrow or len(terms) != 2 or len(shapes.inputs) != 2 or "." in operands:
        return no_rule(shapes)
    repeats = any(len(set(term)) < len(term) for term in (*terms, result))
    if repeats or min(map(len, terms)) < 2 or not set(terms[0]) ^ set(terms[1]) <= set(result):
        return no_rule(shapes)
    extents: dict[str, int] = {}
    for term, spec in zip(terms, shapes.inputs, strict=True):
        if len(spec.dims) != len(term):
            return no_rule(shapes)
        for letter, extent in zip(term, spec.dims, strict=True):
            extents[letter] = max(extent, extents.get(letter, 0))
    return shapes.moving_all(2 * prod(extents.values()))


def _sparse_product(shapes: Shapes) -> Count:
    *sparse, dense = shapes.inputs
    touched = shapes.count(sparse[1]) * shapes.dims(dense, 2)[1]
    return Count(2 * touched, shapes.size(*sparse, *shapes.outputs) + shapes.bytes_of(touched, dense))


def _softmax(shapes: Shapes) -> Count:
    """Grappler counts a reciprocal for each index of the first axis, whatever the rank."""
    logits = shapes.inputs[0]
    if not logits.shape:
        return Count(0, 0, failure="its input has no known rank")
    return shapes.moving_all(36 * shapes.count(logits) + 4 * logits.dims[0])


def _selection(shapes: Shapes, indices: int) -> Count:
    """Only what is taken is read. Grappler adds the number of indices to the bytes, not their size."""
    taken = shapes.outputs[0]
    index_count = sum(map(shapes.count, shapes.inputs[1 : 1 + indices]))
    return Count(shapes.count(taken), shapes.size(taken, taken) + index_count)


def _scatter(shapes: Shapes) -> Count:
    target, indices, updates = shapes.inputs
    changed = shapes.count(indices) * prod(shapes.dims(target, len(target.dims))[1:])
    return Count(changed, 2 * shapes.bytes_of(changed, target) + shapes.size(indices, updates))


def _table(rules: dict[str, Rule]) -> dict[str, Rule]:
    return {name: rule for names, rule in rules.items() for name in names.split()}


def _weighted(weights: dict[str, int]) -> dict[str, Rule]:
    return {name: partial(_elementwise, weight=weight) for name, weight in weights.items()}


RULES = WINDOW_RULES | _weighted(WEIGHTS)
RULES |= _table(
    {
        f"{_STORED} {_READS}": flat,
        "Placeholder Identity IdentityN RefIdentity StopGradient PreventGradient Reshape": flat,
        "Shape ShapeN Rank Size Switch Merge Enter Exit NextIteration _Send _Recv": flat,
        "NoOp GuaranteeConst": lambda shapes: Count(0, 0),
        """ConcatV2 DataFormatVecPermute DepthToSpace ExpandDims Fill OneHot Pack Range SpaceToDepth Split
        Squeeze Tile Transpose Unpack AssignVariableOp""": lambda shapes: shapes.moving_all(0),
        "MatMul SparseMatMul QuantizedMatMul QuantizedMatMulV2": partial(
            _product, flips=("transpose_a", "transpose_b")
        ),
        "BatchMatMul BatchMatMulV2": partial(_product, flips=("adj_x", "adj_y")),
        "Einsum XlaEinsum": _einsum,
        "SparseTensorDenseMatMul": _sparse_product,
        "AddN": lambda shapes: _elementwise(shapes, len(shapes.inputs) - 1),
        "Softmax": _softmax,
        "Gather GatherV2 GatherNd": partial(_selection, indices=1),
        "Slice": partial(_selection, indices=2),
        "StridedSlice": partial(_selection, indices=3),
        "ScatterAdd ScatterSub ScatterMul ScatterDiv ScatterMin ScatterMax ScatterUpdate": _scatter,
        "AssignAddVariableOp AssignSubVariableOp": lambda shapes: shapes.moving_all(
            shapes.count(shapes.inputs[1])
        ),
    }
)

RULES_2018 = RULES | _weighted(WEIGHTS_2018)
RULES_2018 |= _table(
    {
        _STORED: partial(flat, ns=0),
        "Squeeze": flat,
        """Softmax AddV2 AddN Sum Prod Max Min All ArgMax TopKV2 Cast Select Relu6 SquaredDifference GatherNd
        StridedSlice ScatterAdd SparseTensorDenseMatMul ResizeBilinear ShapeN ReadVariableOp
        AssignAddVariableOp AssignSubVariableOp Switch Merge Enter Exit NextIteration""": no_rule,
    }
)
