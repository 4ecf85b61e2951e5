"""Detection of the nodes that depend on NaN semantics, for targets whose arithmetic has no NaN."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.builder import GraphBuilder
from onnxsmith.model.instrumentation import InstrumentedModel
from onnxsmith.runtimes.base import Feed
from onnxsmith.targets.node_queries import get_inputs_and_outputs

# The search upstream of a NaN test stops at these, which produce no NaN from finite inputs.
_LINEAR_OP_TYPES = ("Conv", "ConvTranspose", "DequantizeLinear", "Gemm", "MatMul")
_FLOAT_TYPES = (graph_utils.FLOAT, ir.TensorType(ir.DataType.FLOAT16))
_IS_NAN_MIN_OPSET = 9


def find_nan_nodes(model: ir.Model, feeds: Iterable[Feed]) -> dict[ir.Node, str]:
    """Return a reason for each node that feeds a NaN test, or encounters a NaN on `feeds`."""
    if graph_utils.get_opset(model) < _IS_NAN_MIN_OPSET:
        return {}
    nodes = list(graph_utils.iter_nodes(model.graph))
    nan_flags = InstrumentedModel(model, _build_nan_flags).collect_maxima(feeds)
    reasons = dict.fromkeys(
        _find_upstream_nodes(filter(_is_nan_test, nodes)),
        "the model tests for NaN, and the target does not support NaN",
    )
    for node in nodes:
        for value in get_inputs_and_outputs(node):
            if nan_flags.get(value.name or ""):
                reasons[node] = (
                    f"'{value.name}' contains NaN on a sample, and the target does not support NaN"
                )
    return reasons


def _build_nan_flags(builder: GraphBuilder, graph: ir.Graph) -> dict[str, ir.Value]:
    """Add a scalar for each float tensor of `graph`, which is 1 if the tensor contains a NaN."""
    node_outputs = [value for node in graph for value in graph_utils.get_outputs(node)]
    flags = {}
    for value in (*graph.inputs, *node_outputs):
        if value.type in _FLOAT_TYPES:
            is_nan = builder.add_op("IsNaN", value)
            nan_mask = builder.add_cast(is_nan, ir.DataType.FLOAT)
            flags[value.name or ""] = builder.add_op("ReduceMax", nan_mask, keepdims=0)
    return flags


def _is_nan_test(node: ir.Node) -> bool:
    op_name = graph_utils.get_op_name(node)
    is_self_comparison = op_name == "Equal" and node.inputs[0] is node.inputs[1]
    return is_self_comparison or op_name in ("IsInf", "IsNaN")


def _find_upstream_nodes(nan_tests: Iterable[ir.Node]) -> set[ir.Node]:
    """Return `nan_tests` and the float computations between them and the nearest linear layers."""
    worklist = list(nan_tests)
    visited_nodes = set(worklist)
    while worklist:
        for value in graph_utils.get_inputs(worklist.pop()):
            producer = value.producer()
            if producer is None or producer in visited_nodes or value.type not in _FLOAT_TYPES:
                continue
            if producer.op_type not in _LINEAR_OP_TYPES:
                visited_nodes.add(producer)
                worklist.append(producer)
    return visited_nodes
