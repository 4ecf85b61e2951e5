"""Forced CPU fallback on QNN, which must be chosen without the emulator."""

import numpy as np
import pytest

import onnxsmith
from worker.builders import make_model
from worker.targets.helpers import (
    IMAGE_FEED,
    IMAGE_SAMPLES,
    LOOP_WRAPPER_OP_TYPES,
    compute_relative_errors,
    get_failed_gates,
    is_incorrect_on_runtime,
    list_fallback_op_types,
    make_image_model,
)

MAX_FP16_ERROR = 0.005
OVERFLOWING_MODEL = make_image_model(
    "t = Mul(x, eight) e = Exp(t) s = Add(e, eight) l = Log(s) y = Conv(l, w)", eight=8.0
)
MIXED_INPUT_MODEL = make_image_model(
    """q = QuantizeLinear(x, scale) d = DequantizeLinear(q, scale)
    c = Conv<pads=[1,1,1,1]>(d, w) y = Add(c, x)""",
    scale=0.03,
)


@pytest.mark.parametrize(
    ("original", "expected_op_types", "expected_term"),
    [
        pytest.param(OVERFLOWING_MODEL, {"Add", "Exp", "Log"}, "FP16", id="overflow"),
        pytest.param(MIXED_INPUT_MODEL, {"Add"}, "quantized", id="quantized_and_float_input"),
    ],
)
def test_keep_on_cpu_wraps_only_affected_nodes(
    qnn_runtime, optimize_without_plugins, original, expected_op_types, expected_term
):
    assert is_incorrect_on_runtime(qnn_runtime, original)
    result = optimize_without_plugins(original, IMAGE_SAMPLES, target="qnn")
    response = qnn_runtime.execute_model(result.model, IMAGE_FEED)
    assert max(compute_relative_errors(original, response.outputs[0])) < MAX_FP16_ERROR
    predicted = result.report.placement
    cpu_node_names = {node.name for node in response.node_assignments if node.is_on_cpu}
    assert cpu_node_names == {fallback.node for fallback in predicted.fallbacks}
    assert set(list_fallback_op_types(result)) == expected_op_types | LOOP_WRAPPER_OP_TYPES
    assert all(expected_term in fallback.reason for fallback in predicted.real_fallbacks)


def test_keep_on_cpu_fails_no_fallback_gate(optimize_without_plugins):
    with pytest.raises(onnxsmith.GateError) as error_info:
        optimize_without_plugins(
            OVERFLOWING_MODEL, IMAGE_SAMPLES, target="qnn", require={"no_fallback": True}
        )
    detail = get_failed_gates(error_info.value.report)["no_fallback"]
    assert "'e'" in detail
    assert "FP16" in detail


def test_keep_on_cpu_breaks_partition_cycle_of_loop(qnn_runtime, optimize_without_plugins):
    original = make_image_model(
        """u = Abs(x) t = Tanh(u)
        l = Loop(trip_count, "", x) <
            body = b (int64 i, bool c, float[1,4,8,8] a) => (bool d, float[] s) {
                d = Identity(c) s = Add(a, t) }>
        r = Reshape(l, shape) y = Sigmoid(r)""",
        trip_count=np.array(2),
        shape=np.array([1, 4, 8, 8]),
    )
    supported_op_types = {"Abs", "Sigmoid", "Tanh"}
    assert supported_op_types <= set(qnn_runtime.list_cpu_op_types(original))
    result = optimize_without_plugins(original, IMAGE_SAMPLES, target="qnn")
    assert qnn_runtime.list_cpu_op_types(result.model) == list_fallback_op_types(result)
    assert supported_op_types.isdisjoint(list_fallback_op_types(result))


def test_keep_on_cpu_skips_top_k_when_indices_are_unused(optimize_without_plugins):
    original = make_model("g (float[9] x) => (float[2] v) { v, i = TopK(x, k) }", k=np.array([2]))
    assert not list_fallback_op_types(optimize_without_plugins(original, target="qnn"))
