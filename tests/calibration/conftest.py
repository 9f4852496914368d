import json
import os
import shutil

import pytest
from filelock import FileLock

import forerun
from forerun import files
from forerun.api.calibrating import calibrate


@pytest.fixture(scope="session")
def calibrated(tmp_path_factory):
    """The file of one real calibration, as short as one can be. The workers of a parallel run share it."""
    own = tmp_path_factory.getbasetemp()
    path = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "calibration.json"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            calibrate(threads=1, output=path, duration=1)
    return path


@pytest.fixture
def home(tmp_path, monkeypatch):
    """One without calibrations or graphs. It keeps the machine's rates, which take seconds to probe."""
    forerun.load_cluster("local")
    (tmp_path / "home").mkdir()
    shutil.copy(files.home() / "local.json", tmp_path / "home")
    monkeypatch.setenv("FORERUN_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def altered(calibrated, tmp_path):
    """A copy of the calibration from a quiet machine, with other fields."""

    def save(name="altered.json", **fields):
        document = json.loads(calibrated.read_bytes())
        document["threads"]["1"] |= {"noise": 0.02, "cpu_share": 1}
        for curve in document["threads"]["1"]["curves"].values():
            curve["error"] = 0.05
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(document | fields))
        return path

    return save
