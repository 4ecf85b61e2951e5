"""Final verification reads the saved bytes, and also runs perturbed samples."""

import numpy as np
import onnx
import pytest

import onnxsmith
from onnxsmith.common.errors import OnnxsmithError
from onnxsmith.model.saving import save_model
from onnxsmith.pipeline import verification
from onnxsmith.schemas.report import GateError
from worker.builders import make_model, make_samples

SIGNATURE = "g (float[N,64] x) => (float[N,64] y)"
DENSE_LAYER = SIGNATURE + "{ a = MatMul(x, w)  y = Tanh(a) }"


def test_verification_delivers_nothing_when_saved_weights_are_corrupt(
    optimize, tmp_path, monkeypatch
):
    def save_corrupt_model(model, path):
        files = save_model(model, path)
        path.write_bytes(path.read_bytes()[:-256] + bytes(256))
        return files

    monkeypatch.setattr(verification, "save_model", save_corrupt_model)
    with pytest.raises(OnnxsmithError) as raised:
        optimize(make_model(DENSE_LAYER, w=(64, 64)))
    assert raised.value.code == "unverifiable"
    assert not (tmp_path / "out" / "model.onnx").exists()


@pytest.mark.parametrize("scale", [1e-3, 0.3, 1.0, 3.0, 1e5])
@pytest.mark.parametrize(
    "wrong_body",
    ["y = Relu(x)", "y = Min(x, limit)", "y = ReduceMax<axes=[0]>(x)"],
    ids=["negative_values", "larger_values", "larger_batch"],
)
def test_verification_finds_error_that_only_perturbed_samples_show(tmp_path, wrong_body, scale):
    samples = [{"x": np.abs(feed["x"])} for feed in make_samples(1, scale, x=(1, 64))]
    constants = {"limit": 1.5 * float(samples[0]["x"].max())} if "limit" in wrong_body else {}
    paths = tmp_path / "first.onnx", tmp_path / "second.onnx"
    onnx.save(make_model(SIGNATURE + "{ y = Identity(x) }"), paths[0])
    onnx.save(make_model(f"{SIGNATURE} {{ {wrong_body} }}", **constants), paths[1])
    with pytest.raises(GateError) as raised:
        onnxsmith.compare(*paths, samples, {"measure_latency": False}, out=tmp_path / "out")
    assert not raised.value.report.accuracy.outputs[0].misses


def test_optimize_writes_report_but_no_model_when_gate_fails(optimize, tmp_path):
    model = make_model(DENSE_LAYER, w=(64, 64))
    optimize(model)
    with pytest.raises(GateError):
        optimize(model, require={"max_size_mb": 0.001})
    assert (tmp_path / "out" / "report.json").exists()
    assert not (tmp_path / "out" / "model.onnx").exists()
