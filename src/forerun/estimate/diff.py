"""What `forerun.diff` answers: how two results differ, in total and by layer."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from forerun.errors import some_of
from forerun.estimate.prediction import SCHEMA
from forerun.estimate.results import plain
from forerun.estimate.saved import Saved, SavedNode

TOTALS = ("latency_ns", "peak_bytes", "flops", "parameters", "parameter_bytes", "ops")
_OF_A_SIDE = ("model", "cost_model", "measured", *TOTALS, "latency_range_ns", "fits", "inaccurate")
_CONDITIONS = ("runtime", "runtime_version", "provider", "processor", "concurrency")


@dataclass(frozen=True)
class Change:
    old: int
    new: int

    @property
    def amount(self) -> int:
        return self.new - self.old

    @property
    def relative(self) -> float | None:
        """0.05 is 5% more. None if there was nothing before."""
        return self.amount / self.old if self.old else None


@dataclass(frozen=True)
class LayerChange:
    name: str
    status: Literal["added", "removed", "changed"]
    time_ns: Change
    flops: Change
    weight_bytes: Change
    output_bytes: Change
    """Of all the tensors that its nodes write, which are not all live at once."""


class _Layer(NamedTuple):
    ops: tuple[str, ...] = ()
    figures: tuple[int, ...] = (0, 0, 0, 0)
    """In the order of `LayerChange`."""


@dataclass(frozen=True, eq=False, repr=False)
class Diff:
    names: tuple[str, str]
    """What the old and the new side are called."""
    _old: Saved
    _new: Saved
    _warnings: Sequence[str] = ()

    def __repr__(self) -> str:
        return f"<Diff of {' and '.join(self.names)}: {self.latency_ns.amount:+,} ns>"

    @property
    def totals(self) -> dict[str, Change]:
        return {key: Change(getattr(self._old, key), getattr(self._new, key)) for key in TOTALS}

    @property
    def latency_ns(self) -> Change:
        return self.totals["latency_ns"]

    @property
    def peak_bytes(self) -> Change:
        """On the device that holds the most."""
        return self.totals["peak_bytes"]

    @property
    def flops(self) -> Change:
        return self.totals["flops"]

    @property
    def sides(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "devices": list(side.devices)}
            | {key: plain(getattr(side, key)) for key in _OF_A_SIDE}
            for name, side in zip(self.names, (self._old, self._new), strict=True)
        ]

    @property
    def comparable(self) -> bool:
        return not self.mismatches

    @cached_property
    def mismatches(self) -> list[str]:
        """What differs besides the model, and may be the cause of the changes."""
        return [
            f"{what}: {old} against {new}" for what, old, new in _settings(self._old, self._new) if old != new
        ]

    @property
    def inaccurate(self) -> bool:
        return self._old.inaccurate or self._new.inaccurate

    @cached_property
    def warnings(self) -> list[str]:
        old, new = self._old, self._new
        warnings = [*self._warnings, *(warning for warning in old.warnings if warning in new.warnings)]
        for label, side, other in (("old", old, new), ("new", new, old)):
            warnings += [f"{label}: {warning}" for warning in side.warnings if warning not in other.warnings]
        ranges = [side.latency_range_ns for side in (old, new) if side.measured and side.latency_range_ns]
        if (
            len(ranges) == 2
            and self.latency_ns.amount
            and max(r[0] for r in ranges) <= min(r[1] for r in ranges)
        ):
            warnings.append(
                "the times of the two sets of runs overlap, so the change in latency may be noise"
            )
        return warnings

    @property
    def layers(self) -> list[LayerChange]:
        """Those that differ, with the largest change in time first."""
        return self._by_layer[0]

    @property
    def unchanged_layers(self) -> int:
        """Those that were only renamed count too."""
        return self._by_layer[1]

    @cached_property
    def _by_layer(self) -> tuple[list[LayerChange], int]:
        old, new = _layers(self._old.nodes), _layers(self._new.nodes)
        unchanged = [name for name in old if new.get(name) == old[name]]
        for name in unchanged:
            del old[name], new[name]
        renamed = _drop_renamed(old, new)
        changes = []
        for name in old | new:
            figures = map(Change, old.get(name, _Layer()).figures, new.get(name, _Layer()).figures)
            status: Any = "added" if name not in old else "changed" if name in new else "removed"
            changes.append(LayerChange(name, status, *figures))
        changes.sort(key=lambda c: [-abs(each.amount) for each in (c.time_ns, c.flops, c.weight_bytes)])
        return changes, len(unchanged) + renamed

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        old, new = self.sides
        totals = {
            key: plain(change) | {"change": change.amount, "relative": change.relative}
            for key, change in self.totals.items()
        }
        keys = ("comparable", "mismatches", "inaccurate", "warnings", "unchanged_layers", "layers")
        return {"schema": SCHEMA, "old": old, "new": new, **totals} | {
            k: plain(getattr(self, k)) for k in keys
        }


def _layers(nodes: Sequence[SavedNode]) -> dict[str, _Layer]:
    """A fused node has the layer of its costliest part. A node without a layer stands for itself."""
    members = defaultdict(list)
    for node in nodes:
        written = sum(output.bytes for output in node.outputs) if node.bytes else 0  # a view writes nothing
        if any(figures := (node.end_ns - node.start_ns, node.flops, node.weight_bytes, written)):
            members[node.layer or node.name].append((node.op, figures))
    return {
        name: _Layer(
            tuple(sorted(op for op, _ in found)),
            tuple(map(sum, zip(*(each for _, each in found), strict=True))),
        )
        for name, found in members.items()
    }


def _drop_renamed(old: dict[str, _Layer], new: dict[str, _Layer]) -> int:
    """Exporters number their nodes, so a new one renames all later ones. Ops and figures pair them."""
    arrivals = defaultdict(list)
    for name in reversed(new):
        if name not in old:
            arrivals[new[name]].append(name)
    renamed = 0
    for name in [name for name in old if name not in new]:
        if twins := arrivals[old[name]]:
            del old[name], new[twins.pop()]
            renamed += 1
    return renamed


def _settings(old: Saved, new: Saved) -> Iterator[tuple[object, ...]]:
    """What, old and new. Finer differences are left out where a coarser one explains them."""
    if same_devices := old.devices.keys() == new.devices.keys():
        is_rated = not any(
            side.measured or side.cost_model in ("calibrated", "profile") for side in (old, new)
        )
        differing = (
            (f"{key} of {name}", *(f"{side.devices[name].rates.get(key, 0):g}" for side in (old, new)))
            for name, device in old.devices.items()
            for key in device.rates | new.devices[name].rates
            if (is_rated or key == "threads") and device.rates.get(key) != new.devices[name].rates.get(key)
        )
        yield from [*differing][:2]
    else:
        yield "devices", some_of(old.devices), some_of(new.devices)
    if old.measured != new.measured:
        yield "basis", *("measured" if side.measured else "predicted" for side in (old, new))
    elif old.measured:
        yield from ((key.replace("_", " "), getattr(old, key), getattr(new, key)) for key in _CONDITIONS)
        yield "memory", *("measured" if side.memory_measured else "simulated" for side in (old, new))
    elif old.cost_model != new.cost_model:
        yield "cost model", old.cost_model, new.cost_model
    elif same_devices:
        yield "basis", _main_basis(old), _main_basis(new)
        yield "calibration", _calibration(old), _calibration(new)


def _main_basis(side: Saved) -> str:
    """Finer shares, such as fitted or borrowed, follow from the model's ops, so they are no mismatch."""
    return "given times" if side.share_by_basis.get("given", 0) > 0.5 else "priced ops"


def _calibration(side: Saved) -> str:
    return "; ".join(
        note for note in side.notes if "calibrated for " in note or "were measured with " in note
    )
