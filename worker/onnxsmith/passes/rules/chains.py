"""Merge chains of Cast, Slice, Concat or arithmetic nodes."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.graph_utils import get_attribute, get_inputs, get_producer, get_single_consumer
from onnxsmith.graph.shape_arithmetic import OPEN_END, get_slice_windows
from onnxsmith.graph.symbolic_dims import get_dims, multiply_dims
from onnxsmith.graph.use_lists import get_uses
from onnxsmith.passes.patterns.affine import ARITHMETIC_OPS, emit_affine, match_affine_chain
from onnxsmith.passes.patterns.algebra import get_other_operand
from onnxsmith.passes.patterns.runtime_fusions import is_part_of_runtime_fusion
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule


@register_rule("merge_casts", Phase.CANONICALIZE, "Cast", "CastLike", exactness=Exactness.EXACT)
def merge_casts(node: ir.Node, context: RewriteContext) -> None:
    """Bypass a lossless Cast whose output is cast again.

    Cast(Cast(x, A), B) -> Cast(x, B), if A represents every value of x
    CastLike(x, y) -> Cast(x, dtype of y)
    """
    x = get_inputs(node)[0]
    output = node.outputs[0]
    if output.dtype is not None and node.op_type == "CastLike":
        cast = context.add_op("Cast", x, to=int(output.dtype), **node.attributes)
        context.replace_value(output, cast, f"it always casts to {output.dtype.name.lower()}")
    elif node.op_type == "Cast" and (inner := get_producer(x, "Cast")):
        source = get_inputs(inner)[0]
        if _can_skip_cast(source.dtype, x.dtype, output.dtype):
            reason = f"the preceding Cast '{inner.name}' is lossless"
            context.replace_value(output, context.clone_op(node, source), reason)
        elif source.dtype == output.dtype:
            raise MatchFailure(f"the preceding Cast '{inner.name}' is lossy, so they do not cancel")


def _can_skip_cast(
    source_type: ir.DataType | None,
    intermediate_type: ir.DataType | None,
    result_type: ir.DataType | None,
) -> bool:
    if source_type is None or intermediate_type is None or result_type is None:
        return False
    dtypes = [source_type.numpy(), intermediate_type.numpy(), result_type.numpy()]
    if any(dtype.kind not in "biuf" or dtype.isbuiltin != 1 for dtype in dtypes):
        return False
    source, intermediate, result = dtypes
    if source.kind in "iu" and intermediate.kind == "f":
        # A float that is too large for an integer type does not wrap around as an integer does.
        return source.itemsize < intermediate.itemsize and bool(np.can_cast(source, result))
    return bool(np.can_cast(source, intermediate))


@register_rule("merge_slices", Phase.CANONICALIZE, "Slice", exactness=Exactness.EXACT)
def merge_slices(node: ir.Node, context: RewriteContext) -> None:
    """Merge two consecutive Slice nodes.

    x[a:b][c:d:step] -> x[a + c : min(b, a + d) : step], for non-negative bounds on a shared axis
    """
    x = get_inputs(node)[0]
    inner = get_producer(x, "Slice")
    if not inner or not get_single_consumer(x):
        return
    windows = get_slice_windows(inner)
    outer_windows = get_slice_windows(node)
    if not windows or not outer_windows:
        return
    for axis, second in outer_windows.items():
        if axis not in windows:
            windows[axis] = second
            continue
        first = windows[axis]
        if min(first.start, first.stop, second.start, second.stop) < 0:
            return
        if first.step != 1 or second.step < 1 or max(first.start, second.start) >= OPEN_END:
            return
        stop = min(first.stop, first.start + second.stop)
        windows[axis] = slice(first.start + second.start, stop, second.step)
    result = context.add_slice(get_inputs(inner)[0], windows)
    context.replace_value(node.outputs[0], result, f"it composes with the Slice '{inner.name}'")


@register_rule("merge_concats", Phase.CANONICALIZE, "Concat", exactness=Exactness.EXACT)
def merge_concats(node: ir.Node, context: RewriteContext) -> None:
    """Flatten nested Concat nodes with the same axis, and remove empty inputs.

    Concat(Concat(a, b), c) -> Concat(a, b, c)
    """
    if _is_nested_concat(node):
        return  # The outermost Concat flattens the whole tree in one rewrite.
    axis = get_attribute(node, "axis")
    inputs = get_inputs(node)
    flattened_inputs = []
    pending = inputs[::-1]
    while pending:
        value = pending.pop()
        inner = get_producer(value, "Concat")
        shape = get_dims(value)
        if inner and _is_nested_concat(inner):
            pending += reversed(get_inputs(inner))
        elif not shape or not -len(shape) <= axis < len(shape) or shape[axis] != 0:
            flattened_inputs.append(value)
    if flattened_inputs and flattened_inputs != inputs:
        result = context.clone_op(node, *flattened_inputs)
        context.replace_value(node.outputs[0], result, "it has nested or empty inputs")


def _is_nested_concat(concat: ir.Node) -> bool:
    """Return whether the only use of `concat` is a Concat with the same axis."""
    output = concat.outputs[0]
    if len(get_uses(output)) != 1 or not (outer := get_single_consumer(output, "Concat")):
        return False
    return bool(get_attribute(outer, "axis") == get_attribute(concat, "axis"))


@register_rule("merge_affine", Phase.FOLD, *ARITHMETIC_OPS, exactness=Exactness.ROUNDING)
def merge_affine(node: ir.Node, context: RewriteContext) -> None:
    """Merge a chain of arithmetic with constants into at most one Mul and one Add.

    (x·a + b)·c + d -> x·(a·c) + (b·c + d)
    """
    chain = match_affine_chain(node.outputs[0])
    has_scale_and_shift = (chain.scale != 1).any() and chain.shift.any()
    min_node_count = 2 if has_scale_and_shift else 1
    if chain.node_count <= min_node_count or is_part_of_runtime_fusion(chain):
        return
    if chain.input.dtype == ir.DataType.FLOAT16:
        raise MatchFailure("reordering its float16 operations could overflow or underflow")
    result = emit_affine(context, chain.input, chain.scale, chain.shift)
    if len(context.nodes) < chain.node_count:
        reason = f"{chain.node_count} nodes compose to one scale and shift"
        context.replace_value(node.outputs[0], result, reason)


@register_rule("factor_out_gate", Phase.FOLD, "Add", exactness=Exactness.ROUNDING)
def factor_gated_sum(node: ir.Node, context: RewriteContext) -> None:
    """Rewrite x + x·g as x·(g + 1), where g has fewer elements than x."""
    operands = get_inputs(node)
    for x, product in (operands, operands[::-1]):
        mul = get_producer(product, "Mul")
        if mul is None or x not in mul.inputs or not get_single_consumer(product):
            continue
        gate = get_other_operand(mul, x)
        gate_shape = get_dims(gate)
        shape = get_dims(x)
        if gate_shape is None or shape is None or x.dtype != ir.DataType.FLOAT:
            continue
        if get_dims(product) == shape and multiply_dims(gate_shape) != multiply_dims(shape):
            result = context.add_op("Mul", x, emit_affine(context, gate, scale=1.0, shift=1.0))
            reason = "x·(g + 1) adds to the small gate g instead of to x"
            context.replace_value(node.outputs[0], result, reason)
            return
