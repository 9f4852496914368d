"""What a fit that was made on one GPU becomes on another.

Among relatives, the size of the tensor cores counts most, then the kind of memory and the year. A card whose
base clock is far below its boost clock, such as the L4, is taken to throttle. GeForce cards hold their tensor
cores below the architecture's rate, and so come nearer to their peak.

No card with the doubled float32 lanes of the A40, L4 and H100 was measured in float32. Published cuBLAS rates
on large products are 51 to 60% of peak on Ampere and Ada cards (github.com/siboehm/SGEMM_CUDA and
github.com/bewantbe/busy-gemm-benchmark) and 76% on the H100, so the share that these cards borrow is scaled
to match.
"""

from math import log2
from typing import NamedTuple

from forerun.costs.gpu.formulas import Chip, Parameters
from forerun.hardware.architectures import Architecture, architecture_of, has_stacked_memory
from forerun.hardware.catalogue import entries
from forerun.hardware.cluster import Device

_UNKNOWN_CACHE = 40 << 20
_UNKNOWN_HERTZ = 1.7e9
_CORE_FLOAT32_FLOPS = 256  # in a cycle, on all recent GPUs
# A base clock far below the boost clock marks a card that its power limit slows down under load.
# The large tensor cores of the A100 and its successors reach that limit sooner.
_AMPLE_CLOCK, _AMPLE_CLOCK_OF_LARGE_CORES = 0.75, 0.9
_LARGE_CORE_FLOPS = 2048
_VECTOR_THROTTLING, _TENSOR_THROTTLING = 0.75, 0.45  # exponents of the shortfall
# These architectures doubled the float32 lanes but not the issue slots, so loads displace multiply-adds.
# None of the measured cards is of that kind; the factors follow the cuBLAS rates cited above.
_FLOAT32_ISSUE_SHARE = {8.6: 0.68, 8.9: 0.68, 9.0: 0.85, 10.0: 0.85, 12.0: 0.68}
# The best tuned product reaches 51% of an MI300X's peak, and 80 to 87% of an H100's and an A100's
# (stas00/ml-engineering).
_AMD_SHARE = 0.6
# FlashAttention-2 is about twice as fast as the kernel that older cards run (Dao, 2023).
_WITHOUT_FLASH_ATTENTION = 0.5
_INLINE_ECC_SHARE = 0.9  # of the bandwidth: the L40S streams at 84% of its peak, and other cards at 85 to 95%
MOST_MEMORY_SHARE = 0.95


class Card(NamedTuple):
    """What decides how much one GPU is like another."""

    name: str
    """Its entry in the catalogue, or ""."""
    architecture: Architecture
    stacked_memory: bool
    usable_bandwidth: float
    base_clock: float
    """These two are shares of the datasheet's peaks."""
    cores: int
    cycles_per_ns: float
    cache_bytes: int
    vector_flops: float
    matrix_flops: float
    """These two are of one core in a cycle, in float32 and in 16 bits."""


def card_of(device: Device) -> Card:
    """What a cluster file leaves out is taken to be as on recent GPUs."""
    listed, architecture = entries().get(device.like or ""), architecture_of(device)
    rates = listed.device.flops if listed else device.flops
    hertz, vector_rate = device.frequency or _UNKNOWN_HERTZ, rates.get("float32")
    matrix_rate = rates.get("float16") or rates.get("bfloat16") or vector_rate or min(rates.values())
    core_rate = vector_rate / _CORE_FLOAT32_FLOPS if vector_rate else matrix_rate / architecture.core_flops
    cores = device.cores or max(round(core_rate / hertz), 1)
    base_share = listed.base_frequency / hertz if listed and listed.base_frequency else 1
    return Card(
        device.like if listed and device.like else "",
        architecture,
        has_stacked_memory(device),
        _INLINE_ECC_SHARE if listed and listed.memory_kind == "GDDR ECC" else 1,
        base_share,
        cores,
        hertz / 1e9,
        (listed and listed.cache_bytes) or _UNKNOWN_CACHE,
        vector_rate / cores / hertz if vector_rate else _CORE_FLOAT32_FLOPS,
        matrix_rate / cores / hertz,
    )


def chip_of(device: Device, card: Card, dtype: str) -> Chip:
    """The device's own rates, which a cluster file may have changed."""
    flops_per_ns, bytes_per_ns = device.flops.get(dtype, 0) / 1e9, (device.bandwidth or 0) / 1e9
    return Chip(flops_per_ns, bytes_per_ns, card.cores, card.cache_bytes, card.cycles_per_ns)


def vector_distance(first: Card, second: Card) -> float:
    """Generations apart, and one more for the other kind of memory."""
    generations = abs(first.architecture.capability - second.architecture.capability)
    return generations + (first.stacked_memory != second.stacked_memory)


def tensor_distance(first: Card, second: Card) -> float:
    """Libraries have a family of kernels for each size of tensor core, so that counts most."""
    one, other = first.architecture, second.architecture
    apart = 2 * abs(log2(one.core_flops / other.core_flops)) + abs(one.year - other.year) / 4
    return apart + (first.stacked_memory != second.stacked_memory) + (first.name != second.name) / 10


def on_vector_units(fit: Parameters, source: Card, card: Card, kernel_class: str) -> Parameters:
    """A fit of float32 products or of passes over memory, with this card's power limit and cores."""

    def sustained(card: Card) -> float:
        is_nvidia = card.architecture.maker == "nvidia"
        issue_share = _FLOAT32_ISSUE_SHARE.get(card.architecture.capability, 1) if is_nvidia else 1
        return float(min(card.base_clock / _AMPLE_CLOCK, 1) ** _VECTOR_THROTTLING * issue_share)

    if kernel_class == "elementwise":  # the others are not bound by the memory bus alone
        return {**fit, "memory_share": _memory_share(fit, source, card)}
    if "compute_share" not in fit:
        return fit
    share = fit["compute_share"] * sustained(card) / sustained(source)
    return {
        **fit,
        "compute_share": min(share, max(fit["compute_share"], 1)),
        # Every core is fed 128 bytes a cycle, so the faster it multiplies, the more small tiles cost.
        "small_tile_cost": fit["small_tile_cost"] * card.vector_flops / source.vector_flops,
    }


def tensor_strain(card: Card, multiplied: str) -> float:
    """Tensor cores that are held below their architecture's rate, as on GeForce cards, are easy to keep busy.

    This is the share of a relative's losses that such a card has too.
    """
    allowed = card.matrix_flops / card.architecture.core_flops
    return allowed**2 if allowed < 0.75 and multiplied not in ("int8", "float4") else 1


def on_tensor_cores(fit: Parameters, source: Card, card: Card, multiplied: str) -> Parameters:
    share = fit["compute_share"] * _tensor_clock(card) / _tensor_clock(source)
    most = max(fit["compute_share"], 1)
    if (strain := tensor_strain(card, multiplied)) < 1:
        share = share / (share + max(most - share, 0) * strain)
    if card.architecture.maker == "amd":
        share *= _AMD_SHARE
    if "softmax_cycles" in fit and not card.architecture.flash_attention:
        share *= _WITHOUT_FLASH_ATTENTION
    return {
        **fit,
        "compute_share": min(share, most),
        "memory_share": _memory_share(fit, source, card),
        "small_tile_cost": fit["small_tile_cost"] * card.matrix_flops / source.matrix_flops,
    }


def _tensor_clock(card: Card) -> float:
    ample = _AMPLE_CLOCK_OF_LARGE_CORES if card.matrix_flops > 0.9 * _LARGE_CORE_FLOPS else _AMPLE_CLOCK
    return float(min(card.base_clock / ample, 1) ** _TENSOR_THROTTLING)


def _memory_share(fit: Parameters, source: Card, card: Card) -> float:
    share = fit["memory_share"] * card.usable_bandwidth / source.usable_bandwidth
    return min(share, max(fit["memory_share"], MOST_MEMORY_SHARE))
