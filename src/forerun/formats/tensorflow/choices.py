"""The user's word on branches, trips and inner tensors, and what is said back about them."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import TypeVar

from forerun.formats.choices import branch_statement, trips_statement, with_full_names
from forerun.formats.tensorflow.body import Body
from forerun.formats.tensorflow.trace import Remark
from forerun.graph.graph import CONTROL, Port
from forerun.graph.tensor import Shape
from forerun.graph.workload import Bindings

_Choice = TypeVar("_Choice")


class Choices:
    def __init__(
        self, bindings: Bindings, tensors: Mapping[str, Shape | None], wanted: Iterable[str]
    ) -> None:
        """`tensors` are those that are fed or have a given shape, other than placeholders.

        `wanted` are fetches inside bodies.
        """
        self._bindings = bindings
        self._tensors = tensors
        self._names = [
            *bindings.branches,
            *bindings.trips,
            *tensors,
            *(name.removeprefix("^") for name in wanted),
        ]
        self._conditionals: dict[str, str] = {}
        self._loops: dict[str, str] = {}

    def may_differ_in(self, prefix: str) -> bool:
        """Whether a body has to be walked under this name. A choice may be meant for any of them."""
        return bool(self._bindings.branches or self._bindings.trips) or self._reach_into(prefix)

    def _reach_into(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._names)

    def concern(self, node: str) -> bool:
        """Whether something was said of this node's choice or of its inside."""
        chosen = node in self._bindings.branches or node in self._bindings.trips
        return chosen or self._reach_into(f"{node}/") or self._reach_into(f"{node}_/")

    def branch(self, names: Iterable[str]) -> bool | None:
        return _chosen(names, self._bindings.branches, self._conditionals)

    def trips(self, names: Iterable[str]) -> int | None:
        return _chosen(names, self._bindings.trips, self._loops)

    def stated_tensors(self, body: Body, prefix: str) -> dict[Port, Shape | None]:
        inside = {
            name[len(prefix) :]: shape for name, shape in self._tensors.items() if name.startswith(prefix)
        }
        found = ((body.port(name), shape) for name, shape in inside.items())
        return {source: shape for source, shape in found if source and source.port != CONTROL}

    def with_full_names(self) -> Bindings | None:
        """After the walk, which is where full names are learnt."""
        return with_full_names(self._bindings, self._conditionals, self._loops)


def _chosen(names: Iterable[str], given: Mapping[str, _Choice], met: dict[str, str]) -> _Choice | None:
    """Messages use the first name."""
    listed = list(names)
    met.update(dict.fromkeys(listed, listed[0]))
    return next((given[name] for name in listed if name in given), None)


def branch_remark(node: int, subject: str, taken: bool, *, assumed: bool, given: bool) -> Remark:
    text = partial(branch_statement, "conditional", taken=taken, assumed=assumed, given=given)
    return Remark(node, subject, text, assumed)


def trips_remark(node: int, subject: str, trips: int, *, assumed: bool, given: bool) -> Remark:
    text = partial(trips_statement, "loop", trips=trips, assumed=assumed, given=given, at_limit=trips > 1)
    return Remark(node, subject, text, assumed)


def uneven_remark(node: int, subject: str) -> Remark:
    return Remark(
        node,
        subject,
        lambda name: f'the trips of loop "{name}" differ in size; all are costed as the first',
        True,
    )
