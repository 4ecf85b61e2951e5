"""Match decomposed layer normalization and RMS normalization."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_constant
from onnxsmith.graph.graph_utils import get_inputs, get_op_name, get_producer, get_single_consumer
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.passes.patterns.affine import match_affine
from onnxsmith.passes.patterns.algebra import (
    COMMON_FLOAT_DTYPES,
    Power,
    get_other_operand,
    match_power,
    match_product,
)
from onnxsmith.passes.patterns.clamps import match_clamp
from onnxsmith.passes.patterns.reductions import (
    Axes,
    Reduction,
    has_keepdims_shape,
    match_mean,
    skip_reshapes,
)

_RSQRT_EXPONENT = -0.5


@dataclass(frozen=True)
class Norm:
    """output = (x - mean)/√(variance + epsilon)·scale + shift.

    Unless `is_centered`, the mean is not subtracted and the mean square replaces the variance.
    """

    x: ir.Value
    axes: Axes
    is_centered: bool
    epsilon: float
    scale: np.ndarray
    shift: np.ndarray
    output: ir.Value

    def can_absorb(self, array: np.ndarray) -> bool:
        """Return whether the constant `array` varies only along the normalized axes."""
        shape = get_dims(self.x) or ()
        if array.ndim > len(shape):
            return False
        return all(
            size == 1 or (axis in self.axes and size == shape[axis])
            for axis, size in enumerate(array.shape, start=len(shape) - array.ndim)
        )


class _SecondMoment(NamedTuple):
    reduction: Reduction
    # True for the variance, False for the mean square.
    is_centered: bool


class _DistributedMean(NamedTuple):
    """output = x·k + (shift - mean·k), where `multiplier_node` produces k."""

    reduction: Reduction
    multiplier_node: ir.Node
    shift: np.ndarray
    output: ir.Value


def match_norm(node: ir.Node | None) -> Norm | None:
    """Match a normalization, where `node` multiplies the data by the inverse standard deviation."""
    if node is None or get_op_name(node) not in ("Div", "Mul"):
        return None
    if node.outputs[0].dtype not in COMMON_FLOAT_DTYPES or match_affine(node):
        return None
    if distributed := _match_distributed_mean(node):
        product = match_product(distributed.multiplier_node)
        product.factors.append(Power(distributed.reduction.input, 1))
        output, shift = distributed.output, distributed.shift
    else:
        product = match_product(node)
        output, shift = node.outputs[0], np.array(0.0)

    scale = np.array(product.coefficient)
    data_factors: list[Power] = []
    rsqrt_inputs: list[ir.Value] = []
    for factor in product.factors:
        constant = get_constant(factor.base)
        if constant is not None and factor.exponent == 1 and scale.size == 1:
            scale = scale * constant
        elif factor.exponent == _RSQRT_EXPONENT:
            rsqrt_inputs.append(factor.base)
        else:
            data_factors.append(factor)
    if len(rsqrt_inputs) != 1 or [factor.exponent for factor in data_factors] != [1]:
        return None

    if not (epsilon_add := match_affine(rsqrt_inputs[0].producer())):
        return None
    epsilon_terms = epsilon_add.get_scalar_terms()
    if not epsilon_terms or epsilon_terms.scale != 1 or epsilon_terms.shift < 0:
        return None
    if not (moment := _match_second_moment(epsilon_add.input)):
        return None

    reduction, is_centered = moment
    if distributed:
        is_consistent = is_centered and distributed.reduction == reduction
    elif is_centered:
        is_consistent = _match_centering(data_factors[0].base) == reduction
    else:
        is_consistent = data_factors[0].base is reduction.input
    if not is_consistent or not has_keepdims_shape(epsilon_add.input, reduction):
        return None
    epsilon = epsilon_terms.shift
    norm = Norm(reduction.input, reduction.axes, is_centered, epsilon, scale, shift, output)
    if not norm.can_absorb(scale) or not norm.can_absorb(shift):
        return None
    return _absorb_affine_consumers(norm)


def _match_distributed_mean(node: ir.Node) -> _DistributedMean | None:
    """Match TensorFlow's form, x·k + (shift - mean·k), where `node` computes x·k."""
    add = get_single_consumer(node.outputs[0], "Add")
    if add is None or node.op_type != "Mul":
        return None
    addend = get_other_operand(add, node.outputs[0])
    subtraction = match_affine(get_producer(addend, "Sub", "Neg"))
    if subtraction is None or not (subtraction.scale == -1).all():
        return None
    if not (mean_mul := get_producer(subtraction.input, "Mul")):
        return None
    operands = get_inputs(node)
    for x, multiplier in (operands, operands[::-1]):
        multiplier_node = multiplier.producer()
        if multiplier_node is None or multiplier not in mean_mul.inputs:
            continue
        if reduction := _match_broadcast_mean(get_other_operand(mean_mul, multiplier), x):
            return _DistributedMean(reduction, multiplier_node, subtraction.shift, add.outputs[0])
    return None


def _absorb_affine_consumers(norm: Norm) -> Norm:
    while (consumer := get_single_consumer(norm.output)) and (affine := match_affine(consumer)):
        if not norm.can_absorb(affine.scale) or not norm.can_absorb(affine.shift):
            break
        scale = norm.scale * affine.scale
        shift = norm.shift * affine.scale + affine.shift
        if not norm.is_centered and shift.any():  # RMSNormalization has no bias.
            break
        norm = copy.replace(norm, scale=scale, shift=shift, output=consumer.outputs[0])
    return norm


def _match_broadcast_mean(value: ir.Value, x: ir.Value) -> Reduction | None:
    """Match `value` as a mean of `x` that broadcasts along the reduced axes."""
    mean = match_mean(value)
    return mean if mean and mean.input is x and has_keepdims_shape(value, mean) else None


def _match_centering(value: ir.Value) -> Reduction | None:
    """Match `value` as x - mean(x)."""
    if not (node := get_producer(value, "Sub")):
        return None
    x, mean = get_inputs(node)
    return _match_broadcast_mean(mean, x)


def _match_square(value: ir.Value) -> ir.Value | None:
    power = match_power(value.producer())
    return power.base if power and power.exponent == 2 else None


def _match_second_moment(value: ir.Value) -> _SecondMoment | None:
    """Match `value` as E[x²], E[(x - E[x])²] or E[x²] - E[x]²."""
    if (mean := match_mean(value)) and (base := _match_square(mean.input)):
        centering = _match_centering(base)
        if centering and centering.axes == mean.axes:
            return _SecondMoment(centering, is_centered=True)
        return _SecondMoment(Reduction(base, mean.axes), is_centered=False)

    value = skip_reshapes(value)
    if (clamp := match_clamp(value.producer())) and clamp.bounds == (0, np.inf):
        value = clamp.input  # Only rounding can make a variance negative.
    node = get_producer(value, "Sub")
    if node is None or get_dims(node.inputs[0]) != get_dims(node.inputs[1]):
        return None
    minuend, subtrahend = get_inputs(node)
    mean_square = match_mean(minuend)
    mean_value = _match_square(subtrahend)
    if not mean_square or not mean_value or not (mean := match_mean(mean_value)):
        return None
    if mean.input is not _match_square(mean_square.input) or mean.axes != mean_square.axes:
        return None
    return _SecondMoment(mean, is_centered=True)
