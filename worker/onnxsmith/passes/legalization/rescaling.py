"""Rewrites that keep tensors in the range of FP16, for targets that compute float32 in FP16."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_int_list
from onnxsmith.graph.metadata import MetadataKey
from onnxsmith.passes.legalization.observed_ranges import (
    ABS_MAX,
    compute_range_scale,
    get_abs_max,
    is_in_fp16_range,
)
from onnxsmith.passes.patterns.affine import DEFAULT_EPSILON
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule
from onnxsmith.targets.load_time_folding import is_folded


class _ScaledValue(NamedTuple):
    """A value that equals an original tensor multiplied by `scale`."""

    value: ir.Value
    scale: float


class _NodeScales(NamedTuple):
    # The scale of each leading input. The remaining inputs are unchanged.
    input_scales: list[float]
    output_scale: float


# On a node: requests the rules of this module, with the reason.
RANGE_VIOLATION = MetadataKey[str]("range_violation")
# On the output of a Mul that undoes a scale: the value before that Mul.
_SCALED_SOURCE = MetadataKey[_ScaledValue]("scaled_source")

# Positively homogeneous in the first input: f(c * x) = c * f(x) for c > 0.
_UNARY_HOMOGENEOUS_OPS = (
    "Abs AveragePool DepthToSpace Expand Flatten Gather GlobalAveragePool GlobalMaxPool Identity "
    "LeakyRelu MaxPool Neg PRelu ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize "
    "Slice Squeeze Tile Transpose Unsqueeze".split()
)
# Positively homogeneous in all inputs together: f(c * x, c * y) = c * f(x, y).
_VARIADIC_HOMOGENEOUS_OPS = ("Add", "Clip", "Concat", "Max", "Mean", "Min", "Sub", "Sum")
_PRODUCT_OPS = ("Conv", "ConvTranspose", "Div", "Gemm", "MatMul", "Mul")
_SCALE_INVARIANT_OPS = ("InstanceNormalization", "LayerNormalization")
# FP16 represents both 2**14 and 2**-14 as normal numbers, so one Mul can apply either.
_MAX_EXPONENT_PER_MUL = 14
# A tensor that needs more than two such steps is not rescaled.
_MAX_SCALE_EXPONENT = 2 * _MAX_EXPONENT_PER_MUL


@register_rule("log_sum_exp", Phase.FUSE, "Log")
def fuse_log_sum_exp(node: ir.Node, context: RewriteContext) -> None:
    """Replace log(sum(exp(x))) with ReduceLogSumExp where the exponentials overflow FP16."""
    sum_node = graph_utils.get_producer(node.inputs[0], "ReduceSum")
    if sum_node is None:
        return
    exp_node = graph_utils.get_producer(sum_node.inputs[0], "Exp")
    axes = get_int_list(sum_node, "axes", 1)
    reason = RANGE_VIOLATION.get(sum_node)
    if exp_node is None or not axes or not reason:
        return
    data = graph_utils.get_inputs(exp_node)[0]
    keepdims = graph_utils.get_attribute(sum_node, "keepdims")
    result = context.add_axes_op("ReduceLogSumExp", data, axes, keepdims=keepdims)
    context.replace_value(node.outputs[0], result, reason)


@register_rule(
    "rescale_range",
    Phase.FUSE,
    *_UNARY_HOMOGENEOUS_OPS,
    *_VARIADIC_HOMOGENEOUS_OPS,
    *_PRODUCT_OPS,
    *_SCALE_INVARIANT_OPS,
)
def rescale_tensors(node: ir.Node, context: RewriteContext) -> None:
    """Scale tensors outside the range of FP16 by a power of two, until the values fit again.

    Each rewritten node is followed by a Mul that undoes the scale. The next node reads the input
    of that Mul, so only the last Mul of a chain remains.
    """
    reason = RANGE_VIOLATION.get(node)
    if not reason or len(graph_utils.get_outputs(node)) > 1:
        return
    output_abs_max = get_abs_max(node.outputs[0])
    if not math.isfinite(sum(map(get_abs_max, graph_utils.get_inputs(node)), output_abs_max)):
        return
    input_scales, output_scale = _select_node_scales(node, output_abs_max)
    if set(input_scales) == {1} or abs(math.log2(output_scale)) > _MAX_SCALE_EXPONENT:
        return

    inputs = list(node.inputs)
    for index, (value, scale) in enumerate(zip(node.inputs, input_scales, strict=False)):
        if value is not None:
            inputs[index] = _add_scaling(value, scale, context)
    attributes = {}
    if node.op_type in _SCALE_INVARIANT_OPS:
        epsilon = graph_utils.get_attribute(node, "epsilon", DEFAULT_EPSILON)
        attributes["epsilon"] = epsilon * input_scales[0] ** 2
    scaled_output = context.inherit_name(node, context.clone_op(node, *inputs, **attributes))
    result = _add_scaling(scaled_output, 1 / output_scale, context)
    ABS_MAX.set(result, output_abs_max)
    if output_scale != 1:
        _SCALED_SOURCE.set(result, _ScaledValue(scaled_output, output_scale))
    context.replace_value(node.outputs[0], result, reason)


def _get_scaled_source(value: ir.Value) -> _ScaledValue:
    return _SCALED_SOURCE.get(value, _ScaledValue(value, 1.0))


def _select_scale(values: list[ir.Value], abs_max: float) -> float:
    """Return a scale that brings `abs_max` into range, preferring one that `values` already use."""
    if is_in_fp16_range(abs_max):
        return 1.0
    for value in values:
        existing_scale = _get_scaled_source(value).scale
        if is_in_fp16_range(abs_max * existing_scale):
            return existing_scale
    return compute_range_scale(abs_max)


def _select_node_scales(node: ir.Node, output_abs_max: float) -> _NodeScales:
    if node.op_type in _PRODUCT_OPS:
        return _select_product_scales(node, output_abs_max)
    inputs = graph_utils.get_inputs(node)
    if node.op_type in _SCALE_INVARIANT_OPS:
        return _NodeScales([_select_scale(inputs[:1], get_abs_max(inputs[0]))], 1.0)
    is_unary = node.op_type in _UNARY_HOMOGENEOUS_OPS
    # The bounds of a Clip are scaled too, but do not determine the scale.
    data_inputs = inputs[:1] if is_unary or node.op_type == "Clip" else inputs
    scale = _select_scale(data_inputs, max(output_abs_max, *map(get_abs_max, data_inputs)))
    scaled_input_count = 1 if is_unary else len(node.inputs)
    return _NodeScales([scale] * scaled_input_count, scale)


def _select_product_scales(node: ir.Node, output_abs_max: float) -> _NodeScales:
    """Select scales for both operands of a product or quotient. A bias gets the output's scale."""
    left, right = graph_utils.get_inputs(node)[:2]
    is_division = node.op_type == "Div"
    right_exponent = -1 if is_division else 1
    left_abs_max = get_abs_max(left)
    right_abs_max = get_abs_max(right)
    left_scale = _select_scale([left], left_abs_max)
    right_scale = _select_scale([right], right_abs_max)
    scaled_output_abs_max = output_abs_max * left_scale * right_scale**right_exponent
    if not is_in_fp16_range(scaled_output_abs_max):
        correction = compute_range_scale(scaled_output_abs_max)
        # The larger operand is scaled down, or the smaller one up, since it has more headroom.
        is_right_larger = left_abs_max * left_scale < right_abs_max * right_scale
        is_downscale = correction < 1
        if not is_division and is_right_larger == is_downscale:
            right_scale *= correction
        else:
            left_scale *= correction
    output_scale = left_scale * right_scale**right_exponent
    return _NodeScales([left_scale, right_scale, output_scale], output_scale)


def _add_scaling(value: ir.Value, scale: float, context: RewriteContext) -> ir.Value:
    """Return `value * scale`, computed from the scaled source of `value` if it has one."""
    if scale == 1:
        return value
    source = _get_scaled_source(value)
    exponent = round(math.log2(scale / source.scale))
    # The runtime folds the Mul of a constant at load time, in FP32.
    mul_count = 1 if is_folded(source.value) else math.ceil(abs(exponent) / _MAX_EXPONENT_PER_MUL)
    result = source.value
    for mul_index in range(mul_count):
        # These exponents differ by at most 1, and sum to `exponent`.
        partial_exponent = (exponent + mul_index) // mul_count
        result = context.add_op("Mul", result, np.array(2.0**partial_exponent, np.float32))
    return result
