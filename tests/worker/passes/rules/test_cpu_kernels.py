import numpy as np

from worker.passes.harness import SPECULATIVE_RULE_IDS, apply_rules, rewrite_after_conv


def test_conv_1d_as_2d_reshapes_once_around_consecutive_convs():
    graph = """g (float[N,4,W] x) => (float[?,?,?] y) {
        a = Conv<pads=[2,1], strides=[2]>(x, w) b = Relu(a) y = Conv<pads=[1,1]>(b, w) }"""
    result = apply_rules(graph, speculative_rules=["conv_1d_as_2d"], w=(4, 4, 3))
    assert result.has_op_types("Unsqueeze Conv Relu Conv Squeeze")


def test_affine_as_conv_replaces_shift_between_convs():
    body = "c = Abs(a) d = Add(c, t) y = Conv<pads=[1,1,1,1]>(d, w)"
    result = rewrite_after_conv(body, speculative_rules=["affine_as_conv"], t=0.5)
    assert result.has_op_types("Conv Abs Conv Conv")


def test_float32_kernel_rules_skip_quantized_conv():
    graph = """g (float[N,128,H,W] x) => (float[N,128,H,W] y) {
        q = QuantizeLinear(x, scale) a = DequantizeLinear(q, scale)
        w = DequantizeLinear(quantized, scale) c = Conv<pads=[1,1,1,1]>(a, w) y = Relu(c) }"""
    quantized = np.ones((128, 128, 3, 3), np.int8)
    result = apply_rules(
        graph, target="cpu", speculative_rules=SPECULATIVE_RULE_IDS, quantized=quantized, scale=0.05
    )
    assert not result.applied_rules
    assert "DequantizeLinear" in result.get_decline_reasons("fuse_conv_activation")


def test_float32_kernel_rules_skip_float16_conv():
    graph = """g (float16[N,128,H,W] x) => (float16[N,128,H,W] y) {
        c = Conv<pads=[1,1,1,1]>(x, w) y = Relu(c) }"""
    weight = np.full((128, 128, 3, 3), 0.01, np.float16)
    result = apply_rules(graph, target="cpu", speculative_rules=SPECULATIVE_RULE_IDS, w=weight)
    assert not result.applied_rules
