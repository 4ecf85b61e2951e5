"""Forced CPU fallback, for a node with a known issue that no other rule avoids."""

import numpy as np
import onnx_ir as ir
from onnx_ir import DataType

from onnxsmith.graph import graph_utils
from onnxsmith.graph.builder import GraphBuilder
from onnxsmith.graph.metadata import MetadataKey
from onnxsmith.graph.symbolic_dims import get_dims
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Phase, register_rule
from onnxsmith.targets.load_time_folding import is_folded
from onnxsmith.targets.node_queries import get_explicit_and_implicit_inputs, has_static_shape
from onnxsmith.targets.placement import mark_kept_on_cpu

# On a node: requests `force_cpu_fallback`, with the reason.
FORCE_CPU = MetadataKey[str]("force_cpu")


@register_rule("keep_on_cpu", Phase.FUSE)
def force_cpu_fallback(node: ir.Node, context: RewriteContext) -> None:
    """Wrap a node with a known issue in a single-iteration Loop, which falls back to the CPU.

    ONNX has no other way to assign a node to an execution provider.
    """
    reason = FORCE_CPU.get(node)
    outputs = graph_utils.get_outputs(node)
    if not reason or not all(isinstance(value.type, ir.TensorType) for value in outputs):
        return
    # The target's partitioner ignores implicit inputs, so they are also passed explicitly.
    carried_values = [
        value for value in get_explicit_and_implicit_inputs(node) if not is_folded(value)
    ]
    body = _build_loop_body(node, context, carried_values)
    trip_count = np.array(1, np.int64)
    condition = np.ones((), np.bool_)
    loop = context.add_node(
        "Loop",
        trip_count,
        condition,
        *carried_values,
        output_count=len(carried_values) + len(outputs),
        body=body,
    )
    scan_outputs = loop.outputs[len(carried_values) :]
    for output, scan_output in zip(outputs, scan_outputs, strict=True):
        if has_static_shape(output):
            # Reshape also restores the static shape, so that the consumers stay on the target.
            result = context.add_reshape(scan_output, *np.array(get_dims(output), int))
        else:
            result = context.add_axes_op("Squeeze", scan_output, [0])
        context.replace_value(output, result, reason)
    for new_node in (*context.nodes, *body):
        mark_kept_on_cpu(new_node, reason)


def _build_loop_body(
    node: ir.Node, context: RewriteContext, carried_values: list[ir.Value]
) -> ir.Graph:
    """Build a body that passes `carried_values` through, and scans the outputs of `node`."""
    builder = GraphBuilder(context.model, context.name_generator, context.name_prefix)
    subgraph_copies = {
        name: subgraph.clone(allow_outer_scope_values=True)
        for name, subgraph in graph_utils.get_subgraphs(node)
    }
    node_copy = builder.add_node(
        graph_utils.get_op_name(node),
        *node.inputs,
        output_count=len(graph_utils.get_outputs(node)),
        **{**node.attributes, **subgraph_copies},
    )

    def create_input(value_type: ir.TypeProtocol | None, shape: ir.Shape | None) -> ir.Value:
        name = context.name_generator.create_name(f"{context.name_prefix}/state")
        return ir.Value(name=name, type=value_type, shape=shape)

    iteration_index = create_input(ir.TensorType(DataType.INT64), ir.Shape([]))
    condition = create_input(ir.TensorType(DataType.BOOL), ir.Shape([]))
    state_inputs = [condition, *(create_input(value.type, None) for value in carried_values)]
    state_outputs = [builder.add_op("Identity", value) for value in state_inputs]
    return ir.Graph(
        [iteration_index, *state_inputs],
        [*state_outputs, *node_copy.outputs],
        nodes=builder.nodes,
        name=context.name_generator.create_name("once"),
    )
