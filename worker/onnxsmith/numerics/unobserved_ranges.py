"""Finds the tensors whose range in production cannot be measured on the samples."""

from collections.abc import Collection

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import is_constant
from onnxsmith.graph.symbolic_dims import divide_dims, get_dims, multiply_dims
from onnxsmith.numerics.positions import COPYING_OPS, PositionAnalysis

_SUM_OPS = frozenset("ReduceL1 ReduceL2 ReduceSum ReduceSumSquare".split())
# Operators whose output grows with any of their inputs.
_GROWING_OPS = _SUM_OPS | frozenset(
    "Abs Add Clip Concat Conv Einsum Gelu Gemm LeakyRelu MatMul Max Min Mul Neg Pow ReduceMax "
    "ReduceMean Relu Sqrt Sub Sum Where".split()
)


def find_length_dependent_values(graph: ir.Graph) -> set[ir.Value]:
    """Find the tensors that grow with the sequence length: positions, and dynamic-axis sums."""
    sums: set[ir.Value] = set()
    normalized: set[ir.Value] = set()  # weights that sum to 1 along a dynamic axis
    for node in graph_utils.iter_nodes(graph):
        op_type = graph_utils.get_op_name(node)
        operands = graph_utils.get_inputs(node)
        if op_type in COPYING_OPS:
            operands = operands[:1]
        if op_type in ("Div", "Reciprocal") and not is_constant(operands[-1]):
            if operands[-1] in sums:
                normalized.update(node.outputs)
        elif op_type == "Softmax":
            if _is_softmax_axis_dynamic(node):
                normalized.update(node.outputs)
        elif not normalized.isdisjoint(operands):
            if op_type in COPYING_OPS or op_type in ("Dropout", "Mul", "Where"):
                normalized.update(node.outputs)
        elif _has_dynamic_reduction(node) or (
            not sums.isdisjoint(operands)
            and (op_type in _GROWING_OPS or op_type in COPYING_OPS or op_type == "Div")
            and not _is_bounded_clip(node)
        ):
            sums.update(value for value in node.outputs if value.type == graph_utils.FLOAT)
    return sums | PositionAnalysis(graph).layer_inputs


def _is_softmax_axis_dynamic(node: ir.Node) -> bool:
    shape = get_dims(node.inputs[0])
    if not shape:
        return True
    axis = graph_utils.get_attribute(node, "axis", -1) % len(shape)
    return not isinstance(shape[axis], int)


def _is_bounded_clip(node: ir.Node) -> bool:
    return node.op_type == "Clip" and graph_utils.get_input(node, 2) is not None


def _has_dynamic_reduction(node: ir.Node) -> bool:
    op_type = graph_utils.get_op_name(node)
    if op_type == "MatMul":
        left, right = map(get_dims, node.inputs)
        if not left or not right:
            return False
        return not any(isinstance(size, int) for size in (left[-1], right[-min(2, len(right))]))
    if op_type == "Einsum":
        return _has_dynamic_einsum_reduction(node)
    if op_type not in _SUM_OPS:
        return False
    input_dims = get_dims(node.inputs[0])
    output_dims = get_dims(node.outputs[0])
    if input_dims is None or output_dims is None:
        return True
    return not isinstance(divide_dims(multiply_dims(input_dims), multiply_dims(output_dims)), int)


def _has_dynamic_einsum_reduction(node: ir.Node) -> bool:
    equation = graph_utils.get_attribute(node, "equation").replace(" ", "")
    terms, arrow, output_term = equation.partition("->")
    dynamic_labels: set[str] = set()
    static_labels: set[str] = set()
    for term, value in zip(terms.split(","), node.inputs, strict=False):
        shape = get_dims(value) or ()
        leading, _, trailing = term.partition("...")
        for labels, sizes in ((leading, shape), (trailing[::-1], shape[::-1])):
            for label, size in zip(labels, sizes, strict=False):
                if isinstance(size, int):
                    static_labels.add(label)
                else:
                    dynamic_labels.add(label)
    dynamic_labels -= static_labels
    if arrow:
        return any(label not in output_term for label in dynamic_labels)
    # An implicit equation sums over its repeated labels.
    return any(terms.count(label) > 1 for label in dynamic_labels)


def find_unvaried_values(graph: ir.Graph, constant_input_names: Collection[str]) -> set[ir.Value]:
    """Find the tensors of which at least a slice depends only on `constant_input_names`."""
    fully_unvaried = {value for value in graph.inputs if value.name in constant_input_names}
    if not fully_unvaried:
        return set()
    partly_unvaried: set[ir.Value] = set()
    for node in graph:
        op_type = graph_utils.get_op_name(node)
        operands = graph_utils.get_inputs(node)
        if op_type in ("Shape", "Size") or graph_utils.get_subgraphs(node):
            continue
        if op_type in ("Expand", "Reshape", "Slice", "Tile"):
            operands = operands[:1]
        variables = [value for value in operands if not is_constant(value)]
        if variables and fully_unvaried.issuperset(variables):
            fully_unvaried.update(node.outputs)
        elif op_type == "Concat" or op_type in COPYING_OPS:
            sources = operands if op_type == "Concat" else operands[:1]
            if any(value in fully_unvaried or value in partly_unvaried for value in sources):
                partly_unvaried.update(node.outputs)
    return fully_unvaried | partly_unvaried
