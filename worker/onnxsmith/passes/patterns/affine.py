"""Match nodes that compute x·scale + shift with a constant scale and shift."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.builder import GraphBuilder
from onnxsmith.graph.constants import get_constant
from onnxsmith.graph.graph_utils import (
    get_attribute,
    get_inputs,
    get_op_name,
    get_outputs,
    get_single_consumer,
)
from onnxsmith.graph.linear import FLOAT_DTYPES, LinearLayer
from onnxsmith.graph.symbolic_dims import broadcast_dims, get_dims, get_rank
from onnxsmith.passes.rule import MatchFailure

ARITHMETIC_OPS = ("Add", "Sub", "Mul", "Div", "Neg")
AFFINE_OPS = (*ARITHMETIC_OPS, "BatchNormalization")
# Above this ratio, moving a shift would lose three decimal digits to cancellation.
MAX_SHIFT_RATIO = 1e3
# The default of BatchNormalization, InstanceNormalization and LayerNormalization.
DEFAULT_EPSILON = 1e-5
_ONE = np.array(1.0)
_ZERO = np.array(0.0)
_MAX_ELEMENT_COUNT = 1 << 17
_MAX_CHAIN_LENGTH = 8


class AffineTerms[T](NamedTuple):
    """The scale and shift of an `Affine`, as scalars or as per-channel vectors."""

    scale: T
    shift: T


@dataclass(frozen=True)
class Affine:
    """input·scale + shift, computed by `node_count` nodes.

    `scale` and `shift` are float64, and broadcast against `input` as the nodes' constants do.
    """

    input: ir.Value
    scale: np.ndarray
    shift: np.ndarray
    node_count: int = 0

    def get_scalar_terms(self) -> AffineTerms[float] | None:
        """Return the scale and shift, if both have one element and add no axes to `input`."""
        if self.scale.size != 1 or self.shift.size != 1:
            return None
        if max(self.scale.ndim, self.shift.ndim) > (get_rank(self.input) or 0):
            return None
        return AffineTerms(self.scale.item(), self.shift.item())

    def get_channel_terms(
        self, channel_count: int, trailing_axis_count: int, rank: int
    ) -> AffineTerms[np.ndarray] | None:
        """Return the scale and shift as vectors, if they vary only along the channel axis.

        `trailing_axis_count` of the tensor's `rank` axes follow the channel axis.
        """
        for array in (self.scale, self.shift):
            sizes = list(reversed(array.shape))
            channel_size = sizes.pop(trailing_axis_count) if trailing_axis_count < len(sizes) else 1
            if array.ndim > rank or channel_size not in (1, channel_count) or set(sizes) - {1}:
                return None
        scale = np.broadcast_to(self.scale.ravel(), channel_count)
        shift = np.broadcast_to(self.shift.ravel(), channel_count)
        return AffineTerms(scale, shift)

    def get_output_channel_terms(self, layer: LinearLayer) -> AffineTerms[np.ndarray] | None:
        """Return the scale and shift per output channel of `layer`, which produces `input`."""
        return self.get_channel_terms(
            layer.output_channel_count, layer.trailing_axis_count, layer.rank
        )


def match_affine(node: ir.Node | None) -> Affine | None:
    """Match one float node that applies a finite, constant scale and shift."""
    op_name = get_op_name(node)
    if node is None or op_name not in AFFINE_OPS or node.outputs[0].dtype not in FLOAT_DTYPES:
        return None
    if op_name == "BatchNormalization":
        return _match_batch_norm(node)
    if node.attributes:  # Before opset 7, broadcasting had attributes and different semantics.
        return None
    inputs = get_inputs(node)
    if op_name == "Neg":
        return Affine(inputs[0], -_ONE, _ZERO, node_count=1)
    left, right = map(get_constant, inputs)
    if left is None:
        x, constant = inputs[0], right
    elif right is None and op_name != "Div":
        x, constant = inputs[1], left
    else:
        return None
    if constant is None or not 0 < constant.size <= _MAX_ELEMENT_COUNT:
        return None
    constant = constant.astype(float)
    match op_name:
        case "Mul":
            return _create_finite_affine(x, constant, _ZERO)
        case "Div":
            return _create_finite_affine(x, 1 / constant, _ZERO)
        case "Sub" if left is not None:
            return _create_finite_affine(x, -_ONE, constant)
        case "Sub":
            return _create_finite_affine(x, _ONE, -constant)
    return _create_finite_affine(x, _ONE, constant)


def _match_batch_norm(node: ir.Node) -> Affine | None:
    x = node.inputs[0]
    arrays = [get_constant(value) for value in node.inputs[1:]]
    vectors = [array.astype(float) for array in arrays if array is not None and array.ndim == 1]
    rank = get_rank(x)
    if x is None or len(vectors) != 4 or uses_batch_statistics(node) or not rank:
        return None
    channel_shape = (-1, *[1] * (rank - 2))
    gamma, beta, mean, variance = (vector.reshape(channel_shape) for vector in vectors)
    scale = gamma / np.sqrt(variance + get_attribute(node, "epsilon", DEFAULT_EPSILON))
    return _create_finite_affine(x, scale, beta - mean * scale)


def uses_batch_statistics(node: ir.Node) -> bool:
    """Return whether the BatchNormalization `node` is in training mode."""
    return bool(get_attribute(node, "training_mode", 0)) or len(get_outputs(node)) > 1


def _create_finite_affine(x: ir.Value, scale: np.ndarray, shift: np.ndarray) -> Affine | None:
    for array in (scale, shift):
        if array is not _ONE and array is not _ZERO and not np.isfinite(array).all():
            return None
    return Affine(x, np.asarray(scale), np.asarray(shift), node_count=1)


def match_affine_chain(value: ir.Value, *, scalars_only: bool = False) -> Affine:
    """Compose the consecutive affine nodes that produce `value`, or return the identity.

    The chain ends at an intermediate value that has another consumer and, with `scalars_only`,
    at a node whose constant is not a scalar.
    """
    chain = Affine(value, _ONE, _ZERO)
    while chain.node_count < _MAX_CHAIN_LENGTH and (step := match_affine(chain.input.producer())):
        if chain.node_count and not get_single_consumer(chain.input):
            break
        if scalars_only and not step.get_scalar_terms():
            break
        if not chain.node_count:
            chain = step
            continue
        if np.broadcast(chain.scale, chain.shift, step.scale, step.shift).size > _MAX_ELEMENT_COUNT:
            break
        scaled_shift = chain.scale * step.shift
        shift = np.asarray(scaled_shift + chain.shift)
        max_scaled_shift = MAX_SHIFT_RATIO * np.maximum(np.abs(shift), 1)
        # Some models round by adding and then subtracting a large constant.
        if (np.abs(scaled_shift) > max_scaled_shift).any():
            break
        scale = np.asarray(chain.scale * step.scale)
        chain = Affine(step.input, scale, shift, chain.node_count + 1)
    return chain


def cast_constant(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast a folded constant to `dtype`. Raises `MatchFailure` on overflow or underflow."""
    result = np.asarray(array).astype(dtype, copy=False)
    abs_max = max(abs(float(result.max())), abs(float(result.min())))
    if not np.isfinite(abs_max) or (abs_max < np.finfo(dtype).tiny and np.any(array)):
        raise MatchFailure(f"the folded constants would overflow or underflow {dtype.name}")
    return result


def emit_affine(
    builder: GraphBuilder, x: ir.Value, scale: np.ndarray | float, shift: np.ndarray | float = 0.0
) -> ir.Value:
    """Add the nodes for x·scale + shift, omitting a Mul or Add that would be a no-op."""
    assert x.dtype is not None
    dtype = x.dtype.numpy()
    for op_type, operand, identity_element in (("Mul", scale, 1), ("Add", shift, 0)):
        array = np.asarray(operand)
        if (array != identity_element).any() or _may_expand_shape(array, x):
            x = builder.add_op(op_type, x, cast_constant(array, dtype))
    return x


def _may_expand_shape(array: np.ndarray, x: ir.Value) -> bool:
    shape = get_dims(x)
    return array.ndim > 0 and (shape is None or broadcast_dims([shape, array.shape]) != shape)
