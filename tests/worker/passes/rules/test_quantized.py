import numpy as np
import pytest

from worker.passes.harness import apply_rules

SIGNATURE = "g (float[N,64] x) => (float[N,64] y)"
QDQ_PAIR = """[quantizer] q = QuantizeLinear(a, scale, zero_point)
    y = DequantizeLinear(q, scale, zero_point)"""


@pytest.mark.parametrize(
    ("scale", "zero_point", "is_redundant"),
    [
        (6 / 255, np.uint8(0), True),
        (0.02, np.int8(-128), True),
        (0.03, np.uint8(0), False),
        (0.02, np.uint8(1), False),
        (0.04, np.int8(0), False),
    ],
)
def test_clamp_before_quantizer_requires_saturation_within_bounds(scale, zero_point, is_redundant):
    graph = f"{SIGNATURE} {{ a = Clip(x, low, high) {QDQ_PAIR} }}"
    result = apply_rules(graph, low=0.0, high=6.0, scale=scale, zero_point=zero_point)
    assert ("Clip" not in result.op_counts) == is_redundant
    assert ("'quantizer'" in result.get_decline_reasons("clamp_before_quantizer")) != is_redundant


@pytest.mark.parametrize("bound_inputs", ["bound", '"", bound', "bound, high"])
def test_clamp_before_quantizer_keeps_clip_with_dequantized_bound(bound_inputs):
    graph = f"""{SIGNATURE} {{ bound = DequantizeLinear(quantized, scale, zero_point)
        a = Clip(x, {bound_inputs}) {QDQ_PAIR} }}"""
    result = apply_rules(
        graph, quantized=np.uint8(110), scale=0.05, zero_point=np.uint8(128), high=2.0
    )
    assert "Clip" in result.op_counts


@pytest.mark.parametrize(
    ("first_scale", "first_zero_point", "pair_count"),
    [(0.05, np.int8(0), 1), (0.2, np.int8(0), 2), (0.05, np.int8(90), 2)],
)
def test_requantization_requires_equal_parameters(first_scale, first_zero_point, pair_count):
    graph = f"""{SIGNATURE} {{ p = QuantizeLinear(x, first_scale, first_zero_point)
        a = DequantizeLinear(p, first_scale, first_zero_point) {QDQ_PAIR} }}"""
    result = apply_rules(
        graph,
        scale=0.05,
        zero_point=np.int8(0),
        first_scale=first_scale,
        first_zero_point=first_zero_point,
    )
    assert result.op_counts == {"QuantizeLinear": pair_count, "DequantizeLinear": pair_count}
