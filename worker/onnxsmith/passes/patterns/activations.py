"""Match decomposed activations that multiply their input by a gate function of it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import is_constant
from onnxsmith.graph.graph_utils import get_inputs, get_op_name, get_producer, get_single_consumer
from onnxsmith.passes.patterns.affine import match_affine_chain
from onnxsmith.passes.patterns.algebra import (
    COMMON_FLOAT_DTYPES,
    absorb_output_scale,
    is_close,
    match_polynomial,
    match_product,
)
from onnxsmith.passes.patterns.clamps import match_clamp


class _GeluVariant(NamedTuple):
    # The `approximate` attribute of Gelu.
    approximate: str
    # The polynomial inside the gate, in ascending degree.
    coefficients: tuple[float, ...]


_TANH_SLOPE = math.sqrt(2 / math.pi)
_GELU_VARIANTS = {
    "Erf": _GeluVariant("none", (0, math.sqrt(0.5))),
    "Tanh": _GeluVariant("tanh", (0, _TANH_SLOPE, 0, _TANH_SLOPE * 0.044715)),
}
GELU_GATE_OPS = tuple(_GELU_VARIANTS)


@dataclass(frozen=True)
class GatedActivation:
    """x·(scale·gate(p(x)) + shift), where the polynomial p has `coefficients`."""

    x: ir.Value
    gate: ir.Node
    coefficients: np.ndarray
    scale: float
    shift: float


@dataclass(frozen=True)
class Gelu:
    """output = gain·Gelu(x, approximate)."""

    x: ir.Value
    approximate: str
    output: ir.Value
    gain: float


def match_gated_activation(node: ir.Node | None, *gate_ops: str) -> GatedActivation | None:
    """Match the Mul of an input and its gate, whose operator is one of `gate_ops`."""
    if node is None or get_op_name(node) != "Mul" or any(map(is_constant, node.inputs)):
        return None
    if node.outputs[0].dtype not in COMMON_FLOAT_DTYPES:
        return None
    product = match_product(node)
    if [factor.exponent for factor in product.factors] != [1, 1]:
        return None
    operands = [factor.base for factor in product.factors]
    for x, multiplier in (operands, operands[::-1]):
        chain = match_affine_chain(multiplier, scalars_only=True)
        gate = get_producer(chain.input, *gate_ops)
        if not gate or not get_single_consumer(multiplier) or not get_single_consumer(chain.input):
            continue
        clamp = match_clamp(gate)
        coefficients = match_polynomial(clamp.input if clamp else get_inputs(gate)[0], x)
        if coefficients is not None and (terms := chain.get_scalar_terms()):
            scale = product.coefficient * terms.scale
            shift = product.coefficient * terms.shift
            return GatedActivation(x, gate, coefficients, scale, shift)
    return None


def match_gelu(node: ir.Node | None) -> Gelu | None:
    """Match a decomposed GELU, where `node` is the Mul of its input and its gate."""
    if node is None or not (gated := match_gated_activation(node, *GELU_GATE_OPS)):
        return None
    variant = _GELU_VARIANTS[gated.gate.op_type]
    if len(gated.coefficients) != len(variant.coefficients):
        return None
    pairs = [
        *zip(gated.coefficients, variant.coefficients, strict=True),
        (gated.scale, gated.shift),
    ]
    if not all(is_close(actual, expected, gated.x.dtype) for actual, expected in pairs):
        return None
    output, gain = absorb_output_scale(node.outputs[0], 2 * gated.scale)
    return Gelu(gated.x, variant.approximate, output, gain)
