"""QDQ node units: an operator with its Q/DQ nodes, which ONNX Runtime places as a whole."""

from typing import NamedTuple

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.op_types import QDQ_OPS

# The inputs after the first are parameters, which stay unquantized.
_FLOAT_PARAMETER_OP_TYPES = ("Clip", "Pad", "Resize")


class QdqUnit(NamedTuple):
    dequantize_nodes: list[ir.Node]
    # The operator, and the Relu or Clip between it and its QuantizeLinear if there is one.
    nodes: list[ir.Node]
    quantize_nodes: list[ir.Node]

    @property
    def all_nodes(self) -> list[ir.Node]:
        return [*self.dequantize_nodes, *self.nodes, *self.quantize_nodes]


def match_qdq_unit(node: ir.Node) -> QdqUnit | None:
    """Match if all float inputs of `node` are dequantized and all float outputs are quantized."""
    if node.op_type in QDQ_OPS:
        return None
    inputs = [value for value in graph_utils.get_inputs(node) if _is_float(value)]
    if node.op_type in _FLOAT_PARAMETER_OP_TYPES:
        inputs = inputs[:1]
    dequantize_nodes = []
    for value in inputs:
        producer = value.producer()
        if producer is None or producer.op_type != "DequantizeLinear":
            return None
        dequantize_nodes.append(producer)
    if not dequantize_nodes:
        return None

    nodes = [node]
    outputs = [value for value in graph_utils.get_outputs(node) if _is_float(value)]
    if len(outputs) == 1 and (clamp := graph_utils.get_single_consumer(outputs[0], "Clip", "Relu")):
        nodes.append(clamp)
        outputs = list(clamp.outputs)
    if any(value.is_graph_output() for value in outputs):
        return None
    consumers = [consumer for value in outputs for consumer in value.consumers()]
    if any(consumer.op_type != "QuantizeLinear" for consumer in consumers):
        return None
    return QdqUnit(dequantize_nodes, nodes, consumers)


def _is_float(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype.is_floating_point()
