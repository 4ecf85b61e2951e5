"""Qualcomm's NPU (the HTP backend), through ONNX Runtime's QNN execution provider."""

import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_int_list, is_constant
from onnxsmith.graph.op_types import QDQ_OPS
from onnxsmith.targets import checks, qnn_known_issues
from onnxsmith.targets.base import (
    FallbackReason,
    FallbackReasons,
    QuantizationCapabilities,
    Target,
    WeightRange,
)
from onnxsmith.targets.load_time_folding import is_known_at_load
from onnxsmith.targets.node_queries import get_inputs_and_outputs
from onnxsmith.targets.qdq import match_qdq_unit
from onnxsmith.targets.qnn_partitioning import find_cyclic_dependency

_STANDARD_OPS = frozenset(
    "Abs Add And ArgMax ArgMin Atan AveragePool BatchNormalization Bernoulli Cast Ceil Clip "
    "Concat Conv ConvTranspose Cos CumSum DepthToSpace DequantizeLinear Div Einsum Elu Equal "
    "Exp Expand Flatten Floor GRU Gather GatherElements GatherND Gelu Gemm GlobalAveragePool "
    "GlobalMaxPool Greater GreaterOrEqual GridSample GroupNormalization HardSigmoid HardSwish "
    "Identity If InstanceNormalization IsNaN LRN LSTM LayerNormalization LeakyRelu Less "
    "LessOrEqual Log LogSoftmax LpNormalization LpPool MatMul Max MaxPool Mean Min Mod Mul Neg "
    "NonMaxSuppression NonZero Not OneHot Or PRelu Pad Pow QLinearConv QLinearMatMul "
    "QuantizeLinear RandomNormalLike RandomUniformLike Reciprocal ReduceL2 ReduceLogSumExp "
    "ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Resize RoiAlign Round STFT "
    "ScatterElements ScatterND Selu Sigmoid Sign Sin Slice Softmax Softplus SpaceToDepth Split "
    "Sqrt Squeeze Sub Sum Tan Tanh ThresholdedRelu Tile TopK Transpose Unsqueeze Upsample Where "
    "Xor".split()
)
_CONTRIB_OPS = frozenset(f"com.microsoft.{name}" for name in (*QDQ_OPS, "Gelu"))
_SUPPORTED_OPS = _STANDARD_OPS | _CONTRIB_OPS
_FLOAT_DTYPES = frozenset({DataType.DOUBLE, DataType.FLOAT, DataType.FLOAT16})
_ARITHMETIC_DTYPES = _FLOAT_DTYPES | {DataType.INT32, DataType.INT64}
_SUPPORTED_DTYPES = _ARITHMETIC_DTYPES | {
    DataType[name] for name in "BOOL INT4 INT8 INT16 UINT4 UINT8 UINT16 UINT32".split()
}
_CONSTANT_PARAMETER_OPS = frozenset(
    "BatchNormalization Clip CumSum DequantizeLinear Expand Pad QuantizeLinear ReduceL2 ReduceMax "
    "ReduceMean ReduceMin ReduceProd ReduceSum Resize Slice Split Tile TopK".split()
)
# Narrow integers are supported only in QDQ units, where the operator itself has float inputs.
_INPUT_DTYPES_BY_OP = {
    **dict.fromkeys(
        "Add Clip Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul ReduceMax "
        "ReduceMin Sub".split(),
        _ARITHMETIC_DTYPES,
    ),
    **dict.fromkeys(("AveragePool", "MaxPool", "Pow"), _FLOAT_DTYPES),
    "Mod": _ARITHMETIC_DTYPES - _FLOAT_DTYPES,
}
_SUPPORTED_ATTRIBUTES_BY_OP: dict[str, dict[str, list[object]]] = {
    "ArgMax": {"select_last_index": [0]},
    "ArgMin": {"select_last_index": [0]},
    "BatchNormalization": {"training_mode": [0]},
    "ConvTranspose": {"dilations": [[1], [1, 1], [1, 1, 1]]},
    "DequantizeLinear": {"block_size": [0]},
    "GridSample": {"mode": ["bilinear", "linear", "nearest"]},
    "LpNormalization": {"p": [2]},
    "Pad": {"mode": ["constant", "edge", "reflect"]},
    "Resize": {
        "antialias": [0],
        "coordinate_transformation_mode": [
            "align_corners",
            "asymmetric",
            "half_pixel",
            "pytorch_half_pixel",
        ],
        "exclude_outside": [0],
    },
    "ScatterElements": {"reduction": ["none"]},
    "ScatterND": {"reduction": ["add", "mul", "none"]},
}
_SINGLE_OUTPUT_OPS = ("If", "LayerNormalization", "MaxPool")
_OPS_UNSUPPORTED_IN_BRANCHES = (
    "BatchNormalization",
    "Conv",
    "ConvTranspose",
    "InstanceNormalization",
)
_MAX_RANK = 5
_IN_UNSUPPORTED_UNIT = FallbackReason("it belongs to a QDQ unit that falls back")
_IN_UNSUPPORTED_SUBGRAPH = FallbackReason("it is inside an If, Loop or Scan that falls back")
_ISOLATED = FallbackReason("none of its producers and consumers runs on the NPU")


def _check_node(node: ir.Node) -> FallbackReason | None:
    if graph_utils.get_op_name(node) not in _SUPPORTED_OPS:
        return checks.describe_missing_kernel(node)
    op_type = node.op_type
    if op_type == "If" and (fallback_reason := _check_branches(node)):
        return fallback_reason
    if op_type in _SINGLE_OUTPUT_OPS and len(graph_utils.get_outputs(node)) > 1:
        return FallbackReason("its kernel produces only the first output")
    is_noop_without_axes = graph_utils.get_attribute(node, "noop_with_empty_axes")
    if is_noop_without_axes and not get_int_list(node, "axes", 1):
        return FallbackReason("it reduces along no axis")
    if op_type == "Pad" and graph_utils.get_input(node, 3):
        return FallbackReason("its kernel does not support the input 'axes'")
    values = get_inputs_and_outputs(node)
    return (
        checks.check_dtypes(values, _SUPPORTED_DTYPES)
        or checks.check_dtypes(node.inputs, _INPUT_DTYPES_BY_OP.get(op_type, _SUPPORTED_DTYPES))
        or checks.check_static_shapes(values)
        or checks.check_rank(values, range(_MAX_RANK + 1))
        or checks.check_constant_parameters(node, _CONSTANT_PARAMETER_OPS)
        or checks.check_attributes(node, **_SUPPORTED_ATTRIBUTES_BY_OP.get(op_type, {}))
        or (checks.check_io_conversion(node) if op_type in QDQ_OPS else None)
    )


def _check_branches(if_node: ir.Node) -> FallbackReason | None:
    """Check both branches, since the NPU computes both and then selects a result."""
    for node in graph_utils.get_subgraph_nodes(if_node):
        if (
            _uses_unresolvable_constant(node, if_node.graph)
            or node.op_type in _OPS_UNSUPPORTED_IN_BRANCHES
            or _check_node(node)
        ):
            return FallbackReason(f"the target does not support '{node.name}' in its branches")
    return None


def _uses_unresolvable_constant(branch_node: ir.Node, outer_graph: ir.Graph | None) -> bool:
    # QNN resolves a constant of the outer graph only if a node of that graph also consumes it.
    return any(
        all(consumer.graph is not outer_graph for consumer in value.consumers())
        for value in graph_utils.get_inputs(branch_node)
        if is_constant(value) and value.graph is outer_graph
    )


def _find_unsupported_nodes(model: ir.Model) -> FallbackReasons:
    nodes = list(graph_utils.iter_nodes(model.graph))
    fallback_reasons = {node: reason for node in nodes if (reason := _check_node(node))}
    for node in list(fallback_reasons):
        for subgraph_node in graph_utils.get_subgraph_nodes(node):
            fallback_reasons.setdefault(subgraph_node, _IN_UNSUPPORTED_SUBGRAPH)
        if unit := match_qdq_unit(node):
            for unit_node in unit.all_nodes:
                fallback_reasons.setdefault(unit_node, _IN_UNSUPPORTED_UNIT)
    for node in nodes:
        if node.op_type in QDQ_OPS and (reason := _check_qdq_neighbors(node, fallback_reasons)):
            fallback_reasons.setdefault(node, reason)
    if blocking_node := find_cyclic_dependency(model.graph, fallback_reasons):
        cycle_reason = FallbackReason(
            f"the target ignores the implicit inputs of '{blocking_node.name}', "
            "which creates a partition cycle and makes the whole model fall back",
            blocking_node=blocking_node,
        )
        return dict.fromkeys(nodes, cycle_reason) | fallback_reasons
    return fallback_reasons


def _check_qdq_neighbors(node: ir.Node, fallback_reasons: FallbackReasons) -> FallbackReason | None:
    """Check whether the neighbors of a QuantizeLinear or DequantizeLinear make it fall back."""
    consumers = list(node.successors())
    # The runtime moves a Transpose upstream, into a weight or past a graph input's QuantizeLinear.
    if [consumer.op_type for consumer in consumers] == ["Transpose"]:
        if is_known_at_load(node.inputs[0]):
            consumers = list(consumers[0].successors())
        quantize_node = graph_utils.get_producer(node.inputs[0], "QuantizeLinear")
        conversion = checks.check_io_conversion(quantize_node) if quantize_node else None
        if conversion and not match_qdq_unit(consumers[0]):
            return conversion
    if all(neighbor in fallback_reasons for neighbor in (*node.predecessors(), *consumers)):
        return _ISOLATED
    return None


QNN = Target(
    name="qnn",
    find_unsupported_nodes=_find_unsupported_nodes,
    find_known_issue=qnn_known_issues.find_known_issue,
    contrib_operators=_CONTRIB_OPS,
    default_rules=frozenset({"fuse_gelu", "raise_opset"}),
    has_fast_fp16=True,
    computes_fp32_in_fp16=True,
    quantization=QuantizationCapabilities(
        weight_range=WeightRange.FULL,
        operators=QuantizationCapabilities().operators
        | frozenset(
            "Clip Gelu HardSigmoid HardSwish Pad PRelu ReduceMean Relu Softmax SpaceToDepth Sub "
            "Tanh".split()
        ),
        supports_float_outputs=False,
        supports_16_bit_activations=True,
    ),
    min_opset=11,
    max_opset=21,
    legalization_rules=frozenset(
        "average_by_conv dequantize_at_load explicit_pool_padding explicit_truncation fit_opset "
        "if_as_where keep_on_cpu log_sum_exp one_sided_quantized_clip plain_clip_bounds "
        "quantize_before_clamp reciprocal_as_div rescale_range rescale_squares resize_by_gather "
        "spell_out_group_norm stride_after_max_pool unfuse wrap_negative_indices".split()
    ),
)
