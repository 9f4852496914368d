"""The shapes and the work of TensorFlow's ops. Importing this registers the rules."""

from forerun.formats.tensorflow import shapes
from forerun.formats.tensorflow.rules import elementwise, matrix, movement, onednn, reduction, variables

__all__ = ["elementwise", "matrix", "movement", "reduction", "shapes", "variables"]

onednn.register()
