"""Recompose activations that an exporter decomposed into primitive operators."""

from typing import NamedTuple

import onnx_ir as ir

from onnxsmith.graph.graph_utils import get_attribute, get_inputs, get_producer, get_single_consumer
from onnxsmith.passes.patterns.activations import GELU_GATE_OPS, match_gated_activation, match_gelu
from onnxsmith.passes.patterns.affine import (
    AffineTerms,
    emit_affine,
    match_affine,
    match_affine_chain,
)
from onnxsmith.passes.patterns.algebra import (
    COMMON_FLOAT_DTYPES,
    absorb_output_scale,
    get_scalar_operand,
    is_close,
    match_polynomial,
)
from onnxsmith.passes.patterns.clamps import CLAMP_OPS, match_clamp
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule

_GELU_OPSET = 20
_HARD_SWISH_OPSET = 14
_HARD_SWISH_ALPHA = 1 / 6
_HARD_SWISH_BETA = 0.5
# Before opset 11, Clip writes an absent bound as the largest float, which this range excludes.
_MIN_CLAMP_WIDTH = 1e-3
_MAX_CLAMP_WIDTH = 1e3


class _ScaledHardSigmoid(NamedTuple):
    """scale·HardSigmoid(x, alpha, beta) + shift."""

    alpha: float
    beta: float
    scale: float
    shift: float


@register_rule("gelu", Phase.RECOMPOSE, "Mul", exactness=Exactness.ROUNDING)
def recompose_gelu(node: ir.Node, context: RewriteContext) -> None:
    """Replace a decomposed GELU, in its Erf or its Tanh form, with Gelu.

    0.5·x·(1 + Erf(x/√2)) -> Gelu(x)
    0.5·x·(1 + Tanh(√(2/π)·(x + 0.044715·x³))) -> Gelu(x, approximate="tanh")
    """
    if gelu := match_gelu(node):
        context.require_opset("Gelu", _GELU_OPSET)
        result = context.add_op("Gelu", gelu.x, approximate=gelu.approximate)
        result = emit_affine(context, result, gelu.gain)
        context.replace_value(gelu.output, result, "the pattern computes GELU")
    elif (gated := match_gated_activation(node, *GELU_GATE_OPS)) and gated.shift:
        raise MatchFailure(f"the constants around {gated.gate.op_type} differ from those of GELU")


@register_rule("hard_swish", Phase.RECOMPOSE, "Mul", exactness=Exactness.ROUNDING)
def recompose_hard_swish(node: ir.Node, context: RewriteContext) -> None:
    """Replace x·Clip(x + 3, 0, 6)/6 with HardSwish, and its variants with x·HardSigmoid(x).

    x·HardSigmoid(x, alpha=1/6, beta=1/2) -> HardSwish(x)
    x·Clip(a·x + b, 0, c)/c -> x·HardSigmoid(x, alpha=a/c, beta=b/c)
    """
    gated = match_gated_activation(node, "Clip", "HardSigmoid")
    if not gated or len(gated.coefficients) != 2:
        return
    offset, slope = gated.coefficients
    if not (gate := _match_hard_sigmoid(gated.gate, slope, offset)):
        return
    x = gated.x
    if not is_close(-gated.shift, gated.scale * gate.shift, x.dtype):
        return
    is_gate_decomposed = gated.gate.op_type == "Clip"
    has_standard_alpha = is_close(gate.alpha, _HARD_SWISH_ALPHA, x.dtype)
    is_hard_swish = has_standard_alpha and is_close(gate.beta, _HARD_SWISH_BETA, x.dtype)
    if is_hard_swish and (context.opset >= _HARD_SWISH_OPSET or not is_gate_decomposed):
        context.require_opset("HardSwish", _HARD_SWISH_OPSET)
        result = context.add_op("HardSwish", x)
        reason = "the pattern computes HardSwish"
    elif is_gate_decomposed:
        hard_sigmoid = context.add_op("HardSigmoid", x, alpha=gate.alpha, beta=gate.beta)
        result = context.add_op("Mul", x, hard_sigmoid)
        reason = "the pattern computes x·HardSigmoid(x)"
    else:
        raise MatchFailure(
            f"its HardSigmoid has alpha={gate.alpha:.4g} and beta={gate.beta:.4g}; "
            "HardSwish requires alpha=1/6 and beta=1/2"
        )
    output, gain = absorb_output_scale(node.outputs[0], gated.scale * gate.scale)
    context.replace_value(output, emit_affine(context, result, gain), reason)


def _match_hard_sigmoid(gate: ir.Node, slope: float, offset: float) -> _ScaledHardSigmoid | None:
    """Express gate(slope·x + offset) through HardSigmoid, for a clamp or HardSigmoid `gate`."""
    if gate.op_type == "HardSigmoid":
        alpha = get_attribute(gate, "alpha", 0.2)
        beta = get_attribute(gate, "beta", 0.5)
        return _ScaledHardSigmoid(
            alpha=float(alpha * slope), beta=float(alpha * offset + beta), scale=1.0, shift=0.0
        )
    if not (clamp := match_clamp(gate)):
        return None
    width = clamp.upper_bound - clamp.lower_bound
    if not _MIN_CLAMP_WIDTH < width < _MAX_CLAMP_WIDTH:
        return None
    return _ScaledHardSigmoid(
        alpha=float(slope / width),
        beta=float((offset - clamp.lower_bound) / width),
        scale=width,
        shift=clamp.lower_bound,
    )


@register_rule("hard_sigmoid", Phase.RECOMPOSE, *CLAMP_OPS, exactness=Exactness.ROUNDING)
def recompose_hard_sigmoid(node: ir.Node, context: RewriteContext) -> None:
    """Replace a shifted clamp that is scaled to [0, 1] with HardSigmoid.

    Clip(a·x + b, 0, c)/c -> HardSigmoid(x, alpha=a/c, beta=b/c)
    """
    clamp = match_clamp(node)
    if not clamp or clamp.lower_bound != 0:
        return
    x = clamp.input
    terms = AffineTerms(scale=1.0, shift=0.0)
    if get_single_consumer(x):
        chain = match_affine_chain(x, scalars_only=True)
        x = chain.input
        terms = chain.get_scalar_terms() or terms
    if not (gate := _match_hard_sigmoid(node, terms.scale, terms.shift)):
        return
    output, gain = absorb_output_scale(node.outputs[0], gate.scale)
    has_several_nodes = output is not node.outputs[0] or x is not clamp.input
    if gain == 1 and has_several_nodes:
        result = context.add_op("HardSigmoid", x, alpha=gate.alpha, beta=gate.beta)
        context.replace_value(output, result, "the pattern computes HardSigmoid")


@register_rule(
    "sigmoid", Phase.RECOMPOSE, "Div", "Reciprocal", exactness=Exactness.APPROXIMATE_TAILS
)
def recompose_sigmoid(node: ir.Node, context: RewriteContext) -> None:
    """Replace 1/(1 + Exp(-x)) with Sigmoid, and x/(1 + Exp(-x)) with x·Sigmoid(x) (SiLU).

    p(x)/(1 + Exp(a·x + b)) -> p(x)·Sigmoid(-a·x - b), for a polynomial p
    """
    inputs = get_inputs(node)
    numerator = inputs[0] if node.op_type == "Div" else None
    denominator = inputs[-1]
    increment = match_affine(denominator.producer())
    if not increment or increment.get_scalar_terms() != AffineTerms(scale=1, shift=1):
        return
    exp = get_producer(increment.input, "Exp")
    if not exp or denominator.dtype not in COMMON_FLOAT_DTYPES:
        return
    if not get_single_consumer(denominator) or not get_single_consumer(increment.input):
        return
    exponent = match_affine_chain(get_inputs(exp)[0], scalars_only=True)
    if get_scalar_operand(numerator, denominator) == 1:
        numerator = None
    # Runtimes approximate the tail of Sigmoid, and an unrelated factor would amplify that error.
    if numerator is not None and match_polynomial(numerator, exponent.input) is None:
        return
    logits = emit_affine(context, exponent.input, -exponent.scale, -exponent.shift)
    result = context.add_op("Sigmoid", logits)
    if numerator is not None:
        result = context.add_op("Mul", numerator, result)
    context.replace_value(node.outputs[0], result, "the pattern computes Sigmoid")
