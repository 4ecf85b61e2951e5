import pytest

from worker.passes.harness import ERF_GELU, TANH_GELU, rewrite_formula

HARD_SIGMOID_GATE = "a = HardSigmoid<alpha=0.16666667>(x) y = Mul(x, a)"


@pytest.mark.parametrize("body", [ERF_GELU, TANH_GELU], ids=["erf", "tanh"])
def test_gelu_recomposes_both_forms(body):
    assert rewrite_formula(body).has_op_types("Gelu")


def test_gelu_declines_approximate_constant():
    result = rewrite_formula(ERF_GELU.replace("root2", "divisor"), divisor=1.414)
    assert "Erf" in result.get_decline_reasons("gelu")


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(x, three) b = Clip(a, zero, six) c = Mul(x, b) y = Div(c, six)",
        "a = Add(x, three) b = Relu(a) c = Min(b, six) d = Div(c, six) y = Mul(d, x)",
        HARD_SIGMOID_GATE,
    ],
)
def test_hard_swish_recomposes_decomposed_forms(body):
    assert rewrite_formula(body).has_op_types("HardSwish")


def test_hard_swish_declines_default_alpha():
    result = rewrite_formula("a = HardSigmoid(x) y = Mul(x, a)")
    assert "alpha=0.2 " in result.get_decline_reasons("hard_swish")


def test_hard_swish_requires_opset_14():
    result = rewrite_formula(HARD_SIGMOID_GATE, opset=13)
    assert "opset 14" in result.get_decline_reasons("hard_swish")
    assert result.change_log.requested_opsets == {14}
    assert rewrite_formula(HARD_SIGMOID_GATE, opset=13, target_opset=14).has_op_types("HardSwish")


def test_hard_sigmoid_recomposes_scaled_clip():
    body = "a = Add(x, three) b = Clip(a, zero, six) y = Div(b, six)"
    assert rewrite_formula(body).has_op_types("HardSigmoid")


@pytest.mark.parametrize(
    ("division", "expected_ops"), [("Reciprocal(c)", "Sigmoid"), ("Div(x, c)", "Sigmoid Mul")]
)
def test_sigmoid_recomposes_sigmoid_and_silu(division, expected_ops):
    body = f"a = Neg(x) b = Exp(a) c = Add(b, one) y = {division}"
    assert rewrite_formula(body).has_op_types(expected_ops)
