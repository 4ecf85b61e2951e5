"""A model file's declared sizes and external data paths are checked before anything is loaded."""

import pytest
from onnx import TensorProto, helper

from onnxsmith.model.model_file import read_model_file
from worker.assertions import raises_input_error
from worker.builders import make_model

ADD_GRAPH = "g (float[N] x) => (float[N] y) { y = Add(x, w) }"
OVERSIZED_DIM = 1 << 40


@pytest.fixture
def model_directory(tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    return directory


@pytest.fixture
def read_model(tmp_path, model_directory):
    def read_model(model):
        path = model_directory / "m.onnx"
        path.write_bytes(model.SerializeToString())
        return read_model_file(path, tmp_path / "scratch")

    return read_model


def make_external_tensor(location, dims=(1,)):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=dims)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location)
    return tensor


def make_model_with_tensor(tensor, container="initializer"):
    model = make_model(ADD_GRAPH)
    constant_node = helper.make_node("Constant", [], ["w"], value=tensor)
    match container:
        case "initializer":
            model.graph.initializer.append(tensor)
        case "constant":
            model.graph.node.append(constant_node)
        case "subgraph":
            subgraph = helper.make_graph([], "inner", [], [], [tensor])
            model.graph.node.append(helper.make_node("If", ["c"], [], then_branch=subgraph))
        case "function":
            model.functions.add(name="F", node=[constant_node])
        case "sparse":
            model.graph.sparse_initializer.add(values=tensor)
    return model


def make_sparse_model(size):
    model = make_model(ADD_GRAPH)
    values = TensorProto(name="w", data_type=TensorProto.FLOAT)
    model.graph.sparse_initializer.add(values=values, dims=[size])
    return model


def make_constant_of_shape_model(shape_attribute):
    return make_model(
        f"""g (float x) => (float[N] w) {{
            s = Constant<{shape_attribute}>()  w = ConstantOfShape(s) }}"""
    )


OVERSIZED_MODELS = {
    "initializer": make_model_with_tensor(
        TensorProto(name="w", data_type=TensorProto.FLOAT, dims=[OVERSIZED_DIM])
    ),
    "external": make_model_with_tensor(make_external_tensor("w.data", [1 << 62, 1 << 62])),
    "sparse": make_sparse_model(OVERSIZED_DIM),
    "constant_of_shape_ints": make_constant_of_shape_model(f"value_ints = [{OVERSIZED_DIM}]"),
    "constant_of_shape_tensor": make_constant_of_shape_model(
        f"value = int64[1] {{{OVERSIZED_DIM}}}"
    ),
}


def test_limit_rejects_non_integer_setting(read_model, monkeypatch):
    monkeypatch.setenv("ONNXSMITH_MAX_NODES", "2M")
    with raises_input_error("bad_setting", "ONNXSMITH_MAX_NODES", "'2M'"):
        read_model(make_model(ADD_GRAPH))


@pytest.mark.parametrize("container", ["initializer", "constant", "subgraph", "function", "sparse"])
@pytest.mark.parametrize("location", ["../secret", "{absolute_path}", "link", "parent/secret"])
def test_read_model_file_rejects_external_data_outside_directory(
    read_model, tmp_path, model_directory, location, container
):
    outside_file = tmp_path / "secret"
    outside_file.write_bytes(bytes(4))
    (model_directory / "link").symlink_to(outside_file)
    (model_directory / "parent").symlink_to(tmp_path)
    location = location.format(absolute_path=outside_file)
    with raises_input_error("unsafe_weights_path", location):
        read_model(make_model_with_tensor(make_external_tensor(location), container))


@pytest.mark.parametrize("name", OVERSIZED_MODELS)
def test_tensor_size_limit_rejects_oversized_tensor(read_model, name):
    with raises_input_error("over_limit", "'w'", "ONNXSMITH_MAX_TENSOR_MB"):
        read_model(OVERSIZED_MODELS[name])


@pytest.mark.parametrize("depth", [25, 60])
def test_graph_depth_limit_rejects_nested_subgraphs(read_model, depth):
    model = make_model(ADD_GRAPH)
    graph = model.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If")
        graph = node.attribute.add(name="then_branch", type="GRAPH").g
        graph.name = "inner"
    with raises_input_error("over_limit", "'m.onnx'", "ONNXSMITH_MAX_GRAPH_DEPTH"):
        read_model(model)


@pytest.mark.parametrize(
    ("call_graph", "code", "fragment"),
    [
        ([[1], [0]], "invalid_model", "F0"),
        ([[index + 1] for index in range(2000)], "over_limit", "ONNXSMITH_MAX_GRAPH_DEPTH"),
        ([[index + 1] * 10 for index in range(12)], "over_limit", "ONNXSMITH_MAX_NODES"),
    ],
    ids=["cycle", "long_chain", "wide_tree"],
)
def test_read_model_file_rejects_unbounded_function_expansion(
    read_model, call_graph, code, fragment
):
    model = make_model("g (float x) => (float y) { y = F0(x) }")
    for index, callee_indices in enumerate(call_graph):
        nodes = [{"op_type": f"F{callee_index}"} for callee_index in callee_indices]
        model.functions.add(name=f"F{index}", node=nodes)
    with raises_input_error(code, fragment):
        read_model(model)
