import numpy as np
import pytest

from worker.passes.harness import (
    CHANNEL_SCALES,
    ERF_GELU,
    IMAGE_GRAPH,
    apply_rules,
    make_int64s,
    rewrite_formula,
)

DENSE_GRAPH = "g (float[N,4] x) => (float[?,?] y)"
BATCH_NORM = "BatchNormalization(a, gain, bias, mean, variance)"
BATCH_NORM_PARAMETERS = {"gain": (4,), "bias": (4,), "mean": (4,), "variance": [0.5, 1.0, 2.0, 3.0]}


@pytest.mark.parametrize(
    ("signature", "layer", "weight_shape"),
    [
        (IMAGE_GRAPH, "Conv(x, w, b)", (4, 4, 3, 3)),
        (IMAGE_GRAPH, "Conv<group=2>(x, w)", (4, 2, 3, 3)),
        (IMAGE_GRAPH, "ConvTranspose(x, w, b)", (4, 4, 2, 2)),
        (IMAGE_GRAPH, "ConvTranspose<group=2>(x, w, b)", (4, 2, 2, 2)),
        (DENSE_GRAPH, "Gemm<alpha=0.5, beta=2.0>(x, w, b)", (4, 4)),
        (DENSE_GRAPH, "Gemm<transB=1>(x, w)", (4, 4)),
        (DENSE_GRAPH, "MatMul(x, w)", (4, 4)),
    ],
)
def test_fold_batch_norm_folds_into_each_layer_type(signature, layer, weight_shape):
    graph = f"{signature} {{ a = {layer} y = {BATCH_NORM} }}"
    result = apply_rules(graph, w=weight_shape, b=(4,), **BATCH_NORM_PARAMETERS)
    assert result.op_counts.total() == 1
    assert "fold_batch_norm" in result.applied_rules


def test_fold_batch_norm_declines_training_mode():
    body = """{ a = Conv(x, w)
        y, m, v = BatchNormalization<training_mode=1>(a, gain, bias, mean, variance) }"""
    result = apply_rules(IMAGE_GRAPH + body, w=(4, 4, 1, 1), **BATCH_NORM_PARAMETERS)
    assert "training_mode" in result.get_decline_reasons("fold_batch_norm")


def test_fold_batch_norm_declines_token_axis_of_matmul():
    graph = f"g (float[N,4,4] x) => (float[N,4,4] y) {{ a = MatMul(x, w) y = {BATCH_NORM} }}"
    result = apply_rules(graph, w=(4, 4), **BATCH_NORM_PARAMETERS)
    assert "per-channel" in result.get_decline_reasons("fold_batch_norm")


def test_fold_batch_norm_declines_layer_that_produces_graph_output():
    graph = f"""g (float[N,4,H,W] x) => (float[N,4,H,W] a, float[N,4,H,W] y) {{
        [conv] a = Conv(x, w) y = {BATCH_NORM} }}"""
    result = apply_rules(graph, w=(4, 4, 1, 1), **BATCH_NORM_PARAMETERS)
    assert "'conv' has other consumers" in result.get_decline_reasons("fold_batch_norm")


def test_fold_affine_backward_scales_shared_weight_per_layer():
    body = "{ a = Conv(x, w, b) p = Mul(a, s) t = Tanh(p) c = Conv(t, w, b) y = Div(c, s) }"
    result = apply_rules(IMAGE_GRAPH + body, w=(4, 4, 1, 1), b=(4,), s=CHANNEL_SCALES)
    assert result.has_op_types("Conv Tanh Conv")


@pytest.mark.parametrize("constant", [1.5, CHANNEL_SCALES], ids=["scalar", "per-channel"])
@pytest.mark.parametrize(
    "arithmetic", ["Add(a, c)", "Sub(a, c)", "Sub(c, a)", "Mul(c, a)", "Div(a, c)"]
)
def test_fold_affine_backward_folds_into_conv_without_bias(arithmetic, constant):
    graph = f"{IMAGE_GRAPH} {{ a = Conv(x, w) y = {arithmetic} }}"
    assert apply_rules(graph, w=(4, 4, 3, 3), c=constant).has_op_types("Conv")


def test_fold_affine_backward_skips_layer_output_as_divisor():
    body = "{ a = Conv(x, w) y = Div(c, a) }"
    assert apply_rules(IMAGE_GRAPH + body, w=(4, 4, 1, 1), c=2.0).has_op_types("Conv Div")


def test_fold_affine_backward_declines_vector_along_width():
    graph = "g (float[N,4,4,4] x) => (float[N,4,4,4] y) { a = Conv(x, w) y = Add(a, c) }"
    result = apply_rules(graph, w=(4, 4, 1, 1), c=(4,))
    assert "per-channel" in result.get_decline_reasons("fold_affine_backward")


def test_fold_affine_backward_declines_float16_overflow():
    graph = "g (float16[N,4] x) => (float16[N,4] y) { a = MatMul(x, w) y = Mul(a, s) }"
    feeds = [{"x": np.full((1, 4), 1e-3, np.float16)}]
    result = apply_rules(graph, feeds=feeds, w=np.full((4, 4), 300, np.float16), s=np.float16(300))
    assert "float16" in result.get_decline_reasons("fold_affine_backward")


def test_fold_affine_backward_folds_scale_before_softmax():
    graph = """g (float[N,T,4] x) => (float[?,?,?] y) {
        a = MatMul(x, w) b = Mul(a, s) y = Softmax(b) }"""
    assert apply_rules(graph, w=(4, 4), s=0.3).has_op_types("MatMul Softmax")


def test_fold_affine_backward_stays_within_growth_limit_for_200_layers():
    # Each new bias is smaller than the node that it replaces.
    blocks = " ".join(
        f"c{i} = Conv(t{i}, w{i}) s{i} = Add(c{i}, s) t{i + 1} = Tanh(s{i})" for i in range(200)
    )
    graph = f"{IMAGE_GRAPH} {{ t0 = Identity(x) {blocks} y = Identity(t200) }}"
    weights = {f"w{i}": np.eye(4, dtype=np.float32).reshape(4, 4, 1, 1) / 2 for i in range(200)}
    assert "Add" not in apply_rules(graph, s=CHANNEL_SCALES, **weights).op_counts


@pytest.mark.parametrize(
    ("conv", "expected_ops"),
    [
        ("Conv", "Conv"),
        ("Conv<pads=[1,1,1,1]>", "Add Conv"),
        ('Conv<auto_pad="SAME_LOWER">', "Add Conv"),
        ("ConvTranspose", "Add ConvTranspose"),
    ],
)
def test_fold_affine_forward_folds_shift_only_without_padding(conv, expected_ops):
    graph = f"{IMAGE_GRAPH} {{ a = Mul(x, s) b = Add(a, t) y = {conv}(b, w) }}"
    assert apply_rules(graph, s=CHANNEL_SCALES, t=0.7, w=(4, 4, 3, 3)).has_op_types(expected_ops)


def test_fold_affine_forward_declines_shift_above_1000_times_scale():
    result = apply_rules(DENSE_GRAPH + "{ a = Sub(x, t) y = MatMul(a, w) }", t=1e6, w=(4, 4))
    assert "1000" in result.get_decline_reasons("fold_affine_forward")


def test_fold_affine_forward_keeps_decomposed_gelu_intact_for_runtime_fusion():
    body = ERF_GELU.replace("y =", "g =") + " y = MatMul(g, w)"
    assert rewrite_formula(body, opset=13, w=(8, 8)).has_op_types("Div Erf Add Mul Mul MatMul")


@pytest.mark.parametrize(
    ("pad", "pads", "expected_reason"),
    [
        ("Pad(x, p)", (0, 0, 1, 2, 0, 0, 0, 3), ""),
        ("Pad(x, p, one)", (0, 0, 1, 1, 0, 0, 1, 1), "constant_value"),
        ('Pad<mode="reflect">(x, p)', (0, 0, 1, 1, 0, 0, 1, 1), "mode=reflect"),
        ("Pad(x, p)", (0, 0, -1, 0, 0, 0, 0, 0), "negative pads: [0, 0, -1,"),
        ("Pad(x, p)", (1, 0, 0, 0, 0, 0, 0, 0), "axis: [1, 0,"),
    ],
)
def test_fold_pad_folds_only_spatial_zero_padding(pad, pads, expected_reason):
    graph = f"{IMAGE_GRAPH} {{ a = {pad} y = Conv<pads=[1,0,0,1]>(a, w) }}"
    result = apply_rules(graph, p=make_int64s(*pads), one=1.0, w=(4, 4, 3, 3))
    assert result.has_op_types("Pad Conv" if expected_reason else "Conv")
    assert expected_reason in result.get_decline_reasons("fold_pad")


def test_fold_pad_skips_max_pool():
    body = "{ a = Pad(x, p) y = MaxPool<kernel_shape=[2,2]>(a) }"
    result = apply_rules(IMAGE_GRAPH + body, p=make_int64s(0, 0, 1, 1, 0, 0, 1, 1))
    assert result.has_op_types("Pad MaxPool")
