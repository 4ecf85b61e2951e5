"""Merge chains of nodes that only permute or reshape a tensor."""

import onnx_ir as ir

from onnxsmith.graph.graph_utils import get_inputs, get_producer, get_single_consumer
from onnxsmith.graph.op_types import RESHAPE_OPS
from onnxsmith.graph.symbolic_dims import Dims, get_dims, get_symbolic_values
from onnxsmith.passes.patterns.layout import emit_reshape, get_permutation
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, Phase, register_rule


@register_rule("merge_reshapes", Phase.CANONICALIZE, *RESHAPE_OPS, exactness=Exactness.EXACT)
def merge_reshapes(node: ir.Node, context: RewriteContext) -> None:
    """Merge or cancel two consecutive Reshape, Flatten, Squeeze or Unsqueeze nodes."""
    x = get_inputs(node)[0]
    shape = get_dims(node.outputs[0])
    inner = get_producer(x, *RESHAPE_OPS)
    if not inner or shape is None:
        return
    source = get_inputs(inner)[0]
    if not get_single_consumer(x) and get_dims(source) != shape:
        return
    target = get_symbolic_values(node.inputs[1]) if node.op_type == "Reshape" else None
    result = emit_reshape(context, source, shape, had_inferred_dim=-1 in (target or ()))
    # A 0 in the target, which an unknown element may be, copies a dimension of the inner output.
    if result is None and target and None not in target and 0 not in target:
        result = context.clone_op(node, source, node.inputs[1])
    if result is not None:
        reason = f"it composes with the {inner.op_type} '{inner.name}'"
        context.replace_value(node.outputs[0], result, reason)


@register_rule("merge_transposes", Phase.CANONICALIZE, "Transpose", exactness=Exactness.EXACT)
def merge_transposes(node: ir.Node, context: RewriteContext) -> None:
    """Merge or cancel two Transposes, also across a node that adds or removes axes of size 1.

    Transpose(Transpose(x, p), q) -> Transpose(x, p[q])
    """
    x = get_inputs(node)[0]
    permutation = get_permutation(node)
    if permutation is None:
        return
    if permutation == sorted(permutation):
        context.replace_value(node.outputs[0], x, "its permutation is the identity")
    elif (inner := get_producer(x, "Transpose")) and (inner_permutation := get_permutation(inner)):
        composed_permutation = [inner_permutation[axis] for axis in permutation]
        result = context.add_transpose(get_inputs(inner)[0], composed_permutation)
        reason = f"it composes with the Transpose '{inner.name}'"
        context.replace_value(node.outputs[0], result, reason)
    elif (reshape := get_producer(x, *RESHAPE_OPS)) and _changes_only_unit_axes(reshape):
        _merge_across_reshape(node, permutation, reshape, context)


def _get_non_unit_axes(shape: Dims) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _changes_only_unit_axes(reshape: ir.Node) -> bool:
    input_shape = get_dims(reshape.inputs[0])
    output_shape = get_dims(reshape.outputs[0])
    if input_shape is None or output_shape is None:
        return False
    input_sizes = [size for size in input_shape if size != 1]
    return input_sizes == [size for size in output_shape if size != 1]


def _merge_across_reshape(
    node: ir.Node, permutation: list[int], reshape: ir.Node, context: RewriteContext
) -> None:
    """Rewrite Transpose(reshape(Transpose(x))) as at most one Transpose and one reshape."""
    inner = get_producer(reshape.inputs[0], "Transpose")
    if not inner or not (inner_permutation := get_permutation(inner)):
        return
    source = get_inputs(inner)[0]
    source_shape = get_dims(source)
    output_shape = get_dims(node.outputs[0])
    if source_shape is None or output_shape is None:
        return
    if not get_single_consumer(reshape.outputs[0]) or not get_single_consumer(inner.outputs[0]):
        return
    reshaped_axes = _get_non_unit_axes(get_dims(reshape.outputs[0]) or ())
    source_axes = [axis for axis in inner_permutation if source_shape[axis] != 1]
    to_source_axis = dict(zip(reshaped_axes, source_axes, strict=True))
    permuted_axes = (to_source_axis[axis] for axis in permutation if axis in to_source_axis)
    composed_permutation = [
        axis if size == 1 else next(permuted_axes) for axis, size in enumerate(source_shape)
    ]
    transposed = context.add_transpose(source, composed_permutation)
    if result := emit_reshape(context, transposed, output_shape):
        reason = f"it composes with the Transpose '{inner.name}'"
        context.replace_value(node.outputs[0], result, reason)


@register_rule("transpose_in_place", Phase.CANONICALIZE, "Reshape", exactness=Exactness.EXACT)
def cancel_reshapes_around_transpose(node: ir.Node, context: RewriteContext) -> None:
    """Remove the Reshapes that flatten the leading axes before a Transpose and restore them after.

    [a, b, c, d] -> [a·b, c, d] -> [a·b, d, c] -> [a, b, d, c] becomes Transpose(x, [0, 1, 3, 2]).
    """
    if not (transpose := get_producer(node.inputs[0], "Transpose")):
        return
    flatten = get_producer(transpose.inputs[0], "Reshape")
    if not flatten or not get_single_consumer(transpose.outputs[0]):
        return
    x = get_inputs(flatten)[0]
    permutation = get_permutation(transpose)
    shape = get_dims(x)
    flattened_shape = get_dims(flatten.outputs[0])
    if not permutation or permutation[0] != 0 or not shape or not flattened_shape:
        return
    leading_axis_count = len(shape) - len(flattened_shape) + 1
    if leading_axis_count < 1 or shape[leading_axis_count:] != flattened_shape[1:]:
        return
    trailing_axes = [axis + leading_axis_count - 1 for axis in permutation[1:]]
    full_permutation = [*range(leading_axis_count), *trailing_axes]
    if get_dims(node.outputs[0]) == tuple(shape[axis] for axis in full_permutation):
        result = context.add_transpose(x, full_permutation)
        context.replace_value(node.outputs[0], result, "the Reshapes around the Transpose cancel")
