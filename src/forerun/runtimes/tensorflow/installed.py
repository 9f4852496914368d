"""What is known of TensorFlow without the seconds that importing it takes."""

import os
from functools import cache
from importlib.metadata import distributions

from forerun.errors import missing_extra

ENVIRONMENT = {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_OVERRIDE_GLOBAL_THREADPOOL": "1"}
"""For its child processes: without the second, all sessions would get the first one's threads."""


@cache
def runtime_version() -> str:
    """With the user's choice for or against oneDNN's kernels, which makes it another runtime in effect."""
    choice = {"1": "+oneDNN", "0": "-oneDNN"}.get(os.environ.get("TF_ENABLE_ONEDNN_OPTS", ""), "")
    for name in ("tensorflow", "tensorflow-cpu", "tensorflow-macos", "tf-nightly", "tf-nightly-cpu"):
        for distribution in distributions(name=name):
            return distribution.version + choice
    raise missing_extra("running on TensorFlow", "tensorflow")
