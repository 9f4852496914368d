"""The ai.onnx.ml ops whose work follows from shapes. Trees, whose work follows from data, stay guesses."""

from forerun.formats.counting import bytes_touching, from_axis
from forerun.graph.op import Op
from forerun.graph.registry import work_rule
from forerun.graph.work import Copy, Elementwise, Fused, MatrixProduct, Reduction, Work

_DOMAIN = "ai.onnx.ml"
_FLOPS_EACH = {
    "Binarizer": 1,
    "CategoryMapper": 1,
    "Imputer": 1,
    "LabelEncoder": 1,
    "Scaler": 2,
    "Normalizer": 3,
}


@work_rule(*_FLOPS_EACH, domain=_DOMAIN)
def feature_step(op: Op) -> Work:
    """Input elements × the op's figure in the table."""
    return Elementwise(op.input(0).size, _FLOPS_EACH[op.type])


@work_rule("CastMap", "DictVectorizer", "FeatureVectorizer", "OneHotEncoder", "ZipMap", domain=_DOMAIN)
def repack(op: Op) -> Work:
    """All inputs are read and all outputs written."""
    return Copy()


@work_rule("ArrayFeatureExtractor", domain=_DOMAIN)
def extract(op: Op) -> Work:
    """Only the chosen features are read."""
    return Copy(moved_bytes=bytes_touching(op, {0: op.outputs[0].size}))


@work_rule("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor", domain=_DOMAIN)
def linear_model(op: Op) -> Work:
    """Each row meets each row of coefficients, or else each support vector and then its coefficients."""
    rows, features = from_axis(op.input(0), -1)
    coefficients = len(op.attributes["coefficients"])
    if supports := len(op.attribute("support_vectors", ())) // features:
        return Fused((MatrixProduct(rows, supports, features), Reduction(rows, coefficients, 2)))
    columns = coefficients // features
    return MatrixProduct(rows, columns, features, extra_flops=rows * columns)
