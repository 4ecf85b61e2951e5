"""Cancel the Transposes that converters from channels-last frameworks put around each layer."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.builder import Operand
from onnxsmith.graph.constants import get_constant
from onnxsmith.graph.graph_utils import get_inputs, get_op_name
from onnxsmith.graph.op_types import ELEMENTWISE_OPS
from onnxsmith.graph.symbolic_dims import get_rank
from onnxsmith.graph.use_lists import iter_consumers
from onnxsmith.passes.patterns.layout import get_permutation
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule

_MAX_ELEMENTWISE_NODES = 16
# Before this opset, broadcasting had attributes and different semantics.
_MIN_BROADCASTING_OPSET = 8


@register_rule(
    "transposes_around_elementwise", Phase.CANONICALIZE, "Transpose", exactness=Exactness.EXACT
)
def cancel_transposes_around_elementwise(node: ir.Node, context: RewriteContext) -> None:
    """Remove a Transpose and its inverse around elementwise operators.

    Transpose(f(Transpose(x, inverse), constant), perm) -> f(x, Transpose(constant, perm))
    """
    if not (permutation := get_permutation(node)):
        return
    inverse_permutation = np.argsort(permutation).tolist()
    elementwise_nodes: set[ir.Node] = set()
    transposed_values: dict[ir.Value, Operand] = {}

    def get_transposed(value: ir.Value) -> Operand:
        """Return `value` transposed by `permutation`, or None if that requires a new Transpose."""
        if value not in transposed_values:
            transposed_values[value] = build_transposed(value)
        return transposed_values[value]

    def build_transposed(value: ir.Value) -> Operand:
        if (array := get_constant(value)) is not None:
            missing_axis_count = len(permutation) - array.ndim
            if missing_axis_count < 0:
                return None
            if array.size == 1:
                return value
            return array[(np.newaxis,) * missing_axis_count].transpose(permutation)
        producer = value.producer()
        if producer is None or get_rank(value) != len(permutation):
            return None
        if len(elementwise_nodes) == _MAX_ELEMENTWISE_NODES:
            return None
        if get_op_name(producer) == "Transpose":
            return producer.inputs[0] if get_permutation(producer) == inverse_permutation else None
        if get_op_name(producer) not in ELEMENTWISE_OPS or producer.graph is not node.graph:
            return None
        if context.opset < _MIN_BROADCASTING_OPSET:
            return None
        elementwise_nodes.add(producer)
        inputs = [operand and get_transposed(operand) for operand in producer.inputs]
        if sum(operand is not None for operand in inputs) != len(get_inputs(producer)):
            return None
        return context.rebuild_node(producer, *inputs)

    result = get_transposed(get_inputs(node)[0])
    if not isinstance(result, ir.Value) or not elementwise_nodes:
        return
    matched_nodes = {node, *elementwise_nodes}
    for elementwise_node in elementwise_nodes:
        output = elementwise_node.outputs[0]
        if output.is_graph_output() or not matched_nodes.issuperset(iter_consumers(output)):
            raise MatchFailure("a value between it and its inverse Transpose has other consumers")
    reason = "it cancels the Transposes before its elementwise producers"
    context.replace_value(node.outputs[0], result, reason)
