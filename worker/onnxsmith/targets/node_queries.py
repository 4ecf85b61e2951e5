"""Properties of a node that both the support checks and the legalization rules depend on."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.symbolic_dims import Dims, get_dims

# The batch and channel axes precede the spatial axes.
FIRST_SPATIAL_AXIS = 2
# Before this opset, Softmax flattens all axes from `axis` on, and its default axis is 1.
SINGLE_AXIS_SOFTMAX_OPSET = 13


def get_inputs_and_outputs(node: ir.Node) -> list[ir.Value]:
    return [*graph_utils.get_inputs(node), *graph_utils.get_outputs(node)]


def get_explicit_and_implicit_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node`, followed by the outer-scope values that its subgraphs use."""
    subgraphs: set[ir.Graph] = set()
    for _, body in graph_utils.get_subgraphs(node):
        subgraphs.update(graph_utils.get_all_graphs(body))
    values = graph_utils.get_inputs(node)
    for subgraph_node in graph_utils.get_subgraph_nodes(node):
        inputs = graph_utils.get_inputs(subgraph_node)
        values += [value for value in inputs if value.graph not in subgraphs]
    return list(dict.fromkeys(values))


def get_spatial_dims(value: ir.Value | None) -> Dims:
    """Return the dimensions after the channel axis, or none if the rank is unknown."""
    return (get_dims(value) or ())[FIRST_SPATIAL_AXIS:]


def has_static_shape(value: ir.Value, from_axis: int = 0) -> bool:
    """Return whether the rank and every dimension from `from_axis` on are known."""
    dims = get_dims(value)
    return dims is not None and all(isinstance(dim, int) for dim in dims[from_axis:])


def have_static_shapes(values: Iterable[ir.Value | None], from_axis: int = 0) -> bool:
    """Apply `has_static_shape` to each of `values`, ignoring omitted optional inputs."""
    return all(value is None or has_static_shape(value, from_axis) for value in values)


def has_same_padding(pool: ir.Node) -> bool:
    """Return whether `auto_pad` is SAME_UPPER or SAME_LOWER."""
    auto_pad: str = graph_utils.get_attribute(pool, "auto_pad", "")
    return auto_pad.startswith("SAME")


def has_implicit_padding(pool: ir.Node) -> bool:
    """Return whether `auto_pad` or `ceil_mode` may add padding that `pads` does not state."""
    return has_same_padding(pool) or bool(graph_utils.get_attribute(pool, "ceil_mode"))


def has_dilation(node: ir.Node) -> bool:
    return set(graph_utils.get_attribute(node, "dilations", [1])) != {1}


def is_window_oversized(pool: ir.Node) -> bool:
    """Return whether the dilated window of `pool` exceeds its padded input along a static axis."""
    if has_same_padding(pool):
        return False
    kernel_shape = graph_utils.get_attribute(pool, "kernel_shape")
    axis_count = len(kernel_shape)
    dilations = graph_utils.get_attribute(pool, "dilations", [1] * axis_count)
    pads = graph_utils.get_attribute(pool, "pads", [0] * 2 * axis_count)
    for axis, input_size in enumerate(get_spatial_dims(pool.inputs[0])):
        if not isinstance(input_size, int):
            continue
        dilated_kernel_size = (kernel_shape[axis] - 1) * dilations[axis] + 1
        if dilated_kernel_size > input_size + sum(pads[axis::axis_count]):
            return True
    return False
