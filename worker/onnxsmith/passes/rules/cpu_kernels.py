"""Rewrite to equivalent forms that have faster float kernels in the CPU execution provider."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import is_constant
from onnxsmith.graph.graph_utils import (
    get_attribute,
    get_inputs,
    get_op_name,
    get_producer,
    get_single_consumer,
)
from onnxsmith.graph.linear import LinearLayer, match_linear
from onnxsmith.graph.op_types import ELEMENTWISE_OPS
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.passes.patterns.affine import (
    AFFINE_OPS,
    cast_constant,
    match_affine,
    match_affine_chain,
)
from onnxsmith.passes.patterns.runtime_fusions import is_part_of_runtime_fusion
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, Phase, register_rule
from onnxsmith.targets.cpu import CPU

_FUSIBLE_ACTIVATION_OPS = ("HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh")
# The operators that ONNX Runtime computes in its blocked NCHWc layout.
_NCHWC_OPS = frozenset("AveragePool Concat Conv GlobalAveragePool MaxPool Relu".split())
_MAX_CONV_DISTANCE = 4


def is_cpu_target(context: RewriteContext) -> bool:
    """Return whether a form that is slower in most other runtimes may be used."""
    return context.target.name == CPU.name


def match_float32_linear(node: ir.Node) -> LinearLayer | None:
    """Match a linear layer that has float32 weights and an input that is not quantized."""
    layer = match_linear(node)
    if not layer or layer.dtype != np.float32 or get_producer(layer.input, "DequantizeLinear"):
        return None
    return layer


@register_rule(
    "affine_as_conv", Phase.FUSE, *AFFINE_OPS, exactness=Exactness.ROUNDING, is_speculative=True
)
def convert_affine_to_conv(node: ir.Node, context: RewriteContext) -> None:
    """Replace a per-channel scale and shift between Convs with a depthwise 1x1 Conv.

    The runtime keeps Convs in the blocked NCHWc layout, and must reorder twice around an Add.
    """
    output = node.outputs[0]
    chain = match_affine_chain(output)
    shape = get_dims(output)
    if not chain.node_count or shape is None or len(shape) != 4 or get_dims(chain.input) != shape:
        return
    channel_count = shape[1]
    if not isinstance(channel_count, int) or output.dtype != ir.DataType.FLOAT:
        return
    if match_affine(get_single_consumer(output)) or is_part_of_runtime_fusion(chain):
        return
    consumer_ops = {consumer.op_type for consumer in output.consumers()}
    if not consumer_ops & _NCHWC_OPS or "QuantizeLinear" in consumer_ops:
        return
    terms = chain.get_channel_terms(channel_count, trailing_axis_count=2, rank=4)
    if not terms or not _has_upstream_conv(chain.input, _MAX_CONV_DISTANCE):
        return
    dtype = np.dtype(np.float32)
    weight = cast_constant(terms.scale.reshape(-1, 1, 1, 1), dtype)
    bias = cast_constant(terms.shift, dtype)
    conv = context.add_op(
        "Conv", chain.input, weight, bias, group=channel_count, kernel_shape=[1, 1]
    )
    context.replace_value(output, conv, "a Conv keeps the NCHWc layout of the adjacent Convs")


def _has_upstream_conv(value: ir.Value, max_distance: int) -> bool:
    """Return whether a float Conv produces `value` through elementwise and pooling nodes only."""
    node = value.producer()
    if node is None or max_distance == 0:
        return False
    if node.op_type in ("Conv", "FusedConv"):
        return not get_producer(node.inputs[1], "DequantizeLinear")
    if get_op_name(node) not in ELEMENTWISE_OPS and not node.op_type.endswith("Pool"):
        return False
    return any(_has_upstream_conv(operand, max_distance - 1) for operand in get_inputs(node))


@register_rule(
    "conv_1d_as_2d", Phase.FUSE, "Conv", exactness=Exactness.ROUNDING, is_speculative=True
)
def convert_conv_1d_to_2d(node: ir.Node, context: RewriteContext) -> None:
    """Replace a 1D Conv with a 2D Conv of height 1, which has faster kernels.

    Conv(x, w) -> Squeeze(Conv(Unsqueeze(x, 2), Unsqueeze(w, 2)), 2)
    """
    layer = match_float32_linear(node)
    if not layer or layer.trailing_axis_count != 1:
        return
    attributes = {}
    for name in ("dilations", "kernel_shape", "strides"):
        if values := get_attribute(node, name):
            attributes[name] = [1, *values]
    if "pads" in node.attributes:
        pad_begin, pad_end = get_attribute(node, "pads")
        attributes["pads"] = [0, pad_begin, 0, pad_end]
    weight = layer.pack_weight_matrix(layer.get_weight_matrix())[:, :, np.newaxis]
    image = _insert_height_axis(layer.input, context)
    result = layer.emit_layer(context, image, weight, layer.bias, **attributes)
    output = layer.output
    # The runtime fuses an activation only if it directly follows the Conv.
    if activation := get_single_consumer(output, *_FUSIBLE_ACTIVATION_OPS):
        output = activation.outputs[0]
        result = context.rebuild_node(activation, result)
    result = context.add_axes_op("Squeeze", result, [2])
    context.replace_value(output, result, "it equals a 2D Conv of height 1")


def _insert_height_axis(x: ir.Value, context: RewriteContext) -> ir.Value:
    shape = get_dims(x)
    if shape and (squeeze := get_producer(x, "Squeeze")):
        source = get_inputs(squeeze)[0]
        if get_dims(source) == (*shape[:2], 1, *shape[2:]):
            return source
    return context.add_axes_op("Unsqueeze", x, [2])


@register_rule(
    "sum_before_layer_norm", Phase.FUSE, "Add", exactness=Exactness.EXACT, is_speculative=True
)
def convert_residual_add_to_sum(node: ir.Node, context: RewriteContext) -> None:
    """Replace the Add before a LayerNormalization with a Sum.

    The runtime fuses such an Add into SkipLayerNormalization, which on some processors takes
    several times as long as the two separate kernels.
    """
    output = node.outputs[0]
    if not any(get_op_name(consumer) == "LayerNormalization" for consumer in output.consumers()):
        return
    if not is_cpu_target(context) or output.dtype != ir.DataType.FLOAT:
        return
    if any(get_producer(x, "DequantizeLinear") or is_constant(x) for x in node.inputs):
        return
    result = context.inherit_name(node, context.add_op("Sum", *node.inputs))
    reason = "the runtime does not fuse a Sum into SkipLayerNormalization"
    context.replace_value(output, result, reason)
