"""Remove redundant nodes from models that already contain QuantizeLinear and DequantizeLinear."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_constant, get_scalar
from onnxsmith.graph.graph_utils import (
    get_attribute,
    get_input,
    get_inputs,
    get_op_name,
    get_producer,
)
from onnxsmith.passes.patterns.clamps import Clamp, match_clamp
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule

_QUANTIZED_DTYPES = (ir.DataType.INT8, ir.DataType.UINT8, ir.DataType.INT16, ir.DataType.UINT16)
_SCALE_INDEX = 1
_ZERO_POINT_INDEX = 2
_GRANULARITY_DEFAULTS = {"axis": 1, "block_size": 0}


@register_rule(
    "clamp_before_quantizer", Phase.CANONICALIZE, "Clip", "Relu", exactness=Exactness.EXACT
)
def eliminate_clamp_before_quantizer(node: ir.Node, context: RewriteContext) -> None:
    """Remove a Clip or Relu whose bounds contain the range of the following QuantizeLinear.

    QuantizeLinear(Clip(x, min, max)) -> QuantizeLinear(x), if min and max both saturate
    """
    output = node.outputs[0]
    consumers = output.consumers()
    consumer_ops = {get_op_name(consumer) for consumer in consumers}
    if output.is_graph_output() or consumer_ops != {"QuantizeLinear"}:
        return
    if not (clamp := match_clamp(node)):
        return
    for quantizer in consumers:
        if quantizer.inputs[0] is not output or not _saturates_at_bounds(quantizer, clamp):
            raise MatchFailure(
                f"the quantization range of '{quantizer.name}' is not known to lie within "
                f"its bounds [{clamp.lower_bound:g}, {clamp.upper_bound:g}]"
            )
    reason = "the following QuantizeLinear saturates within its bounds"
    context.replace_value(output, clamp.input, reason)


def _saturates_at_bounds(quantizer: ir.Node, clamp: Clamp) -> bool:
    scale = get_constant(quantizer.inputs[_SCALE_INDEX])
    zero_point_input = get_input(quantizer, _ZERO_POINT_INDEX)
    zero_point = get_scalar(zero_point_input) if zero_point_input else 0
    dtype = quantizer.outputs[0].dtype
    if scale is None or scale.size != 1 or not scale.item() > 0 or zero_point is None:
        return False
    if dtype is None or dtype not in _QUANTIZED_DTYPES:
        return False
    scaled_bounds = np.array(clamp.bounds, scale.dtype) / scale.ravel()
    quantized_min, quantized_max = np.rint(scaled_bounds) + np.array([zero_point])
    return bool(quantized_min <= dtype.min and quantized_max >= dtype.max)


@register_rule("requantization", Phase.CANONICALIZE, "QuantizeLinear", exactness=Exactness.EXACT)
def eliminate_requantization(node: ir.Node, context: RewriteContext) -> None:
    """Remove a DequantizeLinear and QuantizeLinear pair with equal quantization parameters.

    QuantizeLinear(DequantizeLinear(q, scale, zero_point), scale, zero_point) -> q
    """
    if not (dequantizer := get_producer(node.inputs[0], "DequantizeLinear")):
        return
    x = get_inputs(dequantizer)[0]
    scale = get_constant(node.inputs[_SCALE_INDEX])
    if x.dtype != node.outputs[0].dtype or x.dtype not in _QUANTIZED_DTYPES or scale is None:
        return
    if scale.dtype != np.float32 or dequantizer.outputs[0].dtype != ir.DataType.FLOAT:
        return
    has_equal_parameters = all(
        _have_equal_input(node, dequantizer, index) for index in (_SCALE_INDEX, _ZERO_POINT_INDEX)
    )
    if not has_equal_parameters or not scale.all():
        raise MatchFailure(f"its scale or zero point differs from that of '{dequantizer.name}'")
    if scale.size == 1 or _get_granularity(node) == _get_granularity(dequantizer):
        context.replace_value(node.outputs[0], x, f"it is the inverse of '{dequantizer.name}'")


def _have_equal_input(first: ir.Node, second: ir.Node, index: int) -> bool:
    """Return whether input `index` of both nodes is the same constant. An absent input is 0."""
    values = [get_input(first, index), get_input(second, index)]
    left, right = (np.array(0) if value is None else get_constant(value) for value in values)
    return left is not None and right is not None and np.array_equal(left, right)


def _get_granularity(node: ir.Node) -> dict[str, int]:
    defaults = _GRANULARITY_DEFAULTS.items()
    return {name: get_attribute(node, name, default) for name, default in defaults}
