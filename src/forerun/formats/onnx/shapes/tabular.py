"""Ops of ai.onnx.ml that onnx does not infer, or infers from attributes too large to keep."""

from dataclasses import replace

from forerun.formats.onnx.shapes.corrections import Specs, shape_of
from forerun.graph.op import Op
from forerun.graph.registry import shape_rule
from forerun.graph.tensor import TensorSpec

TABULAR = "ai.onnx.ml"
_LISTED_VALUES = {"values_strings": "string", "values_int64s": "int64", "values_floats": "float32"}


def _rows(op: Op) -> int | None:
    """A lone row may come without its first axis."""
    shape = shape_of(op, 0)
    return shape[0] if len(shape) > 1 else 1


@shape_rule("Imputer", "Normalizer", "Scaler", "ZipMap", domain=TABULAR)
def per_feature(op: Op) -> Specs:
    """ZipMap makes a map of each row, which holds the same numbers."""
    return [op.input(0) if op.type == "Imputer" else replace(op.input(0), dtype="float32")]


@shape_rule("LabelEncoder", domain=TABULAR)
def label_encoder(op: Op) -> Specs:
    listed = next((dtype for name, dtype in _LISTED_VALUES.items() if name in op.attributes), None)
    opposite = "int64" if op.input(0).dtype == "string" else "string"  # all that the first version did
    return [replace(op.input(0), dtype=op.attribute("values_tensor_dtype", listed or opposite))]


@shape_rule("LinearRegressor", "SVMRegressor", "TreeEnsemble", "TreeEnsembleRegressor", domain=TABULAR)
def regressor(op: Op) -> Specs:
    targets = op.attribute("n_targets", op.attribute("targets", 1))
    return [TensorSpec((_rows(op), targets), op.input(0).dtype if op.type == "TreeEnsemble" else "float32")]


@shape_rule("FeatureVectorizer", domain=TABULAR)
def feature_vectorizer(op: Op) -> Specs:
    return [TensorSpec((_rows(op), sum(op.attributes["inputdimensions"])))]
