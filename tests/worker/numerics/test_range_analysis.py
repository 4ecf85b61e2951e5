"""Detection of FP16 overflow and underflow."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from onnxsmith.numerics.range_analysis import RangeAnalysis
from worker.builders import compute_sqnr_db, make_model, make_samples, run_model
from worker.precision.networks import (
    get_constant_arrays,
    get_layer,
    get_precisions,
    make_normal_array,
)


def make_overflowing_model():
    """Create a model in which only intermediate values exceed the FP16 maximum."""
    return make_model(
        """g (float[N,64] x) => (float[N,64] y) {
            [first] a = MatMul(x, w1)
            [square] b = Mul(a, a)
            [root] c = Sqrt(b)
            [last] y = MatMul(c, w2)
        }""",
        w1=40 * make_normal_array(64, 64),
        w2=(64, 64),
    )


def test_range_analysis_keeps_overflowing_nodes_in_fp32(optimize):
    result = optimize(make_overflowing_model(), make_samples(x=(2, 64)), precision="fp16")
    assert get_precisions(result) == {
        "first": "fp16",
        "square": "fp32",
        "root": "fp32",
        "last": "fp16",
    }
    assert "65,504" in get_layer(result, "square").reason
    assert get_layer(result, "square").observed_peak > 65504


def test_emulation_detects_overflow_when_range_analysis_is_disabled(optimize, monkeypatch):
    monkeypatch.setattr(RangeAnalysis, "find_exclusion", lambda self, node: None)
    original = make_overflowing_model()
    samples = make_samples(x=(2, 64))
    result = optimize(original, samples, precision="fp16")
    full_candidate = next(
        candidate for candidate in result.report.candidates if candidate.plan == "fp16"
    )
    assert not full_candidate.within_budget
    assert get_precisions(result)["square"] == "fp32"
    assert get_precisions(result)["first"] == "fp16"
    # The reference evaluator computes in true FP16.
    (actual,) = ReferenceEvaluator(result.model).run(None, samples[0])
    (expected,) = run_model(original, samples[0])
    assert np.abs(actual - expected).max() < 0.01 * np.abs(expected).max()


@pytest.mark.parametrize("sentinel", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_range_analysis_keeps_mask_in_fp32_when_no_sample_uses_it(optimize, sentinel):
    original = make_model(
        """g (float[N,64] x, bool[N,32] keep) => (float[N,32] y) {
            [layer] a = MatMul(x, w)
            [mask] b = Where(keep, a, sentinel)
            y = Softmax(b)
        }""",
        w=(64, 32),
        sentinel=np.float32(sentinel),
    )
    samples = [feed | {"keep": np.ones((2, 32), bool)} for feed in make_samples(x=(2, 64))]
    result = optimize(original, samples, precision="fp16")
    assert get_precisions(result)["layer"] == "fp16"
    assert get_precisions(result)["mask"] == "fp32"
    masked_feed = samples[0] | {"keep": make_normal_array(2, 32) > 0}
    assert compute_sqnr_db(original, result.model, [masked_feed]) > 45


def test_range_analysis_preserves_epsilon_that_underflows(optimize):
    original = make_model(
        """g (float[N,64] x) => (float[N,32] y) {
            a = MatMul(x, w)
            b = Abs(a)
            c = ReduceMax<axes=[1]>(b)
            d = Add(c, epsilon)
            y = Div(a, d)
        }""",
        w=(64, 32),
        epsilon=1e-12,
    )
    result = optimize(original, make_samples(x=(2, 64)), precision="fp16")
    (output,) = ReferenceEvaluator(result.model).run(None, {"x": np.zeros((1, 64), np.float32)})
    assert get_constant_arrays(result.model, TensorProto.FLOAT16)
    assert not output.any()
