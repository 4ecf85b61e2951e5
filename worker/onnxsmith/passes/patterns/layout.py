"""Analyze and emit nodes that only permute or reshape a tensor."""

import onnx_ir as ir

from onnxsmith.graph.builder import GraphBuilder
from onnxsmith.graph.graph_utils import get_attribute
from onnxsmith.graph.symbolic_dims import Dims, get_dims, get_rank, multiply_dims


def get_permutation(transpose: ir.Node) -> list[int] | None:
    """Return the `perm` of `transpose`, or None if it is the default for an unknown rank."""
    rank = get_rank(transpose.inputs[0]) or 0
    permutation: list[int] = get_attribute(transpose, "perm", list(reversed(range(rank))))
    return permutation or None


def find_source_axes(source_shape: Dims, shape: Dims, axis: int) -> list[int]:
    """Return the axes of `source_shape` that a reshape to `shape` keeps intact as `axis`."""
    outer_size = multiply_dims(shape[:axis])
    return [
        source_axis
        for source_axis, size in enumerate(source_shape)
        if size == shape[axis] and multiply_dims(source_shape[:source_axis]) == outer_size
    ]


def compute_reshape_target(
    source_shape: Dims | None, shape: Dims | None, *, had_inferred_dim: bool
) -> list[int] | None:
    """Return a constant Reshape target from `source_shape` to `shape`, for all dynamic sizes.

    In the target, 0 copies a dimension and -1 is inferred. Beside a copied dimension of size zero,
    -1 is ambiguous, so both appear only if the original target had a -1 (`had_inferred_dim`).
    """
    if shape is None or 0 in shape:
        return None
    target = []
    for axis, size in enumerate(shape):
        if isinstance(size, int):
            target.append(size)
        elif source_shape is not None and source_shape[axis : axis + 1] == (size,):
            target.append(0)
        else:
            target.append(-1)
    max_inferred_count = 1 if had_inferred_dim or 0 not in target else 0
    return target if target.count(-1) <= max_inferred_count else None


def emit_reshape(
    builder: GraphBuilder, x: ir.Value, shape: Dims, *, had_inferred_dim: bool = False
) -> ir.Value | None:
    """Give `x` the `shape` by at most one node with constant operands, or return None.

    `had_inferred_dim` is that of `compute_reshape_target`.
    """
    source_shape = get_dims(x)
    if source_shape == shape:
        return x
    if source_shape is not None:
        if axes := _find_inserted_axes(source_shape, shape):
            return builder.add_axes_op("Unsqueeze", x, axes)
        if axes := _find_inserted_axes(shape, source_shape):
            return builder.add_axes_op("Squeeze", x, axes)
    target = compute_reshape_target(source_shape, shape, had_inferred_dim=had_inferred_dim)
    return None if target is None else builder.add_reshape(x, *target)


def _find_inserted_axes(shape: Dims, unsqueezed_shape: Dims) -> list[int] | None:
    """Return the `axes` of an Unsqueeze from `shape` to `unsqueezed_shape`, if one exists."""
    axes: list[int] = []
    for axis, size in enumerate(unsqueezed_shape):
        source_axis = axis - len(axes)
        if shape[source_axis : source_axis + 1] != (size,):
            if size != 1:
                return None
            axes.append(axis)
    return axes if len(unsqueezed_shape) - len(axes) == len(shape) else None
