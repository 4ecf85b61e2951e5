"""Legalization of convolutions, for targets that cannot infer an omitted attribute."""

import onnx_ir as ir

from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule
from onnxsmith.targets.node_queries import FIRST_SPATIAL_AXIS, get_spatial_dims, have_static_shapes


@register_rule("explicit_kernel_shape", Phase.FUSE, "Conv", "com.microsoft.FusedConv")
def add_kernel_shape(node: ir.Node, context: RewriteContext) -> None:
    """Set the optional `kernel_shape` attribute of a Conv from the shape of its weight."""
    weight = node.inputs[1]
    if "kernel_shape" in node.attributes or not have_static_shapes([weight], FIRST_SPATIAL_AXIS):
        return
    result = context.clone_op(node, *node.inputs, kernel_shape=list(get_spatial_dims(weight)))
    context.inherit_name(node, result)
    reason = "one backend of the target fails on a Conv without 'kernel_shape'"
    context.replace_value(node.outputs[0], result, reason)
