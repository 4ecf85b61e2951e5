"""Legalization of QuantizeLinear and DequantizeLinear."""

import numpy as np
import onnx

from worker.builders import count_operators, make_model, run_model
from worker.targets.helpers import (
    IMAGE_SAMPLES,
    get_applied_rules,
    list_fallback_op_types,
    make_image_model,
)


def test_signed_dequantize_removes_uint8_with_nonzero_zero_point(legalize):
    original = make_model(
        """g (uint8[256] x) => (float[256] y) {
            a = DequantizeLinear(x, scale, zero_point) b = DequantizeLinear(w, scale, zero_point)
            y = Add(a, b)
        }""",
        w=np.arange(256, dtype=np.uint8),
        scale=0.5,
        zero_point=np.uint8(77),
    )
    legalized = legalize(original, "webgpu")
    assert onnx.TensorProto.UINT8 not in {
        tensor.data_type for tensor in legalized.graph.initializer
    }
    assert count_operators(legalized)["DequantizeLinear"] == 1
    feed = {"x": np.arange(256, dtype=np.uint8)}
    assert np.array_equal(run_model(legalized, feed), run_model(original, feed))


def test_quantize_in_floats_rounds_ties_to_even_on_webgpu(webgpu_runtime, optimize):
    original = make_image_model(
        "q = QuantizeLinear(x, scale, zero_point) y = DequantizeLinear(q, scale, zero_point)",
        scale=0.25,
        zero_point=np.uint8(100),
    )
    result = optimize(original, IMAGE_SAMPLES, target="webgpu")
    # The execution provider has a QuantizeLinear kernel only from version 0.6 on.
    assert "quantize_in_floats" in get_applied_rules(result)
    assert not list_fallback_op_types(result)
    tie_feed = {"x": (np.arange(-128, 128, dtype=np.float32) * 0.375).reshape(1, 4, 8, 8)}
    actual = webgpu_runtime.compute_outputs(result.model, tie_feed)
    assert np.array_equal(actual, run_model(original, tie_feed))
