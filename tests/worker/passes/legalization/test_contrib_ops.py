"""Decomposition of fused contrib operators."""

import pytest

from worker.targets.helpers import (
    IMAGE_SAMPLES,
    MIN_INCORRECT_ERROR,
    compute_cpu_error,
    compute_runtime_errors,
    list_fallback_op_types,
    make_image_model,
)


@pytest.mark.parametrize(
    "fused_conv",
    [
        'FusedConv<activation="Clip", activation_params=[-0.5, 1.0]>(x, w)',
        'FusedConv<activation="HardSigmoid", activation_params=[0.3, 0.4]>(x, w)',
        'FusedConv<activation="LeakyRelu", activation_params=[0.3], pads=[1,1,1,1]>(x, w, , x)',
    ],
)
def test_unfuse_preserves_outputs(legalize, fused_conv):
    original = make_image_model(f"y = com.microsoft.{fused_conv}")
    legalized = legalize(original, "litert")
    assert not any(node.domain for node in legalized.graph.node)
    assert compute_cpu_error(original, legalized) < 1e-6


def test_unfuse_avoids_qnn_fallback(qnn_runtime, optimize):
    original = make_image_model('y = com.microsoft.FusedConv<activation="Relu">(x, w)')
    assert qnn_runtime.list_cpu_op_types(original) == ["FusedConv"]
    result = optimize(original, target="qnn")
    assert result.report.placement.source == "runtime"
    assert not list_fallback_op_types(result)
    assert result.operators == {"Conv": 1, "Relu": 1}


def test_unfuse_preserves_residual_input_on_webgpu(webgpu_runtime, optimize):
    original = make_image_model(
        'y = com.microsoft.FusedConv<activation="Relu", pads=[1,1,1,1]>(x, w, b, x)', b=(4,)
    )
    assert compute_runtime_errors(webgpu_runtime, original, original)[0] > MIN_INCORRECT_ERROR
    result = optimize(original, IMAGE_SAMPLES, target="webgpu")
    assert compute_runtime_errors(webgpu_runtime, original, result.model)[0] < 1e-5
