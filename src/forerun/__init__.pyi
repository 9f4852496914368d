# The public names. `__init__.py` reads this file to import them lazily and to make `__all__`.
from .api.loading import load as load
from .api.predicting import predict as predict
from .costs.model import CostModel as CostModel
from .costs.model import Costs as Costs
from .errors import InputError as InputError
from .estimate.analytical import AnalyticalCostEstimator as AnalyticalCostEstimator
from .estimate.estimator import CostEstimator as CostEstimator
from .estimate.prediction import Prediction as Prediction
from .graph import work as work
from .graph.builder import GraphBuilder as GraphBuilder
from .graph.graph import Graph as Graph
from .graph.graph import Node as Node
from .graph.op import Op as Op
from .graph.registry import shape_rule as shape_rule
from .graph.registry import work_rule as work_rule
from .graph.tensor import TensorSpec as TensorSpec
from .graph.workload import Workload as Workload
from .hardware.cluster import Cluster as Cluster
from .hardware.cluster import Device as Device
from .hardware.cluster import Link as Link
from .hardware.targets import load_cluster as load_cluster

__version__: str
