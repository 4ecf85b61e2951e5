"""Operators that turn a rounding error in an input into a large error in their output."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_constant, get_scalar, is_constant
from onnxsmith.graph.op_types import REDUCTION_OPS


class Amplification(Enum):
    # The output jumps at a threshold, so an input that equals the threshold must not change.
    DISCONTINUITY = auto()
    # The slope is unbounded at some input, usually 0, so a small absolute error matters there.
    SINGULARITY = auto()
    # Rankings, quantizers and periodic functions, which networks apply to activations by design.
    GRID_SENSITIVITY = auto()


class AmplifiedInput(NamedTuple):
    value: ir.Value
    amplification: Amplification


class _Classification(NamedTuple):
    amplification: Amplification
    # The inputs that `amplification` applies to.
    input_slice: slice


QUANTIZE_OPS = frozenset({"DynamicQuantizeLinear", "QuantizeLinear"})
_ALL_INPUTS = slice(None)
_FIRST_INPUT = slice(0, 1)
_SECOND_INPUT = slice(1, 2)
_CLASSIFICATION_BY_OP = {
    op_type: _Classification(amplification, input_slice)
    for amplification, input_slice, op_types in (
        (Amplification.DISCONTINUITY, _ALL_INPUTS, "BitCast Ceil Floor Mod Round Sign"),
        (Amplification.DISCONTINUITY, _ALL_INPUTS, "Equal Greater GreaterOrEqual Less LessOrEqual"),
        (Amplification.DISCONTINUITY, _ALL_INPUTS, "NonZero Range Shrink ThresholdedRelu Unique"),
        (Amplification.DISCONTINUITY, slice(0, 2), "OneHot"),
        (Amplification.DISCONTINUITY, slice(1, None), "MaxRoiPool Resize RoiAlign Upsample"),
        (Amplification.SINGULARITY, _FIRST_INPUT, "Acos Acosh Asin Atanh Log Reciprocal Sqrt Tan"),
        (Amplification.SINGULARITY, _FIRST_INPUT, "LpNormalization ReduceLogSum"),
        (Amplification.SINGULARITY, _SECOND_INPUT, "Div"),
        (Amplification.GRID_SENSITIVITY, _ALL_INPUTS, "ArgMax ArgMin Hardmax TopK"),
        (Amplification.GRID_SENSITIVITY, _ALL_INPUTS, "Cos NonMaxSuppression Sin"),
        (Amplification.GRID_SENSITIVITY, _ALL_INPUTS, " ".join(QUANTIZE_OPS)),
    )
    for op_type in op_types.split()
}
# Adding a float32 in this range rounds to an integer, which some models use instead of Round.
_MIN_ROUNDING_OFFSET = 2.0**23
_MAX_ROUNDING_OFFSET = 2.0**24
# At this distance from a singularity at 0, an absolute error is multiplied by at most 100.
_MIN_SAFE_OFFSET = 0.01
_MAX_VARIANCE_DEPTH = 6
_VARIANCE_OPS = REDUCTION_OPS | {"Div", "Max", "Mul", "Relu", "Reshape", "Sqrt", "Sub", "Unsqueeze"}


def may_be_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def iter_amplified_inputs(node: ir.Node) -> Iterator[AmplifiedInput]:
    """Yield the non-constant float inputs whose rounding error `node` amplifies."""
    classification = _classify_node(node)
    if classification is None:
        return
    for value in node.inputs[classification.input_slice]:
        if value is not None and may_be_float(value) and not is_constant(value):
            yield AmplifiedInput(value, classification.amplification)


def _classify_node(node: ir.Node) -> _Classification | None:
    match node.op_type:
        case "Cast" | "CastLike":
            return _classify_cast(node)
        case "Pow" if not _is_polynomial(node):
            return _Classification(Amplification.SINGULARITY, _ALL_INPUTS)
        case "GridSample" if graph_utils.get_attribute(node, "mode") == "nearest":
            return _Classification(Amplification.DISCONTINUITY, _SECOND_INPUT)
        case "Add" | "Sub" if any(map(_is_rounding_offset, node.inputs)):
            return _Classification(Amplification.DISCONTINUITY, _ALL_INPUTS)
    return _CLASSIFICATION_BY_OP.get(node.op_type)


def _classify_cast(node: ir.Node) -> _Classification | None:
    inputs = graph_utils.get_inputs(node)
    input_dtype = inputs[0].dtype
    to_attribute = graph_utils.get_attribute(node, "to")
    output_dtype = ir.DataType(to_attribute) if isinstance(to_attribute, int) else inputs[-1].dtype
    if output_dtype is None or not output_dtype.is_floating_point():
        return _Classification(Amplification.DISCONTINUITY, _FIRST_INPUT)
    if input_dtype is None or not input_dtype.is_floating_point():
        return None
    if output_dtype.bitwidth < input_dtype.bitwidth:
        return _Classification(Amplification.GRID_SENSITIVITY, _FIRST_INPUT)
    return None


def _is_polynomial(pow_node: ir.Node) -> bool:
    exponent = get_constant(pow_node.inputs[1])
    return exponent is not None and bool(np.all((exponent >= 0) & (exponent % 1 == 0)))


def _is_rounding_offset(value: ir.Value | None) -> bool:
    offset = get_scalar(value)
    return offset is not None and _MIN_ROUNDING_OFFSET <= abs(offset) <= _MAX_ROUNDING_OFFSET


def is_bounded_away_from_zero(node: ir.Node) -> bool:
    """Return whether `node` has a form such as `variance + epsilon` or `1 + exp(x)`.

    A singularity at 0 does not amplify the error of such a sum.
    """
    if graph_utils.get_op_name(node) != "Add":
        return False
    operands = graph_utils.get_inputs(node)
    for value, offset_value in (operands, operands[::-1]):
        offset = get_scalar(offset_value) or 0.0
        if offset >= _MIN_SAFE_OFFSET and graph_utils.get_producer(value, "Abs", "Exp"):
            return True
        # Near 0, squaring makes an absolute error negligible compared with any usual epsilon.
        if offset > 0 and _is_variance(value):
            return True
    return False


def _is_variance(value: ir.Value) -> bool:
    """Return whether `value` derives from a reduction of squares."""
    is_reduced = False
    for _ in range(_MAX_VARIANCE_DEPTH):
        producer = value.producer()
        if producer is None or not (operands := graph_utils.get_inputs(producer)):
            return False
        op_name = graph_utils.get_op_name(producer)
        match op_name:
            case "ReduceL2" | "ReduceSumSquare":
                return True
            case "Pow" if get_scalar(operands[1]) == 2:
                return is_reduced
            case "Mul" if operands[0] is operands[1]:
                return is_reduced
        if op_name not in _VARIANCE_OPS:
            return False
        is_reduced = is_reduced or op_name in REDUCTION_OPS
        value = operands[0]
    return False
