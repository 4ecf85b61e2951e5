"""Legalization of negative indices, for targets that do not count them from the end."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule
from onnxsmith.targets.node_queries import get_inputs_and_outputs, have_static_shapes
from onnxsmith.targets.qnn_known_issues import INDICES_INPUT_BY_OP, WRAPS_INDICES_KEY

# ONNX permits negative indices from this opset on.
_NEGATIVE_INDICES_MIN_OPSET = 11


@register_rule("wrap_negative_indices", Phase.FUSE, *INDICES_INPUT_BY_OP)
def wrap_negative_indices(node: ir.Node, context: RewriteContext) -> None:
    """Add the size of the indexed axis to each negative index."""
    inputs = graph_utils.get_inputs(node)
    input_index = INDICES_INPUT_BY_OP[node.op_type]
    indices = inputs[input_index]
    if indices.dtype not in (DataType.INT32, DataType.INT64):
        return
    if context.opset < _NEGATIVE_INDICES_MIN_OPSET:
        return
    if not have_static_shapes(get_inputs_and_outputs(node)):
        return
    issue = context.target.find_known_issue(node)
    producer = indices.producer()
    if not issue or (producer and WRAPS_INDICES_KEY in producer.metadata_props):
        return

    axis_sizes = _get_axis_sizes(node).astype(indices.dtype.numpy())
    # OneHot permits indices below -depth, which select nothing and must stay out of range.
    is_in_range = context.add_op("Greater", indices, -axis_sizes - 1)
    is_negative = context.add_op("Less", indices, np.zeros((), axis_sizes.dtype))
    should_wrap = context.add_op("And", is_in_range, is_negative)
    shifted_indices = context.add_op("Add", indices, axis_sizes)
    where_node = context.add_node("Where", should_wrap, shifted_indices, indices)
    where_node.metadata_props[WRAPS_INDICES_KEY] = "true"
    inputs[input_index] = where_node.outputs[0]
    context.replace_value(node.outputs[0], context.rebuild_node(node, *inputs), issue)


def _get_axis_sizes(node: ir.Node) -> np.ndarray:
    """Return the sizes of the indexed axes, in a shape that broadcasts with the indices."""
    if node.op_type == "OneHot":
        output_dims = get_dims(node.outputs[0]) or ()
        return np.array(output_dims[graph_utils.get_attribute(node, "axis", -1)])
    data_shape = np.array(get_dims(node.inputs[0]), int)
    if node.op_type.endswith("Elements"):
        return np.array(data_shape[graph_utils.get_attribute(node, "axis", 0)])
    indices_shape = np.array(get_dims(node.inputs[1]), int)
    return data_shape[: indices_shape[-1]]
