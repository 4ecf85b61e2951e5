import onnx
import pytest

from onnxsmith.common.progress import ProgressTracker
from onnxsmith.model.loading import load_model
from onnxsmith.model.model_file import read_model_file
from onnxsmith.pipeline.context import create_context
from onnxsmith.schemas.spec import Spec
from worker.builders import make_model, make_samples


def save_scaling_model(directory, factor):
    directory = directory / str(factor)
    directory.mkdir()
    text = "g (float[N,32] x) => (float[N,32] y) { y = Mul(x, factor) }"
    onnx.save(make_model(text, factor=factor), directory / "model.onnx")
    return directory / "model.onnx"


@pytest.mark.parametrize(("model_factor", "emulated_factor"), [(1.1, 1.001), (1.001, 1.1)])
def test_evaluate_with_emulation_returns_worse_result(tmp_path, model_factor, emulated_factor):
    original_path = save_scaling_model(tmp_path, 1.0)
    samples = make_samples(16, x=(4, 32))
    spec = Spec(precision="fp16")
    evaluator = create_context(original_path, samples, spec, tmp_path, ProgressTracker()).evaluator
    model_path = save_scaling_model(tmp_path, model_factor)
    emulated_path = save_scaling_model(tmp_path, emulated_factor)
    emulated_model = load_model(read_model_file(emulated_path, emulated_path.parent))
    evaluation_sets = evaluator.create_lossy_sets(evaluator.splits.test)
    result = evaluator.evaluate_with_emulation(model_path, emulated_model, evaluation_sets)
    assert not result.passed
    assert result.sqnr_db == pytest.approx(20, abs=0.1)
