"""Upcasting of FP16 nodes that a target computes correctly only in FP32.

Their weights stay in FP16 in the file.
"""

import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.numerics.range_analysis import MAX_REDUCTION_LENGTH, get_reduction_length
from onnxsmith.passes.patterns.clamps import match_clamp
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule

_ACCUMULATING_OPS = "Conv ConvTranspose Gemm GlobalAveragePool MatMul ReduceMean ReduceSum".split()


def _upcast_value(value: ir.Value | None, context: RewriteContext) -> ir.Value | None:
    """Return `value` in FP32 if it is FP16, bypassing a Cast from FP32 that produces it."""
    if value is None or value.dtype != DataType.FLOAT16:
        return value
    if cast_node := graph_utils.get_producer(value, "Cast"):
        source = cast_node.inputs[0]
        if source is not None and source.dtype == DataType.FLOAT:
            return source
    return context.add_cast(value, DataType.FLOAT)


def _upcast_node(node: ir.Node, context: RewriteContext) -> ir.Value:
    inputs = [_upcast_value(value, context) for value in node.inputs]
    return context.rebuild_node(node, *inputs)


def _replace_fp16_output(
    node: ir.Node, fp32_result: ir.Value, context: RewriteContext, reason: str
) -> None:
    """Replace the output of `node`, or that of a following Cast to FP32."""
    cast_node = graph_utils.get_single_consumer(node.outputs[0], "Cast")
    if cast_node and cast_node.outputs[0].dtype == DataType.FLOAT:
        context.replace_value(cast_node.outputs[0], fp32_result, reason)
    else:
        fp16_result = context.add_cast(fp32_result, DataType.FLOAT16)
        context.replace_value(node.outputs[0], fp16_result, reason)


@register_rule("widen_half_clip", Phase.FUSE, "Clip")
def upcast_fused_clip(node: ir.Node, context: RewriteContext) -> None:
    """Compute an FP16 Conv or pool, and the Clip that fuses into it, in FP32."""
    clamp = match_clamp(node)
    if clamp is None or clamp.input.dtype != DataType.FLOAT16:
        return
    layer = graph_utils.get_producer(clamp.input, *context.target.clamp_fusing_op_types)
    if layer is None or len(graph_utils.get_outputs(layer)) != 1:
        return
    layer_output = _upcast_node(layer, context)
    result = context.inherit_name(node, context.add_clip(layer_output, *clamp.bounds))
    _replace_fp16_output(node, result, context, "the target would read its FP16 bounds as float32")


@register_rule("widen_long_sums", Phase.FUSE, *_ACCUMULATING_OPS)
def upcast_long_reduction(node: ir.Node, context: RewriteContext) -> None:
    """Compute an FP16 sum of more than 2,048 terms in FP32."""
    if node.outputs[0].dtype != DataType.FLOAT16:
        return
    if get_reduction_length(node) > MAX_REDUCTION_LENGTH:
        reason = "the target accumulates in FP16, where a long sum absorbs further terms"
        _replace_fp16_output(node, _upcast_node(node, context), context, reason)
