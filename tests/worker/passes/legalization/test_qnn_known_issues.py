"""Models that QNN's emulator computes incorrectly before legalization, and correctly after it."""

from typing import NamedTuple

import numpy as np
import onnx
import pytest

from worker.builders import make_model, make_samples, run_model
from worker.targets.helpers import (
    IMAGE_FEED,
    IMAGE_SAMPLES,
    LOOP_WRAPPER_OP_TYPES,
    MIN_INCORRECT_ERROR,
    compute_relative_errors,
    compute_runtime_errors,
    get_applied_rules,
    is_incorrect_on_runtime,
    list_fallback_op_types,
    make_if_model,
    make_image_model,
)

MAX_FP16_ERROR = 0.005


def make_normal_array(scale, shape):
    return (scale * np.random.default_rng(0).standard_normal(shape)).astype(np.float32)


def make_per_channel_model(op_type, weight_shape):
    """Return a float layer whose int8 weight has a scale per index of its first axis."""
    return make_image_model(
        f"d = DequantizeLinear<axis=0>(quantized_weight, scales) y = {op_type}(x, d)",
        quantized_weight=np.random.default_rng(0).integers(-100, 100, weight_shape).astype(np.int8),
        scales=np.linspace(0.01, 0.1, weight_shape[0]).tolist(),
    )


EMULATOR_MODELS_BY_RULE = {
    "fit_opset": make_image_model("c = Conv(x, w) y = Clip<min=-0.2, max=0.5>(c)", opset=10),
    "explicit_pool_padding": make_image_model(
        "y = AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)"
    ),
    "resize_by_gather": make_image_model(
        'y = Resize(x, , scales) z = Resize<mode="linear">(x, , scales)',
        "y z",
        scales=[1, 1, 1.5, 1.6],
    ),
    "explicit_truncation": make_image_model("i = Cast<to=6>(x) f = Cast<to=1>(i) y = Conv(f, w)"),
    "rescale_squares": make_image_model(
        """c = Conv(x, w) s = Mul(c, c) m = ReduceMean<axes=[1]>(s) e = Add(m, epsilon)
        r = Sqrt(e) y = Div(c, r)""",
        w=make_normal_array(600, (4, 4, 1, 1)),
        epsilon=1e-5,
    ),
}


@pytest.mark.parametrize("rule_id", EMULATOR_MODELS_BY_RULE)
def test_rule_passes_target_check_on_emulator(qnn_runtime, optimize, rule_id):
    original = EMULATOR_MODELS_BY_RULE[rule_id]
    assert min(compute_runtime_errors(qnn_runtime, original, original)) > MIN_INCORRECT_ERROR
    result = optimize(original, IMAGE_SAMPLES, target="qnn")
    assert rule_id in get_applied_rules(result)
    assert not list_fallback_op_types(result)
    assert result.report.target_check.accuracy.sqnr_db > 50


RULE_CASES = [
    ("dequantize_at_load", make_per_channel_model("MatMul", (8, 8))),
    ("dequantize_at_load", make_per_channel_model("Conv", (4, 4, 3, 3))),
    (
        "if_as_where",
        make_if_model(
            "p = MaxPool<kernel_shape=[2,2]>(x)", "n = Neg(x) q = MaxPool<kernel_shape=[2,2]>(n)"
        ),
    ),
    ("average_by_conv", make_image_model("y = AveragePool<kernel_shape=[3,3], pads=[0,0,2,2]>(x)")),
    (
        "stride_after_max_pool",
        make_image_model(
            "c = Conv(x, w, b) y = MaxPool<kernel_shape=[4,4], strides=[2,2], pads=[1,1,2,2]>(c)",
            w=(4, 4, 1, 2),
            b=[-3.0] * 4,
        ),
    ),
    (
        "log_sum_exp",
        make_image_model(
            "t = Mul(x, eight) e = Exp(t) s = ReduceSum(e, axes) y = Log(s)",
            eight=8.0,
            axes=np.array([1]),
        ),
    ),
    (
        "rescale_range",
        make_image_model(
            "a = Conv(x, w, b) r = Relu(a) y = Conv(r, v)",
            w=make_normal_array(3e4, (4, 4, 3, 3)),
            b=make_normal_array(1e5, (4,)),
            v=make_normal_array(1e-6, (4, 4, 3, 3)),
        ),
    ),
    (
        "rescale_range",
        make_image_model(
            """a = MatMul(x, u) r = Relu(a) s = Add(r, a) n = LayerNormalization(s, ones)
            m = Add(n, mask) y = Softmax(m)""",
            u=make_normal_array(5e4, (8, 8)),
            ones=[1.0] * 8,
            mask=np.triu(np.full((8, 8), -3e38, np.float32), 1),
        ),
    ),
    (
        "rescale_squares",
        make_image_model("a = Conv(x, w) y = ReduceL2(a)", w=make_normal_array(90, (4, 4, 1, 1))),
    ),
    (
        "spell_out_group_norm",
        make_image_model("y = GroupNormalization<num_groups=2>(x, s, b)", opset=21, s=(4,), b=(4,)),
    ),
]


@pytest.mark.parametrize(
    ("rule_id", "original"), RULE_CASES, ids=[rule_id for rule_id, _ in RULE_CASES]
)
def test_rule_keeps_all_nodes_on_npu_without_plugin(
    qnn_runtime, optimize_without_plugins, rule_id, original
):
    assert is_incorrect_on_runtime(qnn_runtime, original)
    result = optimize_without_plugins(original, IMAGE_SAMPLES, target="qnn")
    assert rule_id in get_applied_rules(result)
    response = qnn_runtime.execute_model(result.model, IMAGE_FEED)
    assert max(compute_relative_errors(original, response.outputs[0])) < MAX_FP16_ERROR
    assert not list_fallback_op_types(result)
    assert not any(node.is_on_cpu for node in response.node_assignments)


class InputCase(NamedTuple):
    model: onnx.ModelProto
    # An input on which QNN computes `model` incorrectly.
    feed: dict[str, np.ndarray]
    expected_cpu_op_types: set[str]


NEGATIVE_INDICES_FEED = {"x": np.array([-1, 0, -3])}
SIGNED_VALUES_FEED = {"x": np.float32([-1, 0, 1, 4])}
SMALL_IMAGE_FEED = make_samples(1, x=(1, 4, 3, 3))[0]
VECTOR_SIGNATURE = "g (float[4] x) => (float[4] y)"
POOL_SIGNATURE = "g (float[1,4,3,3] x) => (float[1,4,1,1] y)"
OVERSIZED_WINDOW = "kernel_shape=[4,4], strides=[4,4]"
INPUT_CASES = {
    "one_hot": InputCase(
        make_model(
            "g (int64[6] x) => (float[6,4] y) { y = OneHot(x, depth, values) }",
            depth=np.array([4]),
            values=[0.0, 1.0],
        ),
        {"x": np.array([-5, -4, -1, 0, 3, 4])},
        set(),
    ),
    "gather_elements_beyond_fp16_integers": InputCase(
        make_model(
            "g (int64[3] x) => (float[3] y) { y = GatherElements(table, x) }", table=(5003,)
        ),
        NEGATIVE_INDICES_FEED,
        set(),
    ),
    "scatter_elements": InputCase(
        make_model(
            "g (int64[3] x) => (float[5] y) { y = ScatterElements(t, x, u) }", t=(5,), u=[5.0] * 3
        ),
        NEGATIVE_INDICES_FEED,
        set(),
    ),
    "scatter_nd": InputCase(
        make_model(
            "g (int64[1,2] x) => (float[3,5] y) { y = ScatterND(t, x, u) }", t=(3, 5), u=[5.0]
        ),
        {"x": np.array([[-1, -2]])},
        set(),
    ),
    "oversized_max_pool": InputCase(
        make_model(f"{POOL_SIGNATURE} {{ y = MaxPool<{OVERSIZED_WINDOW}>(x) }}"),
        SMALL_IMAGE_FEED,
        set(),
    ),
    "oversized_average_pool": InputCase(
        make_model(
            f"{POOL_SIGNATURE} {{ y = AveragePool<{OVERSIZED_WINDOW}, count_include_pad=1>(x) }}"
        ),
        SMALL_IMAGE_FEED,
        {"AveragePool"},
    ),
    "top_k_ties": InputCase(
        make_model(
            "g (float[40] x) => (float[5] v, int64[5] i) { v, i = TopK(x, k) }", k=np.array([5])
        ),
        {"x": np.random.default_rng(0).integers(0, 3, 40).astype(np.float32)},
        {"TopK"},
    ),
    "grid_sample_near_ties": InputCase(
        make_model(
            """g (float[1,1,4,4] x, float[1,1,2,2] grid) => (float[1,1,1,2] y) {
                y = GridSample<mode="nearest">(x, grid) }"""
        ),
        {
            "x": np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4),
            "grid": np.float32([[[[0.49999] * 2, [0.50001] * 2]]]),
        },
        {"GridSample"},
    ),
    "nan_output": InputCase(
        make_model(f"{VECTOR_SIGNATURE} {{ y = Sqrt(x) }}"), SIGNED_VALUES_FEED, {"Sqrt"}
    ),
}


def are_outputs_close(expected_outputs, actual_outputs):
    return all(
        np.allclose(expected, actual, atol=0.01, equal_nan=True)
        for expected, actual in zip(expected_outputs, actual_outputs, strict=True)
    )


@pytest.mark.parametrize("case_name", INPUT_CASES)
def test_legalization_fixes_input_dependent_issue_without_plugin(
    qnn_runtime, optimize_without_plugins, case_name
):
    original, feed, expected_cpu_op_types = INPUT_CASES[case_name]
    expected = run_model(original, feed)
    assert not are_outputs_close(expected, qnn_runtime.compute_outputs(original, feed))
    # A single sample would go to the test split, which selects no legalization.
    reversed_feed = {name: np.flip(array).copy() for name, array in feed.items()}
    result = optimize_without_plugins(original, [feed, reversed_feed], target="qnn")
    response = qnn_runtime.execute_model(result.model, feed)
    assert are_outputs_close(expected, response.outputs[0])
    cpu_op_types = {node.op_type for node in response.node_assignments if node.is_on_cpu}
    assert cpu_op_types - LOOP_WRAPPER_OP_TYPES == expected_cpu_op_types
    assert set(list_fallback_op_types(result)) - LOOP_WRAPPER_OP_TYPES == expected_cpu_op_types


def test_nan_test_stays_correct_when_no_sample_produces_nan(qnn_runtime, optimize_without_plugins):
    original = make_model(
        f"{VECTOR_SIGNATURE} {{ s = Sqrt(x) n = IsNaN(s) y = Where(n, c, s) }}", c=7.0
    )
    positive_samples = [{"x": np.abs(feed["x"])} for feed in make_samples(x=(4,))]
    result = optimize_without_plugins(original, positive_samples, target="qnn")
    actual = qnn_runtime.compute_outputs(result.model, SIGNED_VALUES_FEED)
    assert are_outputs_close(run_model(original, SIGNED_VALUES_FEED), actual)
