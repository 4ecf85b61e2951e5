"""Fold scales, shifts and padding into the adjacent linear layer."""

from itertools import islice

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_int_list, get_scalar
from onnxsmith.graph.graph_utils import (
    get_attribute,
    get_input,
    get_inputs,
    get_producer,
    get_single_consumer,
)
from onnxsmith.graph.linear import LINEAR_OPS, LinearLayer, match_linear, match_linear_producer
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.graph.use_lists import iter_consumers
from onnxsmith.passes.patterns.affine import (
    ARITHMETIC_OPS,
    MAX_SHIFT_RATIO,
    Affine,
    AffineTerms,
    cast_constant,
    emit_affine,
    match_affine,
    match_affine_chain,
    uses_batch_statistics,
)
from onnxsmith.passes.patterns.runtime_fusions import is_part_of_runtime_fusion
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule

# The limit of a scale, its reciprocal and shift/scale in FP16, which has little range or precision.
_MAX_FLOAT16_RATIO = 8
# Other consumers of the input affect only the benefit of a fold, so a partial check suffices.
_MAX_CHECKED_CONSUMERS = 16


@register_rule("fold_batch_norm", Phase.FOLD, "BatchNormalization", exactness=Exactness.ROUNDING)
def fold_batch_norm(node: ir.Node, context: RewriteContext) -> None:
    """Fold a BatchNormalization into the preceding Conv, ConvTranspose, Gemm or MatMul.

    BatchNormalization(W·x + b) -> (s·W)·x + s·(b - mean) + beta, for s = gamma/√(variance + ε)
    """
    if uses_batch_statistics(node):
        raise MatchFailure("it is in training_mode, and uses the statistics of each batch")
    if affine := match_affine(node):
        _fold_into_preceding_layer(node, affine, context)
    if not context.reason and (layer_node := get_producer(node.inputs[0], *LINEAR_OPS)):
        raise MatchFailure(
            f"its parameters or the weights of '{layer_node.name}' are not float constants"
        )


@register_rule("fold_affine_backward", Phase.FOLD, *ARITHMETIC_OPS, exactness=Exactness.ROUNDING)
def fold_affine_backward(node: ir.Node, context: RewriteContext) -> None:
    """Fold a scalar or per-channel Mul, Div, Add or Sub into the preceding layer.

    (W·x + b)·s + t -> (s·W)·x + (s·b + t)
    """
    if affine := match_affine(node):
        _fold_into_preceding_layer(node, affine, context)


def _fold_into_preceding_layer(node: ir.Node, affine: Affine, context: RewriteContext) -> None:
    if not (layer := match_linear_producer(affine.input)):
        return
    layer_name = layer.node.name
    if not get_single_consumer(affine.input):
        raise MatchFailure(f"the output of '{layer_name}' has other consumers")
    if not (terms := affine.get_output_channel_terms(layer)):
        raise MatchFailure(f"its constant is not a scalar or per-channel vector for '{layer_name}'")
    result = emit_scaled_layer(context, layer, terms)
    reason = f"it scales and shifts the channels of '{layer_name}'"
    context.replace_value(node.outputs[0], result, reason)


def emit_scaled_layer(
    context: RewriteContext, layer: LinearLayer, terms: AffineTerms[np.ndarray]
) -> ir.Value:
    """Add a copy of `layer` whose output channels are scaled and shifted by `terms`."""
    weight: ir.Value | np.ndarray = layer.weight
    if (terms.scale != 1).any() or get_attribute(layer.node, "alpha", 1.0) != 1:
        factors = terms.scale.reshape(layer.group_count, -1, 1, 1)
        weight = _scale_weight(layer, layer.get_weight_matrix(), factors)
    bias = cast_constant(layer.get_bias_vector() * terms.scale + terms.shift, layer.dtype)
    return layer.emit_layer(context, layer.input, weight, bias)


def _scale_weight(layer: LinearLayer, matrix: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """Return `matrix`·`factors` as a weight of `layer`, multiplied in at least float32."""
    compute_dtype = np.promote_types(layer.dtype, np.float32)
    scaled_matrix = matrix * factors.astype(compute_dtype)
    return layer.pack_weight_matrix(cast_constant(scaled_matrix, layer.dtype))


@register_rule("fold_affine_forward", Phase.FOLD, *LINEAR_OPS, exactness=Exactness.ROUNDING)
def fold_affine_forward(node: ir.Node, context: RewriteContext) -> None:
    """Fold a scalar or per-channel scale and shift into the following layers.

    W·(s·x + t) + b -> (W·s)·x + (W·t + b)

    Padding zeros are not shifted, so before a padded layer only s is folded and x + t/s remains.
    """
    x = get_inputs(node)[0]
    chain = match_affine_chain(x)
    if not chain.node_count or match_linear_producer(x) or not (layer := match_linear(node)):
        return
    terms = chain.get_channel_terms(
        layer.input_channel_count, layer.trailing_axis_count, layer.rank
    )
    shape = get_dims(x)
    is_scalar = chain.scale.ndim == chain.shift.ndim == 0
    preserves_shape = is_scalar or (shape and get_dims(chain.input) == shape)
    if not terms or not preserves_shape or is_part_of_runtime_fusion(chain):
        return
    consumer_layers = map(match_linear, islice(iter_consumers(x), _MAX_CHECKED_CONSUMERS))
    feeds_only_layers = all(consumer and consumer.input is x for consumer in consumer_layers)
    if x.is_graph_output() or not feeds_only_layers:
        raise MatchFailure(f"its input '{x.name}' has consumers that are not linear layers")
    _check_precision_loss(terms, layer)
    source = chain.input
    bias = layer.get_bias_vector()
    matrix = layer.get_weight_matrix()
    if not layer.is_padded:
        bias = bias + layer.compute_constant_response(matrix, terms.shift)
    elif terms.shift.any():
        if (terms.scale == 1).all():
            raise MatchFailure("folding the shift of its input would also shift its zero padding")
        source = emit_affine(context, source, scale=1.0, shift=chain.shift / chain.scale)
    weight = _scale_weight(layer, matrix, terms.scale.reshape(layer.group_count, 1, -1, 1))
    result = layer.emit_layer(context, source, weight, cast_constant(bias, layer.dtype))
    context.replace_value(layer.output, result, "its input channels are scaled and shifted")


def _check_precision_loss(terms: AffineTerms[np.ndarray], layer: LinearLayer) -> None:
    is_float16 = layer.dtype == np.float16
    abs_scale = np.abs(terms.scale)
    max_shift_ratio = _MAX_FLOAT16_RATIO if is_float16 else MAX_SHIFT_RATIO
    if (np.abs(terms.shift) > max_shift_ratio * abs_scale).any() or not abs_scale.all():
        raise MatchFailure(
            f"the scale of its input is 0 or the shift exceeds {max_shift_ratio:g} times the "
            "scale, so folding would lose precision to cancellation"
        )
    if not is_float16:
        return
    if abs_scale.max() > _MAX_FLOAT16_RATIO or abs_scale.min() < 1 / _MAX_FLOAT16_RATIO:
        raise MatchFailure(
            f"the scale of its input is outside [1/{_MAX_FLOAT16_RATIO}, {_MAX_FLOAT16_RATIO}], "
            "so its float16 weights could overflow or underflow"
        )


@register_rule("fold_pad", Phase.FOLD, "Conv", exactness=Exactness.ROUNDING)
def fold_pad(node: ir.Node, context: RewriteContext) -> None:
    """Fold a Pad with zeros into the following Conv.

    Conv(Pad(x, p), pads=q) -> Conv(x, pads=p + q)
    """
    if not (pad := get_producer(node.inputs[0], "Pad")):
        return
    pad_sizes = get_int_list(pad, "pads", 1)
    has_axes_input = get_input(pad, 3) is not None
    if not pad_sizes or has_axes_input:
        return
    mode = get_attribute(pad, "mode", "constant")
    if mode != "constant":
        raise MatchFailure(f"'{pad.name}' has mode={mode}; Conv pads only with constant zeros")
    fill_input = get_input(pad, 2)
    fill_value = get_scalar(fill_input) if fill_input else get_attribute(pad, "value", 0.0)
    if fill_value != 0:
        raise MatchFailure(f"the constant_value of '{pad.name}' is not the constant 0")
    begin_end_sizes = np.reshape(pad_sizes, (2, -1))
    if begin_end_sizes.min() < 0:
        raise MatchFailure(f"'{pad.name}' has negative pads: {pad_sizes}")
    if begin_end_sizes[:, :2].any():
        raise MatchFailure(f"'{pad.name}' pads the batch or channel axis: {pad_sizes}")
    auto_pad = get_attribute(node, "auto_pad", "NOTSET")
    if auto_pad.startswith("SAME"):
        raise MatchFailure(f"it has auto_pad={auto_pad}, so its padding depends on the input size")
    pads = begin_end_sizes[:, 2:].ravel() + get_attribute(node, "pads", 0)
    result = context.clone_op(
        node, pad.inputs[0], *node.inputs[1:], pads=pads.tolist(), auto_pad=None
    )
    reason = f"its pads attribute can include the zero padding of '{pad.name}'"
    context.replace_value(node.outputs[0], result, reason)
