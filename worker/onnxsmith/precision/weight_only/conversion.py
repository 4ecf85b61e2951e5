"""Replaces a weight with its compressed form and the nodes that decompress it.

Runtimes fold those nodes when they load the model, or fuse them into a kernel.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.linear import LinearLayer
from onnxsmith.precision.algorithms.kernel_layout import get_layer_nodes
from onnxsmith.precision.converter import ModelConverter
from onnxsmith.precision.weight_only.compression import CompressedWeight
from onnxsmith.precision.weight_only.weights import BitWidth, Weight, select_block_size
from onnxsmith.schemas.report import LayerPrecision

_LAYER_PRECISIONS = {
    BitWidth.FP16: LayerPrecision.FP16_WEIGHTS,
    BitWidth.INT8: LayerPrecision.INT8_WEIGHTS,
    BitWidth.INT4: LayerPrecision.INT4_WEIGHTS,
}


def replace_weight(converter: ModelConverter, weight: Weight, compressed: CompressedWeight) -> None:
    value = converter.map_value(weight.value)
    consumers = list(value.consumers())
    bit_width = compressed.bit_width
    reason = f"its weights are stored as {bit_width.name}"
    with converter.record_conversion(consumers, _LAYER_PRECISIONS[bit_width], reason):
        data = converter.add_constant(compressed.data, f"{weight.name}/{bit_width.label}")
        scales = None if compressed.scales is None else converter.add_constant(compressed.scales)
        if weight.is_embedding_table and bit_width is not BitWidth.INT4:
            converter.insert_after(value)
            _replace_lookups(converter, consumers, data, scales)
        elif weight.layer and compressed.bias is not None:
            assert scales is not None
            decompressed = _decompress_layer_weight(
                converter, weight.layer, bit_width, data, scales
            )
            _replace_layer(converter, weight.layer, bit_width, decompressed, compressed.bias)
        else:
            decompressed = _add_decompression(converter, data, scales)
            if bit_width is BitWidth.INT4:
                decompressed = converter.add_reshape(decompressed, *weight.shape)
            converter.replace_uses(value, decompressed)
            converter.insert_after(value)


def _replace_lookups(
    converter: ModelConverter, gathers: Sequence[ir.Node], data: ir.Value, scales: ir.Value | None
) -> None:
    """Gather before decompressing, so that only the selected rows are decompressed."""
    for node in gathers:
        indices = node.inputs[1]
        rows = converter.add_op("Gather", data, indices)
        row_scales = None if scales is None else converter.add_op("Gather", scales, indices)
        converter.replace_nodes([node], [_add_decompression(converter, rows, row_scales)])


def _add_decompression(
    converter: ModelConverter, data: ir.Value, scales: ir.Value | None
) -> ir.Value:
    float_data = converter.add_cast(data, ir.DataType.FLOAT)
    if scales is None:
        return float_data
    return converter.add_op("Mul", float_data, _cast_to_float(converter, scales))


def _cast_to_float(converter: ModelConverter, scales: ir.Value) -> ir.Value:
    if scales.dtype == ir.DataType.FLOAT:
        return scales
    return converter.add_cast(scales, ir.DataType.FLOAT)


def _decompress_layer_weight(
    converter: ModelConverter,
    layer: LinearLayer,
    bit_width: BitWidth,
    data: ir.Value,
    scales: ir.Value,
) -> ir.Value:
    if bit_width is BitWidth.INT8:
        return _add_decompression(converter, data, scales)
    if layer.op_type == "Conv":  # its INT4 blocks are in channels-last order
        blocks = _add_decompression(converter, data, scales)
        channels_last = converter.add_reshape(
            blocks, layer.output_channel_count, *layer.weight_shape[2:], -1
        )
        last_axis = len(layer.weight_shape) - 1
        return converter.add_transpose(channels_last, [0, last_axis, *range(1, last_axis)])
    block_size = select_block_size(layer.input_channel_count)
    float_scales = _cast_to_float(converter, scales)
    return converter.add_op("DequantizeLinear", data, float_scales, axis=0, block_size=block_size)


def _replace_layer(
    converter: ModelConverter,
    layer: LinearLayer,
    bit_width: BitWidth,
    weight: ir.Value,
    bias: np.ndarray,
) -> None:
    activation = converter.map_value(layer.input)
    if layer.op_type != "Gemm":
        output = layer.emit_layer(converter, activation, weight, bias)
    elif bit_width is BitWidth.INT4:  # runtimes have a 4-bit kernel only for MatMul
        output = converter.add_op("MatMul", activation, weight)
        if bias.any():
            output = converter.add_op("Add", output, bias)
    else:
        output = layer.emit_layer(converter, activation, weight, bias, transB=None)
    nodes = [converter.map_node(node) for node in get_layer_nodes(layer)]
    converter.replace_nodes(nodes, [output])
