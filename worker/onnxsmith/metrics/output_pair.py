"""The expected and actual values of one output on one sample, with what metrics share."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from onnxsmith.data.prediction import Output
from onnxsmith.data.sample import Sample
from onnxsmith.metrics.moments import Moments
from onnxsmith.metrics.output_slices import get_measurable_mask

# Keeps the square of an error finite in float64.
_MAX_ABS_ERROR = 1e100


@dataclass(frozen=True)
class FloatError:
    """Float64 arrays in the output's shape, which are 0 where `mask` is False."""

    mask: np.ndarray
    expected: np.ndarray
    error: np.ndarray

    @cached_property
    def measurable_values(self) -> tuple[np.ndarray, np.ndarray]:
        """The elements of `expected` and of `error` where `mask` is True."""
        if self.mask.all():
            return self.expected, self.error
        return self.expected[self.mask], self.error[self.mask]

    @cached_property
    def moments(self) -> Moments:
        return Moments.from_error(*self.measurable_values)


@dataclass(frozen=True)
class OutputPair:
    sample: Sample
    expected: Output
    actual: Output

    @property
    def has_equal_layouts(self) -> bool:
        return self.expected.layout == self.actual.layout

    @property
    def is_float(self) -> bool:
        """Whether both sides are floats that can be compared element by element."""
        return self.has_equal_layouts and self.expected.is_float and self.actual.is_float

    @property
    def is_discrete(self) -> bool:
        """Whether both sides are integers, booleans or strings of the same layout."""
        return self.has_equal_layouts and not (self.expected.is_float or self.actual.is_float)

    @cached_property
    def measurable_mask(self) -> np.ndarray:
        return get_measurable_mask(self.expected.values)

    @cached_property
    def has_new_non_finite(self) -> bool:
        """Whether a float output is NaN or infinite where the expected value is measurable."""
        is_invalid = ~np.isfinite(self.actual.values) & self.measurable_mask
        return bool(is_invalid.any())

    @cached_property
    def float_error(self) -> FloatError | None:
        """None unless the pair has measurable floats and no new NaN or infinity."""
        if not self.is_float or not self.measurable_mask.any() or self.has_new_non_finite:
            return None
        mask = self.measurable_mask
        expected = self.expected.values.astype(float)
        actual = self.actual.values.astype(float)
        if not mask.all():
            expected = np.where(mask, expected, 0)
            actual = np.where(mask, actual, 0)
        error = np.clip(actual - expected, -_MAX_ABS_ERROR, _MAX_ABS_ERROR)
        return FloatError(mask, expected, error)
