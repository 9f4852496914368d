"""What `forerun.diff` answers: how two results differ, in total and by layer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from forerun.errors import some_of
from forerun.graph.tensor import TensorSpec
from forerun.results.displayable import Printable
from forerun.results.limits import doubts, fit_fault
from forerun.results.prediction import SCHEMA
from forerun.results.records import plain
from forerun.results.saved import Saved, SavedNode, Settings

_TOTALS = ("latency_ns", "peak_bytes", "flops", "parameters", "parameter_bytes", "ops")
_CONDITIONS = ("runtime", "runtime_version", "provider", "processor", "concurrency")
_MOST_OF_A_KIND = 2
# How the notes of a prediction name its calibration or its profile.
_SOURCE_OF_TIMES = re.compile(r"(?:calibrated on|were measured with) [^;]*")


@dataclass
class Difference:
    """One figure on both sides of a diff."""

    old: int
    new: int
    change: int = field(init=False)
    relative: float | None = field(init=False)
    """The change as a share of the old value, so 0.05 is 5% more. None if the old value is 0."""

    def __post_init__(self) -> None:
        self.change = self.new - self.old
        self.relative = self.change / self.old if self.old else None


@dataclass(frozen=True)
class LayerDiff:
    """A name scope, or a node that has none, that was added, removed or changed.

    A fused node counts for the layer of its costliest part, and a shared weight for its first reader.
    """

    name: str
    status: Literal["added", "removed", "changed"]
    time_ns: Difference
    flops: Difference
    weight_bytes: Difference
    output_bytes: Difference
    """The total size of the tensors that its nodes write, which are not all live at once."""


class _Layer(NamedTuple):
    ops: tuple[str, ...] = ()
    figures: tuple[int, ...] = (0, 0, 0, 0)
    """In the order of `LayerDiff`."""


def _diff_layers(old: dict[str, _Layer], new: dict[str, _Layer]) -> tuple[list[LayerDiff], int]:
    """Those that differ, with the largest change in time first, and how many do not."""
    unchanged = [(name, name) for name in old if new.get(name) == old[name]] + _renamed(old, new)
    for old_name, new_name in unchanged:
        del old[old_name], new[new_name]
    layers = []
    for name in old | new:
        figures = map(Difference, old.get(name, _Layer()).figures, new.get(name, _Layer()).figures)
        status: Any = "added" if name not in old else "changed" if name in new else "removed"
        layers.append(LayerDiff(name, status, *figures))
    layers.sort(key=lambda it: [-abs(figure.change) for figure in (it.time_ns, it.flops, it.weight_bytes)])
    return layers, len(unchanged)


def _layers(nodes: Sequence[SavedNode]) -> dict[str, _Layer]:
    """A fused node has its costliest part's layer. If that has no letter or digit, the node stands alone."""
    members = defaultdict(list)
    for node in nodes:
        written = sum(output.bytes for output in node.outputs) if node.bytes else 0  # a view writes nothing
        if any(figures := (node.end_ns - node.start_ns, node.flops, node.weight_bytes, written)):
            members[node.layer if any(map(str.isalnum, node.layer)) else node.name].append((node.op, figures))
    return {
        name: _Layer(
            tuple(sorted(op for op, _ in found)),
            tuple(map(sum, zip(*(each for _, each in found), strict=True))),
        )
        for name, found in members.items()
    }


def _renamed(old: dict[str, _Layer], new: dict[str, _Layer]) -> list[tuple[str, str]]:
    """Exporters number their nodes, so a new one renames all later ones. Ops and figures pair them."""
    arrivals = defaultdict(list)
    for name in reversed(new):
        if name not in old:
            arrivals[new[name]].append(name)
    return [(name, twins.pop()) for name in old if name not in new and (twins := arrivals[old[name]])]


@dataclass(frozen=True)
class Side:
    """The old or the new side of a diff."""

    name: str
    """The name as it was typed, or else the model's own."""
    model: str
    devices: list[str]
    cost_model: str
    measured: bool
    latency_range_ns: tuple[int, int] | None
    fits: bool
    inaccurate: bool
    fit_fault: str | None
    """Why it is not known to fit."""
    doubts: dict[str, str]
    """The reason to doubt each figure that rests on a guess."""
    stands_for: int = 1
    """How many devices of a layout each of `devices` stands for."""


@dataclass(frozen=True, eq=False, repr=False)
class Diff(Printable):
    """What `diff` answers. The command's JSON adds `breaches`, with a sentence for each check that failed."""

    old: Side
    new: Side
    latency_ns: Difference
    peak_bytes: Difference
    """The peak memory of the fullest device."""
    flops: Difference
    parameters: Difference
    parameter_bytes: Difference
    ops: Difference
    comparable: bool
    """False if the sides differ in input shapes, devices, rates, threads, mode, type, engine, parallel
    layout, cost model, calibration or measuring conditions, or if only one is measured.
    """
    mismatches: list[str]
    """What differs besides the model, and may be the cause of the changes."""
    inaccurate: bool
    warnings: list[str]
    unchanged_layers: int
    """The number of layers that did not change, including those that were only renamed."""
    layers: list[LayerDiff]
    """The layers that differ, with the largest change in time first."""

    def __repr__(self) -> str:
        return f"<Diff of {self.old.name} and {self.new.name}: {self.latency_ns.change:+,} ns>"

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"schema": SCHEMA, **plain(self)}


def diff_of(
    old: Saved, new: Saved, names: Sequence[str], warnings: Sequence[str], unknowns: Sequence[str]
) -> Diff:
    """`unknowns` are mismatches that the results themselves do not show."""
    mismatches = [f"{what}: {was} against {now}" for what, was, now in _settings(old, new) if was != now]
    mismatches += unknowns
    layers, unchanged_layers = _diff_layers(_layers(old.nodes), _layers(new.nodes))
    return Diff(
        old=_side(names[0], old),
        new=_side(names[1], new),
        **{key: Difference(getattr(old, key), getattr(new, key)) for key in _TOTALS},
        comparable=not mismatches,
        mismatches=mismatches,
        inaccurate=old.inaccurate or new.inaccurate,
        warnings=[*warnings, *_warnings(old, new)],
        unchanged_layers=unchanged_layers,
        layers=layers,
    )


def _side(name: str, saved: Saved) -> Side:
    shared = {key: getattr(saved, key) for key in Side.__annotations__ if hasattr(saved, key)}
    own: Any = {"devices": list(saved.devices), "fit_fault": fit_fault(saved), "doubts": doubts(saved)}
    own["stands_for"] = next(iter(saved.devices.values())).stands_for
    return Side(name, **shared | own)


def _warnings(old: Saved, new: Saved) -> Iterator[str]:
    yield from (warning for warning in old.warnings if warning in new.warnings)
    for label, side, other in (("old", old, new), ("new", new, old)):
        yield from (f"{label}: {warning}" for warning in side.warnings if warning not in other.warnings)
    releases = [(side.settings.forerun, side.settings.are_deduced) for side in (old, new)]
    if releases[0] != releases[1] and not (old.measured or new.measured):
        yield (
            "the two sides were predicted by different releases of forerun, which may itself change the "
            "figures"
        )
    if old.measured and new.measured and old.latency_range_ns and new.latency_range_ns:
        lows, highs = zip(old.latency_range_ns, new.latency_range_ns, strict=True)
        if old.latency_ns != new.latency_ns and max(lows) <= min(highs):
            yield "the times of the two sets of runs overlap, so the change in latency may be noise"


def _settings(old: Saved, new: Saved) -> Iterator[tuple[object, ...]]:
    """What, old and new. Finer differences are left out where a coarser one explains them."""
    yield from list(_differing_shapes(old, new))[:_MOST_OF_A_KIND]
    yield from _bindings(old.settings, new.settings)
    if same_devices := old.devices.keys() == new.devices.keys():
        yield from list(_differing_rates(old, new))[:_MOST_OF_A_KIND]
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
        if not (old.settings.are_deduced or new.settings.are_deduced):
            yield from list(_differing_clusters(old.settings, new.settings))[:_MOST_OF_A_KIND]
        # Finer shares, such as fitted or borrowed, follow from the model's ops, so they are no mismatch.
        are_given = (side.share_by_basis.get("given", 0) > 0.5 for side in (old, new))
        yield "basis", *("given times" if is_given else "priced ops" for is_given in are_given)
        yield (
            "calibration",
            *("; ".join(_SOURCE_OF_TIMES.findall(";".join(side.notes))) for side in (old, new)),
        )


def _differing_shapes(old: Saved, new: Saved) -> Iterator[tuple[object, ...]]:
    """Inputs that were renamed are paired in their order."""
    was, now = old.input_shapes, new.input_shapes
    renamed = zip((n for n in was if n not in now), (n for n in now if n not in was), strict=False)
    for old_name, new_name in (*((name, name) for name in was if name in now), *renamed):
        shapes = [list(TensorSpec(shape).dims) for shape in (was[old_name], now[new_name])]
        if shapes[0] != shapes[1]:
            yield f"shape of {old_name}", *shapes


def _bindings(old: Settings, new: Settings) -> Iterator[tuple[object, ...]]:
    """Sizes are left to the shapes of the inputs. Models of two kinds share only what both state."""
    was, now = old.bindings, new.bindings
    states_all = ("mode" in was) == ("mode" in now) and not (old.are_deduced or new.are_deduced)
    for key in was | now:
        if key not in ("dims", "shapes", "unknown_as_one") and (states_all or (key in was and key in now)):
            yield key, was.get(key, "the default"), now.get(key, "the default")


def _differing_clusters(old: Settings, new: Settings) -> Iterator[tuple[object, ...]]:
    """In what bears on time and is no rate."""
    counts = [each.cluster.size or len(each.cluster.devices) for each in (old, new)]
    if counts[0] != counts[1]:  # a layout shows only some of them
        yield "number of devices", *counts
        return
    for was, now in zip(old.cluster.devices, new.cluster.devices, strict=True):
        for key in ("launch_ns", "transfers"):
            if getattr(was, key) != getattr(now, key):
                yield f"{key} of {was.name}", getattr(was, key), getattr(now, key)
    if (old.cluster.links, old.cluster.usual_network) != (new.cluster.links, new.cluster.usual_network):
        yield "links", "those of one cluster", "those of another"


def _differing_rates(old: Saved, new: Saved) -> Iterator[tuple[str, str, str]]:
    """Of times that come from runs, only the threads bear on them."""
    from_runs = any(side.measured or side.cost_model in ("calibrated", "profile") for side in (old, new))
    for name in old.devices:
        was, now = old.devices[name].rates, new.devices[name].rates
        for key in ["threads"] if from_runs else was | now:
            if was.get(key) != now.get(key):
                yield f"{key} of {name}", f"{was.get(key, 0):g}", f"{now.get(key, 0):g}"
