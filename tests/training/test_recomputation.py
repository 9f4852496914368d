"""`recompute="auto"`, held against trying every choice."""

from functools import cache
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import forerun
from forerun.graph.recipe import POLICIES

pytest.importorskip("torch")
from benchmarks.torch_training import cpus

PIPELINE = {"pp": 2, "micro_batch": 2}
STEPS = {
    "alone": (1, {}),
    "sharded": (2, {"zero": 3, "micro_batch": 2}),
    "gpipe": (2, PIPELINE | {"schedule": "gpipe"}),
    "interleaved": (2, PIPELINE | {"schedule": "interleaved"}),
}


def pass_ns(found):
    return getattr(found, "micro_batch", found).latency_ns


@cache
def every_choice(module, name):
    """The peak, the step's time and the time that is added to a micro-batch, from no recomputation on."""
    count, options = STEPS[name]
    choices = map(",".join, product(POLICIES, repeat=3))
    found = [forerun.predict(module, cpus(count), recompute=each, **options) for each in choices]
    return [(f.training.memory.allocated_bytes, f.latency_ns, pass_ns(f) - pass_ns(found[0])) for f in found]


@pytest.mark.parametrize("name", STEPS)
@settings(max_examples=3)
@given(percent=st.integers(0, 100))
def test_it_finds_the_fastest_that_fits_and_its_bound_holds(module, name, percent):
    (count, options), choices = STEPS[name], every_choice(module, name)
    least, most = min(choices)[0], choices[0][0]
    memory = least + (most - least) * percent // 100
    fitting = [each for each in choices if each[0] <= memory]
    found = forerun.predict(module, cpus(count, memory), recompute="auto", **options)
    assert least < most and found.fits
    assert found.latency_ns == min(latency_ns for _, latency_ns, _ in fitting)
    assert found.training.recomputation_bound_ns <= min(added_ns for *_, added_ns in fitting)


def test_the_knapsack_alone_finds_the_least_added_time_in_a_pipeline(module, monkeypatch):
    monkeypatch.setattr("forerun.estimate.training.recomputation._FEW_LAYERS", 0)
    choices = every_choice(module, "gpipe")
    for memory in sorted({peak for peak, *_ in choices})[::3]:
        found = forerun.predict(module, cpus(2, memory), recompute="auto", **STEPS["gpipe"][1])
        least_ns = min(added_ns for peak, _, added_ns in choices if peak <= memory)
        assert found.fits and found.training.time.recomputation_ns <= 4 * least_ns


def test_if_nothing_fits_it_gives_the_nearest_miss(module):
    found = forerun.predict(module, cpus(1, 1000), recompute="auto")
    assert (found.fits, found.training.recomputation_bound_ns) == (False, None)
    assert found.training.memory.allocated_bytes == min(every_choice(module, "alone"))[0]
