"""FP16 conversion for targets that accumulate in FP16."""

import numpy as np
import pytest

from worker.builders import make_model, make_samples
from worker.precision.networks import get_precisions


@pytest.mark.parametrize(
    "body",
    [
        "Softmax(a)",
        "LogSoftmax(a)",
        "LayerNormalization(a, gain)",
        "LpNormalization(a)",
        "ReduceL2<axes=[1]>(a)",
        "Softplus(a)",
        'Einsum<equation="ij,ij->ij">(a, a)',
    ],
)
def test_portable_keeps_fp32_for_unemulated_intermediate_values(optimize, body):
    original = make_model(
        f"g (float[N,64] x) => (float[N,M] y) {{ [first] a = MatMul(x, w) [last] y = {body} }}",
        w=(64, 64),
        gain=(64,),
    )
    result = optimize(original, make_samples(x=(2, 64)), precision="fp16")
    assert get_precisions(result)["first"] == "fp16"
    assert get_precisions(result)["last"] in ("fp32", "fp16 weights")


@pytest.mark.parametrize(
    ("weight", "offset"),
    [
        # The partial sums overflow in an implementation that adds even and odd terms separately.
        (np.resize([8.0, -8.0], 256), 100.0),
        (np.repeat([1.0, -1.0], 128), 1.0),
    ],
)
def test_portable_stores_only_weights_when_partial_sums_exceed_result(optimize, weight, offset):
    original = make_model(
        "g (float[N,256] x) => (float[N,4] y) { [layer] y = MatMul(x, w) }",
        w=np.outer(weight, [1, 0.5, -1, 0.25]).astype(np.float32),
    )
    samples = [{"x": feed["x"] + offset} for feed in make_samples(x=(2, 256))]
    result = optimize(original, samples, precision="fp16", budget={"min_sqnr_db": 10})
    assert get_precisions(result) == {"layer": "fp16 weights"}


@pytest.mark.parametrize(("budget_db", "precision"), [(30, "fp16"), (55, "fp16 weights")])
def test_portable_converts_sum_when_budget_allows(optimize, budget_db, precision):
    original = make_model(
        "g (float[4,2000] x) => (float[4,16] y) { [layer] y = MatMul(x, w) }", w=(2000, 16)
    )
    spec = {"precision": "fp16", "budget": {"min_sqnr_db": budget_db}}
    result = optimize(original, make_samples(x=(4, 2000)), **spec)
    assert get_precisions(result) == {"layer": precision}
    assert result.report.optimized.size_bytes < 0.55 * result.report.original.size_bytes
