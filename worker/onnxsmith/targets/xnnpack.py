"""ONNX Runtime's XNNPACK execution provider."""

import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_clamp_bounds, get_constant
from onnxsmith.graph.op_types import BROADCASTING_OPS, QDQ_OPS
from onnxsmith.graph.symbolic_dims import get_dims, get_rank
from onnxsmith.targets import checks, xnnpack_known_issues
from onnxsmith.targets.base import (
    UNBOUNDED_OPSET,
    FallbackReason,
    FallbackReasons,
    QuantizationCapabilities,
    Target,
    WeightRange,
)
from onnxsmith.targets.load_time_folding import is_known_at_load
from onnxsmith.targets.node_queries import SINGLE_AXIS_SOFTMAX_OPSET
from onnxsmith.targets.qdq import QdqUnit, match_qdq_unit

_FLOAT_DTYPES = (DataType.FLOAT, DataType.FLOAT16)
_8_BIT_DTYPES = (DataType.UINT8, DataType.INT8)
# The supported operators, each with the integer types that it supports in a QDQ unit.
_QUANTIZED_DTYPES_BY_OP: dict[str, tuple[DataType, ...]] = {
    "AveragePool": (),
    "Conv": _8_BIT_DTYPES,
    "ConvTranspose": _8_BIT_DTYPES,
    "Gemm": (),
    "MatMul": (),
    "MaxPool": _8_BIT_DTYPES,
    "Resize": _8_BIT_DTYPES,
    "Softmax": (DataType.UINT8,),
}
_CLAMP_FUSING_OP_TYPES = frozenset({"AveragePool", "Conv", "MaxPool"})
_AUTO_PAD_MODES = ("NOTSET", "SAME_UPPER", "VALID")
_COORDINATE_MODES = ("align_corners", "asymmetric", "half_pixel", "pytorch_half_pixel")
# The runtime inserts these after a dequantized operand to convert it to NHWC layout.
_LAYOUT_CONVERSION_OP_TYPES = ("Transpose", "Unsqueeze", *QDQ_OPS)
_MIN_OPSET = 11
_OPS_WITHOUT_MIN_OPSET = ("Gemm", "MatMul", "Softmax")
_REQUANTIZE_REMEDY = "Quantize the float model with this target."
_UNFUSED_CLAMP = FallbackReason("it only runs fused into a Conv or pool that has no other consumer")


def _check_convolution(node: ir.Node) -> FallbackReason | None:
    return (
        checks.check_rank(node.inputs[:1], (3, 4))
        or checks.check_static_shapes(node.inputs[:1], from_axis=1)
        or checks.check_constant_inputs(node, (1, 2))
        or checks.check_attributes(node, auto_pad=_AUTO_PAD_MODES)
    )


def _check_pool(node: ir.Node) -> FallbackReason | None:
    if len(graph_utils.get_outputs(node)) > 1:
        return FallbackReason("its kernel does not produce the output 'Indices'")
    if set(graph_utils.get_attribute(node, "kernel_shape")) == {1}:
        return FallbackReason("its kernel does not support a window of one element")
    supported_attributes: dict[str, list[object]] = {
        "auto_pad": list(_AUTO_PAD_MODES),
        "ceil_mode": [0],
        "count_include_pad": [0],
    }
    if node.op_type == "AveragePool":
        supported_attributes["dilations"] = [[1, 1]]
    return (
        checks.check_rank(node.inputs[:1], (4,))
        or checks.check_static_shapes(node.inputs[:1], from_axis=1)
        or checks.check_attributes(node, **supported_attributes)
    )


def _check_matrix_product(node: ir.Node) -> FallbackReason | None:
    return (
        checks.check_constant_inputs(node, (1, 2))
        or checks.check_rank(node.inputs[1:2], (1, 2))
        or checks.check_attributes(node, alpha=[1], beta=[1], transA=[0])
    )


def _check_resize(node: ir.Node) -> FallbackReason | None:
    if graph_utils.get_attribute(node, "mode", "nearest") != "linear":
        return FallbackReason("its kernel supports only mode=linear")
    input_dims = get_dims(node.inputs[0])
    output_dims = get_dims(node.outputs[0])
    if input_dims and output_dims and input_dims[1:2] != output_dims[1:2]:
        return FallbackReason("its kernel does not resize the channel axis")
    return (
        checks.check_rank(node.inputs[:1], (4,))
        or checks.check_static_shapes(node.inputs[:1], from_axis=1)
        or checks.check_constant_inputs(node, (1, 2, 3))
        or checks.check_attributes(
            node,
            antialias=[0],
            axes=[],
            exclude_outside=[0],
            extrapolation_value=[0],
            keep_aspect_ratio_policy=["stretch"],
            coordinate_transformation_mode=_COORDINATE_MODES,
        )
    )


def _check_softmax(node: ir.Node, opset: int) -> FallbackReason | None:
    is_single_axis = opset >= SINGLE_AXIS_SOFTMAX_OPSET
    rank = get_rank(node.inputs[0]) or 1
    axis = graph_utils.get_attribute(node, "axis", -1 if is_single_axis else 1) % rank
    if is_single_axis and axis != rank - 1:
        return FallbackReason("its kernel supports only the last axis")
    return checks.check_static_shapes(node.inputs[:1], from_axis=axis)


def _check_qdq_unit(node: ir.Node, unit: QdqUnit) -> FallbackReason | None:
    data = unit.dequantize_nodes[0].inputs[0]
    if data is None or data.dtype not in _QUANTIZED_DTYPES_BY_OP[node.op_type]:
        return FallbackReason("it has no kernel for the integer type of its input")
    if len(unit.dequantize_nodes) == 1:
        return None
    weight, weight_scale = unit.dequantize_nodes[1].inputs[:2]
    if weight is None or weight.dtype != data.dtype:
        return FallbackReason("its weight and input differ in signedness", _REQUANTIZE_REMEDY)
    scales = get_constant(weight_scale)
    supports_per_channel = node.op_type == "Conv" and data.dtype == DataType.INT8
    if scales is not None and scales.size > 1 and not supports_per_channel:
        return FallbackReason("its kernel does not support per-channel scales", _REQUANTIZE_REMEDY)
    return None


def _check_input_dtypes(node: ir.Node) -> FallbackReason | None:
    if unit := match_qdq_unit(node):
        return _check_qdq_unit(node, unit)
    if any(graph_utils.get_producer(value, "DequantizeLinear") for value in node.inputs[1:]):
        return FallbackReason("its weights are dequantized at run time", _REQUANTIZE_REMEDY)
    if node.op_type == "MaxPool":
        return checks.check_dtypes(node.inputs[:1], _FLOAT_DTYPES + _8_BIT_DTYPES)
    return checks.check_dtypes(node.inputs[:1], _FLOAT_DTYPES)


def _check_node(node: ir.Node, opset: int) -> FallbackReason | None:
    op_name = graph_utils.get_op_name(node)
    if op_name not in _QUANTIZED_DTYPES_BY_OP:
        return checks.check_io_conversion(node) or checks.describe_missing_kernel(node)
    if opset < _MIN_OPSET and op_name not in _OPS_WITHOUT_MIN_OPSET:
        return checks.check_opset(opset, range(_MIN_OPSET, UNBOUNDED_OPSET))
    if fallback_reason := _check_input_dtypes(node):
        return fallback_reason
    match op_name:
        case "Conv" | "ConvTranspose":
            return _check_convolution(node)
        case "AveragePool" | "MaxPool":
            return _check_pool(node)
        case "Resize":
            return _check_resize(node)
        case "Softmax":
            return _check_softmax(node, opset)
        case _:
            return _check_matrix_product(node)


def _describe_unfused_qdq_node(node: ir.Node) -> FallbackReason:
    reason = "it is not part of a QDQ unit that the target supports"
    is_broadcast = any(consumer.op_type in BROADCASTING_OPS for consumer in node.successors())
    if is_broadcast and is_known_at_load(node.outputs[0]):
        return FallbackReason(reason, inserted_op_types=_LAYOUT_CONVERSION_OP_TYPES)
    return FallbackReason(reason)


def _find_unsupported_nodes(model: ir.Model) -> FallbackReasons:
    opset = graph_utils.get_opset(model)
    fallback_reasons: FallbackReasons = {}
    # Nodes without a kernel of their own, which run as part of a supported neighbor.
    fused_nodes: set[ir.Node] = set()
    for node in graph_utils.iter_nodes(model.graph):
        if fallback_reason := _check_node(node, opset):
            if node.op_type in ("Clip", "Relu"):
                fallback_reason = _UNFUSED_CLAMP
            elif node.op_type in QDQ_OPS and not fallback_reason.is_conversion:
                fallback_reason = _describe_unfused_qdq_node(node)
            fallback_reasons[node] = fallback_reason
        elif unit := match_qdq_unit(node):
            fused_nodes.update(unit.all_nodes)
        elif node.op_type in _CLAMP_FUSING_OP_TYPES:
            clamp = graph_utils.get_single_consumer(node.outputs[0], "Clip", "Relu")
            if clamp and get_clamp_bounds(clamp):
                fused_nodes.add(clamp)
    return {node: reason for node, reason in fallback_reasons.items() if node not in fused_nodes}


XNNPACK = Target(
    name="xnnpack",
    find_unsupported_nodes=_find_unsupported_nodes,
    find_known_issue=xnnpack_known_issues.find_known_issue,
    clamp_fusing_op_types=_CLAMP_FUSING_OP_TYPES,
    has_fast_fp16=True,
    accumulates_in_fp16=True,
    quantization=QuantizationCapabilities(
        activation_dtype=DataType.INT8,
        # Nodes that fall back to the CPU execution provider must not saturate on x86.
        weight_range=WeightRange.REDUCED,
        operators=frozenset(
            "Add AveragePool Concat Conv Flatten Gemm GlobalAveragePool MatMul MaxPool Mul Reshape "
            "Resize Squeeze Transpose Unsqueeze".split()
        ),
        supports_float_outputs=False,
    ),
    min_opset=_MIN_OPSET,
    max_opset=21,
    legalization_rules=frozenset(
        "add_spatial_axis explicit_pool_padding fit_opset fusable_clamp global_pool_as_window "
        "keep_resize_on_cpu prevent_gemm_fusion replace_dynamic_softmax split_gemm "
        "unfusable_clamp unfuse widen_half_clip widen_long_sums".split()
    ),
)
