"""Recurrent layers."""

from forerun.formats.counting import CELLS, from_axis
from forerun.formats.onnx.rules.common import MICROSOFT, given
from forerun.graph.op import Op
from forerun.graph.registry import work_rule
from forerun.graph.work import MatrixProduct, Recurrent, Work


@work_rule("RNN", "GRU", "LSTM")
@work_rule("DynamicQuantizeLSTM", domain=MICROSOFT)
def recurrent(op: Op) -> Work:
    """2 × directions × steps × batch × gates × hidden × (input + hidden). Sequences are of full length."""
    x, quantized = op.input(0), op.domain == MICROSOFT
    steps, batch, input_size = x.dims
    if op.attribute("layout"):
        steps, batch = batch, steps
    recurrence = op.input(2).dims  # [directions, gates × hidden, hidden], transposed if quantised
    directions, hidden = recurrence[0], recurrence[1 if quantized else 2]
    gates, cell_flops = CELLS[op.type.removeprefix("DynamicQuantize").lower()]
    extra = directions * steps * batch * hidden * (cell_flops + gates * given(op, 3))
    dtype = "int8" if quantized else x.dtype
    return Recurrent(steps, batch, input_size, hidden, gates, directions, dtype=dtype, extra_flops=extra)


@work_rule("LinearAttention")
@work_rule("LinearAttention", domain=MICROSOFT)
def linear_attention(op: Op) -> Work:
    """Each token updates a [key, value] state per head and reads it out; the delta rule reads it twice."""
    query, rule = op.input(0), op.attribute("update_rule", "gated_delta")
    tokens, query_width = from_axis(query, -1)
    key_size = query_width // op.attributes["q_num_heads"]
    value_width = op.input(2).dims[-1]
    columns = value_width * (2 if "delta" in rule else 1) + op.outputs[0].dims[-1]
    decay = tokens * key_size * value_width if "gated" in rule else 0
    return MatrixProduct(tokens, columns, key_size, dtype=query.dtype, extra_flops=decay)
