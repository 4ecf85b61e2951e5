"""The selection of FP16 range legalizations, and the splits that it depends on."""

import numpy as np
import pytest

import onnxsmith
from onnxsmith.passes import legalization
from worker.builders import make_samples
from worker.targets.helpers import (
    IMAGE_SAMPLES,
    get_applied_rules,
    get_failed_gates,
    make_image_model,
)

EXP_MODEL = make_image_model("t = Mul(x, c) e = Exp(t) s = Add(e, c) y = Log(s)", c=8.0)
# EXP_MODEL overflows FP16 only if one of these is scaled up.
IN_RANGE_SAMPLES = make_samples(40, scale=0.1, x=(1, 4, 8, 8))


def test_range_legalization_ignores_saturating_mask(optimize_without_plugins):
    mask = np.triu(np.full((8, 8), -3e38, np.float32), 1)
    original = make_image_model("s = Add(x, mask) y = Softmax(s)", mask=mask)
    result = optimize_without_plugins(original, IMAGE_SAMPLES, target="qnn")
    assert result.operators == {"Add": 1, "Softmax": 1}


@pytest.fixture
def search_indices(optimize_without_plugins, monkeypatch):
    """Return the indices of the `IN_RANGE_SAMPLES` on which legalization observes ranges."""
    indices = set()
    legalize_model = legalization.legalize_model
    index_by_bytes = {feed["x"].tobytes(): index for index, feed in enumerate(IN_RANGE_SAMPLES)}

    def record_feeds(tracked_model, target, range_evaluation, *arguments):
        for feed in range_evaluation.iter_feeds():
            indices.add(index_by_bytes[feed["x"].tobytes()])
        return legalize_model(tracked_model, target, range_evaluation, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(legalization, "legalize_model", record_feeds)
        result = optimize_without_plugins(EXP_MODEL, IN_RANGE_SAMPLES, target="qnn")
    assert "keep_on_cpu" not in get_applied_rules(result)
    assert len(indices) == result.report.samples.search == 30
    return indices


@pytest.fixture
def samples_with_test_outlier(search_indices):
    test_indices = set(range(len(IN_RANGE_SAMPLES))) - search_indices
    return make_samples_with_outlier(max(test_indices))


def make_samples_with_outlier(outlier_index):
    samples = list(IN_RANGE_SAMPLES)
    samples[outlier_index] = {"x": samples[outlier_index]["x"] * 10}
    return samples


def test_range_legalization_applies_when_one_search_sample_overflows(
    optimize_without_plugins, search_indices
):
    samples = make_samples_with_outlier(max(search_indices))
    result = optimize_without_plugins(EXP_MODEL, samples, target="qnn")
    assert "keep_on_cpu" in get_applied_rules(result)


def test_range_check_fails_job_when_only_a_test_sample_overflows(
    optimize_without_plugins, samples_with_test_outlier
):
    with pytest.raises(onnxsmith.GateError) as error_info:
        optimize_without_plugins(EXP_MODEL, samples_with_test_outlier, target="qnn")
    assert list(get_failed_gates(error_info.value.report)) == ["right_on_target"]
    assert "keep_on_cpu" not in get_applied_rules(error_info.value)


@pytest.mark.usefixtures("qnn_runtime")
def test_emulator_check_fails_job_when_only_a_test_sample_overflows(
    optimize, samples_with_test_outlier
):
    with pytest.raises(onnxsmith.GateError):
        optimize(EXP_MODEL, samples_with_test_outlier, target="qnn")
