"""Binary min-heaps for kernels, in rows base:base + size of an int64 array of (key, tie, item)."""

import numpy as np

from forerun.compiled import Int64s, inlined

KEY, TIE, ITEM = range(3)


def heap_rows(capacity: int) -> Int64s:
    return np.empty((capacity + 1, 3), np.int64)


@inlined
def _before(key: int, tie: int, other_key: int, other_tie: int) -> bool:
    # No short circuit: the outcome is unpredictable, and a branch costs more than the comparisons.
    return (key < other_key) | ((key == other_key) & (tie < other_tie))


@inlined
def _settle(rows: Int64s, base: int, hole: int, key: int, tie: int, item: int) -> None:
    while hole > 0:
        parent = (hole - 1) >> 1
        if not _before(key, tie, rows[base + parent, KEY], rows[base + parent, TIE]):
            break
        for column in range(3):
            rows[base + hole, column] = rows[base + parent, column]
        hole = parent
    rows[base + hole, KEY] = key
    rows[base + hole, TIE] = tie
    rows[base + hole, ITEM] = item


@inlined
def push(rows: Int64s, base: int, size: int, key: int, tie: int, item: int) -> None:
    """The caller then adds one to its size."""
    _settle(rows, base, size, key, tie, item)


@inlined
def pop(rows: Int64s, base: int, size: int) -> int:
    """The item with the lowest key, then the lowest tie. The caller then takes one from its size."""
    top: int = rows[base, ITEM]
    last, hole, child = size - 1, 0, 1
    while child < last:
        left = base + child
        child += _before(rows[left + 1, KEY], rows[left + 1, TIE], rows[left, KEY], rows[left, TIE]) & (
            child + 1 < last
        )
        for column in range(3):
            rows[base + hole, column] = rows[base + child, column]
        hole, child = child, 2 * child + 1
    _settle(rows, base, hole, rows[base + last, KEY], rows[base + last, TIE], rows[base + last, ITEM])
    return top
