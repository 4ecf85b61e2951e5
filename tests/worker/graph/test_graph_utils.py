import onnx_ir as ir

from onnxsmith.graph import graph_utils


def test_sort_topologically_moves_producer_before_consumer():
    x = ir.val("x")
    producer = ir.node("Abs", [x], outputs=[ir.val("a")])
    consumer = ir.node("Neg", producer.outputs, outputs=[ir.val("y")])
    graph = ir.Graph([x], consumer.outputs, nodes=[consumer, producer], name="g")
    graph_utils.sort_topologically(graph)
    assert list(graph) == [producer, consumer]


def test_serialize_attributes_distinguishes_signed_zeros():
    nodes = [ir.node("LeakyRelu", [], {"alpha": alpha}) for alpha in (0.0, -0.0)]
    assert len(set(map(graph_utils.serialize_attributes, nodes))) == 2
