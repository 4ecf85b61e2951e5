"""Evaluate nodes whose inputs are all constant."""

import onnx_ir as ir

from onnxsmith.graph.constants import (
    compute_byte_count,
    get_constant,
    get_constant_bytes,
    is_constant,
)
from onnxsmith.graph.graph_utils import get_inputs, get_outputs, is_pure
from onnxsmith.graph.node_evaluation import evaluate_node
from onnxsmith.graph.op_types import DATA_MOVEMENT_OPS
from onnxsmith.graph.symbolic_dims import get_dims, multiply_dims
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule

# The outputs of a folded node may exceed its inputs by this size.
_MAX_GROWTH_BYTES = 1024
_COPYING_OPS = DATA_MOVEMENT_OPS | {"ConstantOfShape"}


@register_rule("fold_constants", Phase.CANONICALIZE, exactness=Exactness.ROUNDING, is_pruning=True)
def fold_constants(node: ir.Node, context: RewriteContext) -> None:
    """Replace nodes whose inputs are constant with their outputs, unless those are much larger."""
    if not _is_foldable(node) or (node.op_type == "Identity" and node.outputs[0].is_graph_output()):
        return
    if node.op_type == "DequantizeLinear":
        raise MatchFailure("folding DequantizeLinear would store quantized weights as floats")
    # A weight is freed only once all of its slices are folded, so they are folded together.
    source = get_inputs(node)[0]
    nodes = [node]
    is_slice = node.op_type in ("Slice", "Gather")
    if is_slice and context.is_first_visit("slices", node.op_type, source):
        nodes += [
            sibling
            for sibling in source.consumers()
            if sibling is not node
            and sibling.op_type == node.op_type
            and sibling.graph is node.graph
            and _is_foldable(sibling)
        ]
    context.is_exact = is_evaluation_exact(node)
    for foldable_node in nodes:
        _fold_node(foldable_node, context)


def _fold_node(node: ir.Node, context: RewriteContext) -> None:
    outputs = get_outputs(node)
    max_output_bytes = _MAX_GROWTH_BYTES + sum(map(get_constant_bytes, get_inputs(node)))
    _check_output_size(sum(map(_estimate_bytes, outputs)), max_output_bytes)
    arrays = evaluate_node(node, [get_constant(value) for value in node.inputs], context.model)
    if arrays is None:
        raise MatchFailure(f"the runtime cannot evaluate this {node.op_type} in isolation")
    _check_output_size(sum(array.nbytes for array in arrays), max_output_bytes)
    for output, array in zip(outputs, arrays, strict=True):
        constant = context.add_constant(array, f"{output.name}/folded")
        context.replace_value(output, constant, "its inputs are constant")


def is_evaluation_exact(node: ir.Node) -> bool:
    """Return False for FP16 arithmetic, where a runtime may keep intermediates in float32."""
    is_float16 = any(value.dtype == ir.DataType.FLOAT16 for value in get_outputs(node))
    return not is_float16 or node.op_type in _COPYING_OPS


def _is_foldable(node: ir.Node) -> bool:
    inputs = get_inputs(node)
    if not inputs or not all(map(is_constant, inputs)) or not is_pure(node):
        return False
    # No type is inferred for a node that only the runtime accepts, such as a Range of vectors.
    return all(isinstance(value.type, ir.TensorType | None) for value in get_outputs(node))


def _estimate_bytes(value: ir.Value) -> int:
    """Return the size of `value` from its inferred shape, or 0 if that is dynamic."""
    element_count = multiply_dims(get_dims(value) or ())
    if not isinstance(element_count, int) or not value.dtype:
        return 0
    return compute_byte_count(value.dtype, element_count)


def _check_output_size(output_bytes: int, max_output_bytes: int) -> None:
    if output_bytes > max_output_bytes:
        raise MatchFailure(
            f"its outputs have {output_bytes:,} bytes; "
            f"the limit for its inputs is {max_output_bytes:,} bytes"
        )
