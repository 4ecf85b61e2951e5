import onnx
import pytest

from onnxsmith.model.saving import save_model
from onnxsmith.passes.driver import TrackedModel
from onnxsmith.passes.legalization import RangeEvaluation, legalize_model
from onnxsmith.targets import get_target
from worker.targets.fixtures import optimize_without_plugins, qnn_runtime, webgpu_runtime
from worker.targets.helpers import IMAGE_FEED, convert_to_ir

__all__ = ["optimize_without_plugins", "qnn_runtime", "webgpu_runtime"]


@pytest.fixture(scope="module")
def legalize(tmp_path_factory):
    """Run only legalization, without the verification that would reject an incorrect result."""

    def legalize_proto(model, target_name):
        directory = tmp_path_factory.mktemp("legalization")
        tracked_model = TrackedModel(convert_to_ir(model, directory), max_growth_bytes=0)
        range_evaluation = RangeEvaluation(
            iter_feeds=lambda: [IMAGE_FEED], measure_budget_utilization=lambda model: 0
        )
        legalized_model = legalize_model(
            tracked_model,
            get_target(target_name),
            range_evaluation,
            disabled_rules=(),
            uncovered_branches=(),
        )
        save_model(legalized_model.model, directory / "legalized.onnx")
        return onnx.load(directory / "legalized.onnx")

    return legalize_proto
