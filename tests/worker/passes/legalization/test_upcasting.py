"""Upcasting of FP16 nodes to FP32."""

import numpy as np
import onnx

from worker.builders import make_model, make_samples
from worker.targets.helpers import (
    IMAGE_SAMPLES,
    list_clip_bounds,
    list_fallback_op_types,
    make_image_model,
)


def test_widen_half_clip_upcasts_clip_but_not_relu_or_weights(optimize):
    original = make_image_model(
        "a = Conv(x, w) r = Relu(a) b = Conv(r, v) y = Clip(b, zero, six)",
        v=(16, 4, 3, 3),
        zero=0.0,
        six=6.0,
    )
    result = optimize(original, IMAGE_SAMPLES, target="xnnpack", precision="fp16")
    assert [bound.dtype for bound in list_clip_bounds(result.model)[0]] == [np.float32, np.float32]
    weights = [tensor for tensor in result.model.graph.initializer if tensor.dims]
    assert {tensor.data_type for tensor in weights} == {onnx.TensorProto.FLOAT16}
    assert list_fallback_op_types(result) == ["Cast"]


def make_long_sum_model(type_name, dtype):
    return make_model(
        f"g ({type_name}[1,4096] x) => ({type_name}[1,4] y) {{ y = MatMul(x, w) }}",
        w=(np.ones((4096, 4)) * [1, 0.5, -1, 2]).astype(dtype),
    )


def test_widen_long_sums_avoids_fp16_absorption_on_webgpu(webgpu_runtime, optimize):
    def sum_ones(model, dtype):
        (output,) = webgpu_runtime.compute_outputs(model, {"x": np.ones((1, 4096), dtype)})
        return output[0, 0]

    fp16_model = make_long_sum_model("float16", np.float16)
    assert sum_ones(fp16_model, np.float16) == 2048
    assert sum_ones(optimize(fp16_model, target="webgpu").model, np.float16) == 4096

    fp32_model = make_long_sum_model("float", np.float32)
    result = optimize(fp32_model, make_samples(x=(1, 4096)), target="webgpu", precision="fp16")
    assert result.report.summary.plan.startswith("fp16")
    assert sum_ones(result.model, np.float32) == 4096
