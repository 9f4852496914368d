"""Read TensorFlow models without TensorFlow: their graph, the shape of every tensor, the work of every op."""

from forerun.formats.tensorflow.model import TensorFlowModel
from forerun.formats.tensorflow.sources import read

__all__ = ["TensorFlowModel", "read"]
