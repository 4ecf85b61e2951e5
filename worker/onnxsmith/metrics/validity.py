"""Differences that no budget permits: another element type, or a new or lost NaN or infinity."""

import math
from collections.abc import Sequence

import numpy as np

from onnxsmith.metrics.base import Check, OutputConstraints
from onnxsmith.metrics.output_pair import OutputPair
from onnxsmith.schemas.report import OutputAccuracy

_SENTINEL_RELATIVE_TOLERANCE = 1e-2


class ValidityMetric:
    def compute_statistics(self, pair: OutputPair, constraints: OutputConstraints) -> str | None:
        """Describe what makes the actual output invalid, if anything does."""
        if not pair.has_equal_layouts or pair.is_discrete:
            return None
        if not pair.is_float:
            return "has another element type"
        if pair.has_new_non_finite:
            return f"has a new NaN or infinity on '{pair.sample.name}'"
        if not _preserves_unmeasurable_values(pair):
            return f"lacks a NaN, infinity or sentinel value on '{pair.sample.name}'"
        return None

    def aggregate_statistics(
        self, statistics: Sequence[str], constraints: OutputConstraints, accuracy: OutputAccuracy
    ) -> list[Check]:
        return [Check(math.inf, statistics[0])]


def _preserves_unmeasurable_values(pair: OutputPair) -> bool:
    if pair.measurable_mask.all():
        return True
    mask = ~pair.measurable_mask
    expected = pair.expected.values[mask].astype(float)
    actual = pair.actual.values[mask].astype(float)
    return np.allclose(actual, expected, rtol=_SENTINEL_RELATIVE_TOLERANCE, equal_nan=True)
