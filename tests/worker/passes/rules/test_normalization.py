import numpy as np
import pytest

from worker.passes.harness import NAMED_CONSTANTS, apply_rules, rewrite_formula

VARIANCE = "m = ReduceMean(x, last) d = Sub(x, m) p = Pow(d, two) v = ReduceMean(p, last)"
LAYER_NORM = f"{VARIANCE} e = Add(v, epsilon) s = Sqrt(e) n = Div(d, s)"


def test_layer_norm_recomposes_pattern_without_parameters():
    assert rewrite_formula(f"{LAYER_NORM} y = Identity(n)").has_op_types("LayerNormalization")


def test_layer_norm_recomposes_rms_normalization():
    body = """p = Mul(x, x) v = ReduceMean(p, last) e = Add(v, epsilon) s = Sqrt(e)
        r = Reciprocal(s) y = Mul(x, r)"""
    assert rewrite_formula(body).has_op_types("RMSNormalization")


def test_layer_norm_absorbs_scale_and_shift():
    body = f"{LAYER_NORM} k = Mul(n, gain) y = Add(k, bias)"
    result = rewrite_formula(body, gain=(8,), bias=(8,))
    assert result.has_op_types("LayerNormalization")
    assert result.get_attribute("LayerNormalization", "epsilon") == pytest.approx(1e-3)


def test_layer_norm_matches_mean_distributed_into_shift():
    body = f"""{VARIANCE} e = Add(v, epsilon) s = Sqrt(e) r = Reciprocal(s) k = Mul(r, gain)
        a = Mul(x, k) b = Mul(m, k) c = Sub(bias, b) y = Add(a, c)"""
    assert rewrite_formula(body, gain=(8,), bias=(8,)).has_op_types("LayerNormalization")


def test_layer_norm_matches_variance_as_difference_of_moments():
    body = """m = ReduceMean(x, last) p = Mul(x, x) q = ReduceMean(p, last) r = Mul(m, m)
        u = Sub(q, r) v = Max(u, zero) e = Add(v, epsilon) s = Sqrt(e)
        d = Sub(x, m) y = Div(d, s)"""
    assert rewrite_formula(body).has_op_types("LayerNormalization")


@pytest.mark.parametrize(
    "body",
    [
        f"{VARIANCE} s = Sqrt(v) e = Add(s, epsilon) y = Div(d, e)",
        f"{VARIANCE} e = Add(v, epsilon) s = Sqrt(e) y = Div(x, s)",
        LAYER_NORM.replace("(x, last)", "(x, second)") + " y = Identity(n)",
    ],
    ids=["epsilon outside the root", "not centered", "mean over another axis"],
)
def test_layer_norm_skips_near_matches(body):
    assert "LayerNormalization" not in rewrite_formula(body).op_counts


def test_layer_norm_skips_mean_that_broadcasts_along_wrong_axis():
    graph = """g (float[4,4] x) => (float[4,4] y) {
        p = Mul(x, x) v = ReduceMean<keepdims=0>(p, last)
        e = Add(v, epsilon) s = Sqrt(e) y = Div(x, s) }"""
    assert not apply_rules(graph, opset=23, ir_version=11, **NAMED_CONSTANTS).applied_rules


def test_layer_norm_keeps_tiny_epsilon_for_zero_rows():
    body = "p = Mul(x, x) v = ReduceMean(p, last) e = Add(v, tiny) s = Sqrt(e) y = Div(x, s)"
    feeds = [{"x": np.zeros((1, 2, 8), np.float32)}]
    assert rewrite_formula(body, feeds=feeds, tiny=1e-12).has_op_types("RMSNormalization")


def test_fold_into_layer_norm_folds_following_arithmetic():
    body = "n = LayerNormalization(x, gain) a = Mul(n, scale) y = Sub(a, two)"
    assert rewrite_formula(body, gain=(8,), scale=(8,)).has_op_types("LayerNormalization")


def test_softmax_recomposes_pattern_with_subtracted_maximum():
    body = "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)"
    assert rewrite_formula(body).has_op_types("Softmax")
