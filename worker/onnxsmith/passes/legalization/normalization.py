"""Decomposition of normalizations that a target does not support."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.graph.symbolic_dims import get_dims, get_rank
from onnxsmith.passes.patterns.affine import DEFAULT_EPSILON
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import MatchFailure, Phase, register_rule
from onnxsmith.targets.node_queries import FIRST_SPATIAL_AXIS, has_static_shape

# From this opset on, GroupNormalization's scale and bias are per channel rather than per group.
_PER_CHANNEL_GROUP_NORM_OPSET = 21


@register_rule("batch_statistics", Phase.FUSE, "BatchNormalization")
def decompose_training_batch_norm(node: ir.Node, context: RewriteContext) -> None:
    """Decompose a BatchNormalization in training mode, which uses the statistics of the batch."""
    data, scale, bias = graph_utils.get_inputs(node)[:3]
    rank = get_rank(data)
    if not graph_utils.get_attribute(node, "training_mode") or not rank or data.dtype is None:
        return
    if any(map(graph_utils.has_uses, node.outputs[1:])):
        raise MatchFailure("its running mean or variance is used")
    if {data.dtype, scale.dtype, bias.dtype} != {DataType.FLOAT}:
        raise MatchFailure("its input, scale and bias are not all float32")

    spatial_axes = range(FIRST_SPATIAL_AXIS, rank)
    reduced_axes = [0, *spatial_axes]
    per_channel_shape = [-1] + [1] * len(spatial_axes)
    epsilon = np.array(graph_utils.get_attribute(node, "epsilon", DEFAULT_EPSILON), np.float32)
    mean = context.add_axes_op("ReduceMean", data, reduced_axes)
    centered = context.add_op("Sub", data, mean)
    squares = context.add_op("Mul", centered, centered)
    variance = context.add_axes_op("ReduceMean", squares, reduced_axes)
    standard_deviation = context.add_op("Sqrt", context.add_op("Add", variance, epsilon))
    normalized = context.add_op("Div", centered, standard_deviation)
    scaled = context.add_op("Mul", normalized, context.add_reshape(scale, *per_channel_shape))
    result = context.add_op("Add", scaled, context.add_reshape(bias, *per_channel_shape))
    context.replace_value(node.outputs[0], result, "the target does not support training_mode=1")


@register_rule("spell_out_group_norm", Phase.FUSE, "GroupNormalization")
def decompose_group_norm(node: ir.Node, context: RewriteContext) -> None:
    """Replace a GroupNormalization with an InstanceNormalization of its groups."""
    data, scale, bias = graph_utils.get_inputs(node)
    if data.dtype is None or not has_static_shape(data):
        return
    shape = np.array(get_dims(data), int)
    batch_size = shape[0]
    group_count = graph_utils.get_attribute(node, "num_groups")
    grouped = context.add_reshape(data, batch_size, group_count, -1)
    normalized = context.add_op(
        "InstanceNormalization",
        grouped,
        np.ones(group_count, data.dtype.numpy()),
        np.zeros(group_count, data.dtype.numpy()),
        epsilon=graph_utils.get_attribute(node, "epsilon"),
    )
    scale_count = shape[1] if context.opset >= _PER_CHANNEL_GROUP_NORM_OPSET else group_count
    normalized = context.add_reshape(normalized, batch_size, scale_count, -1)
    scaled = context.add_op("Mul", normalized, context.add_reshape(scale, -1, 1))
    shifted = context.add_op("Add", scaled, context.add_reshape(bias, -1, 1))
    result = context.add_reshape(shifted, *shape)
    reason = "the target cannot infer its output shape, and fails to load the model"
    context.replace_value(node.outputs[0], result, reason)
