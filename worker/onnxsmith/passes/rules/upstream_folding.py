"""Fold a scale or shift into a linear layer that is several nodes upstream."""

import math

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.graph_utils import (
    get_input,
    get_inputs,
    get_op_name,
    get_producer,
    get_single_consumer,
)
from onnxsmith.graph.linear import match_linear_producer
from onnxsmith.graph.op_types import LAYOUT_OPS, RESHAPE_OPS
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.passes.patterns.affine import AFFINE_OPS, Affine, match_affine
from onnxsmith.passes.patterns.layout import find_source_axes, get_permutation
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, Phase, register_rule
from onnxsmith.passes.rules.weight_folding import emit_scaled_layer

_MAX_LAYER_DISTANCE = 8


@register_rule("fold_affine_upstream", Phase.FOLD, *AFFINE_OPS, exactness=Exactness.ROUNDING)
def fold_affine_upstream(node: ir.Node, context: RewriteContext) -> None:
    """Fold a scale or shift into an upstream layer, across Reshapes, Transposes and products.

    For example, the scale of the attention scores goes into the query weights:
    ((x·W) @ Kᵀ)·s -> (x·(W·s)) @ Kᵀ
    """
    affine = match_affine(node)
    # In FP16, the scale may be what keeps the intermediate values in range.
    if affine is None or affine.input.dtype == ir.DataType.FLOAT16:
        return
    shape = get_dims(affine.input)
    preserves_shape = affine.get_scalar_terms() or (shape and shape == get_dims(node.outputs[0]))
    if preserves_shape and (result := _fold_into_producer(affine, context, _MAX_LAYER_DISTANCE)):
        reason = "it scales or shifts the output of an upstream layer"
        context.replace_value(node.outputs[0], result, reason)


def _fold_into_producer(
    affine: Affine, context: RewriteContext, max_distance: int
) -> ir.Value | None:
    """Rebuild the producers of `affine.input` with weights that include `affine`."""
    node = affine.input.producer()
    if node is None or max_distance == 0 or not get_single_consumer(affine.input):
        return None
    if layer := match_linear_producer(affine.input):
        terms = affine.get_output_channel_terms(layer)
        if terms is None or not get_single_consumer(layer.weight):
            return None
        result = emit_scaled_layer(context, layer, terms)
        new_layer_node = next(added for added in context.nodes if added.op_type == layer.op_type)
        context.inherit_name(layer.node, new_layer_node.outputs[0])
        return result
    for input_index, input_affine in _commute_affine(node, affine).items():
        if source := _fold_into_producer(input_affine, context, max_distance - 1):
            inputs = list(node.inputs)
            inputs[input_index] = source
            return context.rebuild_node(node, *inputs)
    return None


def _commute_affine(node: ir.Node, affine: Affine) -> dict[int, Affine]:
    """Return, by input index, each transform of one input that equals `affine` after `node`."""
    op_name = get_op_name(node)
    inputs = get_inputs(node)
    if any(get_producer(value, "DequantizeLinear") for value in inputs):
        return {}
    if terms := affine.get_scalar_terms():
        scale = np.array(terms.scale)
        shift = np.array(terms.shift)
        if op_name in ("MatMul", "Mul") and terms.shift == 0 and inputs[0] is not inputs[1]:
            return {index: Affine(value, scale, shift) for index, value in enumerate(inputs)}
        if op_name in LAYOUT_OPS:
            return {0: Affine(inputs[0], scale, shift)}
        return {}

    output_shape = get_dims(affine.input)
    input_shape = get_dims(get_input(node, 0))
    if output_shape is None or input_shape is None:
        return {}
    unit_shape = (1,) * len(output_shape)
    term_shape = np.broadcast_shapes(unit_shape, affine.scale.shape, affine.shift.shape)
    scale = np.broadcast_to(affine.scale, term_shape)
    shift = np.broadcast_to(affine.shift, term_shape)
    if op_name == "Transpose" and (permutation := get_permutation(node)):
        inverse = np.argsort(permutation)
        return {0: Affine(inputs[0], scale.transpose(*inverse), shift.transpose(*inverse))}
    varying_axes = [axis for axis, size in enumerate(term_shape) if size > 1]
    if op_name not in RESHAPE_OPS or len(varying_axes) != 1:
        return {}
    source_axes = find_source_axes(input_shape, output_shape, varying_axes[0])
    source_shape = [scale.size if axis in source_axes else 1 for axis in range(len(input_shape))]
    if math.prod(source_shape) != scale.size:
        return {}
    return {0: Affine(inputs[0], scale.reshape(source_shape), shift.reshape(source_shape))}
