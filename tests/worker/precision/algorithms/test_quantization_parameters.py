"""The scale and zero point for a range."""

import numpy as np
import onnx_ir as ir
import pytest

from onnxsmith.precision.algorithms.quantization_parameters import Interval, QuantizationParameters

SEEDS = range(8)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", [ir.DataType.UINT8, ir.DataType.INT8, ir.DataType.UINT16])
def test_from_range_represents_zero_and_stays_within_clamp(seed, dtype):
    generator = np.random.default_rng(seed)
    low = -generator.exponential()
    clamp = Interval(low if seed % 2 else 0.0, generator.exponential())
    qparams = QuantizationParameters.from_range(
        -3 * generator.exponential(), 3 * generator.exponential(), dtype, clamp
    )
    assert qparams.fake_quantize(np.zeros(1)) == 0
    assert (
        clamp.low * 1.000001
        <= qparams.representable_range.low
        <= 0
        < qparams.representable_range.high
        <= clamp.high * 1.000001
    )
