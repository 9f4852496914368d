"""Predict how a machine-learning model will run on your devices, before you run it.

Names are imported on first use, so that `import forerun` loads none of numba, onnx or a framework.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
