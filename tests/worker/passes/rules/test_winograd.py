import pytest

from worker.passes.harness import apply_rules, rewrite_after_conv


@pytest.mark.parametrize(
    ("input_shape", "weight_shape", "pads"),
    [
        ("N,128,H,W", (128, 128, 3, 3), [1, 1, 1, 1]),
        ("1,128,27,30", (128, 128, 3, 3), [0, 1, 2, 0]),
        ("N,512,509", (512, 512, 5), [0, 0]),
    ],
)
def test_winograd_supports_sizes_not_divisible_by_tile(input_shape, weight_shape, pads):
    output_shape = ",".join("?" * len(weight_shape))
    graph = f"""g (float[{input_shape}] x) => (float[{output_shape}] y) {{
        y = Conv<pads={pads}>(x, w, b) }}"""
    result = apply_rules(
        graph, target="cpu", speculative_rules=["winograd"], w=weight_shape, b=weight_shape[:1]
    )
    assert "Conv" not in result.op_counts


def test_winograd_declines_conv_above_cost_limit():
    result = rewrite_after_conv("y = Abs(a)", speculative_rules=["winograd"])
    assert "0.85" in result.get_decline_reasons("winograd")
