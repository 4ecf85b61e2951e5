"""Nodes that add the error of sequential FP16 accumulation to a sum that was computed in FP32.

Each addition rounds its partial sum. For n terms with sum y and sum of squares Q, the partial sums
of a random order have a total energy of n * (y**2 / 3 + Q / 6). The emulation takes
n * (y**2 + Q) / 2, about 3 dB more. Where the terms are nearly equal their rounding errors have one
sign, and grow with n instead of its square root.
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.builder import GraphBuilder
from onnxsmith.graph.linear import LINEAR_OPS
from onnxsmith.numerics.accumulation import FUSED_CONV, MEAN_OPS
from onnxsmith.numerics.formats import FP16, FP32

# The root mean square of the relative error of one rounding to FP16.
_ROUNDING_ERROR = 0.425 * FP16.unit_roundoff
# The variance of one rounding to a subnormal, in units of _ROUNDING_ERROR squared.
_SUBNORMAL_VARIANCE = FP16.min_subnormal**2 / 12 / _ROUNDING_ERROR**2
_EPSILON = np.array(1e-24, np.float32)
# Veltkamp's splitting with this factor rounds a float32 to FP16's 11 bits, at any magnitude.
_SPLIT_FACTOR = 2.0 ** (FP32.significand_bits - FP16.significand_bits) + 1


def add_accumulation_error(builder: GraphBuilder, node: ir.Node, term_count: float) -> ir.Value:
    """Return the output of `node`, a float32 node of `SUM_OPS`, plus FP16 accumulation error."""
    if graph_utils.get_op_name(node) != FUSED_CONV:
        return builder.add_op("Add", node.outputs[0], _build_error(builder, node, term_count))
    # The error precedes the activation, and so does FusedConv's residual input.
    inputs = [graph_utils.get_input(node, index) for index in range(3)]
    attributes: dict[str, Any] = {**node.attributes, "activation": None, "activation_params": None}
    error = _build_error(builder, builder.add_node("Conv", *inputs, **attributes), term_count)
    if (residual := graph_utils.get_input(node, 3)) is not None:
        error = builder.add_op("Add", error, residual)
    return builder.clone_op(node, *inputs, error)


def _build_error(builder: GraphBuilder, node: ir.Node, term_count: float) -> ir.Value:
    def add_scale(value: ir.Value, factor: float) -> ir.Value:
        return builder.add_op("Mul", value, np.array(factor, np.float32))

    def add_square(value: ir.Value) -> ir.Value:
        return builder.add_op("Mul", value, value)

    squared_input_count = 3 if node.op_type in LINEAR_OPS else 1
    squared_inputs = [value and add_square(value) for value in node.inputs[:squared_input_count]]
    squared_factors = {
        name: node.attributes[name].as_float() ** 2
        for name in ("alpha", "beta")
        if name in node.attributes
    }
    energy = builder.clone_op(
        node, *squared_inputs, *node.inputs[squared_input_count:], **squared_factors
    )
    if node.op_type in MEAN_OPS:
        energy = add_scale(energy, 1 / term_count)
    energy = builder.add_op("Add", energy, _EPSILON)
    squared_sum = add_square(node.outputs[0])
    # The coherence y**2 / (n * Q) is 1 for equal terms, whose error is about n / 2 roundings of y.
    # So y**2 is weighted by n / 2 + coherence**4 * n**2 / 4, of which n / 2 is factored out.
    ratio_to_fourth_power = add_square(add_square(builder.add_op("Div", squared_sum, energy)))
    coherent_weight = add_scale(ratio_to_fourth_power, 0.5 / term_count**3)
    weight = builder.add_op("Add", coherent_weight, np.array(1, np.float32))
    variance = builder.add_op("Add", builder.add_op("Mul", squared_sum, weight), energy)
    # Subnormal partial sums have an absolute error, which is at most the terms themselves.
    underflow = add_scale(energy, 2 / term_count / _ROUNDING_ERROR**2)
    underflow = builder.add_clip(underflow, 0, 4 * _SUBNORMAL_VARIANCE)
    variance = builder.add_op("Add", variance, underflow)
    magnitude = add_scale(builder.add_op("Sqrt", variance), math.sqrt(term_count / 2))
    # The error is that of rounding this magnitude once. Equal inputs get equal errors, as on a real
    # runtime, so the errors in a flat region of an image do not average out in the next layer.
    shifted = add_scale(magnitude, _SPLIT_FACTOR)
    rounded = builder.add_op("Sub", shifted, builder.add_op("Sub", shifted, magnitude))
    return builder.add_op("Sub", rounded, magnitude)
