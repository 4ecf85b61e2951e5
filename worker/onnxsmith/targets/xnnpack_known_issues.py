"""Nodes that the XNNPACK execution provider accepts, and then computes incorrectly or fails on.

Legalization stores the description of an issue in the metadata of the optimized model.
"""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_constant
from onnxsmith.graph.symbolic_dims import get_dims, get_rank
from onnxsmith.targets.load_time_folding import is_known_at_load
from onnxsmith.targets.node_queries import (
    FIRST_SPATIAL_AXIS,
    get_spatial_dims,
    has_dilation,
    have_static_shapes,
    is_window_oversized,
)
from onnxsmith.targets.qdq import match_qdq_unit


def find_known_issue(node: ir.Node) -> str | None:
    """Describe the bug that `node` would trigger in XNNPACK, if there is one."""
    match graph_utils.get_op_name(node):
        case "Gemm" if _has_unit_coefficients(node):
            return _find_gemm_issue(node, graph_utils.get_input(node, 2))
        case "Add":
            return _find_fused_gemm_issue(node)
        case "Resize":
            return _find_resize_issue(node)
        case "AveragePool" | "MaxPool" if _has_static_image_input(node):
            return _find_pool_issue(node)
        case "Conv" | "ConvTranspose" if _has_static_image_input(node):
            return _find_convolution_issue(node)
    return None


def _has_unit_coefficients(gemm: ir.Node) -> bool:
    return all(graph_utils.get_attribute(gemm, name, 1) == 1 for name in ("alpha", "beta"))


def _has_static_image_input(node: ir.Node) -> bool:
    return get_rank(node.inputs[0]) in (3, 4) and have_static_shapes(node.inputs[:1], from_axis=1)


def _is_float_constant(value: ir.Value | None) -> bool:
    return is_known_at_load(value) and not graph_utils.get_producer(value, "DequantizeLinear")


def _find_gemm_issue(product: ir.Node, bias: ir.Value | None) -> str | None:
    """Check `product`, which is a Gemm or a MatMul that the runtime fuses with `bias` into one."""
    data, weight = product.inputs[:2]
    if not _is_float_constant(weight) or (bias is not None and not _is_float_constant(bias)):
        return None
    # The runtime folds a preceding Transpose into transA.
    if graph_utils.get_attribute(product, "transA") or graph_utils.get_producer(data, "Transpose"):
        return "XNNPACK's Gemm ignores transA"
    data_dims = get_dims(data)
    if not data_dims or not isinstance(data_dims[0], int):
        return "XNNPACK's Gemm computes only the first row of a dynamic batch"
    output_dims = get_dims(product.outputs[0])
    column_count = output_dims[-1] if output_dims else None
    if bias is not None and get_dims(bias) not in ((column_count,), (1, column_count)):
        return "XNNPACK's Gemm reads its bias as one value per column, without broadcasting"
    return None


def _find_fused_gemm_issue(add_node: ir.Node) -> str | None:
    for operand, bias in (add_node.inputs, add_node.inputs[::-1]):
        matmul = graph_utils.get_producer(operand, "MatMul")
        if matmul is None or not graph_utils.get_single_consumer(matmul.outputs[0]):
            continue
        is_fused = get_rank(matmul.inputs[0]) in (2, None) and get_rank(matmul.inputs[1]) == 2
        if is_fused and (issue := _find_gemm_issue(matmul, bias)):
            return f"the runtime fuses MatMul and Add into Gemm, and {issue}"
    return None


def _find_resize_issue(node: ir.Node) -> str | None:
    data = node.inputs[0]
    output = node.outputs[0]
    coordinate_mode = graph_utils.get_attribute(
        node, "coordinate_transformation_mode", "half_pixel"
    )
    is_unsupported = (
        graph_utils.get_attribute(node, "mode") != "linear"
        or get_rank(data) not in (4, None)
        or graph_utils.get_attribute(node, "extrapolation_value")
        or coordinate_mode == "tf_crop_and_resize"
    )
    if is_unsupported:
        return None
    if not have_static_shapes([data, output], from_axis=FIRST_SPATIAL_AXIS):
        return "XNNPACK's Resize is only reliable for a static height and width"
    output_sizes = get_spatial_dims(output)
    if coordinate_mode == "pytorch_half_pixel" and 1 in output_sizes:
        return "XNNPACK's Resize treats pytorch_half_pixel as half_pixel at an output size of 1"
    scales = get_constant(graph_utils.get_input(node, 2))
    if scales is None or scales.size != 4 or coordinate_mode == "align_corners":
        return None
    input_sizes = get_spatial_dims(data)
    spatial_scales = scales[FIRST_SPATIAL_AXIS:]
    for input_size, output_size, scale in zip(
        input_sizes, output_sizes, spatial_scales, strict=True
    ):
        if input_size * scale != output_size:
            return "XNNPACK's Resize samples by the ratio of the sizes, which differs from 'scales'"
    return None


def _find_pool_issue(node: ir.Node) -> str | None:
    kernel_shape = graph_utils.get_attribute(node, "kernel_shape")
    is_unsupported = (
        graph_utils.get_attribute(node, "ceil_mode")
        or graph_utils.get_attribute(node, "count_include_pad")
        or len(kernel_shape) != 2
        or set(kernel_shape) == {1}
        or len(graph_utils.get_outputs(node)) > 1
    )
    if is_unsupported:
        return None
    if node.op_type == "AveragePool" and has_dilation(node):
        return "XNNPACK's AveragePool ignores dilations"
    strides = graph_utils.get_attribute(node, "strides", [1, 1])
    if any(stride > size for stride, size in zip(strides, kernel_shape, strict=True)):
        return "XNNPACK cannot create a pool whose stride exceeds its window"
    if is_window_oversized(node):
        return "XNNPACK cannot create a pool whose window exceeds its padded input"
    return None


def _find_convolution_issue(node: ir.Node) -> str | None:
    weight = node.inputs[1]
    if not is_known_at_load(weight) or not have_static_shapes([weight]):
        return None
    if _is_output_extended(node):
        return "XNNPACK's ConvTranspose cannot extend its output to 'output_shape'"
    unit = match_qdq_unit(node)
    if unit and len(unit.dequantize_nodes) > 1:
        zero_point = get_constant(graph_utils.get_input(unit.dequantize_nodes[1], 2))
        if zero_point is not None and zero_point.dtype == np.int8 and zero_point.any():
            return "XNNPACK ignores the zero point of int8 weights"
    return None


def _is_output_extended(node: ir.Node) -> bool:
    """Return whether a ConvTranspose's `output_shape` exceeds its output size without padding."""
    if "output_shape" not in node.attributes:
        return False
    input_sizes = np.array(get_spatial_dims(node.inputs[0]), int)
    kernel_shape = np.array(get_spatial_dims(node.inputs[1]), int)
    unpadded_sizes = (
        (input_sizes - 1) * graph_utils.get_attribute(node, "strides", 1)
        + (kernel_shape - 1) * graph_utils.get_attribute(node, "dilations", 1)
        + graph_utils.get_attribute(node, "output_padding", 0)
        + 1
    )
    requested_sizes = graph_utils.get_attribute(node, "output_shape")[-len(input_sizes) :]
    return bool((unpadded_sizes < requested_sizes).any())
