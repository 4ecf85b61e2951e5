"""`use_lists` accesses private members of onnx-ir, so an upgrade must not change their meaning."""

import onnx_ir as ir
import pytest

from onnxsmith.graph import graph_utils, use_lists


def make_concat_graph(pair_count):
    """Return a graph whose Abs output is half of the Concat's inputs and two graph outputs."""
    x = ir.val("x")
    abs_node = ir.node("Abs", [x], outputs=[ir.val("abs_output")], name="abs")
    neg_node = ir.node("Neg", [x], outputs=[ir.val("neg_output")], name="neg")
    concat_inputs = [*abs_node.outputs, x] * pair_count
    concat = ir.node("Concat", concat_inputs, {"axis": 0}, outputs=[ir.val("y")], name="concat")
    outputs = [*abs_node.outputs, *concat.outputs, *abs_node.outputs]
    return ir.Graph([x], outputs, nodes=[abs_node, neg_node, concat], name="g")


def snapshot_graph(graph):
    values = [*graph.inputs, *(value for node in graph for value in node.outputs)]
    for value in values:
        assert list(use_lists.get_uses(value)) == list(value.uses())
        assert tuple(dict.fromkeys(use_lists.iter_consumers(value))) == value.consumers()
    return {
        "uses": {
            value.name: [(node.name, index) for node, index in value.uses()] for value in values
        },
        "node_count": len(graph),
        "proto": ir.serde.serialize_graph(graph),
        "cloned_proto": ir.serde.serialize_graph(graph.clone()),
    }


@pytest.mark.parametrize("pair_count", [2, 200])
def test_use_list_updates_match_public_api(pair_count):
    actual = make_concat_graph(pair_count)
    abs_node, neg_node, concat = actual
    use_lists.replace_all_uses_with(*abs_node.outputs, *neg_node.outputs)
    use_lists.set_input(concat, 1, None)
    use_lists.detach_node(abs_node)
    concat.replace_input_with(3, None)
    assert abs_node.graph is None
    assert not graph_utils.has_uses(*abs_node.outputs)
    abs_node.replace_input_with(0, None)

    expected = make_concat_graph(pair_count)
    abs_node, neg_node, concat = expected
    abs_node.outputs[0].replace_all_uses_with(*neg_node.outputs, replace_graph_outputs=True)
    for index in (1, 3):
        concat.replace_input_with(index, None)
    expected.remove(abs_node, safe=True)

    assert snapshot_graph(actual) == snapshot_graph(expected)
