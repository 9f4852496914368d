"""PyTorch programs: `.pt2` files, read without torch, and exported programs and modules in memory."""

from forerun.formats.torch.model import TorchModel, read

__all__ = ["TorchModel", "read"]
