"""Match reductions, also behind the nodes that reshape their result."""

from typing import NamedTuple

import onnx_ir as ir

from onnxsmith.graph.constants import get_int_list
from onnxsmith.graph.graph_utils import get_attribute, get_inputs, get_producer
from onnxsmith.graph.symbolic_dims import get_dims, multiply_dims
from onnxsmith.passes.patterns.algebra import is_close, match_scaling

type Axes = tuple[int, ...]


class Reduction(NamedTuple):
    """A reduction of `input` over `axes`, which are non-negative and sorted."""

    input: ir.Value
    axes: Axes


def get_reduced_axes(node: ir.Node) -> Axes | None:
    """Return the non-negative axes of a reduction, or None if they are unknown or it is a no-op."""
    shape = get_dims(node.inputs[0])
    axes = get_int_list(node, "axes", 1, [])
    if not shape or axes is None:
        return None
    if not axes:
        is_no_op = get_attribute(node, "noop_with_empty_axes", 0)
        return None if is_no_op else tuple(range(len(shape)))
    return tuple(sorted({axis % len(shape) for axis in axes}))


def skip_reshapes(value: ir.Value) -> ir.Value:
    """Return the input of the chain of Reshape and Unsqueeze nodes that produces `value`."""
    while node := get_producer(value, "Reshape", "Unsqueeze"):
        value = get_inputs(node)[0]
    return value


def match_reduction(value: ir.Value, op_type: str) -> Reduction | None:
    """Match `value` as the result, reshaped or not, of the reduction `op_type`."""
    node = get_producer(skip_reshapes(value), op_type)
    if node is None or not (axes := get_reduced_axes(node)):
        return None
    return Reduction(get_inputs(node)[0], axes)


def match_mean(value: ir.Value) -> Reduction | None:
    """Match `value` as a ReduceMean, or as a ReduceSum divided by its element count."""
    if not (scaling := match_scaling(skip_reshapes(value).producer())):
        return match_reduction(value, "ReduceMean")
    if reduction := match_reduction(scaling.value, "ReduceSum"):
        shape = get_dims(reduction.input) or ()
        count = multiply_dims(shape[axis] for axis in reduction.axes)
        if isinstance(count, int) and is_close(scaling.scale * count, 1, value.dtype):
            return reduction
    return None


def has_keepdims_shape(statistic: ir.Value, reduction: Reduction) -> bool:
    """Return whether `statistic` broadcasts as the result of `reduction` with keepdims=1 does."""
    input_shape = get_dims(reduction.input)
    shape = get_dims(statistic)
    if input_shape is None or shape is None:
        return False
    expected = tuple(1 if axis in reduction.axes else size for axis, size in enumerate(input_shape))
    return (1,) * (len(input_shape) - len(shape)) + shape == expected
