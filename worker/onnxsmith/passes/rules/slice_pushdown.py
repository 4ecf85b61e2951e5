"""Move a Gather or Slice upstream, so that the elements it discards are never computed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_constant, is_constant
from onnxsmith.graph.graph_utils import (
    get_attribute,
    get_input,
    get_inputs,
    get_op_name,
    get_outputs,
    get_producer,
    get_single_consumer,
)
from onnxsmith.graph.op_types import ELEMENTWISE_OPS, LAYOUT_OPS, REDUCTION_OPS, RESHAPE_OPS
from onnxsmith.graph.shape_arithmetic import get_slice_windows
from onnxsmith.graph.symbolic_dims import Dim, Dims, get_dims, get_rank, set_dims
from onnxsmith.graph.use_lists import get_uses
from onnxsmith.passes.patterns.layout import emit_reshape, find_source_axes, get_permutation
from onnxsmith.passes.patterns.reductions import get_reduced_axes
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule
from onnxsmith.targets.node_queries import SINGLE_AXIS_SOFTMAX_OPSET

_MAX_REGION_NODES = 400
_NORMALIZATION_OPS = ("LayerNormalization", "LogSoftmax", "RMSNormalization", "Softmax")

# For each input of a node, the axis along which it is sliced, or None if it is required in full.
type _InputAxes = list[int | None]


@dataclass(frozen=True)
class _Selection:
    """A Gather or Slice that reduces `axis` to `size` elements."""

    axis: int
    size: Dim
    # Applies the same selection to another value, along the given axis.
    emit_selection: Callable[[ir.Value, int], ir.Value]
    # Whether it is also correct on an axis that has size 1 at run time, and is broadcast.
    is_broadcast_safe: bool


class _SlicedAxes(NamedTuple):
    """The axes along which the output and the inputs of a node are sliced."""

    output_axis: int
    input_axes: _InputAxes


@register_rule("narrow_early", Phase.RESHAPE, "Gather", "Slice", exactness=Exactness.ROUNDING)
def push_down_slice(node: ir.Node, context: RewriteContext) -> None:
    """Move a Gather or Slice upstream, through operators that compute each position independently.

    f(x)[indices] -> f(x[indices])
    """
    x = get_inputs(node)[0]
    if not x.producer() or not get_single_consumer(x):
        return
    if not (selection := _match_selection(node, context)):
        return
    region = _find_region(x, selection, context.opset)
    op_types = {region_node.op_type for region_node in region}
    if op_types <= LAYOUT_OPS or (_count_sliced_inputs(region) > 1 and "MatMul" not in op_types):
        return
    # A kernel may accumulate in a different order for a different shape.
    context.is_exact = op_types <= LAYOUT_OPS | ELEMENTWISE_OPS
    sliced_values: dict[tuple[ir.Value, int], ir.Value] = {}

    def get_sliced_value(value: ir.Value | None, axis: int | None) -> ir.Value | None:
        if value is None or axis is None:
            return value
        if (value, axis) not in sliced_values:
            sliced = selection.emit_selection(value, axis)
            set_dims(sliced, _replace_dim(value, axis, selection.size))
            sliced_values[value, axis] = sliced
        return sliced_values[value, axis]

    for region_node, (output_axis, input_axes) in reversed(region.items()):
        output = region_node.outputs[0]
        inputs = [
            get_sliced_value(value, axis)
            for value, axis in zip(region_node.inputs, input_axes, strict=True)
        ]
        shape = _replace_dim(output, output_axis, selection.size)
        sliced_values[output, output_axis] = _rebuild_sliced(region_node, inputs, shape, context)
    result = sliced_values[x, selection.axis]
    if get_rank(node.outputs[0]) != get_rank(x):
        result = context.add_axes_op("Squeeze", result, [selection.axis])
    reason = f"{len(region)} upstream nodes now compute only the positions that it selects"
    context.replace_value(node.outputs[0], result, reason)


def _count_sliced_inputs(region: dict[ir.Node, _SlicedAxes]) -> int:
    """Count the Gather or Slice nodes that non-constant inputs of `region` would require."""
    sliced_inputs = {
        (value, axis)
        for node, axes in region.items()
        for value, axis in zip(node.inputs, axes.input_axes, strict=True)
        if value and axis is not None and value.producer() not in region and not is_constant(value)
    }
    return len(sliced_inputs)


def _replace_dim(value: ir.Value, axis: int, size: Dim) -> Dims:
    return tuple(size if index == axis else dim for index, dim in enumerate(get_dims(value) or ()))


def _rebuild_sliced(
    node: ir.Node, inputs: list[ir.Value | None], output_shape: Dims, context: RewriteContext
) -> ir.Value:
    if node.op_type not in ("Flatten", "Reshape"):
        return context.rebuild_node(node, *inputs)
    result = inputs[0] and emit_reshape(context, inputs[0], output_shape, had_inferred_dim=True)
    if not result:
        raise MatchFailure(f"no constant target shape reshapes the sliced input of '{node.name}'")
    return context.inherit_name(node, result)


def _match_selection(node: ir.Node, context: RewriteContext) -> _Selection | None:
    """Match a Gather or Slice with constant indices that shrinks exactly one axis."""
    input_shape = get_dims(node.inputs[0])
    output_shape = get_dims(node.outputs[0])
    if not input_shape or output_shape is None:
        return None
    if node.op_type == "Slice":
        windows = get_slice_windows(node) or {}
        if len(windows) != 1:
            return None
        ((axis, window),) = windows.items()
        selection = _Selection(
            axis,
            size=output_shape[axis],
            emit_selection=lambda x, axis: context.add_slice(x, {axis: window}),
            is_broadcast_safe=window == slice(0, 1, 1),
        )
    else:
        indices = get_constant(node.inputs[1])
        if indices is None or indices.ndim > 1:
            return None
        flat_indices = np.ravel(indices)
        selection = _Selection(
            axis=get_attribute(node, "axis", 0) % len(input_shape),
            size=flat_indices.size,
            emit_selection=lambda x, axis: context.add_op("Gather", x, flat_indices, axis=axis),
            is_broadcast_safe=indices.size == 1 and indices.item() in (0, -1),
        )
    input_size = input_shape[selection.axis]
    if isinstance(input_size, int):
        is_smaller = isinstance(selection.size, int) and 0 < selection.size < input_size
    else:
        is_smaller = node.op_type == "Slice" or selection.size == 1
    return selection if is_smaller else None


def _find_region(x: ir.Value, selection: _Selection, opset: int) -> dict[ir.Node, _SlicedAxes]:
    """Return the nodes upstream of `x` that can be sliced, in reverse topological order."""
    region: dict[ir.Node, _SlicedAxes] = {}
    pending = [(x, selection.axis)]
    requested_axes: dict[ir.Value, _InputAxes] = {x: [selection.axis]}
    while pending and len(region) < _MAX_REGION_NODES:
        value, output_axis = pending.pop()
        node = value.producer()
        if node is None or node.graph is not x.graph or value.is_graph_output():
            continue
        if len(get_outputs(node)) > 1:
            continue
        input_axes = _infer_input_axes(node, output_axis, selection, opset)
        if input_axes is None:
            continue
        region[node] = _SlicedAxes(output_axis, input_axes)
        for source, axis in zip(node.inputs, input_axes, strict=True):
            if source is None or is_constant(source):
                continue
            requests = requested_axes.setdefault(source, [])
            requests.append(axis)
            # A producer joins the region once every use requests the same slice.
            is_complete = len(requests) == len(get_uses(source))
            if axis is not None and is_complete and set(requests) == {axis}:
                pending.append((source, axis))
    return region


def _infer_input_axes(
    node: ir.Node, axis: int, selection: _Selection, opset: int
) -> _InputAxes | None:
    """Map the output `axis` of `node` to its inputs, or return None if it mixes positions."""
    op_name = get_op_name(node)
    output_shape = get_dims(node.outputs[0])
    input_shape = get_dims(get_input(node, 0))
    if output_shape is None or input_shape is None:
        return None
    for value in get_inputs(node):
        if get_dims(value) is None or get_producer(value, "DequantizeLinear"):
            return None
    rank = len(output_shape)
    unsliced_operands = [None] * (len(node.inputs) - 1)
    if op_name == "MatMul":
        left_rank, right_rank = (get_rank(value) or 0 for value in node.inputs)
        if min(left_rank, right_rank) < 2:
            return None
        if axis == rank - 2:
            return [left_rank - 2, None]
        if axis > rank - 2:
            return [None, right_rank - 1]
    if op_name in ELEMENTWISE_OPS or op_name == "MatMul":
        return _infer_broadcast_axes(node, axis - rank, output_shape[axis], selection)
    if op_name == "Transpose":
        permutation = get_permutation(node)
        return [permutation[axis]] if permutation else None
    if op_name in RESHAPE_OPS:
        # Without `axes`, a Squeeze would also remove a sliced axis of size 1.
        if op_name == "Squeeze" and len(node.inputs) == 1 and "axes" not in node.attributes:
            return None
        source_axes = find_source_axes(input_shape, output_shape, axis)
        return [source_axes[0], *unsliced_operands] if source_axes else None
    if op_name in REDUCTION_OPS and len(input_shape) == rank:
        reduced_axes = get_reduced_axes(node)
        return [axis, *unsliced_operands] if reduced_axes and axis not in reduced_axes else None
    if op_name in _NORMALIZATION_OPS:
        default_axis = 1 if opset < SINGLE_AXIS_SOFTMAX_OPSET else -1
        first_normalized_axis = get_attribute(node, "axis", default_axis) % rank
        normalized_rank = rank - first_normalized_axis
        shares_parameters = all((get_rank(x) or 0) <= normalized_rank for x in node.inputs[1:])
        if axis < first_normalized_axis and shares_parameters:
            return [axis, *unsliced_operands]
    return None


def _infer_broadcast_axes(
    node: ir.Node, negative_axis: int, output_size: Dim, selection: _Selection
) -> _InputAxes | None:
    input_axes: _InputAxes = []
    for value in node.inputs:
        shape = get_dims(value) or ()
        if len(shape) < -negative_axis or shape[negative_axis] == 1:
            input_axes.append(None)
        elif shape[negative_axis] == output_size or selection.is_broadcast_safe:
            input_axes.append(len(shape) + negative_axis)
        else:
            return None
    return input_axes
