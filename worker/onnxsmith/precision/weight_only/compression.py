"""Compresses a weight to FP16, per-channel INT8 or blockwise INT4."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_constant
from onnxsmith.model.weight_store import WeightStore
from onnxsmith.precision.algorithms.gptq import round_to_nearest
from onnxsmith.precision.algorithms.kernel_layout import get_kernel_matrix
from onnxsmith.precision.algorithms.weight_quantization import quantize_layer, round_layer_weights
from onnxsmith.precision.algorithms.weight_range import INT4_LIMITS, INT8_LIMITS
from onnxsmith.precision.weight_only.weights import BitWidth, Weight, select_block_size
from onnxsmith.targets.base import WeightRange

# With shorter rows, there is one scale per index of the first axis instead of one per row.
_MIN_ROW_LENGTH = 16
_MIN_ABS_MAX = 1e-30
# Candidates for abs_max / scale. Above 8, the largest weight is clipped for a finer scale.
_CANDIDATE_STEP_COUNTS = (8.0, 7.5, 8.5, 9.0)
_CHUNK_SIZE = 1 << 22


@dataclass(frozen=True)
class CompressedWeight:
    """A weight that equals `data` times `scales`."""

    bit_width: BitWidth
    data: ir.TensorProtocol
    scales: ir.TensorProtocol | None = None
    # The layer's bias including its correction, if `data` is in the layout of the layer's kernel.
    bias: np.ndarray | None = None


def compress_weight(
    weight: Weight, bit_width: BitWidth, rows: np.ndarray | None, weight_store: WeightStore
) -> CompressedWeight:
    """Compress `weight`, with GPTQ if `rows` holds sampled inputs of its layer."""
    array = get_constant(weight.value)
    assert array is not None
    if bit_width is BitWidth.FP16:
        data = weight_store.store_tensor(ir.Tensor(array.astype(np.float16)))
        return CompressedWeight(bit_width, data)
    if bit_width is BitWidth.INT4:
        return _quantize_to_int4(weight, array, rows, weight_store)
    if weight.layer is None:
        return _quantize_rows_to_int8(weight, array, weight_store)
    quantized = quantize_layer(weight.layer, rows, WeightRange.FULL, weight_store)
    scales = ir.Tensor(quantized.broadcast_scales)
    return CompressedWeight(bit_width, quantized.quantized_weight, scales, quantized.bias)


def _quantize_rows_to_int8(
    weight: Weight, array: np.ndarray, weight_store: WeightStore
) -> CompressedWeight:
    has_row_scales = weight.is_embedding_table or array.shape[-1] >= _MIN_ROW_LENGTH
    axes = (-1,) if has_row_scales else tuple(range(1, array.ndim))
    limits = INT8_LIMITS[WeightRange.FULL]
    abs_max = np.maximum(array.max(axes, keepdims=True), -array.min(axes, keepdims=True))
    scales = np.where(abs_max > _MIN_ABS_MAX, abs_max / limits.high, 1)
    data = weight_store.store_tensor(ir.Tensor(round_to_nearest(array, scales, limits)))
    return CompressedWeight(BitWidth.INT8, data, weight_store.store_tensor(ir.Tensor(scales)))


def _quantize_to_int4(
    weight: Weight, array: np.ndarray, rows: np.ndarray | None, weight_store: WeightStore
) -> CompressedWeight:
    layer = weight.layer
    matrix = get_kernel_matrix(layer) if layer else array.reshape(1, -1, array.shape[-1])
    block_size = select_block_size(matrix.shape[-1])
    blocks = matrix.reshape(-1, block_size)
    chunks = np.array_split(blocks, 1 + blocks.size // _CHUNK_SIZE)
    scales = np.concatenate([_select_block_scales(chunk) for chunk in chunks])
    bias = None
    if layer:
        element_scales = np.repeat(scales.astype(np.float32), block_size, 1).reshape(matrix.shape)
        rounded = round_layer_weights(layer, matrix, element_scales, INT4_LIMITS, rows)
        quantized = rounded.quantized_weight.reshape(-1, block_size)
        bias = (layer.get_bias_vector() + rounded.bias_correction).astype(np.float32)
        if layer.op_type != "Conv":  # MatMul's layout is [input, output]
            quantized = quantized.reshape(layer.output_channel_count, -1).T.copy()
            scales = scales.reshape(layer.output_channel_count, -1).T.copy()
    else:
        quantized = round_to_nearest(blocks, scales.astype(np.float32), INT4_LIMITS)
    data = weight_store.store_tensor(ir.Tensor(quantized, ir.DataType.INT4))
    return CompressedWeight(BitWidth.INT4, data, weight_store.store_tensor(ir.Tensor(scales)), bias)


def _select_block_scales(blocks: np.ndarray) -> np.ndarray:
    """Select the FP16 scale with the minimum squared error for each of `blocks`.

    A scale is signed, so that the largest weight maps to the negative side, which has eight values.
    """
    extremes = np.take_along_axis(blocks, np.abs(blocks).argmax(1, keepdims=True), 1)
    candidates = (-extremes / np.array(_CANDIDATE_STEP_COUNTS)).astype(np.float16)
    candidates[candidates == 0] = 1
    squared_errors = []
    for scales in candidates.T[..., None].astype(np.float32):
        errors = blocks - round_to_nearest(blocks, scales, INT4_LIMITS) * scales
        squared_errors.append(np.einsum("bi,bi->b", errors, errors))
    best_indices = np.argmin(squared_errors, 0)
    return np.take_along_axis(candidates, best_indices[:, None], 1)
