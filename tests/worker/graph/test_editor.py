import onnx_ir as ir
import pytest

from onnxsmith.graph.editor import GraphEditor, replace_graph_output
from onnxsmith.graph.graph_utils import NameGenerator
from worker import builders


@pytest.fixture
def editor():
    text = "g (float[2] x) => (float[2] a, float[2] y) { a = Relu(x)  y = Neg(a) }"
    model = ir.from_proto(builders.make_model(text))
    return GraphEditor(model, NameGenerator.from_model(model), "new")


def list_op_types(graph):
    return [node.op_type for node in graph]


def test_insert_before_returns_inserted_nodes(editor):
    graph = editor.model.graph
    node = editor.add_node("Abs", graph.inputs[0])
    assert editor.insert_before(graph[1]) == [node]
    assert list_op_types(graph) == ["Relu", "Abs", "Neg"]
    assert editor.nodes == []


def test_insert_after_graph_input_inserts_at_start(editor):
    graph = editor.model.graph
    editor.add_op("Abs", graph.inputs[0])
    editor.insert_after(graph.inputs[0])
    assert list_op_types(graph) == ["Abs", "Relu", "Neg"]


def test_substitute_value_keeps_old_value_for_pending_nodes(editor):
    graph = editor.model.graph
    old = graph.outputs[0]
    new = editor.add_op("Abs", old)
    editor.substitute_value(old, new)
    editor.insert_after(old)
    assert list_op_types(graph) == ["Relu", "Abs", "Neg"]
    assert [node.inputs[0].name for node in graph] == ["x", "a/inner", "a"]
    assert graph.outputs[0] is new
    assert new.shape == ir.Shape([2])


def test_replace_uses_can_exclude_graph_outputs(editor):
    graph = editor.model.graph
    old = graph.outputs[0]
    editor.replace_uses(old, graph.inputs[0], include_outputs=False)
    assert graph[1].inputs[0] is graph.inputs[0]
    assert graph.outputs[0] is old


def test_replace_graph_output_keeps_consumers(editor):
    graph = editor.model.graph
    old = graph.outputs[0]
    replace_graph_output(graph, old, graph.inputs[0])
    assert [value.name for value in graph.outputs] == ["x", "y"]
    assert graph[1].inputs[0] is old
