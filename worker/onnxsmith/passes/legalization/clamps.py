"""Legalization of clamps into forms that a target fuses and computes correctly."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_clamp_bounds, is_constant
from onnxsmith.passes.patterns.algebra import COMMON_FLOAT_DTYPES
from onnxsmith.passes.patterns.clamps import match_clamp
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule

_HARD_SWISH_ALPHA = 1 / 6
_DEFAULT_HARD_SIGMOID_ALPHA = 0.2
_DEFAULT_HARD_SIGMOID_BETA = 0.5
_RELU6_MAX = 6


def _make_scalar(value: float, dtype: DataType | None) -> np.ndarray:
    assert dtype is not None
    return np.array(value, dtype.numpy())


def _add_scaled_hard_sigmoid(node: ir.Node, context: RewriteContext, scale: float) -> ir.Value:
    """Compute `scale` times the HardSigmoid in `node` (a HardSigmoid or HardSwish) with a Clip."""
    data = graph_utils.get_inputs(node)[0]
    default_alpha = (
        _HARD_SWISH_ALPHA if node.op_type == "HardSwish" else _DEFAULT_HARD_SIGMOID_ALPHA
    )
    slope = scale * graph_utils.get_attribute(node, "alpha", default_alpha)
    offset = scale * graph_utils.get_attribute(node, "beta", _DEFAULT_HARD_SIGMOID_BETA)
    result = data
    # Compared in float32, where 6 times the value nearest to 1/6 rounds to 1.
    if np.float32(slope) != 1:
        result = context.add_op("Mul", result, _make_scalar(slope, data.dtype))
    result = context.add_op("Add", result, _make_scalar(offset, data.dtype))
    return context.add_clip(result, 0, scale)


@register_rule("spell_out_hard_sigmoid", Phase.FUSE, "HardSigmoid", "HardSwish")
def decompose_hard_sigmoid(node: ir.Node, context: RewriteContext) -> None:
    """Decompose HardSigmoid and HardSwish with Clip, at opsets where the target has neither."""
    if context.opset <= context.target.max_opset or not node.outputs[0].dtype:
        return
    result = _add_scaled_hard_sigmoid(node, context, scale=1)
    if node.op_type == "HardSwish":
        result = context.add_op("Mul", node.inputs[0], result)
    reason = f"the target has no kernel for {node.op_type} at opset {context.opset}"
    context.replace_value(node.outputs[0], result, reason)


@register_rule("relu6_forms", Phase.FUSE, "Clip", "HardSigmoid")
def convert_to_relu6(node: ir.Node, context: RewriteContext) -> None:
    """Replace HardSigmoid and Clip(0, 1) with a ReLU6 that is scaled by 1/6."""
    data = node.inputs[0]
    if data is None or data.dtype is None:
        return
    if node.op_type == "HardSigmoid":
        relu6 = _add_scaled_hard_sigmoid(node, context, scale=_RELU6_MAX)
    elif (clamp := match_clamp(node)) and clamp.input is data and clamp.bounds == (0, 1):
        scaled_data = context.add_op("Mul", data, _make_scalar(_RELU6_MAX, data.dtype))
        relu6 = context.add_clip(scaled_data, 0, _RELU6_MAX)
    else:
        return
    result = context.add_op("Mul", relu6, _make_scalar(1 / _RELU6_MAX, data.dtype))
    reason = "the target supports ReLU6, but not a clamp to [0, 1]"
    context.replace_value(node.outputs[0], result, reason)


@register_rule("fusable_clamp", Phase.FUSE, "Clip", "Max", "Min")
def enable_clamp_fusion(node: ir.Node, context: RewriteContext) -> None:
    """Convert a clamp after a Conv or pool to a form that fuses: Relu, or Clip with both bounds."""
    clamp = match_clamp(node)
    if clamp is None:
        return
    data = clamp.input
    layer = graph_utils.get_producer(data, *context.target.clamp_fusing_op_types)
    if layer is None or not graph_utils.get_single_consumer(data):
        return
    if clamp.bounds == (0, np.inf):
        result = context.add_op("Relu", data)
        context.replace_value(node.outputs[0], result, "the target fuses it as a Relu")
        return
    assert data.dtype is not None
    lower_bound = max(clamp.lower_bound, float(data.dtype.min))
    upper_bound = min(clamp.upper_bound, float(data.dtype.max))
    has_constant_bounds = all(map(is_constant, graph_utils.get_inputs(node)[1:]))
    has_finite_bounds = clamp.bounds == (lower_bound, upper_bound)
    if node.op_type == "Clip" and has_constant_bounds and has_finite_bounds:
        return
    result = context.add_clip(data, lower_bound, upper_bound)
    reason = "the target fuses a Clip, and misreads an omitted bound"
    context.replace_value(node.outputs[0], result, reason)


@register_rule("unfusable_clamp", Phase.FUSE, "Clip", "Relu")
def prevent_clamp_fusion(node: ir.Node, context: RewriteContext) -> None:
    """Replace a clamp with Max and Min where fusing it into the preceding Conv or pool fails."""
    if node.outputs[0].dtype not in COMMON_FLOAT_DTYPES or not (bounds := get_clamp_bounds(node)):
        return
    data = graph_utils.get_inputs(node)[0]
    layer = graph_utils.get_producer(data, *context.target.clamp_fusing_op_types)
    if layer is None:
        return
    lower_bound, upper_bound = bounds
    if lower_bound >= upper_bound:
        reason = f"the target cannot fuse a clamp with min={lower_bound} >= max={upper_bound}"
    elif not graph_utils.get_single_consumer(data):
        reason = f"some builds fuse it although '{layer.name}' has another consumer, and then fail"
    else:
        return
    result = data
    for op_type, bound in (("Max", lower_bound), ("Min", upper_bound)):
        if np.isfinite(bound):
            result = context.add_op(op_type, result, _make_scalar(bound, result.dtype))
    context.replace_value(node.outputs[0], result, reason)
