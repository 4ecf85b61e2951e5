"""Prediction of the constant folding that ONNX Runtime performs when it loads a model."""

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import is_constant
from onnxsmith.graph.metadata import MetadataKey
from onnxsmith.targets.node_queries import have_static_shapes

_IS_FOLDED = MetadataKey[bool]("is_folded")


def mark_folded_nodes(model: ir.Model) -> set[ir.Node]:
    """Return the nodes that are folded at load time, and mark their outputs for `is_folded`."""
    folded_nodes = set()
    for node in graph_utils.iter_nodes(model.graph):
        if _is_foldable(node):
            folded_nodes.add(node)
            for output in node.outputs:
                _IS_FOLDED.set(output, value=True)
    return folded_nodes


def _is_foldable(node: ir.Node) -> bool:
    # The runtime keeps DequantizeLinear, in order to fuse it into integer kernels.
    if not graph_utils.is_pure(node) or node.op_type == "DequantizeLinear":
        return False
    if not all(isinstance(value.type, ir.TensorType) for value in graph_utils.get_outputs(node)):
        return False
    inputs = graph_utils.get_inputs(node)
    return all(map(is_folded, inputs)) or (node.op_type == "Shape" and have_static_shapes(inputs))


def is_folded(value: ir.Value | None) -> bool:
    """Return whether `value` is a constant, or was marked by `mark_folded_nodes`."""
    return value is not None and (is_constant(value) or bool(_IS_FOLDED.get(value)))


def is_known_at_load(value: ir.Value | None) -> bool:
    """Return whether `value` is folded, possibly before a DequantizeLinear and a Cast."""
    for op_type in ("Cast", "DequantizeLinear"):
        if producer := graph_utils.get_producer(value, op_type):
            value = producer.inputs[0]
    return is_folded(value)
