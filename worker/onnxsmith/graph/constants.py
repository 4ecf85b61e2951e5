"""Access to constant values, independent of their storage and element type."""

import math

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.graph_utils import get_attribute, get_input, get_producer
from onnxsmith.graph.metadata import MetadataKey

_BITS_PER_BYTE = 8
_UNSIZED_DTYPES = (ir.DataType.UNDEFINED, ir.DataType.STRING)
_BIT_WIDTHS: dict[int, int] = {
    dtype: dtype.bitwidth for dtype in ir.DataType if dtype not in _UNSIZED_DTYPES
}
_CACHED_ARRAY = MetadataKey[np.ndarray]("array")
_CACHED_SHAPE = MetadataKey[tuple[int, ...]]("shape")


def is_constant(value: ir.Value | None) -> bool:
    # An initializer that is also a graph input is only a default, which a caller may override.
    return value is not None and value.const_value is not None and not value.is_graph_input()


def get_constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the array of a constant, or None if `value` is not one.

    Large arrays are memory-mapped, so accessing only their shape reads no data.
    """
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    tensor = value.const_value
    if type(tensor) is not ir.TensorProtoTensor:
        return tensor.numpy()
    # Rules read the same small constants many times, and `numpy` parses the proto on each call.
    array = _CACHED_ARRAY.get(tensor)
    if array is None:
        array = tensor.numpy()
        array.flags.writeable = False
        _CACHED_ARRAY.set(tensor, array)
    return array


def get_tensor_shape(tensor: ir.TensorProtocol) -> tuple[int, ...]:
    """Return the shape of `tensor`, cached because a loaded tensor rebuilds it on each access."""
    shape = _CACHED_SHAPE.get(tensor)
    if shape is None:
        shape = tuple(tensor.shape.numpy())
        _CACHED_SHAPE.set(tensor, shape)
    return shape


def compute_byte_count(data_type: int, element_count: int) -> int:
    """Return the packed size, rounded up. A string or an unknown type counts as one byte."""
    bit_count = element_count * _BIT_WIDTHS.get(data_type, _BITS_PER_BYTE)
    return -(-bit_count // _BITS_PER_BYTE)


def get_constant_bytes(value: ir.Value) -> int:
    """Return the size of the tensor of `value`, or 0 if it has none."""
    tensor = value.const_value
    if tensor is None:
        return 0
    return compute_byte_count(tensor.dtype, math.prod(get_tensor_shape(tensor)))


def get_scalar(value: ir.Value | None) -> float | None:
    """Return the value of a real constant of one element, also through a DequantizeLinear."""
    if node := get_producer(value, "DequantizeLinear"):
        return _dequantize_scalar(node)
    array = get_constant(value)
    if array is None or array.size != 1 or array.dtype.kind in "OSUc":
        return None
    return float(array.reshape(()))


def _dequantize_scalar(node: ir.Node) -> float | None:
    quantized = get_scalar(node.inputs[0])
    scale = get_scalar(node.inputs[1])
    zero_point = get_scalar(node.inputs[2]) if get_input(node, 2) else 0.0
    dtype = node.outputs[0].dtype
    if quantized is None or scale is None or zero_point is None or not dtype:
        return None
    return float(np.array((quantized - zero_point) * scale, dtype.numpy()))


def get_int_list(
    node: ir.Node, name: str, index: int, default: list[int] | None = None
) -> list[int] | None:
    """Return a list such as `axes`: the input at `index`, or the attribute `name` in older opsets.

    Returns `default` if the node has neither, and None if the input is not constant.
    """
    value = get_input(node, index)
    if value is None:
        attribute: list[int] | None = get_attribute(node, name, default)
        return attribute
    array = get_constant(value)
    return None if array is None else [int(element) for element in array.flat]


def get_clamp_bounds(node: ir.Node) -> tuple[float, float] | None:
    """Return the bounds of a Relu or Clip, or None if one is NaN or not constant."""
    if node.op_type == "Relu":
        return 0.0, np.inf
    low = _get_clip_bound(node, "min", 1, -np.inf)
    high = _get_clip_bound(node, "max", 2, np.inf)
    if low is None or high is None or math.isnan(low) or math.isnan(high):
        return None
    return low, high


def _get_clip_bound(node: ir.Node, name: str, index: int, default: float) -> float | None:
    value = get_input(node, index)
    if value is None:
        attribute: float = get_attribute(node, name, default)
        return attribute
    return get_scalar(value)
