"""Emulates FP16 arithmetic on the CPU by rounding to FP16 after every node.

ONNX Runtime's CPU execution provider computes consecutive FP16 nodes in FP32, which hides their
overflow and rounding error.
"""

import math

import onnx_ir as ir

from onnxsmith.graph import graph_utils, shape_inference, use_lists
from onnxsmith.graph.editor import GraphEditor, copy_value_info
from onnxsmith.graph.graph_utils import FLOAT, NameGenerator
from onnxsmith.graph.op_types import QDQ_OPS
from onnxsmith.numerics.accumulation import SUM_OPS, count_terms
from onnxsmith.numerics.accumulation_error import add_accumulation_error
from onnxsmith.numerics.formats import FP16
from onnxsmith.numerics.fp16_support import has_only_tensors
from onnxsmith.numerics.range_analysis import MAX_REDUCTION_LENGTH

# These round nothing, or have an output type that is independent of their input's.
_UNEMULATED_OPS = QDQ_OPS | {"Cast", "CastLike", "EyeLike", "Gather", "Shape", "Size"}


def emulate_float_format(model: ir.Model, *, accumulates_in_fp16: bool = True) -> ir.Model | None:
    """Copy `model`, with each FP16 node computing in FP32 and rounding its outputs to FP16.

    Args:
        model: The model, whose shapes are inferred in place.
        accumulates_in_fp16: Whether each sum also gets the error of an FP16 accumulator.

    Returns:
        The emulated model, or None if `model` has no FP16 arithmetic.
    """
    shape_inference.infer_model(model)
    if not any(_is_fp16_arithmetic(node) for node in graph_utils.iter_nodes(model.graph)):
        return None
    term_counts = _count_fp16_terms(model) if accumulates_in_fp16 else {}
    emulated_model = model.clone()
    nodes = list(filter(_is_fp16_arithmetic, graph_utils.iter_nodes(emulated_model.graph)))
    editor = GraphEditor(emulated_model, NameGenerator.from_model(emulated_model), "emulation")
    for node in nodes:
        _emulate_node(editor, node, term_counts)
    return emulated_model


def _count_fp16_terms(model: ir.Model) -> dict[str | None, float]:
    """Count the addends of each FP16 sum, by output name. A dynamic count is the maximum."""
    term_counts = {}
    for node in graph_utils.iter_nodes(model.graph):
        if graph_utils.get_op_name(node) in SUM_OPS and node.outputs[0].type == FP16.tensor_type:
            term_count = count_terms(node)
            is_static = math.isfinite(term_count)
            term_counts[node.outputs[0].name] = term_count if is_static else MAX_REDUCTION_LENGTH
    return term_counts


def _emulate_node(editor: GraphEditor, node: ir.Node, term_counts: dict[str | None, float]) -> None:
    for index, value in enumerate(node.inputs):
        if value is not None and value.type == FP16.tensor_type:
            use_lists.set_input(node, index, editor.add_cast(value, ir.DataType.FLOAT))
    fp32_node = editor.add_node(
        graph_utils.get_op_name(node),
        *node.inputs,
        output_count=len(node.outputs),
        **node.attributes,
    )
    for output, replacement in zip(node.outputs, fp32_node.outputs, strict=True):
        if not output.name:  # an omitted optional output
            replacement.name = ""
            continue
        if output.type == FP16.tensor_type:
            replacement.type = FLOAT
            term_count = term_counts.get(output.name, 1)
            if term_count > 1:
                replacement = add_accumulation_error(editor, fp32_node, term_count)
            replacement = editor.add_cast(replacement, FP16.dtype)
        editor.replace_uses(output, replacement)
        replacement.name = output.name
        copy_value_info(output, replacement)
    editor.insert_before(node)
    fp32_node.name = node.name
    graph_utils.erase_node(node)


def _is_fp16_arithmetic(node: ir.Node) -> bool:
    return (
        node.op_type not in _UNEMULATED_OPS
        and node.domain in ("", "com.microsoft")
        and any(value.type == FP16.tensor_type for value in graph_utils.get_inputs(node))
        and "dtype" not in node.attributes
        and not any(graph_utils.get_subgraphs(node))
        and has_only_tensors(node)
    )
