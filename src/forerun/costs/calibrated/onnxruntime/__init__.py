"""The class of kernel that ONNX Runtime's CPU provider runs for an op, and the terms of its time.

Terms count what the kernel's loops do. Their rates come from probes, so a term that does not matter on some
processor gets a rate of zero there.

- Products count multiply-adds by row count, each operand and the outputs.
- Convolutions count multiply-adds and weights. Blocked ones add the border, partial sums and fused steps, and
  the others add unfolded columns and groups.
- Recurrent cells and fused attention count multiply-adds, rereads of the recurrence or the cache, and cells
  or scores.
- Elementwise ops, norms, reductions, pools and resizing count rows, and elements at a rate for each level of
  cache.
- Copies and transposes count bytes, separate runs, and strides that crowd the cache.

Weights are cheaper in a model that fits in the last cache. Ops in the body of a loop also find their code in
the cache, so the common ones are probed inside loops, as the difference between a short and a long one. Those
curves serve every trip but the first, and a small op that has none counts as a guess.
"""

from collections.abc import Collection

from forerun.costs.calibrated.curves import IN_A_LOOP, TRIP, Kernel, ramp
from forerun.costs.calibrated.onnxruntime import products, vector
from forerun.costs.calibrated.onnxruntime.table import RULES, streaming
from forerun.formats.onnx.rules.common import BLOCKED, MICROSOFT
from forerun.graph.op import ONNX_DOMAIN, Op
from forerun.graph.work import Attention, Convolution, Free, Matrix, MatrixProduct, View, pieces

SMALL_OP, RUN_CALL, COLD = "small op", "call of a run", "cold"
_SMALL_ELEMENTS = 32
# Past these, a trip leaves nothing in a cache, or a kernel is so long that being hot gains it nothing.
_MOST_LOOP_BYTES, _MOST_HOT_ELEMENTS, _MOST_HOT_FLOPS = 16 << 20, 40_000, 2e8
_PROBED_ON_SEQUENCES = ("SequenceAt", "SequenceInsert", "SplitToSequence")
_MOST_CROWDING = 20
_LOOP_KNEES = (1 << 19, 1 << 21, 1 << 23)


def kernels(op: Op) -> list[Kernel] | None:
    if op.implicit or (not op.inputs and isinstance(op.work, Free)):
        return []
    if op.type in (SMALL_OP, RUN_CALL):
        return [Kernel(op.type, {"weights": op.attribute(COLD, 0)})]
    if op.type == TRIP:
        return _trip(op)
    if op.domain not in (ONNX_DOMAIN, MICROSOFT, BLOCKED):
        return None
    # In a large model, a node's own records have left the cache by the next run, as its weights have.
    found = [Kernel(SMALL_OP, {"weights": 1})] if is_small(op) else _by_rule(op)
    if found and op.facts.trips:
        found = [*_in_loop(op, found), *_trip(op)]
    return found and ([*found, Kernel(RUN_CALL, {})] if op.facts.starts_run else found)


def _in_loop(op: Op, found: list[Kernel]) -> list[Kernel]:
    """The code stays in the cache from trip to trip, and so do the weights as far as they fit."""
    if op.type in _PROBED_ON_SEQUENCES:
        return [streaming(op.type + IN_A_LOOP, op.bytes / 8, **vector.sequence_terms(op))]
    if is_small(op):
        return [Kernel(SMALL_OP + IN_A_LOOP, {"allocations": not isinstance(op.work, View)})]
    if isinstance(op.work, Matrix):
        is_cold = op.work.flops > _MOST_HOT_FLOPS or op.facts.loop_bytes > _MOST_LOOP_BYTES
    else:
        is_cold = op.outputs[0].size > _MOST_HOT_ELEMENTS
    if is_cold:
        return found
    hot = []
    for name, terms in found:
        own = {term: amount for term, amount in terms.items() if not term.startswith("weight")}
        if weights := sum(amount for term, amount in terms.items() if term not in own):
            own["bytes of weights"] = weights
            own |= {f"bytes past {knee}": weights * ramp(op.facts.loop_bytes, knee) for knee in _LOOP_KNEES}
        hot.append(Kernel(name + IN_A_LOOP, own))
    return hot


def _trip(op: Op) -> list[Kernel]:
    """A Scan writes its results into place, where a Loop allocates them."""
    terms = {} if op.facts.is_scanned else {"results": op.facts.trip_results, "counter": 1}
    return [Kernel(TRIP, {**terms, "crowding": op.facts.crowding})] if op.facts.trip_results else []


def crowding(body: Collection[Op]) -> int:
    """Each op is slowed by each other type of op, until none of its code outlasts a trip."""
    return len(body) * min(len({op.type for op in body}) - 1, _MOST_CROWDING)


def is_small(op: Op) -> bool:
    """Whether it takes no longer than any op takes to start, as shape arithmetic does."""
    if isinstance(op.work, View) or op.type in ("Shape", "Size", "SequenceEmpty", "SequenceLength"):
        return True
    few = all(spec.size <= _SMALL_ELEMENTS for spec in (*op.inputs, *op.results) if spec)
    return few and op.type in RULES and not isinstance(op.work, Matrix)


def _by_rule(op: Op) -> list[Kernel] | None:
    if op.type not in RULES:
        return None
    try:
        found = RULES[op.type](op)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None  # a shape or a setting that the rule needs is not known before the run
    return [found] if isinstance(found, Kernel) else found


def guess(op: Op) -> list[Kernel]:
    """Matrix work as float32 products; all else as a copy of its bytes and a simple pass for each FLOP."""
    found = []
    for work in pieces(op.work):
        if isinstance(work, Attention):
            found.append(products.attention(work))
        elif isinstance(work, Convolution):
            found.append(products.unfolded(work))
        elif isinstance(work, MatrixProduct):
            found.append(products.packed(work) if op.constant_inputs else products.computed(work, False))
        elif isinstance(work, Matrix):
            found.append(products.packed(MatrixProduct(16, 256, work.matrix_flops // (2 * 16 * 256))))
    copied = streaming("Concat", 0 if found else op.bytes // 8)
    rest = sum(work.vector_flops for work in pieces(op.work) if not isinstance(work, Attention))
    return [*found, copied, streaming("Sigmoid", rest)]
