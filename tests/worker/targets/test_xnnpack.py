"""Quantized models on the XNNPACK target."""

import numpy as np

from onnxsmith.targets import get_target, placement
from worker.builders import make_samples
from worker.targets.helpers import convert_to_ir, list_fallback_op_types, make_image_model


def predict_quantized_conv_fallbacks(activation_dtype, directory):
    """Return the operators that fall back when a Conv with int8 weights is in a QDQ unit."""
    model = make_image_model(
        """q = QuantizeLinear(x, scale, zero_point) d = DequantizeLinear(q, scale, zero_point)
        k = DequantizeLinear(w, scale) c = Conv(d, k)
        r = QuantizeLinear(c, scale, zero_point) y = DequantizeLinear(r, scale, zero_point)""",
        w=np.ones((4, 4, 3, 3), np.int8),
        scale=0.1,
        zero_point=activation_dtype(0),
    )
    predicted = placement.predict_placement(convert_to_ir(model, directory), get_target("xnnpack"))
    return [fallback.op_type for fallback in predicted.real_fallbacks]


def test_xnnpack_supports_int8_weights_with_int8_activations(tmp_path):
    assert predict_quantized_conv_fallbacks(np.int8, tmp_path) == []


def test_xnnpack_rejects_int8_weights_with_uint8_activations(tmp_path):
    assert "Conv" in predict_quantized_conv_fallbacks(np.uint8, tmp_path)


def test_xnnpack_int8_plan_has_no_fallback(optimize):
    original = make_image_model("c = Conv(x, w) y = Relu(c)")
    samples = make_samples(32, x=(1, 4, 8, 8))
    result = optimize(original, samples, target="xnnpack", precision="int8")
    assert result.report.summary.plan.startswith("int8")
    assert not list_fallback_op_types(result)
