"""Incremental type and symbolic shape inference, one node at a time.

Inferred shapes are stored in each value's metadata (see `symbolic_dims`), separately from the
declared shapes. Only the declared shapes of the model's inputs are trusted, since the runtime
enforces them.
"""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxsmith.graph import graph_utils, symbolic_dims
from onnxsmith.graph.constants import is_constant
from onnxsmith.graph.metadata import MetadataKey
from onnxsmith.graph.op_types import BROADCASTING_OPS, ELEMENTWISE_OPS
from onnxsmith.graph.schema_inference import infer_from_schema
from onnxsmith.graph.shape_arithmetic import infer_output_dims, infer_symbolic_values
from onnxsmith.graph.symbolic_dims import DIMS, SYMBOLIC_VALUES, Dim, get_dims, set_dims

# From this opset on, every operator in `BROADCASTING_OPS` follows NumPy's broadcasting rules.
_NUMPY_BROADCASTING_OPSET = 8
_TYPE_CHANGING_OPS = "Cast Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Where".split()
# The output has the type of the first input and, except for broadcasting, its shape.
_TYPE_PRESERVING_OPS = ELEMENTWISE_OPS.difference(_TYPE_CHANGING_OPS) | {"Softmax"}
# The iteration count and the condition.
_LOOP_CONTROL_INPUT_COUNT = 2
# On a node: the state of its inputs when it was last inferred.
_INPUT_STATES = MetadataKey[list[object]]("input_states")


@cache
def get_schema(op_type: str, domain: str, version: int) -> onnx.defs.OpSchema | None:
    """Return the schema of an operator at opset `version`, or None if ONNX has none."""
    try:
        return onnx.defs.get_schema(op_type, version, domain)
    except onnx.defs.SchemaError:
        return None


class InputAxis(NamedTuple):
    input_name: str
    axis: int


def declare_input_dims(
    model: ir.Model, independent_axes: Mapping[InputAxis, int | None] = {}
) -> None:
    """Assign symbols to the dynamic axes of the inputs. Axes with one name share a symbol.

    `independent_axes` lists the exceptions. It maps an axis to None if the axis may have
    any size, or to the bit mask of the input patterns in which it is 1 and broadcasts.
    """
    for value in model.graph.inputs:
        if isinstance(value.type, ir.TensorType) and value.shape is not None:
            dims = [
                _convert_declared_dim(
                    dim, independent_axes.get(InputAxis(value.name or "", axis), 0)
                )
                for axis, dim in enumerate(value.shape)
            ]
            set_dims(value, dims)


def _convert_declared_dim(dim: int | ir.SymbolicDim, pattern_mask: int | None) -> Dim | None:
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    # Exporters write "?" for every unnamed dimension.
    if not dim.value or dim.value == "?" or pattern_mask is None:
        return None
    return symbolic_dims.create_broadcast_symbol(dim.value, pattern_mask)


def infer_model(model: ir.Model) -> None:
    infer_graph(model.graph, model.opset_imports)


def infer_graph(graph: ir.Graph, opsets: dict[str, int]) -> None:
    for node in graph:
        for _, subgraph in graph_utils.get_subgraphs(node):
            declare_body_inputs(node)
            infer_graph(subgraph, opsets)
        infer_node(node, opsets)


def declare_body_inputs(node: ir.Node) -> None:
    """Set the types and ranks of the inputs of the subgraphs of `node`.

    Their declared sizes are ignored, since they may change between iterations.
    """
    for _, body in graph_utils.get_subgraphs(node):
        if node.op_type in ("Loop", "Scan"):
            for value, outer_value in zip(body.inputs, node.inputs, strict=False):
                if value.type is None and outer_value is not None:
                    value.type = outer_value.type
        # The runtime passes a Loop's control inputs with either rank 0 or rank 1.
        first_index = _LOOP_CONTROL_INPUT_COUNT if node.op_type == "Loop" else 0
        for value in body.inputs[first_index:]:
            if isinstance(value.type, ir.TensorType) and value.shape is not None:
                set_dims(value, [None] * len(value.shape))


def infer_node(node: ir.Node, opsets: dict[str, int]) -> None:
    """Infer the output types, shapes and symbolic values of `node` if its inputs have changed."""
    input_states = list(map(_get_value_state, node.inputs))
    if _INPUT_STATES.get(node) == input_states:
        return
    if subgraphs := graph_utils.get_subgraphs(node):
        _infer_control_flow(node, [subgraph for _, subgraph in subgraphs])
        return
    _INPUT_STATES.set(node, input_states)
    op_name = graph_utils.get_op_name(node)
    if op_name in _TYPE_PRESERVING_OPS and opsets[""] >= _NUMPY_BROADCASTING_OPSET:
        _infer_from_first_input(node)
    elif all(value.type is not None for value in graph_utils.get_inputs(node)):
        schema = get_schema(node.op_type, node.domain, opsets.get(node.domain, 1))
        infer_from_schema(node, schema, opsets)
    if node.domain or not node.outputs:
        return
    output = node.outputs[0]
    if op_name in BROADCASTING_OPS and opsets[""] >= _NUMPY_BROADCASTING_OPSET:
        input_shapes = [dims for dims in map(get_dims, node.inputs) if dims is not None]
        if len(input_shapes) == len(node.inputs):
            set_dims(output, symbolic_dims.broadcast_dims(input_shapes))
    elif (dims := infer_output_dims(node)) is not None:
        set_dims(output, dims)
    if (elements := infer_symbolic_values(node)) is not None:
        SYMBOLIC_VALUES.set(output, elements)


def _get_value_state(value: ir.Value | None) -> object:
    """Return everything about `value` that the inference of its consumers depends on."""
    if value is None:
        return None
    if is_constant(value):
        return value.name
    metadata = value.meta.data  # one lookup for both keys, since this runs for every input
    return value.name, value.type, metadata.get(DIMS.name), metadata.get(SYMBOLIC_VALUES.name)


def _infer_from_first_input(node: ir.Node) -> None:
    """Copy the type and shape. This covers half of all nodes, several times faster than ONNX."""
    first_input = node.inputs[0]
    output = node.outputs[0]
    if first_input is None or first_input.type is None:
        return
    if output.type is None or not output.is_graph_output():
        output.type = first_input.type
    if node.op_type not in BROADCASTING_OPS and (dims := get_dims(first_input)) is not None:
        set_dims(output, dims)


def _infer_control_flow(node: ir.Node, subgraphs: list[ir.Graph]) -> None:
    op_name = graph_utils.get_op_name(node)
    if op_name not in ("If", "Loop", "Scan"):
        return
    # The first output of a Loop body is its condition.
    first_index = 1 if op_name == "Loop" else 0
    for index, output in enumerate(node.outputs, first_index):
        subgraph_outputs = [subgraph.outputs[index] for subgraph in subgraphs]
        output.type = output.type or subgraph_outputs[0].type
        if op_name == "If":
            _merge_branch_dims(output, subgraph_outputs)


def _merge_branch_dims(output: ir.Value, branch_outputs: list[ir.Value]) -> None:
    """Give `output` the dimensions on which both branches of an If agree."""
    first_dims, second_dims = map(get_dims, branch_outputs)
    if first_dims is None or second_dims is None or len(first_dims) != len(second_dims):
        return
    dim_pairs = zip(first_dims, second_dims, strict=True)
    set_dims(output, [first if first == second else None for first, second in dim_pairs])
