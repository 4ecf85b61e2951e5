"""Reduce the multiplications of a Conv with Winograd's minimal filtering algorithm F(m, r).

For a tile of m outputs and a kernel of size r, y = A·((G·w) ⊙ (B·x)) requires m + r - 1 products
instead of m·r for each pair of channels. The identity is exact. Summed over the channels, each of
the m + r - 1 interpolation points is one matrix product.
"""

import math
from collections.abc import Sequence
from functools import reduce
from operator import mul
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.builder import make_int64_array
from onnxsmith.graph.graph_utils import get_attribute
from onnxsmith.graph.indices import Indices
from onnxsmith.graph.linear import LinearLayer
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule
from onnxsmith.passes.rules.cpu_kernels import is_cpu_target, match_float32_linear

# Infinity is the implicit last point. These points have the smallest rounding error.
_INTERPOLATION_POINTS = (0, 1, -1, 2, -2, 0.5, -0.5)
# Rounding B to this many decimals removes the error of the matrix inversion.
_TRANSFORM_DECIMALS = 12
_TILE_SIZES = (2, 4)
_MAX_KERNEL_SIZE = 5
# Approximate costs, in multiplications, of reading a weight and of copying an element.
_WEIGHT_READ_COST = 40
_ELEMENT_COPY_COST = 40
_MAX_RELATIVE_COST = 0.85
# The assumed product of the dynamic spatial dimensions.
_ASSUMED_DYNAMIC_SIZE = 1024
_PADS_INPUT_OPSET = 11


class _Transforms(NamedTuple):
    """The matrices A, G and B."""

    output: np.ndarray
    weight: np.ndarray
    input: np.ndarray


class _TiledAxis:
    """A spatial axis whose `output_size` positions are divided into tiles of `tile_size`."""

    def __init__(self, output_size: Indices, tile_size: int, kernel_size: int) -> None:
        self.output_size = output_size
        self.tile_size = tile_size
        self.point_count = tile_size + kernel_size - 1
        self.tile_count = (output_size + (tile_size - 1)) // tile_size
        # The last tile may extend past the end of the input, where it must read zeros.
        static_size = output_size.static_value
        self.extra_padding = tile_size - 1 if static_size is None else -static_size % tile_size
        self.padded_input_size = output_size + (kernel_size - 1 + self.extra_padding)


@register_rule("winograd", Phase.FUSE, "Conv", exactness=Exactness.ROUNDING, is_speculative=True)
def convert_conv_to_winograd(node: ir.Node, context: RewriteContext) -> None:
    """Compute a Conv with many channels and a small kernel by Winograd's algorithm.

    Conv(x, w) -> A·((G·w) ⊙ (B·x)) for each tile, as Gather and MatMul nodes
    """
    layer = match_float32_linear(node)
    if not layer or not is_cpu_target(context):
        return
    if layer.group_count > 1 or layer.trailing_axis_count > 2:
        return
    kernel_shape = layer.weight_shape[2:]
    output_shape = get_dims(layer.output)
    steps = [*get_attribute(node, "strides", ()), *get_attribute(node, "dilations", ())]
    if any(step != 1 for step in steps) or not 1 < max(kernel_shape) <= _MAX_KERNEL_SIZE:
        return
    if output_shape is None or get_attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return
    static_sizes = [size if isinstance(size, int) else None for size in output_shape[2:]]
    tile_shapes = [
        [tile_size if kernel_size > 1 else 1 for kernel_size in kernel_shape]
        for tile_size in _TILE_SIZES
    ]
    tile_shape = min(tile_shapes, key=lambda shape: _estimate_cost(layer, static_sizes, shape))
    relative_cost = _estimate_cost(layer, static_sizes, tile_shape)
    if relative_cost > _MAX_RELATIVE_COST:
        raise MatchFailure(
            f"it has too few channels or positions: the estimated cost is {relative_cost:.2f} "
            f"times that of the Conv, and the limit is {_MAX_RELATIVE_COST}"
        )
    context.require_opset("Pad with a pads input", _PADS_INPUT_OPSET)
    ratio = math.prod(m * r / (m + r - 1) for m, r in zip(tile_shape, kernel_shape, strict=True))
    reason = f"with {tile_shape} tiles it requires {ratio:.3g} times fewer multiplications"
    context.replace_value(layer.output, _emit_winograd(layer, tile_shape, context), reason)


def _estimate_cost(
    layer: LinearLayer, static_sizes: Sequence[int | None], tile_shape: Sequence[int]
) -> float:
    """Return the cost with `tile_shape` relative to a direct convolution.

    `static_sizes` holds the spatial output sizes, with None for a dynamic axis.
    """
    assumed_size = round(_ASSUMED_DYNAMIC_SIZE ** (1 / max(1, static_sizes.count(None))))
    sizes = [size or assumed_size for size in static_sizes]
    tile_count = math.prod(math.ceil(size / m) for size, m in zip(sizes, tile_shape, strict=True))
    point_count = math.prod(
        m + r - 1 for m, r in zip(tile_shape, layer.weight_shape[2:], strict=True)
    )
    channel_pair_count = layer.input_channel_count * layer.output_channel_count
    product_cost = (tile_count + _WEIGHT_READ_COST) * channel_pair_count
    input_cost = layer.input_channel_count * (point_count + _ELEMENT_COPY_COST)
    output_cost = layer.output_channel_count * (math.prod(tile_shape) + _ELEMENT_COPY_COST)
    winograd_cost = point_count * (product_cost + tile_count * (input_cost + output_cost))
    direct_cost = math.prod(sizes) * math.prod(layer.weight_shape)
    return winograd_cost / direct_cost


def _compute_axis_transforms(tile_size: int, kernel_size: int) -> _Transforms:
    point_count = tile_size + kernel_size - 1
    finite_points = np.array(_INTERPOLATION_POINTS[: point_count - 1], float)

    def build_vandermonde(column_count: int) -> np.ndarray:
        finite_rows = np.vander(finite_points, column_count, increasing=True)
        infinity_row = np.eye(column_count)[-1]
        return np.vstack([finite_rows, infinity_row])

    interpolation = np.linalg.inv(build_vandermonde(point_count))
    return _Transforms(
        output=build_vandermonde(tile_size).T,
        weight=build_vandermonde(kernel_size),
        input=interpolation.T.round(_TRANSFORM_DECIMALS),
    )


def _compute_transforms(tile_shape: Sequence[int], kernel_shape: Sequence[int]) -> _Transforms:
    """Return the transforms of flattened tiles: the Kronecker products of those of each axis."""
    per_axis = map(_compute_axis_transforms, tile_shape, kernel_shape, strict=True)
    products = [reduce(np.kron, matrices) for matrices in zip(*per_axis, strict=True)]
    return _Transforms(*(product.astype(np.float32) for product in products))


def _emit_winograd(
    layer: LinearLayer, tile_shape: Sequence[int], context: RewriteContext
) -> ir.Value:
    kernel_shape = layer.weight_shape[2:]
    spatial_rank = len(tile_shape)
    input_channel_count = layer.input_channel_count
    output_channel_count = layer.output_channel_count
    transforms = _compute_transforms(tile_shape, kernel_shape)
    point_count = len(transforms.input)
    pads = get_attribute(layer.node, "pads", [0] * 2 * spatial_rank)
    begin_pads = pads[:spatial_rank]
    end_pads = pads[spatial_rank:]
    axes = []
    for index, (tile_size, kernel_size) in enumerate(zip(tile_shape, kernel_shape, strict=True)):
        input_size = Indices.from_axis_size(context, layer.input, 2 + index)
        output_size = input_size + (begin_pads[index] + end_pads[index] + 1 - kernel_size)
        axes.append(_TiledAxis(output_size, tile_size, kernel_size))
    tile_count = reduce(mul, (axis.tile_count for axis in axes))

    def reshape_batch(value: ir.Value, *sample_shape: Indices | int) -> ir.Value:
        return context.add_op("Reshape", value, Indices.concat_scalars(context, 0, *sample_shape))

    # B·x, on the padded input in channels-last layout.
    x = context.add_transpose(layer.input, [0, *range(2, 2 + spatial_rank), 1])
    end_pads = [pad + axis.extra_padding for pad, axis in zip(end_pads, axes, strict=True)]
    channels_last_pads = [0, *begin_pads, 0, 0, *end_pads, 0]
    if any(channels_last_pads):
        x = context.add_op("Pad", x, make_int64_array(*channels_last_pads))
    position_count = reduce(mul, (axis.padded_input_size for axis in axes))
    x = reshape_batch(x, position_count, input_channel_count)
    x = context.add_op("Gather", x, _compute_input_indices(context, axes).operand, axis=1)
    x = reshape_batch(x, point_count, tile_count * input_channel_count)
    x = context.add_op("MatMul", transforms.input, x)

    # G·w. The file keeps the smaller untransformed weights; the runtime folds this at load time.
    kernel_matrix = layer.get_weight_matrix()[0].transpose(2, 1, 0)
    kernel_matrix = kernel_matrix.reshape(math.prod(kernel_shape), -1)
    weight = context.add_constant(kernel_matrix, layer.weight.name or "")
    weight = context.add_op("MatMul", transforms.weight, weight)
    weight = context.add_reshape(weight, point_count, input_channel_count, output_channel_count)

    # One matrix product for each interpolation point, then A.
    x = reshape_batch(x, 0, tile_count, input_channel_count)
    y = context.inherit_name(layer.node, context.add_op("MatMul", x, weight))
    y = reshape_batch(y, 0, tile_count * output_channel_count)
    y = context.add_op("MatMul", transforms.output, y)
    if layer.bias is not None:
        # Add is faster on long rows than on short ones.
        tiled_bias = context.add_op("Tile", layer.bias, Indices.concat_scalars(context, tile_count))
        y = context.add_op("Add", y, tiled_bias)
    y = reshape_batch(y, tile_count * len(transforms.output), output_channel_count)
    y = context.add_op("Gather", y, _compute_output_indices(context, axes).operand, axis=1)
    return context.add_transpose(y, [0, spatial_rank + 1, *range(1, spatial_rank + 1)])


def _compute_input_indices(context: RewriteContext, axes: Sequence[_TiledAxis]) -> Indices:
    """Return the flat input index of each point of each tile, as [points..., tiles...]."""
    point_offsets = tile_origins = Indices(context, 0)
    for axis in axes:
        point_offsets = point_offsets * axis.padded_input_size
        point_offsets = point_offsets.add_outer(Indices(context, axis.point_count).create_range())
        tile_origins = tile_origins * axis.padded_input_size
        tile_origins = tile_origins.add_outer(axis.tile_count.create_range() * axis.tile_size)
    return point_offsets.add_outer(tile_origins)


def _compute_output_indices(context: RewriteContext, axes: Sequence[_TiledAxis]) -> Indices:
    """Return the index of each output position in the flattened [offsets in tile..., tiles...]."""
    offsets = tile_indices = Indices(context, 0)
    for axis in axes:
        positions = axis.output_size.create_range()
        offsets = (offsets * axis.tile_size).add_outer(positions % axis.tile_size)
        tile_indices = (tile_indices * axis.tile_count).add_outer(positions // axis.tile_size)
    return offsets * reduce(mul, (axis.tile_count for axis in axes)) + tile_indices
