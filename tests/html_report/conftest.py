import pytest

from tests.html_report.browser import browser, visit  # noqa: F401
from tests.html_report.results import scoped_model, two_devices
from tests.parallel.conftest import llama  # noqa: F401


@pytest.fixture(scope="session")
def prediction():
    import forerun

    return forerun.predict(scoped_model(), on=two_devices())


@pytest.fixture(scope="session")
def pipeline(llama):  # noqa: F811
    """Two stages with two copies each, and four micro-batches."""
    import forerun

    layout = {"engine": "megatron", "pp": 2, "micro_batch": 1, "dims": {"batch": 8, "seq": 64}}
    return forerun.predict(llama, "4xh100-sxm", mode="train", tokens=1e9, price=2.5, **layout)
