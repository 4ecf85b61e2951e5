"""Prediction of ONNX Runtime's NCHW-to-NHWC layout transformation."""

from collections.abc import Container

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.op_types import ELEMENTWISE_OPS, REDUCTION_OPS
from onnxsmith.graph.symbolic_dims import get_rank
from onnxsmith.targets.node_queries import FIRST_SPATIAL_AXIS

# The layout transformer inserts a Transpose before and after each of these.
LAYOUT_SENSITIVE_OPS = frozenset(
    "AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool "
    "GlobalMaxPool GridSample MaxPool com.microsoft.FusedConv".split()
)
# The transpose optimizer then pushes the second Transpose down through these.
_LAYOUT_PROPAGATING_OPS = (
    ELEMENTWISE_OPS
    | REDUCTION_OPS
    | frozenset("Pad Slice Softmax Split Squeeze Tile Transpose Unsqueeze".split())
)


def find_channels_last_values(graph: ir.Graph, cpu_nodes: Container[ir.Node]) -> set[ir.Value]:
    """Return the values that an execution provider which prefers NHWC stores in that layout."""
    channels_last_values: set[ir.Value] = set()
    for node in graph:
        op_name = graph_utils.get_op_name(node)
        inputs = graph_utils.get_inputs(node)
        if op_name in LAYOUT_SENSITIVE_OPS:
            has_spatial_axes = (get_rank(inputs[0]) or 0) > FIRST_SPATIAL_AXIS
            is_channels_last = has_spatial_axes and node not in cpu_nodes
        elif op_name in _LAYOUT_PROPAGATING_OPS:
            is_channels_last = not channels_last_values.isdisjoint(inputs)
        else:
            is_channels_last = op_name == "Concat" and channels_last_values.issuperset(inputs)
        if is_channels_last:
            channels_last_values.update(node.outputs)
    return channels_last_values
