"""Legalization of clamps in QDQ graphs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from worker.builders import run_model
from worker.targets.helpers import (
    IMAGE_FEED,
    IMAGE_SAMPLES,
    MIN_INCORRECT_ERROR,
    PROPERTY_TEST_SETTINGS,
    compute_runtime_errors,
    make_image_model,
)

# One quantization step of `make_quantized_conv_model` is 2% of the range of its outputs.
MAX_QUANTIZED_ERROR = 0.04


@PROPERTY_TEST_SETTINGS
@given(
    lower_bound=st.sampled_from([-100.0, -1.01, 0.0, 0.3]),
    upper_bound=st.sampled_from([0.5, 1.234, 100.0]),
    scale=st.sampled_from([2**-5, 0.013]),
    zero_point=st.sampled_from([np.uint8(0), np.uint8(128), np.uint8(255), np.int8(-7)]),
    target_name=st.sampled_from(["qnn", "webgpu"]),
)
def test_quantized_clip_legalization_is_bit_exact(
    legalize, lower_bound, upper_bound, scale, zero_point, target_name
):
    original = make_image_model(
        """k = DequantizeLinear(w, scale, w_zero_point) c = Conv(x, k) r = Clip(c, low, high)
        q = QuantizeLinear(r, scale, zero_point) y = DequantizeLinear(q, scale, zero_point)""",
        w=np.random.default_rng(0).integers(100, 156, (4, 4, 1, 1)).astype(np.uint8),
        w_zero_point=np.uint8(128),
        low=lower_bound,
        high=upper_bound,
        scale=scale,
        zero_point=zero_point,
    )
    legalized = legalize(original, target_name)
    assert np.array_equal(run_model(legalized, IMAGE_FEED), run_model(original, IMAGE_FEED))


def make_quantized_conv_model(clip_templates, output_zero_point):
    """Return a quantized Conv before each Clip, whose bounds `low` and `high` are dequantized."""
    body = """q = QuantizeLinear(x, x_scale, midpoint) d = DequantizeLinear(q, x_scale, midpoint)
        kernel = DequantizeLinear(w, w_scale, w_zero_point)
        low = DequantizeLinear(minus_one, scale, midpoint)
        high = DequantizeLinear(three, scale, midpoint)
    """
    for index, template in enumerate(clip_templates):
        clip = template.format(f"c{index}")
        body += f"""c{index} = Conv<pads=[{index},1,1,1]>(d, kernel) k{index} = {clip}
            q{index} = QuantizeLinear(k{index}, scale, zero_point)
            y{index} = DequantizeLinear(q{index}, scale, zero_point)
        """
    return make_image_model(
        body,
        " ".join(f"y{index}" for index in range(len(clip_templates))),
        w=np.random.default_rng(0).integers(-60, 60, (4, 4, 3, 3)).astype(np.int8),
        x_scale=1 / 32,
        w_scale=1 / 64,
        scale=0.05,
        w_zero_point=np.int8(0),
        midpoint=np.uint8(128),
        zero_point=np.uint8(output_zero_point),
        minus_one=np.uint8(108),
        three=np.uint8(188),
    )


@pytest.mark.parametrize(
    ("clip_templates", "output_zero_point"),
    [
        (["Clip({}, low, high)", "Clip({}, low)", "Clip({}, , high)"], 128),
        (["Clip({}, low, high)"], 0),
    ],
)
def test_quantized_clip_keeps_dequantized_bounds_on_qnn(
    qnn_runtime, optimize, clip_templates, output_zero_point
):
    original = make_quantized_conv_model(clip_templates, output_zero_point)
    assert min(compute_runtime_errors(qnn_runtime, original, original)) > MIN_INCORRECT_ERROR
    result = optimize(original, IMAGE_SAMPLES, target="qnn", require={"no_fallback": True})
    assert max(compute_runtime_errors(qnn_runtime, original, result.model)) < MAX_QUANTIZED_ERROR
    assert result.report.summary.plan == "lossless"
