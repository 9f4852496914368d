"""The user's word on branches, trips and inner tensors, and what is said back about them."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from forerun.errors import InputError, suggest
from forerun.formats.flags import flag
from forerun.formats.tensorflow.body import Body
from forerun.formats.tensorflow.trace import Remark
from forerun.graph.graph import CONTROL, Port
from forerun.graph.tensor import Shape
from forerun.graph.workload import Bindings

_Choice = TypeVar("_Choice")
BRANCH_NAMES = {True: "then", False: "else"}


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
        self._conditionals: dict[str, None] = {}
        self._loops: dict[str, None] = {}

    def reach_into(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self._names)

    def concern(self, node: str) -> bool:
        """Whether something was said of this node's choice or of its inside."""
        chosen = node in self._bindings.branches or node in self._bindings.trips
        return chosen or self.reach_into(f"{node}/") or self.reach_into(f"{node}_/")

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

    def check_all_were_met(self) -> None:
        for given, met, what in (
            (self._bindings.branches, self._conditionals, "conditional"),
            (self._bindings.trips, self._loops, "loop"),
        ):
            for name in given:
                if name not in met:
                    nearest = suggest(name, met) or "; the model runs none"
                    raise InputError(f'no {what} is named "{name}"{nearest}')


def _chosen(names: Iterable[str], given: Mapping[str, _Choice], met: dict[str, None]) -> _Choice | None:
    listed = dict.fromkeys(names)
    met.update(listed)
    return next((given[name] for name in listed if name in given), None)


def branch_remark(node: int, subject: str, taken: bool, *, assumed: bool, given: bool) -> Remark:
    def text(name: str) -> str:
        statement = f'conditional "{name}" takes its {BRANCH_NAMES[taken]} branch'
        if assumed:
            how = f"{flag('branch', name, 'then')} or =else"
            return f"{statement} (the costlier) by assumption; set it with {how}"
        return statement + (", as given" if given else "")

    return Remark(node, subject, text, assumed)


def trips_remark(node: int, subject: str, trips: int, *, assumed: bool, given: bool) -> Remark:
    def text(name: str) -> str:
        statement = f'loop "{name}" runs {trips:,} trip{"" if trips == 1 else "s"}'
        if assumed:
            limit = " (its limit)" if trips > 1 else ""
            return f"{statement}{limit} by assumption; set it with {flag('trips', name, 'N')}"
        return statement + (", as given" if given else "")

    return Remark(node, subject, text, assumed)


def uneven_remark(node: int, subject: str) -> Remark:
    return Remark(
        node,
        subject,
        lambda name: f'the trips of loop "{name}" differ in size; all are costed as the first',
        True,
    )
