"""The copy of an exported program in a plan."""

from pathlib import Path

from forerun.formats.torch.model import TorchModel
from forerun.graph.workload import Workload
from forerun.optimizers.plans.files import ModelFiles


class TorchFiles(ModelFiles):
    to_carry_out = "its `placement` and `order` name the nodes of the exported program"

    def copy(self, workload: Workload, folder: Path) -> Path | None:
        assert isinstance(workload.model, TorchModel)
        if workload.model.path:
            return super().copy(workload, folder)
        import torch

        torch.export.save(workload.model.exported, path := folder / "model.pt2")
        return path
