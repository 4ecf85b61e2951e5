"""Equality of shapes, and of integers, booleans and strings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxsmith.metrics.base import (
    Check,
    MatchCount,
    OutputConstraints,
    compute_match_fraction,
    compute_utilization,
)
from onnxsmith.metrics.output_pair import OutputPair
from onnxsmith.schemas.report import OutputAccuracy

# The fraction of the elements that differ from a mask's background that must be equal. If they are
# under 1% of all elements, `min_equal_fraction` alone would permit losing all of them.
_MIN_FOREGROUND_FRACTION = 0.5
_MAX_LAYOUT_LENGTH = 80
_NOTHING_COUNTED = MatchCount(0, 0)


class MatchStatistics(NamedTuple):
    layout_mismatch: str | None = None
    elements: MatchCount = _NOTHING_COUNTED
    foreground: MatchCount = _NOTHING_COUNTED


class ExactMatchMetric:
    def compute_statistics(
        self, pair: OutputPair, constraints: OutputConstraints
    ) -> MatchStatistics | None:
        if not pair.has_equal_layouts:
            actual = pair.actual.layout[:_MAX_LAYOUT_LENGTH]
            expected = pair.expected.layout[:_MAX_LAYOUT_LENGTH]
            return MatchStatistics(
                f"has the shape {actual} instead of {expected} on '{pair.sample.name}'"
            )
        expected_values = pair.expected.values
        # Samples in which both sides are empty must not dilute the fraction of wrong shapes.
        if not expected_values.size:
            return None
        if not pair.is_discrete:
            return MatchStatistics()
        is_equal = np.asarray(expected_values == pair.actual.values)
        statistics = MatchStatistics(elements=_count_matches(is_equal))
        if constraints.min_equal_fraction == 1 or constraints.per_sample_only:
            return statistics
        # A value that fills most of a tensor is its median.
        middle = expected_values.size // 2
        background = np.partition(expected_values, middle, None)[middle]
        foreground = _count_matches(is_equal[expected_values != background])
        return statistics._replace(foreground=foreground)

    def aggregate_statistics(
        self,
        statistics: Sequence[MatchStatistics],
        constraints: OutputConstraints,
        accuracy: OutputAccuracy,
    ) -> list[Check]:
        checks = []
        max_unequal_fraction = 1 - constraints.min_equal_fraction
        if mismatches := [item.layout_mismatch for item in statistics if item.layout_mismatch]:
            fraction = len(mismatches) / len(statistics)
            checks.append(Check(compute_utilization(fraction, max_unequal_fraction), mismatches[0]))
        equal_fraction = compute_match_fraction([item.elements for item in statistics])
        if equal_fraction is not None:
            accuracy.equal_share = equal_fraction
            utilization = compute_utilization(1 - equal_fraction, max_unequal_fraction)
            checks.append(Check(utilization, f"has only {equal_fraction:.2%} of its values equal"))
        foreground_fraction = compute_match_fraction([item.foreground for item in statistics])
        if foreground_fraction is not None:
            utilization = compute_utilization(1 - foreground_fraction, 1 - _MIN_FOREGROUND_FRACTION)
            description = f"has only {foreground_fraction:.2%} of its non-background values equal"
            checks.append(Check(utilization, description))
        return checks


def _count_matches(is_equal: np.ndarray) -> MatchCount:
    return MatchCount(int(is_equal.sum()), is_equal.size)
