import onnx

import forerun


def test_a_plan_that_was_probed_is_predicted_with_the_probed_times(home, altered, tmp_path):
    text = (
        '<ir_version: 9, opset_import: ["": 20]> g (float[300,300] x) => (float[300,300] y) { y = Atan (x) }'
    )
    plan = forerun.optimize(
        onnx.parser.parse_model(text), costs=altered(), threads=1, probe=True, iterations=0
    )
    plan.save(tmp_path / "plan")
    read = forerun.predict(tmp_path / "plan")
    assert (read.latency_ns, read.nodes[0].basis) == (plan.after, "measured")
