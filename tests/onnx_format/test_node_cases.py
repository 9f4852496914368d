"""The onnx package's own test cases, as a check of shapes, types and evaluated values."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from forerun.errors import InputError
from forerun.formats.onnx import read
from forerun.formats.onnx.tensors import dtype_name
from forerun.graph.workload import Bindings
from tests.onnx_format.small_models import bind


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = collect_testcases(None)
    return [case for case in found if all(o.version >= 7 for o in case.model.opset_import if not o.domain)]


def as_tensor(value):
    if isinstance(value, np.ndarray | np.generic):
        return numpy_helper.from_array(np.asarray(value))
    return value if isinstance(value, onnx.TensorProto) else None


def prepared(case, *, store_inputs):
    """The model without the shapes that it declares for its results, and the shapes of its inputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    shapes = {}
    for info, value in zip(model.graph.input, case.data_sets[0][0], strict=True):
        if (tensor := as_tensor(value)) is not None and store_inputs:
            model.graph.initializer.append(tensor)
            model.graph.initializer[-1].name = info.name
        elif tensor is not None:
            shapes[info.name] = tuple(tensor.dims)
    del model.graph.value_info[:]
    for info in model.graph.output:
        info.ClearField("type")
    return model, shapes


@pytest.mark.parametrize(("store_inputs", "floor"), [(True, 0.96), (False, 0.8)])
def test_every_stated_shape_is_the_expected_one(cases, store_inputs, floor):
    wrong, unresolved = [], []
    for case in cases:
        model, shapes = prepared(case, store_inputs=store_inputs)
        try:
            workload = read(model).bind(Bindings(shapes=shapes))
        except InputError as error:
            wrong.append(f"{case.name}: {error}")
            continue
        assumed = any("by assumption" in warning for warning in workload.warnings)
        resolved = not assumed
        for info, value in zip(model.graph.output, case.data_sets[0][1], strict=True):
            spec, real = workload.graph.spec(info.name), as_tensor(value)
            resolved &= spec.known
            if real is None or spec.shape is None or assumed:
                continue
            stated = [its if ours is None else ours for ours, its in zip(spec.shape, real.dims, strict=False)]
            if (len(spec.shape), stated, spec.dtype) != (
                len(real.dims),
                real.dims,
                dtype_name(real.data_type),
            ):
                wrong.append(f"{case.name}: {spec}, not {dtype_name(real.data_type)}{list(real.dims)}")
        if not resolved:
            unresolved.append(case.name)
    assert not wrong, "\n".join(wrong)
    assert len(cases) > 1000
    assert 1 - len(unresolved) / len(cases) >= floor


def test_every_evaluated_value_is_the_expected_one(cases):
    wrong, compared = [], 0
    for case in cases:
        expected = case.data_sets[0][1][0]
        if len(case.model.graph.node) > 1 or not isinstance(expected, np.ndarray | np.generic):
            continue
        model, _ = prepared(case, store_inputs=True)
        # Used as a condition, the result is needed, and shows among the values of its reader.
        model.graph.node.append(
            onnx.helper.make_node("NonZero", [model.graph.output[0].name], ["_"], "reader")
        )
        if not any(not opset.domain for opset in model.opset_import):
            continue
        workload = bind(model, unknown_as_one=True)
        value = workload.graph["reader"].op.values.get(0)
        if value is not None and not any("assumed to be given" in warning for warning in workload.warnings):
            compared += 1
            if not np.allclose(value, expected, rtol=2e-3, atol=1e-6, equal_nan=True):
                wrong.append(case.name)
    assert not wrong
    assert compared > 300
