import numpy as np
import onnx
import pytest
from onnx import helper

from onnxsmith.model import saving
from onnxsmith.runtimes.ort_cpu import CPU_RUNTIME
from worker import builders
from worker.model.examples import FEED, HIDDEN_SIZE, SIGNATURE, save_with_external_data


def test_save_model_preserves_metadata(optimize):
    model = builders.make_model(SIGNATURE + "{ y = Relu(x) }")
    model.doc_string = "Classifies cats and owls"
    model.model_version = 7
    helper.set_model_props(model, {"classes": "cat,owl"})
    optimized = optimize(model).model
    assert optimized.doc_string == model.doc_string
    assert optimized.model_version == 7
    assert model.metadata_props[0] in optimized.metadata_props


def test_save_model_writes_external_data_above_size_limit(
    optimize_path, input_directory, output_directory, monkeypatch
):
    monkeypatch.setattr(saving, "MAX_SINGLE_FILE_BYTES", 10_000)
    expected = save_with_external_data(input_directory)
    optimize_path(input_directory)
    weight_bytes = 2 * 3 * HIDDEN_SIZE * np.dtype(np.float32).itemsize
    assert (output_directory / "model.onnx.data").stat().st_size >= weight_bytes
    [actual] = CPU_RUNTIME.create_session(output_directory / "model.onnx").run_inference(FEED)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("padding", range(4))
def test_open_saved_session_reads_weights_at_any_alignment(tmp_path, padding):
    text = "g (float[N,64] x) => (float[N,64] y) { a = MatMul(x, w)  y = Tanh(a) }"
    proto = builders.make_model(text, w=(64, 64))
    proto.producer_name = "p" * (1 + padding)
    onnx.save(proto, tmp_path / "model.onnx")
    (feed,) = builders.make_samples(1, x=(3, 64))
    actual = saving.open_saved_session(tmp_path / "model.onnx").run_inference(feed)
    np.testing.assert_array_equal(actual, builders.run_model(proto, feed, optimize=True))


def test_open_saved_session_loads_model_when_shapes_depend_on_large_constant(tmp_path):
    names = ", ".join(f"p{index}" for index in range(1100))
    text = f"g (float[1100] x) => (float[1] p7) {{ {names} = Split(x, sizes) }}"
    onnx.save(builders.make_model(text, sizes=np.ones(1100, np.int64)), tmp_path / "model.onnx")
    session = saving.open_saved_session(tmp_path / "model.onnx")
    (actual,) = session.run_inference({"x": np.arange(1100, dtype=np.float32)})
    assert actual == [7]
