"""ONNX Runtime's WebGPU execution provider, native or in a browser."""

import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import is_constant
from onnxsmith.targets import checks
from onnxsmith.targets.base import (
    UNBOUNDED_OPSET,
    FallbackReason,
    FallbackReasons,
    Fusion,
    QuantizationCapabilities,
    Target,
    WeightRange,
)
from onnxsmith.targets.layout import find_channels_last_values
from onnxsmith.targets.load_time_folding import is_folded

_FLOAT_DTYPES = frozenset({DataType.FLOAT, DataType.FLOAT16})
_NUMERIC_DTYPES = _FLOAT_DTYPES | {DataType.INT32, DataType.UINT32}
_NUMERIC_AND_BOOL_DTYPES = _NUMERIC_DTYPES | {DataType.BOOL}
_COPYABLE_DTYPES = _NUMERIC_AND_BOOL_DTYPES | {DataType.UINT8}
_QUANTIZED_DTYPES = frozenset(
    {DataType.INT32, DataType.INT8, DataType.UINT8, DataType.INT4, DataType.UINT4}
)
_CONTRIB_OP_TYPES = (
    "Attention BiasAdd BiasGelu BiasSplitGelu FastGelu FusedConv Gelu GroupNorm "
    "GroupQueryAttention MatMulNBits MultiHeadAttention QuickGelu RotaryEmbedding "
    "SkipLayerNormalization SkipSimplifiedLayerNormalization"
).split()

# The supported operators, each with the data types that its data inputs support.
_INPUT_DTYPES_BY_OP = {
    op_name: dtypes
    for dtypes, op_names in (
        (
            _FLOAT_DTYPES,
            "Abs Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Conv "
            "ConvTranspose Cos Cosh DFT DepthToSpace Einsum Elu Erf Exp Floor GatherElements Gelu "
            "GlobalAveragePool GlobalMaxPool GridSample HardSigmoid HardSwish "
            "InstanceNormalization LayerNormalization LeakyRelu Log LpNormalization MatMul MaxPool "
            "Neg PRelu QuantizeLinear RMSNormalization Reciprocal Relu RotaryEmbedding Sigmoid "
            "Sin Sinh Slice Softplus Sqrt Tan Tanh ThresholdedRelu TopK",
        ),
        (_FLOAT_DTYPES, "GlobalLpPool IsInf IsNaN Round Sign Softsign"),
        (_FLOAT_DTYPES, " ".join(f"com.microsoft.{op_type}" for op_type in _CONTRIB_OP_TYPES)),
        (
            _NUMERIC_DTYPES,
            "Add ArgMax ArgMin Clip Concat CumSum Div Equal GatherND Gemm Greater GreaterOrEqual "
            "Identity Less LessOrEqual Max Min Mul Pad Pow ReduceL1 ReduceL2 ReduceLogSum "
            "ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare "
            "Resize ScatterElements ScatterND Shape Softmax Split Squeeze Sub Tile Transpose Trilu",
        ),
        (_NUMERIC_AND_BOOL_DTYPES, "Flatten Unsqueeze Where"),
        (_COPYABLE_DTYPES, "Cast Expand Gather Reshape"),
        (frozenset({DataType.BOOL}), "And If Not Or Xor"),
        (frozenset({DataType.FLOAT}), "GRU LSTM"),
        (frozenset({DataType.FLOAT, DataType.INT32}), "Range"),
        (_QUANTIZED_DTYPES, "DequantizeLinear"),
    )
    for op_name in op_names.split()
}
# The supported opsets of each kernel that does not support all of them.
_OPSETS_BY_OP = {
    op_name: range(min_opset, max_opset + 1)
    for min_opset, max_opset, op_names in (
        (
            1,
            21,
            "Acos Acosh Asin Asinh Atan Atanh ConvTranspose Cos Cosh Elu GRU GlobalAveragePool "
            "GlobalMaxPool HardSigmoid HardSwish LSTM MaxPool Sin Sinh Tan ThresholdedRelu",
        ),
        (1, 19, "GridSample"),
        (1, 22, "Flatten If"),
        (1, 23, "DequantizeLinear Pad"),
        (1, 24, "Shape Squeeze Transpose"),
        (1, 26, "Range"),
        (8, UNBOUNDED_OPSET, "Max Min"),
        (11, UNBOUNDED_OPSET, "Clip DepthToSpace"),
    )
    for op_name in op_names.split()
}
# A kernel reads its inputs from this index on in host memory.
_FIRST_HOST_INPUT_INDEX_BY_OP = dict.fromkeys(
    "Clip CumSum Expand Pad Reshape Resize Slice Split Squeeze Tile TopK Trilu Unsqueeze".split(), 1
) | {"If": 0, "Range": 0}
# A constant of at most this many elements does not move its consumer to the GPU.
_MAX_HOST_CONSTANT_SIZE = 100
_SHAPE_REMEDY = "If it computes a shape, fix the dynamic dimensions with 'shapes' in the spec."
_HOST_INPUTS = FallbackReason(
    "all its inputs are in host memory, so the runtime keeps it on the CPU", _SHAPE_REMEDY
)
_PERMUTED_SHAPE = FallbackReason(
    "the runtime stores its input in NHWC layout, and permutes the shape on the CPU",
    _SHAPE_REMEDY,
    inserted_op_types=("Gather",),
)
# The provider also fuses HardSwish, but onnxruntime-web's JavaScript backend throws on that.
_FUSED_ACTIVATIONS = frozenset({"Clip", "HardSigmoid", "LeakyRelu", "Relu", "Sigmoid", "Tanh"})
_OUTPUT_DTYPES_BY_OP = {
    "Cast": _COPYABLE_DTYPES | {DataType.INT64},
    "QuantizeLinear": _QUANTIZED_DTYPES,
}
# The inputs that `_INPUT_DTYPES_BY_OP` constrains, where that is not just the first.
_DATA_INPUTS_BY_OP = {"Pow": slice(0, 2), "Where": slice(1, 2)}


def _check_node(node: ir.Node, opset: int) -> FallbackReason | None:
    op_name = graph_utils.get_op_name(node)
    if op_name not in _INPUT_DTYPES_BY_OP:
        return checks.describe_missing_kernel(node)
    opsets = _OPSETS_BY_OP.get(op_name)
    if opsets and (fallback_reason := checks.check_opset(opset, opsets)):
        return fallback_reason
    output_dtypes = _OUTPUT_DTYPES_BY_OP.get(op_name)
    if output_dtypes and (fallback_reason := checks.check_dtypes(node.outputs, output_dtypes)):
        return fallback_reason
    data_inputs = node.inputs[_DATA_INPUTS_BY_OP.get(op_name, slice(0, 1))]
    return checks.check_dtypes(data_inputs, _INPUT_DTYPES_BY_OP[op_name])


def _find_unsupported_nodes(model: ir.Model) -> FallbackReasons:
    opset = graph_utils.get_opset(model)
    fallback_reasons: FallbackReasons = {}
    for graph in graph_utils.get_all_graphs(model.graph):
        # The runtime keeps small computations on the output of a Shape on the CPU, to avoid copies.
        host_values: set[ir.Value] = set()
        for node in graph:
            if is_folded(node.outputs[0]):
                continue
            if fallback_reason := _check_node(node, opset):
                fallback_reasons[node] = fallback_reason
            elif _prefers_cpu(node, host_values):
                fallback_reasons[node] = _HOST_INPUTS
                host_values.update(node.outputs)
            elif node.op_type == "Shape":
                host_values.update(node.outputs)
        for value in find_channels_last_values(graph, fallback_reasons):
            for consumer in value.consumers():
                if consumer.graph is graph and consumer.op_type == "Shape":
                    fallback_reasons.setdefault(consumer, _PERMUTED_SHAPE)
    return fallback_reasons


def _prefers_cpu(node: ir.Node, host_values: set[ir.Value]) -> bool:
    """Return whether the runtime keeps a supported node on the CPU because of its inputs."""
    if host_values.isdisjoint(node.inputs):
        return False
    first_host_input_index = _FIRST_HOST_INPUT_INDEX_BY_OP.get(node.op_type, len(node.inputs))
    if node.op_type.startswith("Reduce"):
        first_host_input_index = 1
    for input_index, value in enumerate(node.inputs):
        if value is None:
            continue
        if value.dtype == DataType.FLOAT16:
            return False
        if value.is_graph_input() or _is_small_constant(value):
            continue
        if value not in host_values or input_index >= first_host_input_index:
            return False
    return True


def _is_small_constant(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and is_constant(value) and tensor.size <= _MAX_HOST_CONSTANT_SIZE


WEBGPU = Target(
    name="webgpu",
    find_unsupported_nodes=_find_unsupported_nodes,
    contrib_operators=frozenset(op_name for op_name in _INPUT_DTYPES_BY_OP if "." in op_name),
    fusions={
        "Conv": Fusion(
            op_name="com.microsoft.FusedConv", activations=_FUSED_ACTIVATIONS, dtypes=_FLOAT_DTYPES
        )
    },
    default_rules=frozenset({"fuse_conv_activation", "fuse_gelu", "raise_opset"}),
    has_fast_fp16=True,
    accumulates_in_fp16=True,
    fp16_caveat=(
        "In a browser, check that the adapter has 'shader-f16' before loading this model: "
        "onnxruntime-web may return zeros without it."
    ),
    quantization=QuantizationCapabilities(
        activation_dtype=DataType.INT8,
        weight_range=WeightRange.FULL,
        operators=frozenset(),
        supports_float_outputs=False,
    ),
    min_opset=11,
    max_opset=21,
    supports_int4=True,
    legalization_rules=frozenset(
        "batch_statistics explicit_kernel_shape explicit_pool_padding fit_opset "
        "quantize_in_floats signed_dequantize spell_out_hard_sigmoid unfuse widen_long_sums".split()
    ),
)
