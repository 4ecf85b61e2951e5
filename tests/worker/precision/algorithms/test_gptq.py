"""GPTQ and round-to-nearest."""

import numpy as np
import pytest

from onnxsmith.precision.algorithms.gptq import compute_hessian, round_to_nearest, round_with_gptq
from onnxsmith.precision.algorithms.weight_range import INT8_LIMITS, compute_channel_scales
from onnxsmith.targets.base import WeightRange
from worker.precision.algorithms.activations import (
    add_massive_activations,
    compute_error,
    create_rows,
    quantize_weights,
)

SEEDS = range(8)


def create_weights_and_inputs(seed):
    generator = np.random.default_rng(seed)
    column_count = 2 * generator.integers(8, 80)
    mixing = generator.standard_normal((column_count // 4, column_count))
    inputs = generator.standard_normal((1, 4000, column_count // 4)) @ mixing
    inputs += 0.3 * generator.standard_normal(inputs.shape)
    return generator.standard_normal((1, 24, column_count)).astype("f4"), inputs.astype("f4")


@pytest.mark.parametrize("seed", SEEDS)
def test_round_with_gptq_halves_error_on_test_inputs(seed):
    weights, inputs = create_weights_and_inputs(seed)
    limits = INT8_LIMITS[WeightRange.REDUCED]
    scales = compute_channel_scales(weights, limits)[..., None]
    nearest = round_to_nearest(weights, scales, limits)
    compensated = round_with_gptq(weights, scales, limits, compute_hessian(inputs[:, :3000]))
    nearest_error, gptq_error = (
        np.var((weights - quantized * scales)[0] @ inputs[0, 3000:].T)
        for quantized in (nearest, compensated)
    )
    assert gptq_error < nearest_error / 2


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("use_gptq", [False, True])
def test_rounding_keeps_pair_sums_within_int16_when_range_is_pairwise(seed, use_gptq):
    weights, inputs = create_weights_and_inputs(seed)
    weights = np.abs(weights) + 5 * (seed % 2)
    limits = INT8_LIMITS[WeightRange.PAIRWISE]
    scales = compute_channel_scales(weights, limits)[..., None]
    if use_gptq:
        quantized = round_with_gptq(weights, scales, limits, compute_hessian(inputs))
    else:
        quantized = round_to_nearest(weights, scales, limits)
    assert 255 * np.abs(quantized[..., ::2].astype(int) + quantized[..., 1::2]).max() <= 32767


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("magnitude", [30, 1000, 100000])
def test_round_with_gptq_lowers_error_when_rows_have_massive_activations(seed, magnitude):
    rows = add_massive_activations(create_rows(seed), magnitude)
    compensated = quantize_weights(seed, rows)
    nearest = quantize_weights(seed)
    typical_rows = create_rows(seed, 256)
    assert compute_error(*compensated, typical_rows) < 0.6 * compute_error(*nearest, typical_rows)
    assert compute_error(*compensated, rows[:, ::8]) < 1.05 * compute_error(*nearest, rows[:, ::8])
