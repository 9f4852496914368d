"""Models to sweep and to diff, and the check that a row is what `predict` says."""

from itertools import pairwise

import numpy as np

import forerun
from tests.measuring.models import model
from tests.samples import node

NASTY = ["</script><b>", "[red]", "a|b", "=1+1", "`x` *y* @z", "a\\|b\nc"]
CLUSTER = """
[[device]]
name = "npu"
flops = { float32 = "2 TFLOP/s" }
bandwidth = "100 GB/s"
memory = "1 MB"
"""


def stack(widths=(64, 64, 64), names=None, shape=("batch", "seq")):
    """A product and a Tanh for each layer."""
    nodes, stored, last = [], {}, "x"
    for index, size in enumerate(pairwise(widths)):
        layer = names[index] if names else f"layer{index}"
        stored[f"w{index}"] = np.full(size, index + 1, np.float32)
        nodes += [node("MatMul", f"{last} w{index}", f"p{index}"), node("Tanh", f"p{index}", f"t{index}")]
        nodes[-2].name, nodes[-1].name = f"{layer}/product", f"{layer}/tanh"
        last = f"t{index}"
    return model(nodes, {"x": [*shape, widths[0]]}, {last: None}, stored)


def assert_rows_equal_predict(sweep, source, targets=None, **options):
    for row in sweep.rows:
        dims = {axis: row[axis] for axis in sweep.axes[1:] if axis != "dtype"}
        on = (targets or {}).get(row["device"], row["device"])
        expected = forerun.predict(source, on, dims=dims, dtype=row.get("dtype"), **options)
        document = {key: getattr(expected, key) for key in row if hasattr(expected, key)}
        document["latency_range_ns"] = expected.latency_range_ns and list(expected.latency_range_ns)
        document["notes"] = list(expected.notes)
        assert {"latency_ns", "interval_ns", "flops", "fits", "warnings"} <= document.keys()
        assert {key: row[key] for key in document} == document
        assert row["peak_bytes"] == max(device.peak_bytes for device in expected.devices.values())
