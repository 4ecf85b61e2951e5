"""Recompose global average pooling, and move arithmetic after average pooling."""

import onnx_ir as ir

from onnxsmith.graph.graph_utils import get_attribute, get_inputs, get_single_consumer
from onnxsmith.graph.symbolic_dims import get_dims, get_rank
from onnxsmith.passes.patterns.affine import emit_affine, match_affine_chain
from onnxsmith.passes.patterns.algebra import COMMON_FLOAT_DTYPES
from onnxsmith.passes.patterns.reductions import get_reduced_axes
from onnxsmith.passes.patterns.runtime_fusions import is_part_of_runtime_fusion
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, Phase, register_rule


@register_rule("global_pool", Phase.RESHAPE, "ReduceMean", exactness=Exactness.ROUNDING)
def convert_mean_to_global_pool(node: ir.Node, context: RewriteContext) -> None:
    """Replace a ReduceMean over the height and width of an image with GlobalAveragePool.

    ReduceMean(x, axes=[2, 3]) -> GlobalAveragePool(x), followed by Flatten if keepdims=0
    """
    x = get_inputs(node)[0]
    if get_rank(x) != 4 or get_reduced_axes(node) != (2, 3) or x.dtype not in COMMON_FLOAT_DTYPES:
        return
    result = context.add_op("GlobalAveragePool", x)
    if not get_attribute(node, "keepdims", 1):
        result = context.add_op("Flatten", result)
    context.replace_value(node.outputs[0], result, "it averages over height and width")


@register_rule(
    "pool_before_affine",
    Phase.FOLD,
    "AveragePool",
    "GlobalAveragePool",
    exactness=Exactness.ROUNDING,
)
def move_affine_after_pool(node: ir.Node, context: RewriteContext) -> None:
    """Move a per-channel scale and shift after an average pool, where there are fewer elements.

    AveragePool(x·s + t) -> AveragePool(x)·s + t
    """
    x = get_inputs(node)[0]
    chain = match_affine_chain(x)
    shape = get_dims(x)
    if not chain.node_count or not get_single_consumer(x):
        return
    if shape is None or get_dims(chain.input) != shape:
        return
    # The zeros of the padding would be shifted too.
    if get_attribute(node, "count_include_pad", 0) and chain.shift.any():
        return
    if is_part_of_runtime_fusion(chain):
        return
    channel_count = shape[1] if isinstance(shape[1], int) else 1
    if chain.get_channel_terms(channel_count, trailing_axis_count=len(shape) - 2, rank=len(shape)):
        pooled = context.clone_op(node, chain.input)
        result = emit_affine(context, pooled, chain.scale, chain.shift)
        reason = "a per-channel scale and shift commutes with averaging"
        context.replace_value(node.outputs[0], result, reason)
