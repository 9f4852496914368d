import numpy as np
import pytest

import forerun
from forerun.runtimes.inputs import make_inputs, read_inputs
from tests.measuring import models
from tests.measuring.models import INT64
from tests.samples import node


def look_ups():
    """`a` indexes 1,000 rows directly, and 3 rows by way of a reshape and a cast."""
    nodes = [node("Gather", "large a", "y"), node("Reshape", "a flat", "r"), node("Cast", "r", "c", to=6)]
    nodes += [node("Gather", "small c", "z", axis=1), node("Gather", "large position_ids", "p")]
    names = ("a", "position_ids", "attentionMask", "token_type_ids")
    inputs = dict.fromkeys(names, (INT64, [2, 50])) | {"a_lengths": (INT64, [2]), "x": [3, 4]}
    stored = {"large": models.weight(1000, 2), "small": models.weight(2000, 3), "flat": np.array([-1])}
    return models.model(nodes, inputs, {"y": None, "z": None, "p": None}, stored)


def test_made_up_values_are_valid_for_what_reads_them():
    inputs = make_inputs(forerun.load(look_ups()))
    assert set(inputs["a"].ravel()) == {0, 1, 2}
    assert inputs["position_ids"].tolist() == [list(range(50))] * 2
    assert inputs["attentionMask"].all() and not inputs["token_type_ids"].any()
    assert inputs["a_lengths"].tolist() == [50, 50]
    assert models.run(look_ups(), **inputs)["z"].shape == (2000, 100)
    np.testing.assert_equal(inputs, make_inputs(forerun.load(look_ups())))


def test_a_chosen_branch_or_trip_count_is_what_gets_fed():
    assert not make_inputs(forerun.load(models.branching(), branches={"choice": False}))["flag"]
    assert make_inputs(forerun.load(models.looping(), trips={"loop": 7}))["count"] == 7


def test_given_arrays_are_converted_where_nothing_is_lost():
    given = read_inputs({"x": np.ones((3, 4), ">f8").T.T, "a_lengths:0": [3.0, 4.0]})
    inputs = make_inputs(forerun.load(look_ups()), given)
    assert (inputs["x"].dtype, inputs["a_lengths"].dtype) == (np.float32, np.int64)
    assert inputs["a_lengths"].tolist() == [3, 4]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"a_length": [1, 2]}, 'no input named "a_length"; did you mean "a_lengths"'),
        ({"a_lengths": [1]}, r"is int64\[2\], but the array given for it has shape \[1\]"),
        ({"a_lengths": [1.5, 2]}, "cannot hold the float64 values"),
        ({"a_lengths": ["1", "2"]}, "cannot hold"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(given, message):
    with pytest.raises(forerun.InputError, match=message):
        make_inputs(forerun.load(look_ups()), read_inputs(given))


def test_pickles_and_other_files_are_refused(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}], object))
    np.save(tmp_path / "one.npy", np.ones(3))
    for name, message in (
        ("objects.npz", "pickled objects"),
        ("one.npy", "not an .npz"),
        ("no.npz", "No such"),
    ):
        with pytest.raises(forerun.InputError, match=f"{name}: .*{message}"):
            read_inputs(tmp_path / name)
