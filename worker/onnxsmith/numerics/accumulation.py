"""Finds the nodes that must stay in FP32 on a runtime that accumulates in FP16."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_constant
from onnxsmith.graph.linear import LINEAR_OPS, LinearLayer, match_linear
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.numerics.formats import FP16
from onnxsmith.numerics.range_analysis import (
    MAX_REDUCTION_LENGTH,
    RangeExclusion,
    get_reduction_length,
)

FUSED_CONV = "com.microsoft.FusedConv"
MEAN_OPS = frozenset({"AveragePool", "GlobalAveragePool", "ReduceMean"})
# The operators whose accumulation error `emulate_float_format` models.
SUM_OPS = frozenset({*LINEAR_OPS, *MEAN_OPS, FUSED_CONV, "ReduceSum"})
# These have no intermediate value that is much larger or less precise than their inputs and
# outputs. It is an allowlist so that an operator of a later opset stays in FP32.
_SINGLE_ROUNDING_OPS = frozenset(
    "Abs Acos Add Asin Atan Cast CenterCropPad Clip Compress Concat Cos DepthToSpace Div Dropout "
    "Erf Exp Expand Flatten Gather GatherElements GatherND GlobalMaxPool HardSigmoid Hardmax "
    "Identity LeakyRelu Log Max MaxPool MaxUnpool Min Mul Neg PRelu Pad Pow Reciprocal ReduceMax "
    "ReduceMin Relu Reshape ReverseSequence Shrink Sigmoid Sign Sin Slice Softsign SpaceToDepth "
    "Split Sqrt Squeeze Sub Tan Tanh ThresholdedRelu Tile TopK Transpose Trilu Unsqueeze "
    "Where".split()
)
# The largest input magnitude at which an activation's intermediate value still fits FP16 with
# a headroom factor of 2: x**3 in the tanh form of Gelu, and 6 * x in HardSwish.
_MAX_INPUT_MAGNITUDES = {"Gelu": FP16.max_value ** (1 / 3) / 2, "HardSwish": FP16.max_value / 12}
# For weights in random order, `_measure_weights` gives a ratio of 1/6.
_MAX_PARTIAL_SUM_RATIO = 1.0
_CHUNK_SIZE = 1 << 20


class AccumulationExclusion(StrEnum):
    """A reason to keep a node in FP32. The value is the text of `Layer.reason`."""

    INTERMEDIATE_VALUES = "its intermediate values could overflow or lose precision in FP16"
    SIGN_ORDERED_WEIGHTS = (
        "its weights are grouped by sign, so FP16 partial sums would lose precision"
    )


class _WeightStatistics(NamedTuple):
    # Over the weights of one output.
    max_l1_norm: float
    # The mean square of the centered weights' partial sums over the sum of the squared weights,
    # in channel-major or tap-major order, whichever is larger.
    partial_sum_ratio: float


def count_terms(node: ir.Node) -> float:
    """Count the addends of each output element of a `SUM_OPS` node, or infinity if not static."""
    if node.op_type == "AveragePool":
        return float(math.prod(graph_utils.get_attribute(node, "kernel_shape")))
    if node.op_type == "MatMul" or graph_utils.get_op_name(node) not in (*LINEAR_OPS, FUSED_CONV):
        return get_reduction_length(node)
    if layer := match_linear(node):
        return math.prod(layer.weight_shape) / layer.output_channel_count
    shape = get_dims(node.inputs[1])
    if not shape:
        return math.inf
    reduced_dims = shape[1:]
    if node.op_type == "Gemm":
        reduced_dims = shape[1:] if graph_utils.get_attribute(node, "transB", 0) else shape[:1]
    elif node.op_type == "ConvTranspose":
        reduced_dims = shape[:1] + shape[2:]
    return math.prod(size if isinstance(size, int) else math.inf for size in reduced_dims)


def find_accumulation_exclusion(node: ir.Node, abs_maxima: Mapping[str, float]) -> str | None:
    """Return the reason why emulation cannot verify `node` in FP16, if there is one."""
    if graph_utils.get_op_name(node) in SUM_OPS:
        return _find_sum_exclusion(node, abs_maxima)
    if _has_single_rounding(node):
        return None
    max_magnitude = _MAX_INPUT_MAGNITUDES.get(node.op_type)
    if max_magnitude and _get_abs_max(node.inputs[0], abs_maxima) <= max_magnitude:
        return None
    return AccumulationExclusion.INTERMEDIATE_VALUES


def _has_single_rounding(node: ir.Node) -> bool:
    if node.op_type in ("Resize", "Upsample"):
        return bool(graph_utils.get_attribute(node, "mode", "nearest") == "nearest")
    if node.op_type in ("ScatterElements", "ScatterND"):
        return graph_utils.get_attribute(node, "reduction", "none") not in ("add", "mul")
    if node.op_type == "Sum":
        return len(node.inputs) <= 2
    if node.op_type == "Gelu":
        return bool(graph_utils.get_attribute(node, "approximate", "none") == "none")
    return node.op_type in _SINGLE_ROUNDING_OPS


def _find_sum_exclusion(node: ir.Node, abs_maxima: Mapping[str, float]) -> str | None:
    term_count = count_terms(node)
    if term_count > MAX_REDUCTION_LENGTH:
        return RangeExclusion.LONG_REDUCTION
    # No partial sum, in any order, exceeds the sum of the terms' magnitudes.
    bound = _get_abs_max(node.inputs[0], abs_maxima)
    if layer := match_linear(node):
        statistics = _measure_weights(layer)
        if statistics.partial_sum_ratio > _MAX_PARTIAL_SUM_RATIO:
            return AccumulationExclusion.SIGN_ORDERED_WEIGHTS
        # A runtime may apply Gemm's alpha before or after the sum.
        alpha = abs(graph_utils.get_attribute(node, "alpha", 1.0)) or 1.0
        bound *= statistics.max_l1_norm / min(1.0, alpha)
    elif node.op_type in LINEAR_OPS:
        bound *= term_count * _get_abs_max(node.inputs[1], abs_maxima)
    else:
        bound *= term_count
    if not bound <= FP16.max_value:
        return (
            f"its partial sums could reach {bound:.3g}, "
            f"over the FP16 maximum of {FP16.max_value:,.0f}"
        )
    return None


def _get_abs_max(value: ir.Value | None, abs_maxima: Mapping[str, float]) -> float:
    if (array := get_constant(value)) is not None:
        return float(np.abs(array).max(initial=0))
    return abs_maxima.get(value.name or "", math.inf) if value is not None else 0.0


def _measure_weights(layer: LinearLayer) -> _WeightStatistics:
    matrix = layer.get_weight_matrix()
    rows = matrix.reshape(-1, *matrix.shape[2:])
    rows_per_chunk = max(1, _CHUNK_SIZE // rows[0].size)
    max_l1_norm = 0.0
    energy = 0.0
    partial_energies = np.zeros(2)
    for start in range(0, len(rows), rows_per_chunk):
        chunk = rows[start : start + rows_per_chunk].astype(np.float64)
        max_l1_norm = max(max_l1_norm, float(np.abs(chunk).sum((1, 2)).max()))
        energy += float(np.square(chunk).sum())
        chunk -= chunk.mean((1, 2), keepdims=True)
        orderings = [chunk, chunk.swapaxes(1, 2)] if chunk.shape[2] > 1 else [chunk]
        for index, ordered in enumerate(orderings):
            partial_sums = ordered.reshape(len(chunk), -1).cumsum(1)
            partial_energies[index] += np.square(partial_sums).mean(1).sum()
    return _WeightStatistics(max_l1_norm, float(partial_energies.max()) / (energy or 1.0))
