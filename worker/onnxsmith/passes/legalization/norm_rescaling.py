"""Rescaling of norms whose squares leave the range of FP16."""

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_scalar
from onnxsmith.numerics.formats import FP16
from onnxsmith.passes.legalization.observed_ranges import RESCALED_ABS_MAX, get_abs_max
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule

# Squares are rescaled if their largest magnitude is outside this range.
_MIN_SQUARE_ABS_MAX = RESCALED_ABS_MAX * FP16.min_normal
_MAX_SQUARE_ABS_MAX = FP16.max_value / 4


class _DecomposedNorm(NamedTuple):
    """The operand of a Sqrt, in the form reduce(data ** 2) + epsilon."""

    data: ir.Value
    square_node: ir.Node
    reduction_node: ir.Node
    # None if there is no Add.
    epsilon: float | None


@register_rule("rescale_squares", Phase.FUSE, "LpPool", "ReduceL2", "Sqrt")
def rescale_norm_input(node: ir.Node, context: RewriteContext) -> None:
    """Scale the input of a norm by a power of two where its squares leave the range of FP16.

    sqrt(mean(x²) + epsilon) = sqrt(mean((c * x)²) + c² * epsilon) / c
    """
    if node.op_type == "Sqrt":
        _rescale_decomposed_norm(node, context)
    else:
        _rescale_norm_op(node, context)


def _select_input_scale(square_abs_max: float, epsilon: float = 0) -> float | None:
    """Return the scale for the input of a norm, or None if its squares need none."""
    if not 0 < square_abs_max < math.inf:
        return None
    if _MIN_SQUARE_ABS_MAX < square_abs_max < _MAX_SQUARE_ABS_MAX:
        return None
    square_exponent = math.log2(RESCALED_ABS_MAX / max(square_abs_max, epsilon))
    return float(2.0 ** round(square_exponent / 2))


def _format_reason(square_abs_max: float) -> str:
    return f"its squares reach {square_abs_max:.3g}, and the target computes in FP16"


def _rescale_norm_op(node: ir.Node, context: RewriteContext) -> None:
    norm_order = graph_utils.get_attribute(node, "p", 2)
    power_abs_max = get_abs_max(node.outputs[0]) ** norm_order
    scale = _select_input_scale(power_abs_max)
    if not scale:
        return
    scale **= 2 / norm_order
    scaled_data = context.add_op("Mul", node.inputs[0], np.array(scale, np.float32))
    scaled_norm = context.rebuild_node(node, scaled_data, *node.inputs[1:])
    result = context.add_op("Div", scaled_norm, np.array(scale, np.float32))
    context.replace_value(node.outputs[0], result, _format_reason(power_abs_max))


def _match_decomposed_norm(sqrt_node: ir.Node) -> _DecomposedNorm | None:
    reduced = graph_utils.get_inputs(sqrt_node)[0]
    epsilon = None
    if add_node := graph_utils.get_producer(reduced, "Add"):
        reduced, epsilon_value = sorted(
            graph_utils.get_inputs(add_node), key=lambda value: get_scalar(value) is not None
        )
        epsilon = get_scalar(epsilon_value)
        if epsilon is None or epsilon_value.shape:
            return None
    reduction_node = graph_utils.get_producer(reduced, "ReduceMean", "ReduceSum")
    if reduction_node is None:
        return None
    square_node = graph_utils.get_producer(reduction_node.inputs[0], "Mul", "Pow")
    if square_node is None:
        return None
    data, operand = graph_utils.get_inputs(square_node)
    is_square = operand is data if square_node.op_type == "Mul" else get_scalar(operand) == 2
    return _DecomposedNorm(data, square_node, reduction_node, epsilon) if is_square else None


def _rescale_decomposed_norm(sqrt_node: ir.Node, context: RewriteContext) -> None:
    norm = _match_decomposed_norm(sqrt_node)
    if norm is None:
        return
    square_abs_max = max(
        get_abs_max(norm.reduction_node.outputs[0]), get_abs_max(norm.square_node.outputs[0])
    )
    scale = _select_input_scale(square_abs_max, norm.epsilon or 0)
    if not scale:
        return
    scaled_data = context.add_op("Mul", norm.data, np.array(scale, np.float32))
    square_inputs = [
        scaled_data if value is norm.data else value for value in norm.square_node.inputs
    ]
    squares = context.rebuild_node(norm.square_node, *square_inputs)
    reduced = context.rebuild_node(norm.reduction_node, squares, *norm.reduction_node.inputs[1:])
    if norm.epsilon is not None:
        reduced = context.add_op("Add", reduced, np.array(norm.epsilon * scale**2, np.float32))
    scaled_norm = context.rebuild_node(sqrt_node, reduced)

    reason = _format_reason(square_abs_max)
    div_node = graph_utils.get_single_consumer(sqrt_node.outputs[0], "Div")
    if div_node and div_node.inputs[0] is norm.data:
        # The scale cancels in data / norm.
        result = context.rebuild_node(div_node, scaled_data, scaled_norm)
        context.replace_value(div_node.outputs[0], result, reason)
    else:
        result = context.add_op("Div", scaled_norm, np.array(scale, np.float32))
        context.replace_value(sqrt_node.outputs[0], result, reason)
