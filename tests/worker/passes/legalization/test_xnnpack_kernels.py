"""XNNPACK legalizations. `benchmarks/cross_check xnnpack` tests them on the real runtime."""

import numpy as np
import pytest

from worker.builders import make_model, make_samples, run_model
from worker.targets.helpers import get_applied_rules

IMAGE_SHAPE = "N,4,7,8"
LINEAR_RESIZE = 'y = Resize<mode="linear">(x, , scales)'
GEMM_WEIGHTS = {"w": (4, 4), "b": (4,)}


def make_float_model(input_shape, body, output_rank=4, opset=17, **weights):
    output_shape = ",".join("?" * output_rank)
    text = f"g (float[{input_shape}] x) => (float[{output_shape}] y) {{ {body} }}"
    return make_model(text, opset, 9, **weights)


def assert_outputs_match(original, result):
    input_dims = original.graph.input[0].type.tensor_type.shape.dim
    feed = make_samples(1, x=tuple(dim.dim_value or 5 for dim in input_dims))[0]
    np.testing.assert_allclose(
        run_model(result.model, feed)[0], run_model(original, feed)[0], atol=1e-5
    )


@pytest.mark.parametrize(
    "original",
    [
        make_float_model("N,4", "y = Gemm<transB=1>(x, w, b)", output_rank=2, **GEMM_WEIGHTS),
        make_float_model("N,4", "m = MatMul(x, w) y = Add(m, b)", output_rank=2, **GEMM_WEIGHTS),
        make_float_model("4,3", "y = Gemm<transA=1>(x, w, b)", output_rank=2, **GEMM_WEIGHTS),
        make_float_model("4,4", "y = Gemm(x, w, b)", output_rank=2, w=(4, 4), b=(4, 1)),
    ],
    ids=["dynamic_batch", "fused_by_runtime", "transposed_input", "bias_per_row"],
)
def test_split_gemm_produces_matmul_and_sum_for_known_issue(optimize, original):
    result = optimize(original, target="xnnpack")
    assert result.operators.keys() - {"Transpose"} == {"MatMul", "Sum"}
    assert_outputs_match(original, result)


@pytest.mark.parametrize(
    ("rule_id", "original"),
    [
        (
            "keep_resize_on_cpu",
            make_float_model(IMAGE_SHAPE, LINEAR_RESIZE, scales=[1, 1, 1.5, 1.5]),
        ),
        ("keep_resize_on_cpu", make_float_model("1,4,H,W", LINEAR_RESIZE, scales=[1, 1, 1.5, 1.5])),
        (
            "replace_dynamic_softmax",
            make_float_model("2,K", "y = Softmax(x)", output_rank=2, opset=11),
        ),
        (
            "add_spatial_axis",
            make_float_model(
                IMAGE_SHAPE, "y = MaxPool<kernel_shape=[2,2], strides=[3,3], pads=[1,0,0,1]>(x)"
            ),
        ),
        (
            "add_spatial_axis",
            make_float_model(
                IMAGE_SHAPE, "y = AveragePool<kernel_shape=[2,2], dilations=[2,1]>(x)", opset=19
            ),
        ),
        (
            "add_spatial_axis",
            make_float_model(
                IMAGE_SHAPE,
                "y = ConvTranspose<strides=[2,2], output_shape=[16,18]>(x, w)",
                w=(4, 4, 3, 3),
            ),
        ),
    ],
)
def test_rule_forces_fallback_for_known_issue(optimize, rule_id, original):
    result = optimize(original, target="xnnpack")
    assert rule_id in get_applied_rules(result)
    assert not any(partition.on_target for partition in result.report.placement.partitions)
    assert_outputs_match(original, result)


@pytest.mark.parametrize(
    "original",
    [
        make_float_model("3,4", "y = Gemm(x, w, b)", output_rank=2, **GEMM_WEIGHTS),
        make_float_model(IMAGE_SHAPE, LINEAR_RESIZE, scales=[1, 1, 2, 1.5]),
        make_float_model(IMAGE_SHAPE, "y = MaxPool<kernel_shape=[8,9], strides=[2,2]>(x)"),
    ],
    ids=["gemm", "resize", "oversized_window"],
)
def test_node_stays_on_target_without_known_issue(optimize, original):
    result = optimize(original, target="xnnpack", require={"no_fallback": True})
    assert_outputs_match(original, result)
