"""From a name to an optimizer."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import entry_points

from forerun.errors import InputError, suggest
from forerun.optimizers.cleanups import CommonSubexpressions, IdentityRemoval, Pruning
from forerun.optimizers.interface import GraphOptimizer
from forerun.optimizers.search import GOALS
from forerun.optimizers.searching import Search

_BUILT_IN: dict[str, Callable[[], GraphOptimizer]] = {
    "prune": Pruning,
    "identity": IdentityRemoval,
    "cse": CommonSubexpressions,
    **{goal: partial(Search, goal) for goal in GOALS},
}


def optimizer_named(optimizer: GraphOptimizer | str) -> GraphOptimizer:
    """Other packages add names in the entry-point group "forerun.optimizers"."""
    if isinstance(optimizer, GraphOptimizer):
        return optimizer
    if not isinstance(optimizer, str):
        raise InputError(f"expected a name or an instance of GraphOptimizer, not {optimizer!r}")
    name = optimizer.strip().lower()
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    plugins = {plugin.name.lower(): plugin for plugin in entry_points(group="forerun.optimizers")}
    if name not in plugins:
        raise InputError(f'unknown optimizer "{optimizer}"{suggest(name, [*_BUILT_IN, *plugins])}')
    try:
        made = plugins[name].load()()
    except Exception as error:
        raise InputError(f'optimizer "{optimizer}" cannot be loaded: {error}') from error
    if not isinstance(made, GraphOptimizer):
        raise InputError(f'"{plugins[name].value}" is not a GraphOptimizer')
    return made


def optimizers_named(listed: Sequence[GraphOptimizer | str]) -> list[GraphOptimizer]:
    return [optimizer_named(each) for each in ([listed] if isinstance(listed, str) else listed)]
