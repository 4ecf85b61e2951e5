"""Integer ranges of symmetric weights, including those that prevent 16-bit saturation."""

from typing import NamedTuple

import numpy as np

from onnxsmith.graph.linear import LinearLayer
from onnxsmith.precision.algorithms.kernel_layout import is_depthwise
from onnxsmith.targets.base import WeightRange


class IntegerLimits(NamedTuple):
    low: int
    high: int
    # Whether the sum of columns 2k and 2k + 1 must also stay within ±MAX_PAIR_SUM.
    is_pairwise: bool = False


# x86 kernels without VNNI add two uint8 * int8 products in int16, and 255 * 128 fits that.
MAX_PAIR_SUM = 128
INT4_LIMITS = IntegerLimits(-8, 7)
INT8_LIMITS = {
    WeightRange.REDUCED: IntegerLimits(-64, 64),
    WeightRange.PAIRWISE: IntegerLimits(-127, 127, is_pairwise=True),
    WeightRange.FULL: IntegerLimits(-127, 127),
}


def resolve_weight_range(layer: LinearLayer, target_range: WeightRange) -> WeightRange:
    """Adapt the target's weight range to the kernel that runs `layer`."""
    if is_depthwise(layer):  # depthwise kernels widen each product
        return WeightRange.FULL
    # With an odd channel count, the pairing of columns depends on the kernel.
    has_odd_channel_count = layer.input_channel_count // layer.group_count % 2 == 1
    is_pairing_unknown = has_odd_channel_count or layer.op_type == "ConvTranspose"
    if target_range == WeightRange.PAIRWISE and is_pairing_unknown:
        return WeightRange.REDUCED
    return target_range


def compute_channel_scales(weights: np.ndarray, limits: IntegerLimits) -> np.ndarray:
    """Compute the minimum scale per output that clips none of [group, output, column] `weights`."""
    abs_max = np.maximum(weights.max(-1), -weights.min(-1))
    if limits.is_pairwise:
        pair_sums = weights[..., ::2] + weights[..., 1::2]
        pair_abs_max: np.ndarray = np.abs(pair_sums).max(-1)
        abs_max = np.maximum(abs_max, pair_abs_max)
    return np.asarray(abs_max / limits.high)
