"""Kernel times in nanoseconds. Sizes are floats or arrays of them, so fitting and pricing share the code."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

Parameters = Mapping[str, float]


class Chip(NamedTuple):
    """Datasheet values, in nanoseconds and bytes."""

    flops_per_ns: float
    bytes_per_ns: float
    cores: int
    cache_bytes: float


class Product(NamedTuple):
    batch: Any
    m: Any
    n: Any
    k: Any
    bytes: Any
    winograd: Any = 0
    """1 for a 3×3 convolution of stride 1, which libraries compute with fewer multiplications."""


class Stream(NamedTuple):
    """A pass over memory, in rows if it normalises or reduces."""

    bytes: Any
    row_bytes: Any = np.inf


# Output tiles that libraries choose from, each with the contraction whole or split among several cores.
_TILES = [(256, 128), (128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (32, 128), (128, 32), (16, 64)]
_TILE_M, _TILE_N, _SPLITS = np.array(
    [(*tile, splits) for tile in _TILES for splits in (1, 2, 4, 12)], float
).T
_SHORT_SIDES = 64 / _TILE_M + 64 / _TILE_N - 0.75  # loads per multiply-add, beyond the largest tile's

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
    batch, m, n, k = (np.asarray(size, float)[..., None] for size in product[:4])
    waves = batch * np.ceil(m / _TILE_M) * np.ceil(n / _TILE_N) * _SPLITS / chip.cores
    waves = np.maximum(waves + fit["wave_rounding"] * (np.ceil(waves) - waves), 1)
    tile_flops = 2 * _TILE_M * _TILE_N * (k / _SPLITS + fit["fill_depth"])
    waste = 1 + fit["small_tile_cost"] * _SHORT_SIDES + fit["split_cost"] * np.log2(_SPLITS)
    compute_ns = waves * tile_flops * waste * chip.cores / (chip.flops_per_ns * fit["compute_share"])
    compute_ns = (compute_ns + fit["split_ns"] * (_SPLITS > 1)).min(axis=-1)
    compute_ns = compute_ns / (1 + fit["winograd_gain"] * product.winograd)
    memory_ns = product.bytes / (chip.bytes_per_ns * fit["memory_share"])
    longer, shorter = np.maximum(compute_ns, memory_ns), np.minimum(compute_ns, memory_ns)
    return fit["fixed_ns"] + longer * (1 + (shorter / longer) ** fit["overlap"]) ** (1 / fit["overlap"])


def stream_ns(stream: Stream, chip: Chip, fit: Parameters) -> Any:
    """Bytes at a share of the bandwidth: faster if all fit the cache, slower for very short or long rows."""
    cached = 1 / (1 + (stream.bytes / chip.cache_bytes) ** 2)
    in_flight = np.where(np.isinf(stream.row_bytes), 0, stream.row_bytes) * chip.cores * fit["spill_rows"]
    spilled = 1 - 1 / (1 + (in_flight / chip.cache_bytes) ** 2)
    passes = 1 + fit["spill_cost"] * spilled + fit["row_start_bytes"] / stream.row_bytes
    rate = chip.bytes_per_ns * fit["memory_share"] * (1 + fit["cached_gain"] * cached)
    return fit["fixed_ns"] + stream.bytes * passes / rate


def kernel_ns(kernel: Product | Stream, chip: Chip, fit: Parameters) -> Any:
    return product_ns(kernel, chip, fit) if isinstance(kernel, Product) else stream_ns(kernel, chip, fit)
