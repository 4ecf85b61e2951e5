"""Fold and deduplicate shape arithmetic, using symbolic shape inference."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.builder import make_int64_array
from onnxsmith.graph.constants import is_constant
from onnxsmith.graph.graph_utils import get_input, get_inputs
from onnxsmith.graph.shape_arithmetic import SHAPE_ARITHMETIC_OPS
from onnxsmith.graph.symbolic_dims import get_dims, get_symbolic_values
from onnxsmith.passes.patterns.layout import compute_reshape_target
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, Phase, register_rule


@register_rule(
    "fold_shapes",
    Phase.CANONICALIZE,
    *SHAPE_ARITHMETIC_OPS,
    is_pruning=True,
    exactness=Exactness.EXACT,
)
def fold_shapes(node: ir.Node, context: RewriteContext) -> None:
    """Replace shape arithmetic with a constant, where it depends only on static dimensions."""
    output = node.outputs[0]
    elements = get_symbolic_values(output)
    shape = get_dims(output)
    if elements is None or shape is None or output.dtype is None or node.op_type == "Identity":
        return
    if all(isinstance(element, int) for element in (*elements, *shape)):
        array = np.array(elements, output.dtype.numpy()).reshape(shape)  # type: ignore[arg-type]
        context.replace_value(output, array, "it depends only on static dimensions")


@register_rule("share_sizes", Phase.CANONICALIZE, *SHAPE_ARITHMETIC_OPS, exactness=Exactness.EXACT)
def deduplicate_shape_arithmetic(node: ir.Node, context: RewriteContext) -> None:
    """Compute each dynamic dimension once, from the earliest tensor that has it.

    No tensor then stays alive only for its shape.
    """
    output = node.outputs[0]
    elements = get_symbolic_values(output)
    if elements is None or None in elements or node.op_type == "Identity":
        return
    cache_key = node.graph, elements, get_dims(output), output.dtype
    original = context.pass_cache.setdefault(cache_key, node)
    if original is not node and original.graph is node.graph and not output.is_graph_output():
        reason = f"'{original.name}' computes the same dimensions"
        context.replace_value(output, original.outputs[0], reason)
        return
    context.pass_cache[cache_key] = node
    if node.op_type != "Shape":
        return
    source = _find_shape_source(get_inputs(node)[0], context)
    if source not in node.inputs:
        reason = f"the upstream value '{source.name}' has the same shape"
        context.replace_value(output, context.clone_op(node, source), reason)


def _find_shape_source(value: ir.Value, context: RewriteContext) -> ir.Value:
    """Return the furthest upstream value that has the shape of `value`.

    Path compression keeps the pass linear on long chains.
    """
    known_sources: dict[ir.Value, ir.Value] = context.pass_cache.setdefault("shape_sources", {})
    shape = get_dims(value)
    path = []
    while producer := value.producer():
        for candidate in (known_sources.get(value), *producer.inputs):
            if candidate and candidate.graph is not None and get_dims(candidate) == shape:
                path.append(value)
                value = candidate
                break
        else:
            break
    known_sources.update(dict.fromkeys(path, value))
    return value


@register_rule("constant_reshape", Phase.CANONICALIZE, "Reshape", exactness=Exactness.EXACT)
def fold_reshape_target(node: ir.Node, context: RewriteContext) -> None:
    """Replace the computed target shape of a Reshape with a constant.

    A dynamic dimension becomes 0 (copied from the input) or -1 (inferred).
    """
    x = node.inputs[0]
    target_input = get_input(node, 1)
    symbolic_target = get_symbolic_values(target_input)
    if x is None or symbolic_target is None or is_constant(target_input):
        return
    output = node.outputs[0]
    target = compute_reshape_target(
        get_dims(x), get_dims(output), had_inferred_dim=-1 in symbolic_target
    )
    if target is not None:
        result = context.add_op("Reshape", x, make_int64_array(*target))
        reason = f"its target is always {target}, where 0 copies a dimension and -1 is inferred"
        context.replace_value(output, result, reason)
