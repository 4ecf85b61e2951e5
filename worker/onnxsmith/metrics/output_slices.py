"""Finds the slices of an output whose range is much smaller than the whole output's.

A detector's scores beside its box coordinates could be pure noise while the whole output has a
high SQNR. The indices along each axis are therefore grouped into bands of similar range, and each
band is measured separately.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# Larger magnitudes are sentinel values, such as a mask's "minus infinity", and not measurements.
_MIN_SENTINEL_MAGNITUDE = 1e30
# The minimum ratio between the ranges of two adjacent bands.
_MIN_BAND_RATIO = 10.0
_ABS_MAX_TO_RMS_RATIO = 3
# An index is put into a lower band by chance in at most one of this many outputs.
_FALSE_POSITIVE_ODDS = 1000
# Below this fraction of the largest range, values are the rounding error of a zero.
_NEGLIGIBLE_RANGE_FRACTION = 1e-7
# An index with fewer nonzero values than this fraction of the largest index's is a dead channel.
_MIN_NONZERO_FRACTION = 0.25


@dataclass(frozen=True)
class OutputSlice:
    rank: int
    axis: int
    axis_size: int
    indices: np.ndarray

    def applies_to(self, values: np.ndarray) -> bool:
        return values.ndim == self.rank and values.shape[self.axis] == self.axis_size

    def take_elements(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(values.take(self.indices, self.axis))

    def __str__(self) -> str:
        first, last = self.indices[0], self.indices[-1]
        count = len(self.indices)
        if count == 1:
            return f"index {first} of axis {self.axis}"
        span = f"indices {first} to {last} of axis {self.axis}"
        return span if last - first + 1 == count else f"{count} of the {span}"


def get_measurable_mask(values: np.ndarray) -> np.ndarray:
    """Return where the float `values` are neither NaN, infinite nor sentinel values."""
    limit = min(_MIN_SENTINEL_MAGNITUDE, float(np.finfo(values.dtype).max))
    return np.asarray(np.abs(values) < limit)


class _AxisStatistics(NamedTuple):
    abs_max: np.ndarray
    nonzero_counts: np.ndarray


class OutputRangeCollector:
    """Collects the range at each index of every axis whose size is the same in all samples."""

    def __init__(self) -> None:
        self._rank: int | None = None
        self._statistics_by_axis: dict[int, _AxisStatistics] = {}
        self._sum_of_squares = 0.0
        self._nonzero_count = 0

    def add_values(self, values: np.ndarray) -> None:
        if not values.size:
            return
        if self._rank is None:
            self._rank = values.ndim
            self._statistics_by_axis = {
                axis: _AxisStatistics(np.zeros(size), np.zeros(size))
                for axis, size in enumerate(values.shape)
                if size > 1
            }
        magnitudes = np.where(get_measurable_mask(values), np.abs(values), 0)
        self._sum_of_squares += float(np.square(magnitudes, dtype=float).sum())
        self._nonzero_count += int(np.count_nonzero(magnitudes))
        for axis, (abs_max, nonzero_counts) in list(self._statistics_by_axis.items()):
            if values.ndim != self._rank or values.shape[axis] != len(abs_max):
                del self._statistics_by_axis[axis]
                continue
            reduced_axes = tuple(index for index in range(values.ndim) if index != axis)
            np.maximum(abs_max, magnitudes.max(reduced_axes), out=abs_max)
            if reduced_axes:
                nonzero_counts += np.count_nonzero(magnitudes, reduced_axes)
            else:
                nonzero_counts += magnitudes != 0

    def iter_slices(self) -> Iterator[OutputSlice]:
        for axis, (abs_max, nonzero_counts) in self._statistics_by_axis.items():
            largest_range = float(abs_max.max())
            if not largest_range:
                continue
            assert self._rank is not None
            value_count = float(nonzero_counts[abs_max.argmax()])
            # Among few values, one index may have a small range by chance.
            chance_ratio = (_FALSE_POSITIVE_ODDS * len(abs_max)) ** (1 / value_count)
            band_ratio = max(_MIN_BAND_RATIO, _ABS_MAX_TO_RMS_RATIO * chance_ratio)
            has_range = abs_max > _NEGLIGIBLE_RANGE_FRACTION * largest_range
            is_active = nonzero_counts >= _MIN_NONZERO_FRACTION * value_count
            indices = np.flatnonzero(has_range & is_active)
            # A slice is masked by the power of the whole output, not by a rare outlier.
            rms = np.sqrt(self._sum_of_squares / self._nonzero_count)
            typical_range = min(largest_range, _ABS_MAX_TO_RMS_RATIO * rms)
            range_ratios = np.maximum(typical_range / abs_max[indices], 1)
            bands = np.floor(np.log(range_ratios) / np.log(band_ratio))
            distinct_bands = sorted(set(bands))
            if len(distinct_bands) > 1:
                for band in distinct_bands:
                    yield OutputSlice(self._rank, axis, len(abs_max), indices[bands == band])
