"""Kernel times in nanoseconds. Sizes are floats or arrays of them, so fitting and pricing share the code.

- Products and convolutions: cores take output tiles in waves, with the fastest of 36 tilings, at a sustained
  share of peak. The kernel takes a little longer than the larger of that and its memory time, plus a fixed
  time and any pass that quantises its input.
- Attention: each core takes a tile of queries through the keys that they see, so masked pairs cost nothing.
  Heads that share keys share tiles, and a long context is split among cores.
- Experts: each expert's rows are padded to whole tiles, and only the experts that get a row are read.
- Elementwise ops, softmax and norms: bytes at a share of the bandwidth, with a cost for each row, a gain when
  all fits the cache and a loss when rows outgrow it.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

Parameters = Mapping[str, float]


class Chip(NamedTuple):
    """Datasheet values, in nanoseconds and bytes."""

    flops_per_ns: float
    bytes_per_ns: float
    cores: int
    cache_bytes: float
    cycles_per_ns: float = 1.0


class Product(NamedTuple):
    batch: Any
    m: Any
    n: Any
    k: Any
    bytes: Any
    winograd: Any = 0
    """1 for a 3×3 convolution of stride 1, which libraries compute with fewer multiplications."""
    quantised_bytes: Any = 0
    """What a kernel of its own moves to quantise the input."""


class Scores(NamedTuple):
    """Fused attention of `groups` heads of keys, each shared by `sharing` heads of queries."""

    groups: Any
    sharing: Any
    queries: Any
    context: Any
    """The keys that there are; of those, a query sees `most_keys` at most and `mean_keys` on average."""
    most_keys: Any
    mean_keys: Any
    width: Any
    """The sizes of a key and a value, added."""
    key_bytes: Any
    """Of one key and its value."""
    bytes: Any
    batch: Any = 1
    """How many sequences the groups belong to."""
    paged: Any = 1
    """0 if there is no cache, and so no table of its pages to prepare."""


class Routed(NamedTuple):
    """`rows` spread over `active` experts, each of which has `matrices` weights of `hidden` by `inter`."""

    rows: Any
    active: Any
    hidden: Any
    inter: Any
    matrices: Any
    bytes: Any
    pairs: Any
    """The whole layer's pairs of a token and an expert, which every device sorts and sums."""
    tokens: Any
    held: Any
    """The experts on this device."""


class Stream(NamedTuple):
    """A pass over memory, in rows if it normalises or reduces."""

    bytes: Any
    row_bytes: Any = np.inf


Sizes = Product | Scores | Routed | Stream

# Output tiles that libraries choose from, each with the contraction whole or split among several cores.
_TILES = [(256, 128), (128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (32, 128), (128, 32), (16, 64)]
_TILE_M, _TILE_N, _SPLITS = np.array(
    [(*tile, splits) for tile in _TILES for splits in (1, 2, 4, 12)], float
).T
_SHORT_SIDES = 64 / _TILE_M + 64 / _TILE_N - 0.75  # loads per multiply-add, beyond the largest tile's
_ROW_TILES = np.array([16.0, 32.0, 64.0, 128.0])  # of attention's queries and of an expert's rows
_MOST_SPLITS = 64
_WEIGHTS_IN_TURN = 6  # the measured products took so many in turn, which then shared the cache
_UNPAGED_FIXED_NS = 4000  # about what the shortest products take

PRODUCT_START = {
    "fixed_ns": 2000.0,
    "compute_share": 0.8,
    "memory_share": 0.8,
    "fill_depth": 50.0,  # the loading and storing of a tile, as steps of the contraction
    "small_tile_cost": 0.2,
    "wave_rounding": 0.7,  # how much of the idle part of the last wave is lost
    "split_ns": 2000.0,
    "split_cost": 0.02,
    "overlap": 3.0,  # the exponent of a soft maximum of compute and memory time
    "winograd_gain": 0.5,
}
TENSOR_PRODUCT_START = PRODUCT_START | {
    "quantise_cost": 1.0,
    "cache_rate": 12.0,  # the bytes that L2 gives to each core in a cycle
}
SCORES_START = {
    "fixed_ns": 4000.0,
    "compute_share": 0.75,
    "memory_share": 0.85,
    "cache_rate": 12.0,
    "softmax_cycles": 0.03,  # of a core, for each score
    "core_bytes": 40.0,  # what one core can load in a cycle
    "edge_keys": 64.0,  # masked keys that a tile works on all the same
    "tile_ns": 1000.0,
    "packing": 0.7,  # 1 if the heads that share keys also share tiles, and 0 if each has its own
    "small_tile_cost": 0.1,
    "split_ns": 3000.0,
    "overlap": 3.0,
}
ROUTED_START = {
    "fixed_ns": 15000.0,
    "compute_share": 0.7,
    "memory_share": 0.85,
    "fill_depth": 100.0,
    "small_tile_cost": 0.1,
    "cache_rate": 12.0,
    "step_cycles": 2.0,  # a lone tile's time for each step of the contraction
    "row_passes": 2.0,  # how often activations cross the memory bus
    "pair_passes": 0.5,  # some kernels also pass over the rows that go to other devices
    "inner_passes": 0.5,
    "overlap": 2.0,
}
STREAM_START = {
    "fixed_ns": 2000.0,
    "memory_share": 0.8,
    "cached_gain": 0.1,
    "row_start_bytes": 200.0,  # starting a row, as bytes that could have been moved meanwhile
    "spill_cost": 0.5,
    "spill_rows": 8.0,  # rows in flight on each core; when they outgrow the cache, later passes miss
}


def product_ns(product: Product, chip: Chip, fit: Parameters) -> Any:
    """Cores take output tiles in waves; the library is taken to choose the fastest tiling."""
    batch, m, n, k = _by_tiling(product[:4])
    waves = batch * np.ceil(m / _TILE_M) * np.ceil(n / _TILE_N) * _SPLITS / chip.cores
    waves = np.maximum(waves + fit["wave_rounding"] * (np.ceil(waves) - waves), 1)
    tile_flops = 2 * _TILE_M * _TILE_N * (k / _SPLITS + fit["fill_depth"])
    waste = 1 + fit["small_tile_cost"] * _SHORT_SIDES + fit["split_cost"] * np.log2(_SPLITS)
    compute_ns = waves * tile_flops * waste * chip.cores / (chip.flops_per_ns * fit["compute_share"])
    compute_ns = (compute_ns + fit["split_ns"] * (_SPLITS > 1)).min(axis=-1)
    compute_ns = compute_ns / (1 + fit["winograd_gain"] * product.winograd)
    weight_share = 1 / (1 + product.m / product.n + product.m / product.k)
    rate = _memory_rate(product.bytes * (1 + (_WEIGHTS_IN_TURN - 1) * weight_share), chip, fit)
    memory_ns = product.bytes / (rate * fit["memory_share"])
    quantising_ns = (product.quantised_bytes > 0) * fit["fixed_ns"]
    quantising_ns = quantising_ns + product.quantised_bytes * fit.get("quantise_cost", 1) / rate
    return fit["fixed_ns"] + quantising_ns + _soft_maximum(compute_ns, memory_ns, fit["overlap"])


def scores_ns(scores: Scores, chip: Chip, fit: Parameters) -> Any:
    """Each core takes a tile of queries through its keys. Earlier tokens' keys can be split among cores."""
    groups, sharing, queries, _, most_keys, mean_keys, width, key_bytes = _by_tiling(scores[:8])
    packed, apart = np.ceil(queries * sharing / _ROW_TILES), sharing * np.ceil(queries / _ROW_TILES)
    tiles = groups * apart * (packed / apart) ** fit["packing"]
    waste = 1 + fit["small_tile_cost"] * (_ROW_TILES[-1] / _ROW_TILES - 1)
    score_ns = 2 * width * waste * chip.cores / (chip.flops_per_ns * fit["compute_share"])
    score_ns = score_ns + fit["softmax_cycles"] / chip.cycles_per_ns
    key_ns = np.hypot(_ROW_TILES * score_ns, key_bytes / (fit["core_bytes"] * chip.cycles_per_ns))
    shared_ns = tiles / chip.cores * (fit["tile_ns"] + (mean_keys + fit["edge_keys"]) * key_ns)
    earlier_ns = np.maximum(most_keys - queries, 0) * key_ns
    longest_ns = np.minimum(most_keys, queries) * key_ns
    longest_ns = longest_ns + np.minimum(earlier_ns, fit["split_ns"] + earlier_ns / _MOST_SPLITS)
    compute_ns = _soft_maximum(shared_ns, longest_ns, 1.5).min(axis=-1)
    memory_ns = scores.bytes / (_memory_rate(scores.bytes, chip, fit) * fit["memory_share"])
    fixed_ns = np.where(scores.paged, fit["fixed_ns"], min(fit["fixed_ns"], _UNPAGED_FIXED_NS))
    return fixed_ns + _soft_maximum(compute_ns, memory_ns, fit["overlap"])


def routed_ns(routed: Routed, chip: Chip, fit: Parameters) -> Any:
    """Each expert's rows are padded to whole tiles. Sorting, activation and summing pass over memory."""
    rows, active, hidden, inter, matrices = _by_tiling(routed[:5])
    padded = np.hypot(rows, active * _ROW_TILES)
    waste = 1 + fit["small_tile_cost"] * (_ROW_TILES[-1] / _ROW_TILES - 1)
    row_flops = 2 * (
        (matrices - 1) * inter * (hidden + fit["fill_depth"]) + hidden * (inter + fit["fill_depth"])
    )
    compute_ns = (padded * waste * row_flops).min(axis=-1) / (chip.flops_per_ns * fit["compute_share"])
    lone_tile_ns = (routed.hidden + routed.inter) * fit["step_cycles"] / chip.cycles_per_ns
    memory_ns = routed.bytes / (_memory_rate(routed.bytes, chip, fit) * fit["memory_share"])
    elements = routed.rows * (routed.hidden + routed.matrices * routed.inter) * fit["row_passes"]
    elements = elements + routed.pairs * (
        routed.hidden * fit["pair_passes"] + routed.inter * fit["inner_passes"]
    )
    products_ns = _soft_maximum(np.hypot(compute_ns, lone_tile_ns), memory_ns, fit["overlap"])
    return fit["fixed_ns"] + products_ns + 2 * elements / _memory_rate(2 * elements, chip, fit)


def stream_ns(stream: Stream, chip: Chip, fit: Parameters) -> Any:
    """Bytes at a share of the bandwidth: faster if all fit the cache, slower for very short or long rows."""
    cached = 1 / (1 + (stream.bytes / chip.cache_bytes) ** 2)
    in_flight = np.where(np.isinf(stream.row_bytes), 0, stream.row_bytes) * chip.cores * fit["spill_rows"]
    spilled = 1 - 1 / (1 + (in_flight / chip.cache_bytes) ** 2)
    passes = 1 + fit["spill_cost"] * spilled + fit["row_start_bytes"] / stream.row_bytes
    rate = chip.bytes_per_ns * fit["memory_share"] * (1 + fit["cached_gain"] * cached)
    return fit["fixed_ns"] + stream.bytes * passes / rate


def _memory_rate(held_bytes: Any, chip: Chip, fit: Parameters) -> Any:
    """In bytes a nanosecond. Operands that fit L2 come from there, which is much faster than GDDR."""
    cache_rate = max(fit.get("cache_rate", 0) * chip.cores * chip.cycles_per_ns, chip.bytes_per_ns)
    cached = 1 / (1 + np.minimum(held_bytes / chip.cache_bytes, 1000) ** 6)
    return 1 / (cached / cache_rate + (1 - cached) / chip.bytes_per_ns)


def _by_tiling(sizes: tuple[Any, ...]) -> list[Any]:
    """With a last axis for the tilings to choose from."""
    return [np.asarray(size, float)[..., None] for size in sizes]


def _soft_maximum(first: Any, second: Any, exponent: float) -> Any:
    longer, shorter = np.maximum(first, second), np.minimum(first, second)
    return longer * (1 + (shorter / longer) ** exponent) ** (1 / exponent)


_FORMULAS: dict[type, Callable[[Any, Chip, Parameters], Any]] = {
    Product: product_ns,
    Scores: scores_ns,
    Routed: routed_ns,
    Stream: stream_ns,
}


def kernel_ns(sizes: Sizes, chip: Chip, fit: Parameters) -> Any:
    return _FORMULAS[type(sizes)](sizes, chip, fit)
