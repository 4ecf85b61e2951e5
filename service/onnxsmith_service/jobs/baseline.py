"""Regression gates, which compare a result with that of an earlier job."""

from collections.abc import Iterator

from onnxsmith.common.limits import BYTES_PER_MB
from onnxsmith.reporting.gates import add_gates
from onnxsmith.schemas.registry import LOSSLESS_DB
from onnxsmith.schemas.report import Gate, Report, Summary
from onnxsmith_service.schemas.job import Baseline


def apply_baseline_gates(report: Report, baseline: Baseline) -> None:
    """Add the gates of `baseline` to `report`, and update its status if one fails."""
    speedup_upper_bound = report.latency.speedup_interval[1] if report.latency else None
    add_gates(report, evaluate_baseline_gates(report.summary, speedup_upper_bound, baseline))


def evaluate_baseline_gates(
    summary: Summary, speedup_upper_bound: float | None, baseline: Baseline
) -> Iterator[Gate]:
    """Yield a gate for each of SQNR, size and speedup that both results have.

    The speedup gate uses `speedup_upper_bound`, the upper bound of the confidence interval, so
    that measurement noise does not fail a CI pipeline.
    """
    if summary.sqnr_db is not None and baseline.summary.sqnr_db is not None:
        yield _evaluate_accuracy_gate(summary.sqnr_db, baseline.summary.sqnr_db, baseline)
    yield _evaluate_size_gate(summary.optimized_bytes, baseline)
    if summary.speedup and speedup_upper_bound and baseline.summary.speedup:
        yield _evaluate_speedup_gate(
            summary.speedup, speedup_upper_bound, baseline.summary.speedup, baseline
        )


def _evaluate_accuracy_gate(sqnr_db: float, baseline_sqnr_db: float, baseline: Baseline) -> Gate:
    max_drop_db = baseline.tolerances.max_sqnr_drop_db
    # Above `LOSSLESS_DB`, any difference is float rounding.
    drop_db = min(baseline_sqnr_db, LOSSLESS_DB) - min(sqnr_db, LOSSLESS_DB)
    detail = (
        f"The SQNR is {sqnr_db:.1f} dB against {baseline_sqnr_db:.1f} dB in {baseline.job_id}, and "
        f"may drop by {max_drop_db:g} dB, with both values capped at {LOSSLESS_DB:g} dB."
    )
    return Gate(name="baseline_accuracy", passed=drop_db <= max_drop_db, detail=detail)


def _evaluate_size_gate(size_bytes: int, baseline: Baseline) -> Gate:
    baseline_size_bytes = baseline.summary.optimized_bytes
    max_growth = baseline.tolerances.max_size_growth
    detail = (
        f"The model size is {size_bytes / BYTES_PER_MB:.4g} MB against "
        f"{baseline_size_bytes / BYTES_PER_MB:.4g} MB in {baseline.job_id}, "
        f"and may grow by {100 * max_growth:g}%."
    )
    passed = size_bytes <= baseline_size_bytes * (1 + max_growth)
    return Gate(name="baseline_size", passed=passed, detail=detail)


def _evaluate_speedup_gate(
    speedup: float, speedup_upper_bound: float, baseline_speedup: float, baseline: Baseline
) -> Gate:
    max_drop = baseline.tolerances.max_speedup_drop
    detail = (
        f"The speedup is {speedup:.3f} (upper bound {speedup_upper_bound:.3f}) against "
        f"{baseline_speedup:.3f} in {baseline.job_id}, and may drop by {100 * max_drop:g}%."
    )
    passed = speedup_upper_bound >= baseline_speedup * (1 - max_drop)
    return Gate(name="baseline_speedup", passed=passed, detail=detail)
