"""A percentile bootstrap interval over the samples."""

from collections.abc import Sequence

import numpy as np

from onnxsmith.metrics.moments import Moments, compute_sqnr_db, pool_moments
from onnxsmith.schemas.report import Interval

_MIN_SAMPLE_COUNT = 8
_RESAMPLE_COUNT = 400
# 2.5% of the resamples lie beyond each end of a 95% interval.
_TAIL_COUNT = _RESAMPLE_COUNT // 40
_MIN_SIGNAL = 1e-200


def compute_sqnr_interval(sample_moments: Sequence[Moments]) -> Interval | None:
    """Return the 95% interval of the pooled SQNR, or None if there are too few samples."""
    sample_count = len(sample_moments)
    if sample_count < _MIN_SAMPLE_COUNT:
        return None
    generator = np.random.default_rng(0)
    resampled_indices = generator.integers(0, sample_count, (_RESAMPLE_COUNT, sample_count))
    _, _, signals, errors = pool_moments(np.array(sample_moments)[resampled_indices]).T
    pooled = Moments.from_pooled(sample_moments)
    if pooled.is_constant:
        signals = np.full(_RESAMPLE_COUNT, pooled.power)
    best_first = np.argsort(errors / np.maximum(signals, _MIN_SIGNAL))
    low, high = best_first[-1 - _TAIL_COUNT], best_first[_TAIL_COUNT]
    return compute_sqnr_db(signals[low], errors[low]), compute_sqnr_db(signals[high], errors[high])
