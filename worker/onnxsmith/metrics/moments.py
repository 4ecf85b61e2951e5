"""The moments of a signal and its error, from which the SQNR of any set of samples follows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxsmith.schemas.report import MAX_DB

# A variance below this fraction of the power is float rounding on a constant.
_CONSTANT_VARIANCE_RATIO = 1e-12


class Moments(NamedTuple):
    element_count: float
    mean: float
    variance: float
    mean_squared_error: float

    @classmethod
    def from_error(cls, expected: np.ndarray, error: np.ndarray) -> Moments:
        mean = float(expected.mean())
        variance = compute_mean_square(expected - mean)
        return cls(expected.size, mean, variance, compute_mean_square(error))

    @classmethod
    def from_pooled(cls, moments: Sequence[Moments]) -> Moments:
        return cls(*map(float, pool_moments(np.asarray(moments))))

    @property
    def power(self) -> float:
        return self.variance + self.mean**2

    @property
    def is_constant(self) -> bool:
        return self.variance <= _CONSTANT_VARIANCE_RATIO * self.power

    @property
    def signal(self) -> float:
        """The variance, so that a common offset earns no credit, or the power of a constant."""
        return self.power if self.is_constant else self.variance

    @property
    def sqnr_db(self) -> float:
        return compute_sqnr_db(self.signal, self.mean_squared_error)


def compute_mean_square(values: np.ndarray) -> float:
    flat_values = values.ravel()
    return float(np.einsum("i,i", flat_values, flat_values)) / values.size


def pool_moments(table: np.ndarray) -> np.ndarray:
    """Pool a [..., sample, field] table of `Moments` over its samples."""
    counts, means, variances, errors = np.moveaxis(table, -1, 0)
    weights = counts / counts.sum(-1, keepdims=True)
    mean = (weights * means).sum(-1)
    variance = (weights * (variances + (means - mean[..., None]) ** 2)).sum(-1)
    error = (weights * errors).sum(-1)
    return np.stack([counts.sum(-1), mean, variance, error], axis=-1)


def compute_sqnr_db(signal: float, noise: float) -> float:
    """Return 10·log10(`signal` / `noise`), limited to ±`MAX_DB`."""
    if not noise:
        return MAX_DB
    if not signal:
        return -MAX_DB
    sqnr_db = 10 * (np.log10(signal) - np.log10(noise))
    return float(np.clip(sqnr_db, -MAX_DB, MAX_DB))
