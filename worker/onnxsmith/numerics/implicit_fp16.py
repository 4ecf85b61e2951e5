"""Emulates a runtime that computes float32 tensors in FP16."""

from collections.abc import Iterable

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.editor import GraphEditor
from onnxsmith.graph.graph_utils import FLOAT, NameGenerator
from onnxsmith.graph.op_types import QDQ_OPS
from onnxsmith.numerics.formats import FP16
from onnxsmith.numerics.fp16_support import find_fp16_inputs
from onnxsmith.targets.base import Target
from onnxsmith.targets.placement import find_supported_nodes
from onnxsmith.targets.qdq import match_qdq_unit

# Leaves headroom for inputs that exceed the samples.
MAX_ABS_MAX = FP16.max_value / 2


def find_fp16_nodes(model: ir.Model, target: Target) -> dict[ir.Node, list[ir.Value]]:
    """Find the nodes that `target` would compute in FP16, each with its float32 tensors."""
    nodes = find_supported_nodes(model, target)
    qdq_units = filter(None, map(match_qdq_unit, nodes))
    quantized_nodes = {node for unit in qdq_units for node in unit.nodes}
    opset = graph_utils.get_opset(model)
    fp16_nodes = {}
    for node in nodes:
        if node in quantized_nodes or node.op_type in QDQ_OPS:
            continue
        inputs = [node.inputs[index] for index in find_fp16_inputs(node, opset) or ()]
        values = (*inputs, *graph_utils.get_outputs(node))
        if float_values := [value for value in values if value and value.type == FLOAT]:
            fp16_nodes[node] = float_values
    return fp16_nodes


def emulate_tensor_rounding(model: ir.Model, names: Iterable[str | None]) -> ir.Model:
    """Copy `model`, with the tensors in `names` clipped to `MAX_ABS_MAX` and rounded to FP16."""
    emulated_model = model.clone()
    selected_names = set(names)
    editor = GraphEditor(emulated_model, NameGenerator.from_model(emulated_model), "emulation")
    for value in list(graph_utils.iter_values(emulated_model.graph)):
        if value.name not in selected_names:
            continue
        graph = value.graph
        assert graph is not None
        clipped = editor.add_clip(value, -MAX_ABS_MAX, MAX_ABS_MAX)
        rounded = editor.add_cast(editor.add_cast(clipped, FP16.dtype), ir.DataType.FLOAT)
        # An input or initializer that is also an output keeps its name, and so its value.
        is_computed_output = value.is_graph_output() and value.producer() is not None
        editor.replace_uses(value, rounded, include_outputs=is_computed_output)
        if is_computed_output:
            editor.transfer_name(value, rounded)
        editor.insert_nodes(graph)
    graph_utils.sort_topologically(emulated_model.graph)
    return emulated_model
