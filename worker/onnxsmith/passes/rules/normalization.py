"""Recompose LayerNormalization, RMSNormalization and Softmax from reductions."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_constant
from onnxsmith.graph.graph_utils import (
    get_input,
    get_inputs,
    get_outputs,
    get_producer,
    get_single_consumer,
)
from onnxsmith.graph.symbolic_dims import get_dims, get_rank
from onnxsmith.passes.patterns.affine import ARITHMETIC_OPS, cast_constant, match_affine
from onnxsmith.passes.patterns.algebra import COMMON_FLOAT_DTYPES
from onnxsmith.passes.patterns.normalization import Norm, match_norm
from onnxsmith.passes.patterns.reductions import Reduction, has_keepdims_shape, match_reduction
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule
from onnxsmith.targets.node_queries import SINGLE_AXIS_SOFTMAX_OPSET

_MIN_OPSETS = {"LayerNormalization": 17, "RMSNormalization": 23}


@register_rule("layer_norm", Phase.RECOMPOSE, "Div", "Mul", exactness=Exactness.ROUNDING)
def recompose_layer_norm(node: ir.Node, context: RewriteContext) -> None:
    """Recompose LayerNormalization and RMSNormalization over the trailing axes.

    (x - mean(x))/√(variance(x) + epsilon)·scale + shift -> LayerNormalization(x, scale, shift)
    x/√(mean(x²) + epsilon)·scale -> RMSNormalization(x, scale)
    """
    if (norm := match_norm(node)) and _normalizes_trailing_axes(norm):
        _replace_norm(norm, context)


@register_rule(
    "layer_norm_across",
    Phase.RECOMPOSE,
    "Div",
    "Mul",
    exactness=Exactness.ROUNDING,
    requires_benchmark=True,
)
def recompose_transposed_layer_norm(node: ir.Node, context: RewriteContext) -> None:
    """Recompose a normalization over non-trailing axes, between two Transposes.

    The patterns are those of `layer_norm`. The first Transpose moves the normalized axes last.
    """
    if (norm := match_norm(node)) and not _normalizes_trailing_axes(norm):
        _replace_norm(norm, context)


def _normalizes_trailing_axes(norm: Norm) -> bool:
    return norm.axes[0] + len(norm.axes) == get_rank(norm.x)


def _expand_parameter(array: np.ndarray, norm: Norm) -> np.ndarray:
    """Broadcast the scale or shift `array` to the shape of the normalized axes."""
    broadcast_shape = []
    for axis, size in enumerate(get_dims(norm.x) or ()):
        if axis not in norm.axes:
            broadcast_shape.append(1)
        elif isinstance(size, int):
            broadcast_shape.append(size)
        else:
            raise MatchFailure(f"the normalized axis {axis} has a dynamic size")
    assert norm.x.dtype is not None
    normalized_shape = [broadcast_shape[axis] for axis in norm.axes]
    expanded = np.broadcast_to(array, broadcast_shape).reshape(normalized_shape)
    return cast_constant(expanded, norm.x.dtype.numpy())


def _replace_norm(norm: Norm, context: RewriteContext) -> None:
    op_type = "LayerNormalization" if norm.is_centered else "RMSNormalization"
    parameters = [_expand_parameter(norm.scale, norm)]
    if norm.is_centered:
        parameters.append(_expand_parameter(norm.shift, norm))
    context.require_opset(op_type, _MIN_OPSETS[op_type])
    batch_axes = [axis for axis in range(get_rank(norm.x) or 0) if axis not in norm.axes]
    permutation = [*batch_axes, *norm.axes]
    x = context.add_transpose(norm.x, permutation)
    result = context.add_op(op_type, x, *parameters, axis=-len(norm.axes), epsilon=norm.epsilon)
    result = context.add_transpose(result, np.argsort(permutation))
    context.replace_value(norm.output, result, f"the pattern computes {op_type}")


@register_rule("fold_into_layer_norm", Phase.FOLD, *ARITHMETIC_OPS, exactness=Exactness.ROUNDING)
def fold_affine_into_layer_norm(node: ir.Node, context: RewriteContext) -> None:
    """Fold a scale or shift into the preceding LayerNormalization.

    LayerNormalization(x, gamma, beta)·s + t -> LayerNormalization(x, gamma·s, beta·s + t)
    """
    if not (affine := match_affine(node)):
        return
    norm = get_producer(affine.input, "LayerNormalization")
    if not norm or not get_single_consumer(affine.input) or len(get_outputs(norm)) > 1:
        return
    gamma = get_constant(norm.inputs[1])
    beta_input = get_input(norm, 2)
    beta = np.array(0.0) if beta_input is None else get_constant(beta_input)
    if gamma is None or beta is None:
        return
    shape = np.broadcast_shapes(gamma.shape, beta.shape, affine.scale.shape, affine.shift.shape)
    if shape != gamma.shape:
        return
    folded_gamma = np.broadcast_to(gamma * affine.scale, shape)
    folded_beta = np.broadcast_to(beta * affine.scale + affine.shift, shape)
    parameters = [cast_constant(array, gamma.dtype) for array in (folded_gamma, folded_beta)]
    result = context.clone_op(norm, norm.inputs[0], *parameters)
    reason = f"it scales and shifts the channels of '{norm.name}'"
    context.replace_value(node.outputs[0], result, reason)


@register_rule("softmax", Phase.RECOMPOSE, "Div", exactness=Exactness.APPROXIMATE_TAILS)
def recompose_softmax(node: ir.Node, context: RewriteContext) -> None:
    """Replace a decomposed softmax with Softmax.

    e/ReduceSum(e) -> Softmax(x), where e is Exp(x) or Exp(x - ReduceMax(x))
    """
    numerator, denominator = get_inputs(node)
    exp = get_producer(numerator, "Exp")
    reduction = match_reduction(denominator, "ReduceSum")
    if not exp or not reduction or reduction.input is not numerator:
        return
    if not has_keepdims_shape(denominator, reduction):
        return
    logits = get_inputs(exp)[0]
    if len(reduction.axes) > 1 or logits.dtype not in COMMON_FLOAT_DTYPES:
        return
    (axis,) = reduction.axes
    if context.opset < SINGLE_AXIS_SOFTMAX_OPSET and axis + 1 != get_rank(logits):
        return
    if subtraction := get_producer(logits, "Sub"):
        source, maximum = get_inputs(subtraction)
        expected = Reduction(source, reduction.axes)
        is_maximum = match_reduction(maximum, "ReduceMax") == expected
        if is_maximum and has_keepdims_shape(maximum, expected):
            logits = source
    result = context.add_op("Softmax", logits, axis=axis)
    context.replace_value(node.outputs[0], result, "the pattern computes Softmax")
