"""The configuration of a transformers model in a plan."""

import json
from pathlib import Path

from forerun.formats.hf import HfModel
from forerun.graph.workload import Workload
from forerun.optimizers.plans.files import ModelFiles


class HfFiles(ModelFiles):
    to_carry_out = "give its `device_map` to transformers' from_pretrained"

    def copy(self, workload: Workload, folder: Path) -> Path | None:
        assert isinstance(workload.model, HfModel)
        path = folder / "config.json"
        path.write_text(json.dumps(workload.model.configuration, indent=1) + "\n", "utf-8")
        return path
