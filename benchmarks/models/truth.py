"""What a model's shapes really are, and which of them no reader could know. Nothing here uses forerun."""

from collections.abc import Mapping

import numpy as np
import onnx
import onnxruntime

# The inputs whose values set the size of the output.
_SIZING_INPUTS = {
    **dict.fromkeys(("NonZero", "Unique", "ConstantOfShape", "If", "StringSplit", "StringNormalizer"), (0,)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "TopK", "OneHot", "Compress", "Upsample", "Split"), (1,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "SplitToSequence", "SequenceAt", "DFT"), (1,)),
    "Range": (0, 1, 2),
    "Loop": (0, 1),
    "Slice": (1, 2, 3, 4),
    "Pad": (1, 3),
    "Resize": (2, 3),
    "STFT": (1, 3),
    "NonMaxSuppression": (0, 1),
}


def real_shapes(model: onnx.ModelProto, inputs: Mapping[str, np.ndarray]) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor of the main graph in a run with no optimisation. Alters the model."""
    names = [name for node in model.graph.node for name in node.output if name]
    declared = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in declared)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    values = zip(names, session.run(names, inputs), strict=True)
    return {name: value.shape for name, value in values if isinstance(value, np.ndarray)}


def sized_by_data(graph: onnx.GraphProto) -> dict[str, str]:
    """The tensors whose shape may depend on data, each with the type of the op that first made it so."""
    data = {info.name for info in graph.input} - {tensor.name for tensor in graph.initializer}
    causes: dict[str, str] = {}
    for node in graph.node:
        sizing = [name for i, name in enumerate(node.input) if i in _SIZING_INPUTS.get(node.op_type, ())]
        cause = next((causes[name] for name in node.input if name in causes), "")
        cause = cause or (node.op_type if data.intersection(sizing) else "")
        describes = node.op_type in ("Shape", "Size")
        varies = node.op_type.startswith(("Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan"))
        if cause or varies or (data.intersection(node.input) and not describes):
            data.update(filter(None, node.output))
        if cause and not describes:
            causes.update(dict.fromkeys(filter(None, node.output), cause))
    return causes
