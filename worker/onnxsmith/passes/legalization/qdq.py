"""Legalization of Q/DQ nodes that a target does not support or computes incorrectly."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_constant, get_scalar
from onnxsmith.graph.symbolic_dims import get_rank
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import MatchFailure, Phase, register_rule

QUANTIZED_DTYPES = (DataType.INT8, DataType.UINT8, DataType.INT16, DataType.UINT16)
_SIGN_BIT = 0x80


class PerTensorParameters(NamedTuple):
    scale: float
    zero_point: float


def get_per_tensor_parameters(node: ir.Node) -> PerTensorParameters | None:
    """Return the parameters of a Q/DQ node, if they are scalars with a positive float32 scale."""
    scale_input = node.inputs[1]
    if scale_input is None or scale_input.dtype != DataType.FLOAT:
        return None
    scale = get_scalar(scale_input)
    zero_point_input = graph_utils.get_input(node, 2)
    zero_point = 0.0 if zero_point_input is None else get_scalar(zero_point_input)
    if scale is None or zero_point is None:
        return None
    return PerTensorParameters(scale, zero_point) if scale > 0 else None


def _make_float32(value: float) -> np.ndarray:
    return np.array(value, np.float32)


@register_rule("quantize_in_floats", Phase.FUSE, "DequantizeLinear")
def decompose_qdq_pair(node: ir.Node, context: RewriteContext) -> None:
    """Replace a QuantizeLinear and the following DequantizeLinear with float operators."""
    quantize_node = graph_utils.get_producer(node.inputs[0], "QuantizeLinear")
    if quantize_node is None:
        return
    data = graph_utils.get_inputs(quantize_node)[0]
    dtype = quantize_node.outputs[0].dtype
    quantize_parameters = get_per_tensor_parameters(quantize_node)
    dequantize_parameters = get_per_tensor_parameters(node)
    if not quantize_parameters or not dequantize_parameters:
        raise MatchFailure("its scale is not a scalar float32 constant")
    if dtype is None or dtype not in QUANTIZED_DTYPES:
        raise MatchFailure("its quantized type is not an 8-bit or 16-bit integer")
    if {data.dtype, node.outputs[0].dtype} != {DataType.FLOAT}:
        raise MatchFailure("its input and output are not both float32")

    zero_point = quantize_parameters.zero_point
    scaled = context.add_op("Div", data, _make_float32(quantize_parameters.scale))
    saturated = context.add_clip(scaled, dtype.min - zero_point, dtype.max - zero_point)
    rounded = _add_round_half_to_even(saturated, context)
    if zero_point_shift := zero_point - dequantize_parameters.zero_point:
        rounded = context.add_op("Add", rounded, _make_float32(zero_point_shift))
    result = context.add_op("Mul", rounded, _make_float32(dequantize_parameters.scale))
    context.replace_value(node.outputs[0], result, "QuantizeLinear would fall back to the CPU")


def _add_round_half_to_even(value: ir.Value, context: RewriteContext) -> ir.Value:
    """Round `value` as max(ceil(x - 1/2), 2 * floor(x/2 + 1/4)).

    The first term rounds ties down. The second exceeds it only at a tie whose upper neighbor is
    even.
    """
    decremented = context.add_op("Sub", value, _make_float32(0.5))
    rounded_half_down = context.add_op("Ceil", decremented)
    halved = context.add_op("Mul", value, _make_float32(0.5))
    floored_half = context.add_op("Floor", context.add_op("Add", halved, _make_float32(0.25)))
    even_candidate = context.add_op("Add", floored_half, floored_half)
    return context.add_op("Max", rounded_half_down, even_candidate)


@register_rule("signed_dequantize", Phase.FUSE, "DequantizeLinear")
def replace_uint8_dequantize(node: ir.Node, context: RewriteContext) -> None:
    """Replace a uint8 DequantizeLinear whose input may be below its zero point."""
    data = graph_utils.get_inputs(node)[0]
    zero_point_input = graph_utils.get_input(node, 2)
    if data.dtype != DataType.UINT8 or zero_point_input is None:
        return
    zero_point = get_constant(zero_point_input)
    if zero_point is not None and not zero_point.any():
        return
    weight = get_constant(data)
    is_float32 = node.outputs[0].dtype == DataType.FLOAT
    if weight is not None and zero_point is not None:
        signed_weight = context.add_constant(_convert_to_int8(weight), f"{data.name}/int8")
        signed_zero_point = _convert_to_int8(zero_point)
        result = context.rebuild_node(node, signed_weight, node.inputs[1], signed_zero_point)
    elif is_float32 and (parameters := get_per_tensor_parameters(node)):
        float_data = context.add_cast(data, DataType.FLOAT)
        centered = context.add_op("Sub", float_data, _make_float32(parameters.zero_point))
        result = context.add_op("Mul", centered, _make_float32(parameters.scale))
    else:
        raise MatchFailure("its input is not constant, and its scale is not a scalar float32")
    reason = "one backend of the target dequantizes uint8 incorrectly below the zero point"
    context.replace_value(node.outputs[0], result, reason)


def _convert_to_int8(array: np.ndarray) -> np.ndarray:
    """Subtract 128 from a uint8 array by flipping the top bit."""
    return np.asarray(array ^ _SIGN_BIT).view(np.int8)


@register_rule("dequantize_at_load", Phase.FUSE, "DequantizeLinear")
def decompose_weight_dequantize(node: ir.Node, context: RewriteContext) -> None:
    """Dequantize a weight with Cast, Sub and Mul where the target misapplies per-channel scales.

    The runtime folds these nodes at load time, so the weight stays quantized in the file.
    """
    output_dtype = node.outputs[0].dtype
    if output_dtype is None or not (issue := context.target.find_known_issue(node)):
        return
    weight, scale = graph_utils.get_inputs(node)[:2]
    rank = get_rank(weight) or 1
    axis = graph_utils.get_attribute(node, "axis", 1) % rank
    per_channel_shape = [-1] + [1] * (rank - 1 - axis)

    result = context.add_cast(weight, DataType.FLOAT)
    zero_point = graph_utils.get_input(node, 2)
    zero_point_array = get_constant(zero_point)
    if zero_point is not None and (zero_point_array is None or zero_point_array.any()):
        zero_point = context.add_cast(zero_point, DataType.FLOAT)
        result = context.add_op("Sub", result, context.add_reshape(zero_point, *per_channel_shape))
    if scale.dtype != DataType.FLOAT:
        scale = context.add_cast(scale, DataType.FLOAT)
    result = context.add_op("Mul", result, context.add_reshape(scale, *per_channel_shape))
    if output_dtype != DataType.FLOAT:
        result = context.add_cast(result, output_dtype)
    context.replace_value(node.outputs[0], result, issue)
