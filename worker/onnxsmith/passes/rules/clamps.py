"""Merge consecutive clamps, and remove redundant ones."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.graph_utils import get_op_name, get_single_consumer
from onnxsmith.passes.patterns.clamps import CLAMP_OPS, match_clamp
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, Phase, register_rule

_OUTPUT_RANGES = {"HardSigmoid": (0, 1), "Sigmoid": (0, 1), "Tanh": (-1, 1)}
_RELU_BOUNDS = (0, np.inf)


@register_rule("merge_clamps", Phase.CANONICALIZE, *CLAMP_OPS, exactness=Exactness.ROUNDING)
def merge_clamps(node: ir.Node, context: RewriteContext) -> None:
    """Merge a chain of Relu, Clip, Min and Max, such as a decomposed ReLU6, into one Relu or Clip.

    Clip(Clip(x, a, b), c, d) -> Clip(x, clip(a, c, d), clip(b, c, d))

    A clamp whose bounds contain the output range of its producer is removed.
    """
    if not (outer := match_clamp(node)):
        return
    x, lower_bound, upper_bound = outer
    producer_op = get_op_name(x.producer())
    inner = match_clamp(x.producer())
    # A kernel's Sigmoid or Tanh can exceed the function's range by an ulp.
    context.is_exact = producer_op not in ("Sigmoid", "Tanh")
    input_range = inner.bounds if inner else _OUTPUT_RANGES.get(producer_op)
    if input_range and lower_bound <= input_range[0] and input_range[1] <= upper_bound:
        context.replace_value(node.outputs[0], x, "its input range is within its bounds")
        return
    if inner and get_single_consumer(x):
        x = inner.input
        lower_bound, upper_bound = np.clip(inner.bounds, lower_bound, upper_bound)
        if not (lower_bound < np.inf and upper_bound > -np.inf):
            return
    elif node.op_type == "Relu" or outer.bounds != _RELU_BOUNDS:
        return
    if (lower_bound, upper_bound) == _RELU_BOUNDS:
        result = context.add_op("Relu", x)
    else:
        result = context.add_clip(x, lower_bound, upper_bound)
    reason = f"it clamps to [{lower_bound:g}, {upper_bound:g}]"
    context.replace_value(node.outputs[0], result, reason)
