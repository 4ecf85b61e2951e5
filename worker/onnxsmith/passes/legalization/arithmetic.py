"""Legalization of node pairs that a target merges incorrectly."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.graph.linear import FLOAT_DTYPES
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule
from onnxsmith.targets.node_queries import have_static_shapes

_SIGN_MIN_OPSET = 9


@register_rule("explicit_truncation", Phase.FUSE, "Cast")
def make_truncation_explicit(node: ir.Node, context: RewriteContext) -> None:
    """Replace a Cast to an integer type and back with sign(x) * floor(|x|)."""
    integer_cast = graph_utils.get_producer(node.inputs[0], "Cast")
    if integer_cast is None or context.opset < _SIGN_MIN_OPSET:
        return
    data = graph_utils.get_inputs(integer_cast)[0]
    is_round_trip = data.dtype == node.outputs[0].dtype and data.dtype in FLOAT_DTYPES
    if not is_round_trip or integer_cast.outputs[0].dtype not in (DataType.INT32, DataType.INT64):
        return
    sign = context.add_op("Sign", data)
    magnitude = context.add_op("Abs", data)
    truncated_magnitude = context.add_op("Floor", magnitude)
    result = context.add_op("Mul", sign, truncated_magnitude)
    context.replace_value(node.outputs[0], result, "the target would eliminate the pair of Casts")


@register_rule("reciprocal_as_div", Phase.FUSE, "Reciprocal")
def convert_reciprocal_to_div(node: ir.Node, context: RewriteContext) -> None:
    """Replace a Reciprocal with 1 / x where it feeds a Mul with dynamic shapes."""
    data = graph_utils.get_inputs(node)[0]
    mul_node = graph_utils.get_single_consumer(node.outputs[0], "Mul")
    if mul_node is None or not data.dtype or have_static_shapes(mul_node.inputs):
        return
    result = context.add_op("Div", np.array(1, data.dtype.numpy()), data)
    reason = "the target would try to fuse it with the Mul, and then fail to load the model"
    context.replace_value(node.outputs[0], result, reason)
