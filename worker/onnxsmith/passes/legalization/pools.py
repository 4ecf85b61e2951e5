"""Legalization of pools, for targets that support only simple windows and explicit padding."""

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.builder import make_int64_array
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.passes.patterns.clamps import match_clamp
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import MatchFailure, Phase, register_rule
from onnxsmith.targets.node_queries import (
    FIRST_SPATIAL_AXIS,
    get_inputs_and_outputs,
    get_spatial_dims,
    has_dilation,
    has_implicit_padding,
    has_static_shape,
    have_static_shapes,
    is_window_oversized,
)

_PADS_INPUT_MIN_OPSET = 11
_SLICE_STEPS_MIN_OPSET = 10


class _Padding(NamedTuple):
    """Both arrays have a row for the beginning and one for the end, and a column per axis."""

    # What `pads` or `auto_pad` specifies, which `count_include_pad` counts.
    declared: np.ndarray
    # What the windows cover, including the overhang from `ceil_mode` or an oversized window.
    effective: np.ndarray


@register_rule("global_pool_as_window", Phase.FUSE, "GlobalAveragePool", "GlobalMaxPool")
def convert_global_pool_to_window(node: ir.Node, context: RewriteContext) -> None:
    """Replace a global pool over a static height and width with a pool of that kernel shape."""
    data = graph_utils.get_inputs(node)[0]
    kernel_shape = list(get_spatial_dims(data))
    if len(kernel_shape) != 2 or kernel_shape == [1, 1] or not has_static_shape(data, from_axis=1):
        return
    op_type = node.op_type.removeprefix("Global")
    result = context.inherit_name(node, context.add_op(op_type, data, kernel_shape=kernel_shape))
    reason = f"the target supports {op_type}, but not {node.op_type}"
    context.replace_value(node.outputs[0], result, reason)


@register_rule("explicit_pool_padding", Phase.FUSE, "AveragePool", "MaxPool")
def make_pool_padding_explicit(node: ir.Node, context: RewriteContext) -> None:
    """Replace the `ceil_mode`, `auto_pad` or oversized window of a pool with explicit `pads`."""
    if not _needs_explicit_padding(node) or len(graph_utils.get_outputs(node)) > 1:
        return
    padding = _compute_padding(node)
    if padding is None:
        return
    counts_padding = graph_utils.get_attribute(node, "count_include_pad") and padding.declared.any()
    exceeds_kernel = (padding.effective >= graph_utils.get_attribute(node, "kernel_shape")).any()
    if exceeds_kernel or (counts_padding and (padding.effective != padding.declared).any()):
        raise MatchFailure("no value of 'pads' gives the same result")
    attributes = {"auto_pad": None, "ceil_mode": None, "pads": padding.effective.ravel().tolist()}
    if not counts_padding:
        attributes["count_include_pad"] = None
    result = context.inherit_name(node, context.clone_op(node, node.inputs[0], **attributes))
    context.replace_value(node.outputs[0], result, "the target supports only explicit padding")


def _has_static_spatial_dims(pool: ir.Node) -> bool:
    return have_static_shapes([pool.inputs[0], pool.outputs[0]], FIRST_SPATIAL_AXIS)


def _needs_explicit_padding(pool: ir.Node) -> bool:
    if has_implicit_padding(pool):
        return True
    if not _has_static_spatial_dims(pool):
        return False
    output_sizes = np.array(get_spatial_dims(pool.outputs[0]), int)
    is_empty = (output_sizes <= 0).any()
    # The CPU execution provider clips an oversized window as if the end were padded, but with
    # count_include_pad its divisor then differs.
    counts_padding = graph_utils.get_attribute(pool, "count_include_pad")
    return is_window_oversized(pool) and not is_empty and not counts_padding


def _compute_padding(pool: ir.Node) -> _Padding | None:
    """Return the padding of `pool`, or None if it depends on a dynamic input size."""
    auto_pad = graph_utils.get_attribute(pool, "auto_pad", "NOTSET")
    kernel_shape = np.array(graph_utils.get_attribute(pool, "kernel_shape"))
    strides = np.array(graph_utils.get_attribute(pool, "strides", 1))
    pads = graph_utils.get_attribute(pool, "pads", [0] * 2 * len(kernel_shape))
    declared = np.array(pads).reshape(2, -1)
    if not _needs_explicit_padding(pool):
        return _Padding(declared, declared)
    begin_pads, end_pads = declared
    if not _has_static_spatial_dims(pool):
        if auto_pad != "NOTSET":
            return None
        # For any size n, ceil(n / stride) = floor((n + stride - 1) / stride).
        return _Padding(declared, np.stack([begin_pads, end_pads + strides - 1]))

    input_sizes = np.array(get_spatial_dims(pool.inputs[0]), int)
    inferred_output_sizes = np.array(get_spatial_dims(pool.outputs[0]), int)
    # Shape inference also counts a window that starts past the input, which the runtime drops.
    max_output_sizes = (input_sizes + begin_pads + strides - 1) // strides
    output_sizes = np.minimum(inferred_output_sizes, max_output_sizes)
    dilated_kernel_shape = (kernel_shape - 1) * graph_utils.get_attribute(pool, "dilations", 1) + 1
    total_pads = np.maximum((output_sizes - 1) * strides + dilated_kernel_shape - input_sizes, 0)
    if auto_pad.startswith("SAME"):
        begin_pads = (total_pads + 1) // 2 if auto_pad == "SAME_LOWER" else total_pads // 2
        end_pads = total_pads - begin_pads
    effective_end_pads = np.maximum(total_pads - begin_pads, end_pads)
    return _Padding(np.stack([begin_pads, end_pads]), np.stack([begin_pads, effective_end_pads]))


@register_rule("pad_before_pool", Phase.FUSE, "AveragePool", "MaxPool")
def extract_pool_padding(node: ir.Node, context: RewriteContext) -> None:
    """Move the padding of a pool into a preceding zero Pad, where the result is the same."""
    if context.target.supports_pool_padding(node) or graph_utils.get_attribute(node, "ceil_mode"):
        return
    if context.opset < _PADS_INPUT_MIN_OPSET:
        return
    data = graph_utils.get_inputs(node)[0]
    if node.op_type == "MaxPool":
        clamp = match_clamp(data.producer())
        if clamp is None or clamp.lower_bound < 0 or len(graph_utils.get_outputs(node)) > 1:
            raise MatchFailure("zero padding could change its maxima or their indices")
    elif not graph_utils.get_attribute(node, "count_include_pad"):
        raise MatchFailure("it has count_include_pad=0, so zero padding would change the average")
    begin_pads, end_pads = np.reshape(graph_utils.get_attribute(node, "pads"), (2, -1))
    padded = context.add_op("Pad", data, make_int64_array(0, 0, *begin_pads, 0, 0, *end_pads))
    result = context.inherit_name(node, context.clone_op(node, padded, pads=None))
    reason = "the target supports a zero Pad, but not the padding of this pool"
    context.replace_value(node.outputs[0], result, reason)


@register_rule("stride_after_max_pool", Phase.FUSE, "MaxPool")
def extract_max_pool_strides(node: ir.Node, context: RewriteContext) -> None:
    """Replace a strided MaxPool that has a known issue with a stride-1 MaxPool and a Slice."""
    issue = context.target.find_known_issue(node)
    if not issue or not have_static_shapes(get_inputs_and_outputs(node)):
        return
    if has_implicit_padding(node) or len(graph_utils.get_outputs(node)) > 1:
        return
    if context.opset < _SLICE_STEPS_MIN_OPSET:
        return
    if is_window_oversized(node):
        raise MatchFailure("its window exceeds its padded input, so stride 1 gives no output")
    dense_output = context.inherit_name(node, context.clone_op(node, node.inputs[0], strides=None))
    dense_sizes = get_spatial_dims(dense_output)
    slices_by_axis = {
        FIRST_SPATIAL_AXIS + axis: slice(0, dense_sizes[axis], stride)
        for axis, stride in enumerate(graph_utils.get_attribute(node, "strides"))
    }
    context.replace_value(node.outputs[0], context.add_slice(dense_output, slices_by_axis), issue)


@register_rule("average_by_conv", Phase.FUSE, "AveragePool")
def convert_average_pool_to_conv(node: ir.Node, context: RewriteContext) -> None:
    """Replace an AveragePool that has a known issue with a depthwise Conv and a border scale."""
    data = graph_utils.get_inputs(node)[0]
    issue = context.target.find_known_issue(node)
    if not issue or not have_static_shapes(get_inputs_and_outputs(node)) or data.dtype is None:
        return
    if is_window_oversized(node):
        raise MatchFailure("its window exceeds its padded input, which Conv does not permit")
    if has_dilation(node) or not (padding := _compute_padding(node)):
        raise MatchFailure("it has dilations, or padding that depends on the input size")
    _, channel_count, *input_sizes = np.array(get_dims(data), int).tolist()
    kernel_shape = graph_utils.get_attribute(node, "kernel_shape")
    strides = graph_utils.get_attribute(node, "strides", [1] * len(kernel_shape))
    weight_shape = (channel_count, 1, *kernel_shape)
    weight = np.full(weight_shape, 1 / np.prod(kernel_shape), data.dtype.numpy())
    pads = padding.effective.ravel().tolist()
    result = context.add_op("Conv", data, weight, group=channel_count, pads=pads, strides=strides)
    border_scales = _compute_border_scales(node, padding, input_sizes, strides)
    if (border_scales != 1).any():
        result = context.add_op("Mul", result, border_scales.astype(weight.dtype))
    context.replace_value(node.outputs[0], result, issue)


def _compute_border_scales(
    pool: ir.Node, padding: _Padding, input_sizes: list[int], strides: list[int]
) -> np.ndarray:
    """Return, per output position, the kernel size divided by the number of averaged elements."""
    kernel_shape = graph_utils.get_attribute(pool, "kernel_shape")
    counted_pads = np.zeros_like(padding.declared)
    if graph_utils.get_attribute(pool, "count_include_pad"):
        counted_pads = padding.declared
    scales = np.ones(())
    for axis, (kernel_size, input_size) in enumerate(zip(kernel_shape, input_sizes, strict=True)):
        begin_pad, end_pad = padding.effective[:, axis]
        window_starts = np.arange(-begin_pad, input_size + end_pad - kernel_size + 1, strides[axis])
        counted_starts, counted_ends = np.clip(
            [window_starts, window_starts + kernel_size],
            -counted_pads[0, axis],
            input_size + counted_pads[1, axis],
        )
        scales = np.multiply.outer(scales, kernel_size / (counted_ends - counted_starts))
    return scales
