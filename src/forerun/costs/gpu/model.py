"""The cost model of GPUs, and of the catalogue's other accelerators."""

import math
from collections.abc import Sequence
from dataclasses import replace

from forerun.costs.gpu.fits import Fits, Source, shipped
from forerun.costs.gpu.formulas import Stream
from forerun.costs.gpu.kernels import GpuKernel, kernels_of, product_kernel
from forerun.costs.gpu.relatives import MOST_MEMORY_SHARE, Card, card_of, chip_of
from forerun.costs.model import Costs
from forerun.costs.roofline import Roofline
from forerun.graph.op import Op
from forerun.graph.work import Free
from forerun.hardware.catalogue import entries, is_as_listed
from forerun.hardware.cluster import Device

# Memory alone never takes more than this many times its time at peak.
_MOST_STREAMING_LOSS = 2
# Half-widths of a range, as natural logarithms.
_GUESSED_SPREAD = math.log(3)
_OTHER_MAKER_SPREAD = math.log(2)
_FITTED_LAUNCH_NS = 2000  # the part of each fitted time that `Device.launch_ns` stands for
_TRUST_IN_A_TWIN = 0.95
_CAVEAT = "times are fitted to public measurements of individual kernels"


class GpuCosts(Roofline):
    """Fitted where public measurements cover a device and a kind of kernel, and else borrowed."""

    name = "gpu"

    def __init__(
        self,
        host_ns: int = 0,
        *,
        library: str = "torch",
        sustained: float = 1,
        devices: Sequence[Device] = (),
        fits: Fits | None = None,
    ) -> None:
        """`host_ns` is the engine's time to queue one of torch's ops, and `library` whose kernels it runs.

        Kernels were timed in short bursts; `sustained` is the share of that rate of arithmetic that is left
        under a lasting load. The caveat names those of `devices` that nothing was measured on.
        """
        self._host_ns, self._library, self._sustained = host_ns, library, sustained
        self._fits = fits or shipped()
        remarks = dict.fromkeys(_remark(device) for device in devices if self.serves(device))
        self.caveat = "; ".join(filter(None, (_CAVEAT, *remarks)))

    @staticmethod
    def serves(device: Device) -> bool:
        is_described = device.kind.casefold() == "gpu" and bool(device.flops and device.bandwidth)
        return device.like in entries() or (is_described and not device.like)

    def host_ns(self, op: Op, device: Device) -> int:
        is_queued = op.domain == "aten" and _launches_kernel(op) and self.serves(device)
        return self._host_ns if is_queued and _launch_ns(device) else 0

    def kernel_ns(self, kernel: GpuKernel, device: Device) -> float:
        """With its launch, and with its repeats."""
        card = card_of(device)
        chip = chip_of(device, card, kernel.operands.multiplied)
        once = kernel._replace(sizes=kernel.sizes._replace(bytes=kernel.sizes.bytes / kernel.repeats))
        time_ns = self._fits.kernel_ns(once, card, chip, self._library, self._sustained)
        # The measured calls were repeated, and found small weights and caches in L2.
        streaming_rate = chip.bytes_per_ns * card.usable_bandwidth * MOST_MEMORY_SHARE
        time_ns = max(
            time_ns, _FITTED_LAUNCH_NS + min(kernel.stored_bytes, once.sizes.bytes) / streaming_rate
        )
        return (time_ns - _FITTED_LAUNCH_NS + _launch_ns(device)) * kernel.repeats

    def product_ns(
        self,
        device: Device,
        dtype: str,
        batch: float,
        m: float,
        n: float,
        k: float,
        moved_bytes: float | None = None,
    ) -> float:
        """The time of one kernel that makes `batch` plain products of [m, k] by [k, n]."""
        kernel = product_kernel(device, dtype, batch, m, n, k, moved_bytes)
        peak_ns = 2e9 * batch * m * n * k / device.flops[kernel.operands.multiplied]
        memory_ns = 1e9 * kernel.sizes.bytes / (device.bandwidth or math.inf)
        return max(self.kernel_ns(kernel, device), _launch_ns(device) + max(peak_ns, memory_ns))

    def price(self, op: Op, device: Device) -> Costs:
        bound = super().price(op, device)
        if not _launches_kernel(op) or not self.serves(device) or bound.execution_ns >= 2**62:
            return bound
        kernels, launch_ns = kernels_of(op, device), _launch_ns(device)
        # Masked pairs are not computed, and keys outside a window are not read.
        compute_ns = bound.compute_ns * min(kernel.computed for kernel in kernels)
        memory_ns = bound.memory_ns * min(sum(kernel.sizes.bytes for kernel in kernels) / max(op.bytes, 1), 1)
        longer_ns = max(compute_ns, memory_ns)
        time_ns = max(sum(self.kernel_ns(kernel, device) for kernel in kernels), launch_ns + longer_ns)
        # What is not overhead goes to compute and memory in proportion. Tiles that are mostly padding
        # can bind a product by compute although its FLOPs are few.
        overhead_ns = 2 * launch_ns * sum(kernel.repeats for kernel in kernels)
        body_ns = max(time_ns - overhead_ns, longer_ns)
        if not isinstance(kernels[0].sizes, Stream) and body_ns > _MOST_STREAMING_LOSS * memory_ns:
            compute_ns = longer_ns = body_ns
        stretch = body_ns / (longer_ns or 1)
        own = all(self._is_own(kernel, device) for kernel in kernels)
        return replace(
            bound,
            execution_ns=math.ceil(time_ns),
            compute_ns=int(compute_ns * stretch),
            memory_ns=int(memory_ns * stretch),
            basis="guess" if bound.inaccurate else "fitted" if own else "borrowed",
        )

    def relative_range(self, times: Sequence[tuple[Op, Device, int]]) -> tuple[float, float] | None:
        """Errors within one model lean the same way, so single kernels' spreads are averaged, not pooled."""
        if not all(self.serves(device) for _, device, _ in times):
            return None
        spread = sum(self._spread(op, device) * time_ns for op, device, time_ns in times)
        spread /= sum(time_ns for _, _, time_ns in times)
        return math.exp(-spread), math.exp(spread)

    def _spread(self, op: Op, device: Device) -> float:
        if super().price(op, device).inaccurate:
            return _GUESSED_SPREAD
        if card_of(device).architecture.maker != "nvidia":
            return _OTHER_MAKER_SPREAD
        return max(self._kernel_spread(kernel, device) for kernel in kernels_of(op, device))

    def _kernel_spread(self, kernel: GpuKernel, device: Device) -> float:
        spreads = self._fits.spreads[kernel.kernel_class]
        if self._is_own(kernel, device):
            return spreads["fitted"]
        card = card_of(device)
        nearest = self._sources(kernel, card)[0]
        is_near = kernel.measured and nearest.trust >= _TRUST_IN_A_TWIN
        return spreads["near" if is_near else "borrowed"]

    def _sources(self, kernel: GpuKernel, card: Card) -> list[Source]:
        return self._fits.sources(card, kernel.kernel_class, kernel.operands, self._library)

    def _is_own(self, kernel: GpuKernel, device: Device) -> bool:
        """Whether this very device was measured on such kernels, at the rates that it now has."""
        first, *others = self._sources(kernel, card_of(device))
        return kernel.measured and not others and first.fit.gpu == device.like and is_as_listed(device)


def _launches_kernel(op: Op) -> bool:
    return not op.implicit and not isinstance(op.work, Free)


def _launch_ns(device: Device) -> int:
    """A GPU of the user's own that states none has the usual one."""
    return device.launch_ns if device.like else device.launch_ns or _FITTED_LAUNCH_NS


def _remark(device: Device) -> str:
    maker, name = card_of(device).architecture.maker, device.like or device.name.partition(":")[0]
    if maker != "nvidia" and device.like:
        return (
            f"no kernel was measured on a device like {name}, so its times are little better than a roofline"
        )
    if device.like:
        return ""
    advice = "" if maker else '; give it an architecture such as "8.9" to select the closest ones'
    return f"{name} is not in the catalogue, so its times are scaled from measured NVIDIA GPUs{advice}"
