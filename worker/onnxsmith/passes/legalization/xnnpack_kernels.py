"""Equivalent forms that avoid the known issues of ONNX Runtime's XNNPACK execution provider.

`force_cpu_fallback` has no effect there, since that provider also claims nodes inside a Loop.
"""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.builder import Operand
from onnxsmith.graph.constants import get_constant
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule
from onnxsmith.targets.node_queries import (
    FIRST_SPATIAL_AXIS,
    SINGLE_AXIS_SOFTMAX_OPSET,
    get_spatial_dims,
    have_static_shapes,
)
from onnxsmith.targets.placement import mark_kept_on_cpu

# The value of each per-axis attribute for an axis of size 1.
_UNIT_AXIS_ATTRIBUTES = {
    "dilations": 1,
    "kernel_shape": 1,
    "output_padding": 0,
    "output_shape": 1,
    "strides": 1,
}
# XNNPACK supports no pool or convolution with this many spatial axes.
_UNSUPPORTED_SPATIAL_RANK = 3
_EXTRAPOLATION_VALUE_MIN_OPSET = 11


def _replace_output(node: ir.Node, context: RewriteContext, result: ir.Value, issue: str) -> None:
    """Replace the output of `node`, and record `issue` on the new nodes that fall back."""
    context.replace_value(node.outputs[0], result, issue)
    for new_node in context.nodes:
        if new_node.op_type != "MatMul":
            mark_kept_on_cpu(new_node, issue)


@register_rule("split_gemm", Phase.FUSE, "Gemm")
def decompose_gemm(node: ir.Node, context: RewriteContext) -> None:
    """Replace a Gemm that the target computes incorrectly with MatMul and Sum."""
    issue = context.target.find_known_issue(node)
    if not issue:
        return
    data, weight = graph_utils.get_inputs(node)[:2]
    if graph_utils.get_attribute(node, "transA"):
        data = context.add_transpose(data, (1, 0))
    if graph_utils.get_attribute(node, "transB"):
        weight_array = get_constant(weight)
        if weight_array is None:
            weight = context.add_transpose(weight, (1, 0))
        else:
            weight = context.add_constant(weight_array.T)
    result = context.inherit_name(node, context.add_op("MatMul", data, weight))
    if bias := graph_utils.get_input(node, 2):
        result = context.add_op("Sum", result, bias)
    _replace_output(node, context, result, issue)


@register_rule("prevent_gemm_fusion", Phase.FUSE, "Add")
def prevent_gemm_fusion(node: ir.Node, context: RewriteContext) -> None:
    """Replace an Add with Sum where the runtime would fuse it into a Gemm with a known issue."""
    if issue := context.target.find_known_issue(node):
        result = context.inherit_name(node, context.add_op("Sum", *node.inputs))
        _replace_output(node, context, result, issue)


@register_rule("keep_resize_on_cpu", Phase.FUSE, "Resize")
def keep_resize_on_cpu(node: ir.Node, context: RewriteContext) -> None:
    """Set `extrapolation_value` on a Resize with a known issue, so that it falls back to the CPU.

    The attribute affects the result only in the mode `tf_crop_and_resize`.
    """
    if context.opset < _EXTRAPOLATION_VALUE_MIN_OPSET:
        return
    if issue := context.target.find_known_issue(node):
        result = context.clone_op(node, *node.inputs, extrapolation_value=1.0)
        _replace_output(node, context, context.inherit_name(node, result), issue)


@register_rule("replace_dynamic_softmax", Phase.FUSE, "Softmax")
def replace_dynamic_softmax(node: ir.Node, context: RewriteContext) -> None:
    """Replace a Softmax over dynamic axes with LogSoftmax and Exp, before opset 13."""
    axis = graph_utils.get_attribute(node, "axis", 1)
    if context.opset >= SINGLE_AXIS_SOFTMAX_OPSET or have_static_shapes(node.inputs, axis):
        return
    log_probabilities = context.add_op("LogSoftmax", node.inputs[0], axis=axis)
    result = context.add_op("Exp", log_probabilities)
    _replace_output(node, context, result, "XNNPACK's Softmax crashes on a dynamic axis")


@register_rule("add_spatial_axis", Phase.FUSE, "AveragePool", "Conv", "ConvTranspose", "MaxPool")
def add_spatial_axes(node: ir.Node, context: RewriteContext) -> None:
    """Convert a pool or convolution with a known issue to 3-D, so that it falls back to the CPU."""
    issue = context.target.find_known_issue(node)
    if not issue:
        return
    spatial_rank = len(get_spatial_dims(node.inputs[0]))
    new_axis_count = _UNSUPPORTED_SPATIAL_RANK - spatial_rank
    new_axes = tuple(range(FIRST_SPATIAL_AXIS, FIRST_SPATIAL_AXIS + new_axis_count))
    attributes = {}
    for name, unit_value in _UNIT_AXIS_ATTRIBUTES.items():
        if name in node.attributes:
            spatial_values = graph_utils.get_attribute(node, name)[-spatial_rank:]
            attributes[name] = [unit_value] * new_axis_count + spatial_values
    if pads := graph_utils.get_attribute(node, "pads"):
        zeros = [0] * new_axis_count
        attributes["pads"] = [*zeros, *pads[:spatial_rank], *zeros, *pads[spatial_rank:]]

    expanded_inputs: list[Operand] = []
    for value in graph_utils.get_inputs(node)[:2]:
        array = get_constant(value)
        if array is None:
            expanded_inputs.append(context.add_axes_op("Unsqueeze", value, new_axes))
        else:
            expanded_inputs.append(np.expand_dims(array, new_axes))
    expanded_output = context.clone_op(node, *expanded_inputs, *node.inputs[2:], **attributes)
    context.inherit_name(node, expanded_output)
    result = context.add_axes_op("Squeeze", expanded_output, new_axes)
    _replace_output(node, context, result, issue)
