"""Match elementwise arithmetic as products and polynomials, independent of the node order."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.polynomial import polynomial

from onnxsmith.graph.constants import get_scalar, is_constant
from onnxsmith.graph.graph_utils import get_inputs, get_op_name, get_single_consumer
from onnxsmith.graph.symbolic_dims import get_rank
from onnxsmith.passes.patterns.affine import match_affine

# The types for which runtimes implement the operators that the rules recompose.
COMMON_FLOAT_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_MAX_DEPTH = 6
# Relative tolerances that cover the rounding of a few constants.
_FLOAT16_TOLERANCE = 1e-3
_FLOAT32_TOLERANCE = 6e-7


class ScaledValue(NamedTuple):
    """value·scale."""

    value: ir.Value
    scale: float


class Power(NamedTuple):
    """base ** exponent."""

    base: ir.Value
    exponent: float


@dataclass
class Product:
    """A scalar coefficient times the product of `factors`."""

    coefficient: float = 1.0
    factors: list[Power] = field(default_factory=list)


def is_close(actual: float, expected: float, dtype: ir.DataType | None) -> bool:
    """Return whether two scalars are equal up to the rounding of constants stored in `dtype`."""
    tolerance = _FLOAT16_TOLERANCE if dtype == ir.DataType.FLOAT16 else _FLOAT32_TOLERANCE
    return math.isclose(actual, expected, rel_tol=tolerance)


def get_scalar_operand(operand: ir.Value | None, x: ir.Value) -> float | None:
    """Return the value of a one-element constant, unless broadcasting it adds axes to `x`."""
    if not is_constant(operand) or (get_rank(operand) or 0) > (get_rank(x) or 0):
        return None
    return get_scalar(operand)


def get_other_operand(node: ir.Node, operand: ir.Value) -> ir.Value:
    """Return the second input of the binary `node` if `operand` is the first, else the first."""
    left, right = get_inputs(node)
    return right if left is operand else left


def match_scaling(node: ir.Node | None) -> ScaledValue | None:
    """Match a node that multiplies its input by a scalar constant."""
    if not (affine := match_affine(node)):
        return None
    terms = affine.get_scalar_terms()
    return ScaledValue(affine.input, terms.scale) if terms and terms.shift == 0 else None


def match_power(node: ir.Node | None) -> Power | None:
    """Match Sqrt, Reciprocal, x·x, or Pow with a scalar constant exponent."""
    if node is None:
        return None
    match get_op_name(node):
        case "Mul":
            left, right = get_inputs(node)
            return Power(left, 2) if left is right else None
        case "Pow":
            base, operand = get_inputs(node)
            exponent = get_scalar_operand(operand, base)
            return None if exponent is None else Power(base, exponent)
        case "Sqrt":
            return Power(get_inputs(node)[0], 0.5)
        case "Reciprocal":
            return Power(get_inputs(node)[0], -1)
    return None


def match_product(node: ir.Node) -> Product:
    """Flatten a Mul or Div, with the products and roots that have no other consumer."""
    product = Product()

    def collect_factors(value: ir.Value, exponent: float, depth: int) -> None:
        producer = value.producer()
        if (
            producer is None
            or depth > _MAX_DEPTH
            or (depth > 0 and not get_single_consumer(value))
            or abs(exponent) != 1
        ):
            product.factors.append(Power(value, exponent))
        elif (scaling := match_scaling(producer)) and scaling.scale:
            product.coefficient *= scaling.scale**exponent
            collect_factors(scaling.value, exponent, depth + 1)
        elif get_op_name(producer) in ("Mul", "Div"):
            left, right = get_inputs(producer)
            if (scalar := get_scalar_operand(left, right)) and math.isfinite(scalar):
                product.coefficient *= scalar**exponent
            else:
                collect_factors(left, exponent, depth + 1)
            collect_factors(right, -exponent if producer.op_type == "Div" else exponent, depth + 1)
        elif (power := match_power(producer)) and power.exponent in (-1, -0.5, 0.5):
            collect_factors(power.base, exponent * power.exponent, depth + 1)
        else:
            product.factors.append(Power(value, exponent))

    collect_factors(node.outputs[0], exponent=1, depth=0)
    return product


def match_polynomial(value: ir.Value, x: ir.Value, depth: int = 0) -> np.ndarray | None:
    """Return the coefficients in ascending degree, if `value` is a polynomial in `x`."""
    if value is x:
        return np.array([0.0, 1.0])
    node = value.producer()
    if node is None or depth > _MAX_DEPTH:
        return None
    if (affine := match_affine(node)) and (terms := affine.get_scalar_terms()):
        inner = match_polynomial(affine.input, x, depth + 1)
        return None if inner is None else polynomial.polyadd(inner * terms.scale, [terms.shift])
    if (power := match_power(node)) and power.exponent in (2, 3):
        inner = match_polynomial(power.base, x, depth + 1)
        return None if inner is None else polynomial.polypow(inner, int(power.exponent))
    if get_op_name(node) not in ("Add", "Mul"):
        return None
    left_input, right_input = get_inputs(node)
    if (left := match_polynomial(left_input, x, depth + 1)) is None:
        return None
    if (right := match_polynomial(right_input, x, depth + 1)) is None:
        return None
    if node.op_type == "Add":
        return polynomial.polyadd(left, right)
    return polynomial.polymul(left, right)


def absorb_output_scale(value: ir.Value, gain: float) -> tuple[ir.Value, float]:
    """Extend a match in which `value` is gain·f over the scalings after it that cancel `gain`.

    Returns:
        The downstream value that equals f and a gain of 1, or else `value` and `gain`.
    """
    output = value
    output_gain = gain
    for _ in range(_MAX_DEPTH):
        if is_close(output_gain, 1, value.dtype):
            return output, 1.0
        consumer = get_single_consumer(output)
        if consumer is None or not (scaling := match_scaling(consumer)):
            break
        output = consumer.outputs[0]
        output_gain *= scaling.scale
    return value, gain
