"""Layer inputs with outlier rows, and INT4 weights, for the tests of the algorithms."""

import numpy as np

from onnxsmith.precision.algorithms.gptq import compute_hessian, round_to_nearest, round_with_gptq
from onnxsmith.precision.algorithms.weight_range import INT4_LIMITS, compute_channel_scales
from worker.precision.networks import make_normal_array

COLUMN_COUNT = 64
OUTPUT_COUNT = 48


def create_rows(seed, row_count=512, offset=0.0):
    """Create [1, row, column] inputs with correlated columns and a seed-independent covariance."""
    generator = np.random.default_rng([seed, row_count])
    rows = generator.standard_normal((1, row_count, 16)) @ make_normal_array(16, COLUMN_COUNT) / 4
    rows += 0.3 * generator.standard_normal(rows.shape) + offset * make_normal_array(
        COLUMN_COUNT, seed=5
    )
    return rows.astype(np.float32)


def add_massive_activations(rows, magnitude=3000, period=8):
    rows = rows.copy()
    rows[:, ::period, [3, 40]] += np.float32([magnitude, -magnitude / 2])
    return rows


def quantize_weights(seed, inputs=None):
    """Return random weights, and their values after INT4 quantization (GPTQ with `inputs`)."""
    weights = make_normal_array(1, OUTPUT_COUNT, COLUMN_COUNT, seed=100 + seed)
    scales = compute_channel_scales(weights, INT4_LIMITS)[..., None]
    if inputs is None:
        return weights, round_to_nearest(weights, scales, INT4_LIMITS) * scales
    return weights, round_with_gptq(weights, scales, INT4_LIMITS, compute_hessian(inputs)) * scales


def compute_error(weights, dequantized, rows, correction=0.0):
    return np.mean((rows @ (weights - dequantized).mT - correction) ** 2)
