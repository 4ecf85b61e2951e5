"""Legalization of Resize, for targets that sample other coordinates than ONNX specifies."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_constant, is_constant
from onnxsmith.graph.node_evaluation import evaluate_node
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import MatchFailure, Phase, register_rule
from onnxsmith.targets.node_queries import have_static_shapes

# Keeps a coordinate that rounding has left just below an integer from being floored.
_FLOOR_TOLERANCE = 1e-4
_COORDINATE_TOLERANCE = 1e-3


@register_rule("resize_by_gather", Phase.FUSE, "Resize")
def convert_resize_to_gather(node: ir.Node, context: RewriteContext) -> None:
    """Replace a Resize by a non-integer factor with Gathers at the CPU kernel's coordinates."""
    data, *parameters = graph_utils.get_inputs(node)
    if not have_static_shapes([data, node.outputs[0]]) or not all(map(is_constant, parameters)):
        return
    if data.dtype is None or not data.dtype.is_floating_point():
        return
    mode = graph_utils.get_attribute(node, "mode", "nearest")
    if mode == "cubic" or graph_utils.get_attribute(node, "antialias"):
        return
    shape = np.array(get_dims(data), int)
    if _get_coordinate_mode(node) == "tf_crop_and_resize" or not shape.all():
        return
    axes = range(len(shape))
    coordinates_by_axis = [_compute_coordinates(node, shape, axis, context.model) for axis in axes]
    if all(_is_verified_mapping(node, coordinates_by_axis[axis], shape[axis]) for axis in axes):
        return

    result = data
    for axis, coordinates in enumerate(coordinates_by_axis):
        input_size = shape[axis]
        if len(coordinates) == input_size and np.allclose(coordinates, np.arange(input_size)):
            continue
        lower_indices = np.floor(coordinates + _FLOOR_TOLERANCE).astype(np.int32)
        lower_values = context.add_op("Gather", result, lower_indices, axis=axis)
        if mode != "linear":
            result = lower_values
            continue
        upper_indices = np.minimum(lower_indices + 1, np.int32(input_size - 1))
        upper_values = context.add_op("Gather", result, upper_indices, axis=axis)
        weight_shape = [-1] + [1] * (len(shape) - axis - 1)
        weights = (coordinates - lower_indices).astype(data.dtype.numpy()).reshape(weight_shape)
        differences = context.add_op("Sub", upper_values, lower_values)
        result = context.add_op("Add", lower_values, context.add_op("Mul", differences, weights))
    context.replace_value(node.outputs[0], result, "the target would sample other coordinates")


def _get_coordinate_mode(node: ir.Node) -> str:
    mode: str = graph_utils.get_attribute(node, "coordinate_transformation_mode", "half_pixel")
    return mode


def _compute_coordinates(
    node: ir.Node, shape: np.ndarray, axis: int, model: ir.Model
) -> np.ndarray:
    """Return the input coordinate of each output index along `axis`, by resizing the indices."""
    indices = np.indices(tuple(shape), np.float32, sparse=True)[axis]
    inputs = [np.broadcast_to(indices, shape), *map(get_constant, node.inputs[1:])]
    outputs = evaluate_node(node, inputs, model)
    if not outputs:
        raise MatchFailure("its input coordinates could not be computed")
    selector: list[int | slice] = [0] * len(shape)
    selector[axis] = slice(None)
    return outputs[0][tuple(selector)]


def _is_verified_mapping(node: ir.Node, coordinates: np.ndarray, input_size: int) -> bool:
    """Return whether the target derives the same `coordinates` from the input and output sizes."""
    output_size = len(coordinates)
    output_indices = np.arange(output_size)
    coordinate_mode = _get_coordinate_mode(node)
    if graph_utils.get_attribute(node, "mode", "nearest") == "nearest":
        nearest_mode = graph_utils.get_attribute(node, "nearest_mode")
        is_asymmetric_floor = coordinate_mode == "asymmetric" and nearest_mode == "floor"
        if not is_asymmetric_floor and output_size % input_size != 0:
            return False
        return np.array_equal(coordinates, output_indices * input_size // output_size)
    if coordinate_mode == "align_corners":
        return True
    pixel_offset = 0.0 if coordinate_mode == "asymmetric" else 0.5
    unclipped = (output_indices + pixel_offset) * input_size / output_size - pixel_offset
    expected = np.clip(unclipped, 0, input_size - 1)
    return np.allclose(coordinates, expected, atol=_COORDINATE_TOLERANCE)
