"""Eliminate nodes whose output equals one of their inputs."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_clamp_bounds, get_constant, get_int_list, get_scalar
from onnxsmith.graph.graph_utils import get_attribute, get_input, get_inputs, has_uses
from onnxsmith.graph.shape_arithmetic import get_slice_windows, is_full_slice
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.passes.exactness.amplifiers import may_be_float
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule

_IDENTITY_ELEMENTS = {
    **dict.fromkeys(("Add", "Sub", "Or"), 0.0),
    **dict.fromkeys(("Mul", "Div", "Pow", "And"), 1.0),
    "Max": -np.inf,
    "Min": np.inf,
}
_NONCOMMUTATIVE_OPS = ("Sub", "Div", "Pow")
_VARIADIC_OPS = ("Concat", "Max", "Mean", "Min", "Sum")
_SHAPE_CHANGING_OPS = ("Expand", "Flatten", "Reshape", "Squeeze")
_SPECIAL_CASE_OPS = (
    "AveragePool Cast Clip Dropout Identity MaxPool Pad Slice Split Tile Where".split()
)
_MAX_ELEMENT_COUNT = 1 << 17


@register_rule(
    "no_ops",
    Phase.CANONICALIZE,
    *_IDENTITY_ELEMENTS,
    *_VARIADIC_OPS,
    *_SHAPE_CHANGING_OPS,
    *_SPECIAL_CASE_OPS,
    exactness=Exactness.ROUNDING,
)
def eliminate_no_ops(node: ir.Node, context: RewriteContext) -> None:
    """Remove no-op nodes, such as x·1, a Cast to the same type or a Slice of the full range."""
    source = _match_no_op(node)
    output = node.outputs[0]
    if source is None or any(map(has_uses, node.outputs[1:])):
        return
    if (
        node.op_type == "Identity"
        and output.is_graph_output()
        and not context.can_be_output(source)
    ):
        return
    # Adding 0 turns -0.0 into 0.0, which changes the sign of a quotient.
    context.is_exact = node.op_type not in ("Add", "Sub") or not may_be_float(source)
    context.replace_value(output, source, "its output equals its input")


def _match_no_op(node: ir.Node) -> ir.Value | None:
    """Return the input that the first output of `node` equals."""
    op_type = node.op_type
    inputs = get_inputs(node)
    if op_type in _VARIADIC_OPS and len(inputs) == 1:
        return inputs[0]
    if op_type in _IDENTITY_ELEMENTS and len(inputs) == 2:
        operand_orders = [inputs] if op_type in _NONCOMMUTATIVE_OPS else [inputs, inputs[::-1]]
        for x, operand in operand_orders:
            is_identity_element = _is_filled_with(operand, _IDENTITY_ELEMENTS[op_type])
            if is_identity_element and (get_dims(operand) == () or _preserves_shape(node, x)):
                return x
    if op_type == "Where":
        condition, true_input, false_input = inputs
        if _is_filled_with(condition, 1) and _preserves_shape(node, true_input):
            return true_input
        if _is_filled_with(condition, 0) and _preserves_shape(node, false_input):
            return false_input
    return inputs[0] if _returns_first_input(node, inputs[0]) else None


def _returns_first_input(node: ir.Node, x: ir.Value) -> bool:
    match node.op_type:
        case "Identity":
            return True
        case "Dropout":
            if (training_mode := get_input(node, 2)) and get_scalar(training_mode) != 0:
                raise MatchFailure("its training_mode input may be true")
            return True
        case "Cast":
            return x.dtype is not None and bool(x.dtype == get_attribute(node, "to"))
        case "Clip":
            return get_clamp_bounds(node) == (-np.inf, np.inf)
        case "Pad":
            return set(get_int_list(node, "pads", 1) or ()) == {0}
        case "Tile":
            return _is_filled_with(node.inputs[1], 1)
        case "Split":
            return len(node.outputs) == 1
        case "Slice":
            if not (windows := get_slice_windows(node)):
                return False
            sizes = dict(enumerate(get_dims(x) or ()))
            return all(is_full_slice(window, sizes.get(axis)) for axis, window in windows.items())
        case "AveragePool" | "MaxPool":
            extents = {*get_attribute(node, "kernel_shape"), *get_attribute(node, "strides", ())}
            return extents == {1} and not any(get_attribute(node, "pads", ()))
    return node.op_type in _SHAPE_CHANGING_OPS and _preserves_shape(node, x)


def _preserves_shape(node: ir.Node, x: ir.Value) -> bool:
    shape = get_dims(x)
    return shape is not None and shape == get_dims(node.outputs[0])


def _is_filled_with(value: ir.Value | None, fill_value: float) -> bool:
    array = get_constant(value)
    if array is None or not 0 < array.size <= _MAX_ELEMENT_COUNT:
        return False
    # The first element rejects most constants without a full scan.
    return bool(array.flat[0] == fill_value and (array == fill_value).all())
