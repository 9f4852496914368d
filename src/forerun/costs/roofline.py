"""The roofline: an op takes its launch, plus the longer of its arithmetic and its memory traffic at peak."""

from dataclasses import replace

from forerun.costs.model import CostModel, Costs
from forerun.errors import InputError
from forerun.graph.op import Op
from forerun.graph.registry import lacks_rule
from forerun.graph.work import Free, Matrix, Recurrent, Unknown, Work, pieces
from forerun.hardware.cluster import Device

# What a device does with a type that it has no rate for: it converts to the next of these that it has.
_STAND_INS = {
    "float4": ("float8", "float16", "bfloat16", "float32"),
    "float8": ("float16", "bfloat16", "float32"),
    "int4": ("int8", "float16", "bfloat16", "float32"),
    "int8": ("float16", "bfloat16", "float32"),
    "float16": ("float32", "bfloat16"),
}
_LAST_STAND_INS = ("float32", "bfloat16")


def rate_type(dtype: str) -> str:
    """The key in `Device.flops`: all kinds of float8 run alike, and signs do not matter."""
    for family in ("float4", "float8"):
        if dtype.startswith(family):
            return family
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype.removeprefix("u"))


def matrix_type(device: Device, dtype: str) -> str:
    """The type whose rate serves products in `dtype` on this device."""
    wanted = rate_type(dtype)
    if wanted == "float32" and device.tf32 and "tf32" in device.flops:
        return "tf32"
    for candidate in (wanted, *_STAND_INS.get(wanted, _LAST_STAND_INS)):
        if candidate in device.flops:
            return candidate
    raise InputError(f'device "{device.name}" has no flops.{wanted}, which this model needs')


def with_default_tf32(device: Device, op: Op, kinds: tuple[type[Work], ...]) -> Device:
    """A device that does not settle it runs an engine's usual kinds of work in TF32."""
    if device.tf32 is None and "tf32" in device.flops and any(isinstance(w, kinds) for w in pieces(op.work)):
        return replace(device, tf32=True)
    return device


def vector_rate(device: Device, op: Op) -> float:
    """The high rates of narrow types belong to matrix units, so other arithmetic runs at the float32 rate."""
    if "float64" in device.flops and any(spec.dtype == "float64" for spec in op.tensors):
        return device.flops["float64"]
    if not device.flops:
        raise InputError(f'device "{device.name}" has no flops, which this model needs')
    return device.flops.get("float32") or min(device.flops.values())


def launches(op: Op) -> int:
    """Each step of a recurrence waits for the one before, as if it were a kernel of its own."""
    return max((work.steps for work in pieces(op.work) if isinstance(work, Recurrent)), default=1)


def whole_ns(amount: int, per_second: float) -> int:
    """Rounded up, in exact arithmetic: no count is too large and no rate too small."""
    numerator, denominator = per_second.as_integer_ratio()
    return -(-amount * 10**9 * denominator // numerator)


class Roofline(CostModel):
    name = "roofline"
    caveat = "times assume peak rates, which real kernels do not reach, and ignore fusion"
    _tf32: tuple[type[Work], ...] = ()

    def __init__(self, advice: str = "", tf32: tuple[type[Work], ...] = ()) -> None:
        """`tf32` is the engine's default."""
        self._tf32 = tf32
        self.caveat = f"{self.caveat}. {advice}" if advice else self.caveat

    def price(self, op: Op, device: Device) -> Costs:
        compute_ns = memory_ns = launch_ns = 0
        if not op.implicit and not isinstance(op.work, Free):
            compute_ns = self._compute_ns(op, with_default_tf32(device, op, self._tf32))
            if device.bandwidth is None:
                raise InputError(f'device "{device.name}" has no bandwidth, which this model needs')
            memory_ns, launch_ns = whole_ns(op.bytes, device.bandwidth), device.launch_ns * launches(op)
        guessed = isinstance(op.work, Unknown) or op.unknown_shapes or bool(self.warnings(op, device))
        return Costs(
            launch_ns + max(compute_ns, memory_ns),
            compute_ns,
            memory_ns,
            basis="guess" if guessed else "roofline",
            inaccurate=guessed,
            ops_with_unknown_shapes=op.unknown_shapes,
            ops_without_rule=lacks_rule(op),
        )

    def warnings(self, op: Op, device: Device) -> list[str]:
        return [
            f"{device.name} has no {rate_type(work.dtype)} rate, so its {used} rate is used as a guess"
            + ("; float16 would suit it" if work.dtype == "bfloat16" and "float16" in device.flops else "")
            for work in pieces(op.work)
            if isinstance(work, Matrix)
            and (used := matrix_type(device, work.dtype)) not in (rate_type(work.dtype), "tf32")
        ]

    @staticmethod
    def _compute_ns(op: Op, device: Device) -> int:
        """Matrix units and vector units work side by side; where they are the same, their times add up."""
        flops_by_rate: dict[float, int] = {}
        for work in pieces(op.work):
            if isinstance(work, Matrix):
                rate = device.flops[matrix_type(device, work.dtype)]
                flops_by_rate[rate] = flops_by_rate.get(rate, 0) + work.matrix_flops
        if op.work.vector_flops:
            rate = vector_rate(device, op)
            flops_by_rate[rate] = flops_by_rate.get(rate, 0) + op.work.vector_flops
        return max((whole_ns(flops, rate) for rate, flops in flops_by_rate.items()), default=0)
