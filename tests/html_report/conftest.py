import pytest

from tests.html_report.browser import browser, visit  # noqa: F401
from tests.html_report.results import scoped_model, two_devices


@pytest.fixture(scope="session")
def prediction():
    import forerun

    return forerun.predict(scoped_model(), on=two_devices())
