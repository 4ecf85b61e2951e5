"""The limits of float formats."""

import numpy as np
import onnx_ir as ir

from onnxsmith.numerics.formats import FP16, FloatFormat
from onnxsmith.numerics.range_analysis import RangeViolation, find_range_violation

BF16 = FloatFormat.from_dtype("BF16", ir.DataType.BFLOAT16)


def test_fp16_has_ieee_754_limits():
    assert FP16.max_value == 65504
    assert FP16.min_normal == 2**-14
    assert FP16.min_subnormal == 2**-24
    assert FP16.max_exact_integer == 2048


def test_float_format_determines_range_violations():
    large = np.float32([1e5])
    small = np.float32([1e-6])
    assert find_range_violation(large, FP16) is RangeViolation.OVERFLOW
    assert find_range_violation(small, FP16) is RangeViolation.UNDERFLOW
    assert find_range_violation(large, BF16) is None
    assert find_range_violation(small, BF16) is None
