"""From what `--costs` says to a cost model."""

from importlib.metadata import entry_points

from forerun.costs.model import CostModel
from forerun.costs.roofline import Roofline
from forerun.errors import InputError, suggest
from forerun.graph.workload import Workload
from forerun.hardware.cluster import Cluster

_BUILT_IN = {"auto": Roofline, "roofline": Roofline}
GRAPPLER_COSTS = ("grappler", "grappler-2018")


def cost_model(costs: str | CostModel, workload: Workload, cluster: Cluster) -> CostModel:
    """Other packages add names in the entry-point group "forerun.costs"."""
    if isinstance(costs, CostModel):
        return costs
    name = costs.strip().lower()
    if name in _BUILT_IN:
        return _BUILT_IN[name]()
    if name in GRAPPLER_COSTS:
        from forerun.costs.grappler import cost_model_named

        return cost_model_named(name)
    plugins = entry_points(group="forerun.costs")
    if name not in plugins.names:
        raise InputError(
            f'unknown costs "{costs}"{suggest(name, [*_BUILT_IN, *GRAPPLER_COSTS, *plugins.names])}'
        )
    model: CostModel = plugins[name].load()()
    return model
