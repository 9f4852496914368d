"""Einsum, taken two operands at a time from the left, as runtimes take it."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import prod

from forerun.formats.counting import bytes_touching, product_dtype
from forerun.graph.op import Op
from forerun.graph.work import Copy, Elementwise, Fused, MatrixProduct, Reduction, Transpose, View, Work


def _labels(term: str, ellipsis_rank: int) -> list[str]:
    """The axes of an ellipsis are numbered from the right, as broadcasting aligns them."""
    before, ellipsis, after = term.partition("...")
    return [*before, *(map(str, range(-ellipsis_rank, 0)) if ellipsis else ()), *after]


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand's axes, and of the result's."""
    left, arrow, right = "".join(equation.split()).partition("->")
    terms = left.split(",")
    spare = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        letters = Counter(filter(str.isalpha, left))
        right = "..." + "".join(sorted(letter for letter, uses in letters.items() if uses == 1))
    return list(map(_labels, terms, spare)), _labels(right, max(spare))


def _steps(
    operands: Sequence[set[str]], result: set[str], extents: Mapping[str, int], dtype: str
) -> list[Work]:
    def size(labels: Iterable[str]) -> int:
        return prod(extents[label] for label in labels)

    steps: list[Work] = []
    held: set[str] = set()
    for position, labels in enumerate(operands):
        needed_later = result.union(*operands[position + 1 :])
        if own := labels - held - needed_later:
            labels = labels - own
            steps.append(Reduction(size(labels), size(own)))
        shared = held & labels
        if contracted := shared - needed_later:
            m, n, batch = size(held - shared), size(labels - shared), size(shared - contracted)
            steps.append(MatrixProduct(m, n, size(contracted), batch, dtype=dtype))
        elif position:
            steps.append(Elementwise(size(held | labels)))
        held = (held | labels) - contracted
    return steps


def einsum_work(op: Op) -> Work:
    """A label of one operand alone is summed out first. A pair is a matrix product only if it contracts."""
    shapes = [op.input(position).dims for position in range(len(op.inputs))]
    terms, result = parse_equation(op.attributes["equation"], [len(shape) for shape in shapes])
    axes = [dict(zip(term, shape, strict=True)) for term, shape in zip(terms, shapes, strict=True)]
    extents: dict[str, int] = {}
    for operand in axes:
        extents |= {label: extent for label, extent in operand.items() if extents.get(label, 1) == 1}
    # An operand that is broadcast along an axis does not vary along it.
    varying = [{label for label, extent in operand.items() if extent == extents[label]} for operand in axes]
    steps = _steps(varying, set(result), extents, product_dtype(op.input(0)))
    if steps:
        return steps[0] if len(steps) == 1 else Fused(tuple(steps))
    if len(result) < len(terms[0]):  # a diagonal
        return Copy(moved_bytes=bytes_touching(op, {0: op.outputs[0].size}))
    return View() if result == terms[0] else Transpose()
