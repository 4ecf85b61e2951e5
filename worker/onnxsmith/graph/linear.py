"""A common view of Conv, ConvTranspose, Gemm and MatMul nodes with constant weights."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.builder import GraphBuilder, Operand
from onnxsmith.graph.constants import get_constant, get_tensor_shape, is_constant
from onnxsmith.graph.graph_utils import get_attribute
from onnxsmith.graph.symbolic_dims import get_dims, get_rank

CONVOLUTIONS = ("Conv", "ConvTranspose")
LINEAR_OPS = (*CONVOLUTIONS, "Gemm", "MatMul")
FLOAT_DTYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.DOUBLE)
_OPTIONAL_GEMM_BIAS_OPSET = 11


@dataclass(frozen=True)
class LinearLayer:
    """A linear operator with a constant float weight and an optional per-channel bias."""

    node: ir.Node
    input: ir.Value
    weight: ir.Value
    # The shape of `weight`.
    weight_shape: tuple[int, ...]
    bias: ir.Value | None
    # For a MatMul with a bias, this is the output of the Add that applies the bias.
    output: ir.Value

    @property
    def op_type(self) -> str:
        return self.node.op_type

    @property
    def dtype(self) -> np.dtype:
        assert self.weight.dtype is not None
        return self.weight.dtype.numpy()

    @property
    def group_count(self) -> int:
        return int(get_attribute(self.node, "group", 1))

    @property
    def output_axis(self) -> int:
        """The weight axis of the output channels; for ConvTranspose, those of one group."""
        return 0 if self.op_type == "Conv" or get_attribute(self.node, "transB", 0) else 1

    @property
    def output_channel_count(self) -> int:
        axis_size = self.weight_shape[self.output_axis]
        return axis_size * self.group_count if self.op_type == "ConvTranspose" else axis_size

    @property
    def input_channel_count(self) -> int:
        axis_size = self.weight_shape[1 - self.output_axis]
        return axis_size * self.group_count if self.op_type == "Conv" else axis_size

    @property
    def trailing_axis_count(self) -> int:
        """The number of axes after the channel axis of the input and the output."""
        return len(self.weight_shape) - 2

    @property
    def rank(self) -> int:
        """The rank of the input and the output; 1 for a MatMul whose input rank is unknown."""
        if self.op_type == "MatMul":
            return get_rank(self.input) or 1
        return len(self.weight_shape)

    @property
    def is_padded(self) -> bool:
        """Whether some output elements depend on fewer input elements than others."""
        if self.op_type == "ConvTranspose" or any(get_attribute(self.node, "pads", ())):
            return True
        auto_pad: str = get_attribute(self.node, "auto_pad", "NOTSET")
        return auto_pad.startswith("SAME") and max(self.weight_shape[2:]) > 1

    @property
    def is_pointwise(self) -> bool:
        """Whether each output position is a dense matrix times the same input position."""
        kernel_shape = self.weight_shape[2:]
        strides = get_attribute(self.node, "strides", ())
        return {*kernel_shape, *strides, self.group_count} == {1} and not self.is_padded

    def get_weight_matrix(self) -> np.ndarray:
        """Return the weight as [group, output channel, input channel, kernel element].

        Gemm's `alpha` is folded in.
        """
        weight = get_constant(self.weight)
        assert weight is not None
        alpha = get_attribute(self.node, "alpha", 1.0)
        if alpha != 1:
            weight = weight * alpha
        kernel_size = math.prod(weight.shape[2:])
        grouped = weight.reshape(self.group_count, -1, weight.shape[1], kernel_size)
        return grouped.swapaxes(1, 2) if self.output_axis else grouped

    def pack_weight_matrix(self, matrix: np.ndarray) -> np.ndarray:
        """Invert the layout of `get_weight_matrix`. `matrix` may have any number of channels."""
        grouped = matrix.swapaxes(1, 2) if self.output_axis else matrix
        return np.ascontiguousarray(grouped).reshape(-1, grouped.shape[2], *self.weight_shape[2:])

    def get_bias_vector(self) -> np.ndarray:
        """Return the bias of each output channel. Gemm's `beta` is folded in."""
        bias = get_constant(self.bias)
        if bias is None:
            return np.zeros(self.output_channel_count)
        beta: float = get_attribute(self.node, "beta", 1.0)
        return np.broadcast_to(bias.astype(float).ravel() * beta, self.output_channel_count)

    def compute_constant_response(
        self, matrix: np.ndarray, channel_values: np.ndarray
    ) -> np.ndarray:
        """Apply `matrix` to an input whose channels are constant at `channel_values`."""
        grouped_values = channel_values.reshape(len(matrix), -1, 1)
        return np.asarray(matrix.sum(3, dtype=float) @ grouped_values).ravel()

    def emit_layer(
        self, builder: GraphBuilder, x: ir.Value, weight: Operand, bias: Operand, **attributes: Any
    ) -> ir.Value:
        """Create a layer of the same operator on `x`, with `attributes` overridden.

        `weight` and `bias` must already include Gemm's `alpha` and `beta`.
        """
        if isinstance(weight, np.ndarray):
            weight_array = weight.astype(self.dtype, copy=False)
            weight = builder.add_constant(weight_array, self.weight.name or "")
        if isinstance(bias, np.ndarray):
            bias = self._add_bias_constant(builder, bias)
        if self.op_type != "MatMul":
            return builder.clone_op(self.node, x, weight, bias, alpha=None, beta=None, **attributes)
        product = builder.add_op("MatMul", x, weight)
        return product if bias is None else builder.add_op("Add", product, bias)

    def _add_bias_constant(self, builder: GraphBuilder, bias: np.ndarray) -> ir.Value | None:
        """Return a constant for `bias`, or None if it is zero and the operator can omit it."""
        is_required = self.op_type == "Gemm" and builder.opset < _OPTIONAL_GEMM_BIAS_OPSET
        if not is_required and not bias.any():
            return None
        name = self.bias.name if self.bias else None
        return builder.add_constant(bias.astype(self.dtype), name or f"{self.node.name}/bias")


def match_linear(node: ir.Node | None) -> LinearLayer | None:
    """Match `node` as a linear layer, including the Add that applies the bias of a MatMul."""
    if node is None or graph_utils.get_op_name(node) not in LINEAR_OPS:
        return None
    if get_attribute(node, "transA", 0):
        return None
    x, weight, bias = (graph_utils.get_input(node, index) for index in range(3))
    if x is None or weight is None or not is_constant(weight) or weight.dtype not in FLOAT_DTYPES:
        return None
    assert weight.const_value is not None
    shape = get_tensor_shape(weight.const_value)
    has_valid_rank = len(shape) > 2 if node.op_type in CONVOLUTIONS else len(shape) == 2
    if not has_valid_rank or 0 in shape:
        return None
    layer = LinearLayer(node, x, weight, shape, bias, node.outputs[0])
    if bias is not None:
        return layer if _is_bias(bias, layer) else None
    if node.op_type == "MatMul" and (add := graph_utils.get_single_consumer(layer.output, "Add")):
        addend = add.inputs[1] if add.inputs[0] is layer.output else add.inputs[0]
        if _is_bias(addend, layer):
            return LinearLayer(node, x, weight, shape, addend, add.outputs[0])
    return layer


def match_linear_producer(value: ir.Value | None) -> LinearLayer | None:
    """Match the linear layer whose output is `value`."""
    add = graph_utils.get_producer(value, "Add")
    candidates = add.inputs if add else [value]
    for candidate in candidates:
        layer = match_linear(graph_utils.get_producer(candidate, *LINEAR_OPS))
        if layer and layer.output is value:
            return layer
    return None


def _is_bias(value: ir.Value | None, layer: LinearLayer) -> bool:
    """Return whether `value` is a constant that varies only along the output channels."""
    dims = get_dims(value)
    if dims is None or not is_constant(value) or len(dims) > layer.rank:
        return False
    return set(dims[:-1]) <= {1} and dims[-1:] in ((), (1,), (layer.output_channel_count,))
