"""What the user chose: the sizes of inputs, branches, trips and inner tensors."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from forerun.compiled import Flags
from forerun.errors import InputError, suggest
from forerun.formats import messages
from forerun.formats.choices import with_full_names
from forerun.formats.messages import check_extents, flag, shape_flag
from forerun.formats.tensorflow import kinds
from forerun.formats.tensorflow.body import Body
from forerun.formats.tensorflow.rules.sources import declared_shape
from forerun.graph.graph import CONTROL, Port
from forerun.graph.tensor import BITS, Shape, TensorSpec
from forerun.graph.workload import Bindings

BATCH = "batch"
"""TensorFlow's dimensions have no names. This one stands for the first of every input, where it is open."""


def bind_inputs(
    body: Body,
    bindings: Bindings,
    given: Mapping[int, Shape],
    labels: Mapping[str, str],
    needed: Flags,
    helpful: Flags,
) -> tuple[dict[Port, Shape | None], list[str]]:
    """The shapes that are chosen here, and warnings. Inputs that are `needed` must be complete.

    `given` is by node, and `labels` has the names by which the user knows some inputs.
    """

    def label(node: int) -> str:
        return labels.get(body.names[node], body.names[node])

    for name, extent in bindings.dims.items():
        if name != BATCH:
            only = f'; TensorFlow has only "{BATCH}", and --shape for others'
            hint = suggest(name, [BATCH], or_list=False) or only
            raise messages.unknown_dimension(name, hint)
        check_extents(flag("dim", name, extent), [extent])
    placeholders = body.of_types(kinds.PLACEHOLDERS)
    declared = {node: declared_shape(body.kind_at(node).attributes) for node in placeholders}
    batched = [node for node, shape in declared.items() if shape and shape[0] is None]
    implied = {node: given[node][0] for node in batched if given.get(node)}
    batch, warnings = bindings.dims.get(BATCH), []
    for node, leading in implied.items():
        if batch is not None and leading != batch:
            raise InputError(
                f"{shape_flag(label(node), given[node])} contradicts {flag('dim', BATCH, batch)}"
            )
    if batch is None and len(set(implied.values())) == 1:
        batch = next(iter(implied.values()))
    elif batch is not None and not batched:
        warnings.append(
            f"{flag('dim', BATCH, batch)} has no effect, because no input has a dynamic first dimension"
        )
    if batch is None and not bindings.unknown_as_one:
        batch, batched = 1, [node for node in batched if helpful[node] and node not in given]
        if batched:
            warnings.append(messages.taken_as(BATCH, 1))
    shapes: dict[int, Shape] = {
        node: (batch, *(declared[node] or ())[1:]) for node in batched if batch is not None
    }
    shapes |= given

    incomplete = {}
    for node, shape in (declared | shapes).items():
        spec = TensorSpec(shape, body.kind_at(node).outputs[0].dtype)
        if needed[node] and not spec.known and BITS[spec.dtype]:
            incomplete[label(node)] = spec
    if incomplete and not bindings.unknown_as_one:
        flags = (shape_flag(name, spec.shape) for name, spec in incomplete.items())
        raise messages.open_inputs(list(incomplete), next(iter(incomplete.values())), flags)
    if incomplete:
        warnings.append(messages.counted_as_one(incomplete))
    return {Port(node, 0): shape for node, shape in shapes.items()}, warnings


_Choice = TypeVar("_Choice")


class Choices:
    def __init__(
        self, bindings: Bindings, tensors: Mapping[str, Shape | None], wanted: Iterable[str], *, inline: bool
    ) -> None:
        """`tensors` are the inner ones that are fed or have a given shape; `wanted` are fetched in bodies."""
        self._bindings, self._tensors, self._inline = bindings, tensors, inline
        fetched = (name.removeprefix("^") for name in wanted)
        self._names = [*bindings.branches, *bindings.trips, *tensors, *fetched]
        self._conditionals: dict[str, str] = {}
        self._loops: dict[str, str] = {}

    def may_differ_in(self, prefix: str) -> bool:
        """Whether a body has to be walked under this name. A choice may be meant for any of them."""
        return bool(self._bindings.branches or self._bindings.trips) or self._reach_into(prefix)

    def _reach_into(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._names)

    def inlines(self, node: str) -> bool:
        """A node is inlined, even if the others are not, once something is said of it or of its inside."""
        chosen = node in self._bindings.branches or node in self._bindings.trips
        return self._inline or chosen or self._reach_into(f"{node}/") or self._reach_into(f"{node}_/")

    def branch(self, names: list[str]) -> bool | None:
        return _chosen(names, self._bindings.branches, self._conditionals)

    def trips(self, names: list[str]) -> int | None:
        return _chosen(names, self._bindings.trips, self._loops)

    def stated_tensors(self, body: Body, prefix: str) -> dict[Port, Shape | None]:
        inside = {t[len(prefix) :]: shape for t, shape in self._tensors.items() if t.startswith(prefix)}
        found = ((body.find(name), shape) for name, shape in inside.items())
        return {source: shape for source, shape in found if source and source.port != CONTROL}

    def with_full_names(self) -> Bindings | None:
        """After the walk, which is where full names are learnt."""
        return with_full_names(self._bindings, self._conditionals, self._loops)


def _chosen(names: list[str], given: Mapping[str, _Choice], met: dict[str, str]) -> _Choice | None:
    """Messages use the first name."""
    met.update(dict.fromkeys(names, names[0]))
    return next((given[name] for name in names if name in given), None)
