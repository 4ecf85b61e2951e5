"""Legalization of node pairs that a target merges incorrectly."""

from worker.builders import make_model


def test_reciprocal_as_div_lets_dynamic_model_load_on_qnn(qnn_runtime, optimize_without_plugins):
    original = make_model(
        "g (float[n,8] x) => (float[n,8] y) { e = Exp(x) r = Reciprocal(e) y = Mul(r, x) }"
    )
    assert "Dynamic shape" in qnn_runtime.execute_model(original).failure
    result = optimize_without_plugins(original, target="qnn")
    assert not qnn_runtime.execute_model(result.model).failure
