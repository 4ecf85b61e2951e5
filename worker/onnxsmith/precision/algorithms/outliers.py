"""Statistics of [group, row, column] activations that are robust to outlier rows."""

import numpy as np

# A row is an outlier if its norm is over this many times the median, as a first token's can be.
OUTLIER_NORM_RATIO = 3.0


def compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    """Compute the squared norm of each row, over all groups."""
    return np.asarray(np.einsum("grc,grc->r", rows, rows, dtype=float))


def compute_inlier_weights(rows: np.ndarray, max_norm_ratio: float) -> np.ndarray:
    """Compute the factor on each squared norm that limits it to `max_norm_ratio` medians."""
    norms = compute_squared_norms(rows)
    limit = max_norm_ratio**2 * np.median(norms[norms > 0]) if norms.any() else 1.0
    return np.asarray(limit / np.maximum(norms, limit), rows.dtype)


def estimate_typical_mean(rows: np.ndarray) -> np.ndarray:
    """Estimate the [group, 1, column] mean, weighting outliers inversely to their squared norm."""
    weights = compute_inlier_weights(rows, OUTLIER_NORM_RATIO)
    return np.asarray((weights / weights.sum())[None] @ rows)
