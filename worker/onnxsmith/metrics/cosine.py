"""The cosine similarity of the expected and actual values, averaged over the samples."""

import math
from collections.abc import Sequence

import numpy as np

from onnxsmith.metrics.base import Check, OutputConstraints, compute_utilization
from onnxsmith.metrics.moments import compute_mean_square
from onnxsmith.metrics.output_pair import OutputPair
from onnxsmith.schemas.report import OutputAccuracy


class CosineMetric:
    def compute_statistics(self, pair: OutputPair, constraints: OutputConstraints) -> float | None:
        if (float_error := pair.float_error) is None:
            return None
        expected, error = float_error.measurable_values
        moments = float_error.moments
        actual_power = compute_mean_square(expected + error)
        # The law of cosines, from the norms of the expected values, actual values and error.
        denominator = 2 * math.sqrt(moments.power) * math.sqrt(actual_power)
        if not denominator:
            return 0.0 if moments.mean_squared_error else 1.0
        return (moments.power + actual_power - moments.mean_squared_error) / denominator

    def aggregate_statistics(
        self, statistics: Sequence[float], constraints: OutputConstraints, accuracy: OutputAccuracy
    ) -> list[Check]:
        cosine = min(1.0, float(np.mean(statistics)))
        accuracy.cosine = cosine
        if (min_cosine := constraints.limits.min_cosine) is None:
            return []
        description = f"has a cosine similarity of {cosine:.6f}, below {min_cosine:g}"
        return [Check(compute_utilization(1 - cosine, 1 - min_cosine), description)]
