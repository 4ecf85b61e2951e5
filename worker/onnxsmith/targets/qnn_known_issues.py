"""Nodes that the QNN execution provider accepts, and then computes incorrectly or fails on.

Legalization stores the description of an issue in the metadata of the optimized model.
"""

from typing import NamedTuple

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_constant
from onnxsmith.graph.op_types import QDQ_OPS, UNARY_MOVEMENT_OPS
from onnxsmith.graph.symbolic_dims import get_dims, get_rank
from onnxsmith.graph.use_lists import iter_consumers
from onnxsmith.targets.layout import LAYOUT_SENSITIVE_OPS
from onnxsmith.targets.node_queries import (
    get_spatial_dims,
    has_implicit_padding,
    have_static_shapes,
    is_window_oversized,
)
from onnxsmith.targets.qdq import match_qdq_unit

QNN_LAYOUT_SENSITIVE_OPS = LAYOUT_SENSITIVE_OPS | frozenset(
    "InstanceNormalization LRN LpPool Resize RoiAlign SpaceToDepth".split()
)
# The operators that mishandle negative indices, each with the input index of its indices.
INDICES_INPUT_BY_OP = {"GatherElements": 1, "OneHot": 0, "ScatterElements": 1, "ScatterND": 1}
# The `metadata_props` key of a node whose output holds no index that counts from the end.
WRAPS_INDICES_KEY = "onnxsmith.wraps_indices"
_INDEX_PRODUCING_OPS = ("ArgMax", "ArgMin", "NonZero")
_SIGN_PRESERVING_OPS = UNARY_MOVEMENT_OPS - {"Identity"}
_WEIGHT_INPUT_INDEX = 1
_BIAS_INPUT_INDEX = 2


class _PoolAxis(NamedTuple):
    kernel_size: int
    stride: int
    begin_pad: int
    end_pad: int


_VERIFIED_MAX_POOL_AXES = {
    _PoolAxis(kernel_size=2, stride=2, begin_pad=0, end_pad=0),
    _PoolAxis(kernel_size=2, stride=2, begin_pad=0, end_pad=1),
    _PoolAxis(kernel_size=3, stride=2, begin_pad=0, end_pad=0),
    _PoolAxis(kernel_size=3, stride=2, begin_pad=0, end_pad=1),
    _PoolAxis(kernel_size=3, stride=2, begin_pad=1, end_pad=1),
}
_VERIFIED_QUANTIZED_AVERAGE_POOL_AXES = {
    _PoolAxis(kernel_size=3, stride=1, begin_pad=1, end_pad=1),
    _PoolAxis(kernel_size=3, stride=2, begin_pad=0, end_pad=0),
}


def find_known_issue(node: ir.Node) -> str | None:
    """Describe the bug that `node` would trigger on the NPU, if there is one."""
    op_name = graph_utils.get_op_name(node)
    match op_name:
        case "AveragePool" | "LpPool" | "MaxPool" if not _is_verified_pool(node):
            return "the target may miscompute a pool with this kernel shape, stride and padding"
        case "If" if _contains_layout_sensitive_op(node):
            return "inside an If, the target treats the wrong axis as the channel axis"
        case "DequantizeLinear" if _has_unsupported_per_channel_scales(node):
            return "the target supports per-axis scales only on a QDQ layer's output channels"
        case "TopK" if graph_utils.has_uses(node.outputs[1]):
            return "the target orders the indices of equal values differently"
        case "GridSample" if graph_utils.get_attribute(node, "mode") == "nearest":
            return "the target rounds coordinates to FP16, which selects other pixels near a tie"
    input_index = INDICES_INPUT_BY_OP.get(op_name)
    if input_index is not None and not _is_non_negative(node.inputs[input_index]):
        return "the target does not count negative indices from the end"
    inputs = graph_utils.get_inputs(node)
    if op_name not in QDQ_OPS and any(map(_is_quantized_graph_input, inputs)):
        return "the target fails on a graph input with both quantized and float consumers"
    return None


def _contains_layout_sensitive_op(node: ir.Node) -> bool:
    op_names = map(graph_utils.get_op_name, graph_utils.get_subgraph_nodes(node))
    return not QNN_LAYOUT_SENSITIVE_OPS.isdisjoint(op_names)


def _is_non_negative(indices: ir.Value | None) -> bool:
    while producer := graph_utils.get_producer(indices, *_SIGN_PRESERVING_OPS):
        indices = producer.inputs[0]
    if (array := get_constant(indices)) is not None:
        return bool((array >= 0).all())
    if indices is None or (producer := indices.producer()) is None:
        return False
    op_name = graph_utils.get_op_name(producer)
    return (
        (op_name == "TopK" and indices.index() == 1)
        or op_name in _INDEX_PRODUCING_OPS
        or WRAPS_INDICES_KEY in producer.metadata_props
    )


def _is_quantized_graph_input(value: ir.Value) -> bool:
    if not value.is_graph_input():
        return False
    return any(consumer.op_type == "QuantizeLinear" for consumer in iter_consumers(value))


def _is_verified_pool(pool: ir.Node) -> bool:
    """Check against an allowlist, since failures of other pools also depend on the input size."""
    if has_implicit_padding(pool) or is_window_oversized(pool):
        return False
    kernel_shape = graph_utils.get_attribute(pool, "kernel_shape")
    axis_count = len(kernel_shape)
    pads = graph_utils.get_attribute(pool, "pads", [0] * 2 * axis_count)
    strides = graph_utils.get_attribute(pool, "strides", [1] * axis_count)
    is_global = tuple(kernel_shape) == get_spatial_dims(pool.inputs[0])
    if not any(pads) and (kernel_shape == strides or is_global):
        return True
    axes = set(
        map(_PoolAxis, kernel_shape, strides, pads[:axis_count], pads[axis_count:], strict=False)
    )
    if pool.op_type == "MaxPool":
        return set(strides) == {1} or axes <= _VERIFIED_MAX_POOL_AXES
    return match_qdq_unit(pool) is not None and axes <= _VERIFIED_QUANTIZED_AVERAGE_POOL_AXES


def _has_unsupported_per_channel_scales(dequantize_node: ir.Node) -> bool:
    is_per_tensor = get_dims(dequantize_node.inputs[1]) in (None, (), (1,))
    if is_per_tensor or graph_utils.get_attribute(dequantize_node, "block_size"):
        return False
    if get_constant(dequantize_node.inputs[0]) is None:
        return False
    weight = dequantize_node.outputs[0]
    for consumer in weight.consumers():
        if not have_static_shapes(graph_utils.get_outputs(consumer)):
            return False
    zero_point = get_constant(graph_utils.get_input(dequantize_node, 2))
    if zero_point is not None and zero_point.any():
        return True
    axis = graph_utils.get_attribute(dequantize_node, "axis", 1) % (get_rank(weight) or 1)
    return not all(
        _supports_per_channel_scales(consumer, input_index, axis)
        for consumer, input_index in weight.uses()
    )


def _supports_per_channel_scales(layer: ir.Node, input_index: int, axis: int) -> bool:
    """Return whether `axis` of the input at `input_index` is the output channel axis of `layer`."""
    op_name = graph_utils.get_op_name(layer)
    is_weight = input_index == _WEIGHT_INPUT_INDEX
    if op_name == "MatMul":
        return is_weight and axis == 1 and get_rank(layer.inputs[_WEIGHT_INPUT_INDEX]) == 2
    if op_name not in ("Conv", "ConvTranspose", "Gemm") or not match_qdq_unit(layer):
        return False
    output_axis = 0 if op_name == "Conv" or graph_utils.get_attribute(layer, "transB") else 1
    return input_index == _BIAS_INPUT_INDEX or (is_weight and axis == output_axis)
