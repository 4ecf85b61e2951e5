import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxsmith.model.loading import load_model
from onnxsmith.model.model_file import read_model_file
from onnxsmith.model.saving import save_model
from worker import builders


@pytest.mark.parametrize("storage", ["raw_data", "float_data", "external_data"])
def test_weight_store_receives_constant_and_subgraph_weights(tmp_path, storage):
    text = """g (bool c) => (float[M] y) { y = If(c) <
        then_branch = t () => (float[M] a) { a = Add(outer, inner) },
        else_branch = e () => (float[M] b) { b = Neg(outer) }> }"""
    model = builders.make_model(text)
    weight = np.arange(9000, dtype=np.float32)
    tensor = helper.make_tensor(
        "inner", onnx.TensorProto.FLOAT, weight.shape, weight, raw=storage != "float_data"
    )
    model.graph.node[0].attribute[0].g.initializer.append(tensor)
    model.graph.node.insert(0, helper.make_node("Constant", [], ["outer"], value=tensor))
    onnx.save(
        model,
        tmp_path / "in.onnx",
        save_as_external_data=storage == "external_data",
        convert_attribute=True,
    )
    model_file = read_model_file(tmp_path / "in.onnx", tmp_path)
    assert model_file.stripped_proto.ByteSize() < 1000
    save_model(load_model(model_file), tmp_path / "out.onnx")
    [actual] = builders.run_model(onnx.load(tmp_path / "out.onnx"), {"c": np.ones((), bool)})
    np.testing.assert_array_equal(actual, 2 * weight)


@pytest.mark.parametrize("storage", ["raw_data", "external_data"])
def test_weight_store_streams_weights_with_bounded_memory(tmp_path, storage):
    weight = np.arange(8 << 20, dtype=np.float32)
    model = builders.make_model("g (float x) => (float[M] y) { y = Mul(x, w) }", w=weight)
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=storage == "external_data")
    tracemalloc.start()
    model_file = read_model_file(tmp_path / "in.onnx", tmp_path)
    save_model(load_model(model_file), tmp_path / "out.onnx")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes + model_file.stripped_proto.ByteSize() < weight.nbytes / 3
    [saved_weight] = onnx.load(tmp_path / "out.onnx").graph.initializer
    assert saved_weight.raw_data == weight.tobytes()
