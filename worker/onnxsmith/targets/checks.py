"""Support checks that several targets share. Each returns a `FallbackReason`, or None to pass."""

from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.metadata import MetadataKey
from onnxsmith.graph.symbolic_dims import get_rank
from onnxsmith.targets.base import FallbackReason
from onnxsmith.targets.load_time_folding import is_known_at_load
from onnxsmith.targets.node_queries import has_static_shape

_CONVERSION_OP_TYPES = ("Cast", "DequantizeLinear", "QuantizeLinear")
_NARROWER_DTYPE_NAMES = {"int64": "int32", "double": "float32"}
_MAX_LISTED_DIM_COUNT = 8


def describe_missing_kernel(node: ir.Node) -> FallbackReason:
    return FallbackReason(
        f"the target has no kernel for {graph_utils.get_op_name(node)}",
        "Replace it in the source model, or move it to the start or end of the graph.",
    )


def check_dtypes(
    values: Iterable[ir.Value | None], supported_dtypes: Collection[ir.DataType]
) -> FallbackReason | None:
    """Check that each of `values` whose type is known is a tensor of a supported data type."""
    for value in values:
        if value is None or value.type is None:
            continue
        if not isinstance(value.type, ir.TensorType):
            return FallbackReason(f"'{value.name}' is not a dense tensor")
        if value.dtype not in supported_dtypes:
            dtype_name = value.type.dtype.name.lower()
            remedy = None
            if narrower_name := _NARROWER_DTYPE_NAMES.get(dtype_name):
                remedy = f"Export the model with {narrower_name} for this tensor."
            reason = f"its kernel does not support the type {dtype_name} of '{value.name}'"
            return FallbackReason(reason, remedy)
    return None


def check_static_shapes(
    values: Iterable[ir.Value | None], from_axis: int = 0
) -> FallbackReason | None:
    """Check that the dimensions of each of `values` are static from `from_axis` on."""
    for value in values:
        if value is None or has_static_shape(value, from_axis):
            continue
        remedy = None if value.graph is None else _get_shape_remedy(value.graph, from_axis)
        return FallbackReason(f"'{value.name}' has a dynamic shape", remedy)
    return None


def check_rank(
    values: Iterable[ir.Value | None], supported_ranks: Sequence[int]
) -> FallbackReason | None:
    """Check each of `values` whose rank is known. `supported_ranks` are consecutive."""
    for value in values:
        rank = get_rank(value)
        if value is None or rank is None or rank in supported_ranks:
            continue
        expected = str(supported_ranks[0])
        if len(supported_ranks) > 1:
            expected += f" to {supported_ranks[-1]}"
        return FallbackReason(
            f"'{value.name}' has rank {rank}, and its kernel supports rank {expected}"
        )
    return None


def check_constant_inputs(node: ir.Node, input_indices: Iterable[int]) -> FallbackReason | None:
    """Check that the inputs at `input_indices` are omitted or known at load time."""
    for input_index in input_indices:
        value = graph_utils.get_input(node, input_index)
        if value is not None and not is_known_at_load(value):
            remedy = "Set 'freeze_initializers' in the spec." if value.is_initializer() else None
            return FallbackReason(f"'{value.name}' is not a constant", remedy)
    return None


def check_constant_parameters(node: ir.Node, op_types: Collection[str]) -> FallbackReason | None:
    """Check that every input but the first is constant, if `node` is one of `op_types`."""
    if node.op_type not in op_types:
        return None
    return check_constant_inputs(node, range(1, len(node.inputs)))


def check_attributes(
    node: ir.Node, **supported_values_by_name: Collection[object]
) -> FallbackReason | None:
    """Check the values of the named attributes. An omitted attribute passes."""
    for name, supported_values in supported_values_by_name.items():
        if name not in node.attributes:
            continue
        value = graph_utils.get_attribute(node, name)
        if value not in supported_values:
            return FallbackReason(f"its kernel does not support {name}={value}")
    return None


def check_io_conversion(node: ir.Node) -> FallbackReason | None:
    """Return a reason with `is_conversion` if `node` only converts a graph input or output."""
    if graph_utils.get_op_name(node) not in _CONVERSION_OP_TYPES:
        return None
    if node.graph is None or node.inputs[0] is None:
        return None
    if node.op_type != "DequantizeLinear" and node.inputs[0].is_graph_input():
        return FallbackReason("it converts a graph input", is_conversion=True)
    if node.op_type != "QuantizeLinear" and node.outputs[0].is_graph_output():
        return FallbackReason("it converts a graph output", is_conversion=True)
    return None


def check_opset(opset: int, supported_opsets: range) -> FallbackReason | None:
    if opset in supported_opsets:
        return None
    nearest_opset = min(max(opset, supported_opsets[0]), supported_opsets[-1])
    return FallbackReason(
        f"it has no kernel at opset {opset}", f"Export the model at opset {nearest_opset}."
    )


def _get_shape_remedy(graph: ir.Graph, from_axis: int) -> str | None:
    # Cached in the graph, since every node of a dynamic model may request it.
    cache_key = MetadataKey[str](f"shape_remedy_from_axis_{from_axis}")
    remedy = cache_key.get(graph)
    if remedy is None:
        remedy = _format_shape_remedy(graph, from_axis)
        cache_key.set(graph, remedy)
    return remedy or None


def _format_shape_remedy(graph: ir.Graph, from_axis: int) -> str:
    """Name the dynamic dimensions of the graph inputs, or return "" if there are none."""
    labels = []
    for graph_input in graph.inputs:
        for dim in list(graph_input.shape or ())[from_axis:]:
            dim_name = None if isinstance(dim, int) else dim.value
            if dim_name and dim_name.isidentifier():
                labels.append(f"'{dim_name}'")
            elif not isinstance(dim, int) or dim < 0:
                labels.append(f"the input '{graph_input.name}'")
    labels = list(dict.fromkeys(labels))
    if not labels:
        return ""
    subject = ", ".join(labels[:_MAX_LISTED_DIM_COUNT])
    if len(labels) > _MAX_LISTED_DIM_COUNT:
        subject += " and more"
    return f"Fix the size of {subject} with 'shapes' in the spec."
