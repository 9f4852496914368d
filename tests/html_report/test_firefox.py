"""A report and a sweep in a second browser. The other tests use Chromium."""

import forerun
from forerun import Cluster
from forerun.units import format_time
from tests.html_report.firefox import find, firefox, show, tap
from tests.html_report.reading import CLIPPED
from tests.html_report.results import device
from tests.sweeping.models import stack


def test_pages_draw_and_answer_a_tap(prediction, request, tmp_path):
    with firefox() as (driver, faults):
        (report := tmp_path / "report.html").write_text(prediction.to_html(), encoding="utf-8")
        show(driver, report, 375)
        assert find(driver, ".big").text == format_time(prediction.latency_ns)
        assert format_time(prediction.layers[0].time_ns) in find(driver, "#row-1").text
        tap(driver, "#roofline-plot .point")
        assert find(driver, "#inspector.chosen h2").text == "net/b/dense"
        assert driver.execute_script(f"return {CLIPPED}") == []

        sweep = forerun.sweep(stack(shape=("batch", 2)), Cluster([device()]), dims={"batch": [1, 8]})
        (page := tmp_path / "sweep.html").write_text(sweep.to_html(), encoding="utf-8")
        show(driver, page, 1280)
        tap(driver, "#rate-plot .point")
        assert format_time(sweep.rows[0]["latency_ns"]) in find(driver, "#rows .picked").text

        pipeline = request.getfixturevalue("pipeline")
        (page := tmp_path / "pipeline.html").write_text(pipeline.to_html(), encoding="utf-8")
        show(driver, page, 375)
        assert find(driver, ".big").text == format_time(pipeline.latency_ns)
        tap(driver, "[data-stage='1']")
        assert find(driver, "#stage").get_property("value") == "1"
        assert driver.execute_script(f"return {CLIPPED}") == []
    assert faults == []
