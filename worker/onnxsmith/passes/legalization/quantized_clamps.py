"""Legalization of clamps in QDQ graphs into forms whose bounds QNN preserves.

QNN drops a clamp between a quantized layer and its QuantizeLinear. It also drops a Clip between
DequantizeLinear and QuantizeLinear, unless both bounds are inside the quantized range.
"""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import is_constant
from onnxsmith.passes.legalization.qdq import QUANTIZED_DTYPES, get_per_tensor_parameters
from onnxsmith.passes.patterns.clamps import match_clamp
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule


@register_rule("quantize_before_clamp", Phase.FUSE, "Clip", "Relu")
def insert_qdq_before_clamp(node: ir.Node, context: RewriteContext) -> None:
    """Quantize the input of a clamp like its output, so that it forms a QDQ unit of its own.

    Rounding is monotonic, so Q(clamp(x)) = Q(clamp(DQ(Q(x)))).
    """
    quantize_node = graph_utils.get_single_consumer(node.outputs[0], "QuantizeLinear")
    if quantize_node is None or not get_per_tensor_parameters(quantize_node):
        return
    data = graph_utils.get_inputs(node)[0]
    layer = data.producer()
    if layer is None:
        return
    if not any(graph_utils.get_producer(value, "DequantizeLinear") for value in layer.inputs):
        return
    parameter_inputs = quantize_node.inputs[1:]
    quantized = context.clone_op(quantize_node, data, *parameter_inputs)
    dequantized = context.add_op("DequantizeLinear", quantized, *parameter_inputs)
    result = context.rebuild_node(node, dequantized, *node.inputs[1:])
    reason = f"the target would drop it from the QDQ unit of '{layer.name}'"
    context.replace_value(node.outputs[0], result, reason)


@register_rule("one_sided_quantized_clip", Phase.FUSE, "Clip")
def convert_one_sided_clip(node: ir.Node, context: RewriteContext) -> None:
    """Replace a quantized Clip that has only one effective bound with a quantized Min or Max."""
    quantize_node = graph_utils.get_single_consumer(node.outputs[0], "QuantizeLinear")
    if quantize_node is None:
        return
    parameters = get_per_tensor_parameters(quantize_node)
    clamp = match_clamp(node)
    dtype = quantize_node.outputs[0].dtype
    if parameters is None or clamp is None or dtype is None or dtype not in QUANTIZED_DTYPES:
        return
    if not graph_utils.get_producer(clamp.input, "DequantizeLinear"):
        return
    scaled_bounds = np.array(clamp.bounds, np.float32) / np.float32(parameters.scale)
    quantized_min, quantized_max = np.rint(scaled_bounds) + parameters.zero_point
    is_min_effective = quantized_min > dtype.min
    is_max_effective = quantized_max < dtype.max
    if is_min_effective == is_max_effective:
        return
    if is_min_effective:
        op_type = "Max"
        quantized_bound = np.array(min(quantized_min, dtype.max), dtype.numpy())
    else:
        op_type = "Min"
        quantized_bound = np.array(max(quantized_max, dtype.min), dtype.numpy())
    bound = context.add_op("DequantizeLinear", quantized_bound, *quantize_node.inputs[1:])
    result = context.add_op(op_type, clamp.input, bound)
    reason = "the target would drop the whole Clip, since one bound is outside the quantized range"
    context.replace_value(node.outputs[0], result, reason)


@register_rule("plain_clip_bounds", Phase.FUSE, "Clip")
def fold_clip_bounds(node: ir.Node, context: RewriteContext) -> None:
    """Replace the dequantized bounds of a Clip with float constants."""
    if all(map(is_constant, graph_utils.get_inputs(node)[1:])) or not (clamp := match_clamp(node)):
        return
    result = context.inherit_name(node, context.add_clip(clamp.input, *clamp.bounds))
    context.replace_value(node.outputs[0], result, "the target reads only constant float bounds")
