"""A summary leads with the answer, fits a screen, and hides no doubt about its own figures."""

import pytest

import forerun
from tests.samples import RESNET


def flat(text):
    return " ".join(text.split())


@pytest.mark.parametrize("on", ["h100-sxm", "8xl4"])
def test_the_answer_comes_first_and_details_have_every_note(cli, on):
    short, long = (cli("predict", RESNET, "--on", on, *more).out for more in ((), ["--details"]))
    lines = short.splitlines()
    assert [line.split()[0] for line in lines[2:4]] == ["latency", "memory"]
    assert len(lines) <= 30 and max(map(len, lines)) <= 100
    notes = cli("predict", RESNET, "--on", on, "--json").json["notes"]
    assert all(note in flat(long) for note in notes) and "top layers" in long
    assert "loaded but not read" in flat(long) and "loaded but not read" not in flat(short)
    assert "few or no whole runs" in flat(short)


def test_a_device_that_nothing_was_measured_on_is_pointed_out():
    assert "little better than a roofline" in flat(str(forerun.predict(RESNET, "mi300x", engine="eager")))


def test_a_model_that_does_not_fit_gets_advice():
    text = flat(str(forerun.predict(RESNET, "t4", dims={"batch": 4096})))
    assert "does not fit" in text and "try a smaller batch" in text


@pytest.mark.parametrize(
    ("engine", "warning"),
    [
        ("eager@9", "eager@9 is predicted with the defaults of 2.16"),
        ("vllm@0.3", "vllm@0.3 is predicted with the defaults of 0.6"),
        ("tensorrt@10.3", "@10.3 changes nothing"),
        ("eager@2.16.1", None),
        ("eager@1", None),
        ("vllm", None),
    ],
)
def test_a_release_that_is_not_known_gets_a_warning(engine, warning):
    warnings = forerun.load(RESNET, engine=engine).warnings
    assert [warning in each for each in warnings] == [True] * bool(warning)
