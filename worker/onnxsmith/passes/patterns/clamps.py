"""Match Relu, Clip, and Min or Max with a scalar constant, as one clamp operation."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_clamp_bounds
from onnxsmith.graph.graph_utils import get_inputs, get_op_name
from onnxsmith.passes.patterns.algebra import COMMON_FLOAT_DTYPES, get_scalar_operand

CLAMP_OPS = ("Clip", "Max", "Min", "Relu")


class Clamp(NamedTuple):
    """min(max(input, lower_bound), upper_bound). An absent bound is infinite."""

    input: ir.Value
    lower_bound: float
    upper_bound: float

    @property
    def bounds(self) -> tuple[float, float]:
        return self.lower_bound, self.upper_bound


def match_clamp(node: ir.Node | None) -> Clamp | None:
    """Match a node that clamps a float tensor to constant bounds."""
    if node is None or get_op_name(node) not in CLAMP_OPS:
        return None
    if node.outputs[0].dtype not in COMMON_FLOAT_DTYPES:
        return None
    inputs = get_inputs(node)
    if node.op_type in ("Clip", "Relu"):
        bounds = get_clamp_bounds(node)
        return Clamp(inputs[0], *bounds) if bounds and bounds[0] <= bounds[1] else None
    if len(inputs) != 2:
        return None
    for x, operand in (inputs, inputs[::-1]):
        bound = get_scalar_operand(operand, x)
        if bound is not None and np.isfinite(bound):
            return Clamp(x, bound, np.inf) if node.op_type == "Max" else Clamp(x, -np.inf, bound)
    return None
