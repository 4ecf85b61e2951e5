"""The contract of `Metric`, for every metric in the registry."""

import numpy as np
import pytest

from onnxsmith.data.prediction import convert_output
from onnxsmith.data.sample import Sample
from onnxsmith.metrics.base import OutputConstraints
from onnxsmith.metrics.output_pair import OutputPair
from onnxsmith.schemas.registry import METRICS
from onnxsmith.schemas.report import OutputAccuracy
from onnxsmith.schemas.spec import Limits

SCORES = np.random.default_rng(0).normal(size=(6, 20)).astype(np.float32)
CLASSES = SCORES.argmax(1)
SAMPLE = Sample("sample", dict, label=CLASSES)
LIMITS = Limits(min_sqnr_db=40, min_cosine=0.99, min_agreement=1, max_points_lost=0)
CONSTRAINTS = OutputConstraints("y", LIMITS, is_class_scores=True, is_labeled=True)
EXPECTED_OUTPUTS = [SCORES, CLASSES, np.empty((0, 20), np.float32), None]

pytestmark = pytest.mark.parametrize("entry", METRICS.values(), ids=METRICS)


def compute_max_utilization(entry, expected, actual):
    metric = entry.load_implementation()()
    pair = OutputPair(SAMPLE, convert_output(expected), convert_output(actual))
    statistics = metric.compute_statistics(pair, CONSTRAINTS)
    if statistics is None:
        return 0
    accuracy = OutputAccuracy(name="y", limits=LIMITS)
    checks = metric.aggregate_statistics([statistics], CONSTRAINTS, accuracy)
    return max((check.budget_utilization for check in checks), default=0)


def test_metric_uses_no_budget_when_outputs_are_equal(entry):
    for output in EXPECTED_OUTPUTS:
        assert compute_max_utilization(entry, output, output) == 0


def test_metric_reports_violation_for_some_wrong_output(entry):
    wrong_outputs = [
        (SCORES, -SCORES),
        (SCORES, SCORES * np.float32("nan")),
        (SCORES, SCORES[:1]),
        (SCORES, SCORES.astype(int)),
        (CLASSES, CLASSES + 1),
    ]
    utilizations = [compute_max_utilization(entry, *pair) for pair in wrong_outputs]
    assert max(utilizations) > 1
