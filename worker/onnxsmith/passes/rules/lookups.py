"""Replace computation with table lookups."""

import numpy as np
import onnx_ir as ir

from onnxsmith.graph.constants import get_constant, get_scalar, is_constant
from onnxsmith.graph.graph_utils import (
    get_attribute,
    get_inputs,
    get_op_name,
    get_producer,
    get_single_consumer,
)
from onnxsmith.graph.linear import match_linear
from onnxsmith.graph.node_evaluation import evaluate_node
from onnxsmith.graph.op_types import ELEMENTWISE_OPS
from onnxsmith.graph.symbolic_dims import get_dims, get_rank
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule
from onnxsmith.passes.rules.constant_folding import is_evaluation_exact

_INDEX_DTYPES = (ir.DataType.INT32, ir.DataType.INT64)
_INTEGER_CLIP_OPSET = 12
_MAX_TABLE_ELEMENT_COUNT = 1 << 20
_MAX_FOLDED_NODES = 24


@register_rule("one_hot_lookup", Phase.RECOMPOSE, "MatMul", exactness=Exactness.EXACT)
def convert_one_hot_matmul_to_gather(node: ir.Node, context: RewriteContext) -> None:
    """Replace the product of a one-hot vector and a matrix with a Gather of its rows.

    MatMul(OneHot(i), w) -> Gather(w, i)
    MatMul(Cast(Equal(i, [0, 1, ...])), w) -> Gather(w, i)
    """
    source = node.inputs[0]
    if cast := get_producer(source, "Cast"):
        source = cast.inputs[0]
    encoder = get_producer(source, "Equal", "OneHot")
    if encoder is None or not (layer := match_linear(node)):
        return
    table = get_constant(layer.weight)
    if table is None or not np.isfinite(table).all():
        return
    if encoder.op_type == "Equal":
        indices = _emit_equal_indices(encoder, len(table), context)
    else:
        indices = _emit_one_hot_indices(encoder, len(table), context)
    if not indices:
        return
    context.require_opset("Clip of integers", _INTEGER_CLIP_OPSET)
    # An out-of-range index yields zeros: both -1 and the class count select this extra row.
    table = np.concatenate([table, np.zeros_like(table[:1])])
    table += 0  # As in the sum of the MatMul, -0.0 becomes 0.0.
    rows = context.add_op("Gather", table, context.add_clip(indices, -1, len(table) - 1))
    context.replace_value(node.outputs[0], rows, "its one-hot input selects one row of its weight")


def _emit_equal_indices(
    equal: ir.Node, class_count: int, context: RewriteContext
) -> ir.Value | None:
    """Return the indices x, if `equal` computes x == [0, 1, ..., class_count - 1]."""
    operands = get_inputs(equal)
    for x, class_operand in (operands, operands[::-1]):
        classes = get_constant(class_operand)
        shape = get_dims(x)
        if classes is None or not shape or shape[-1] != 1 or x.dtype not in _INDEX_DTYPES:
            continue
        is_row = 0 < classes.ndim <= len(shape) and classes.shape[-1] == class_count
        if is_row and np.array_equal(classes.ravel(), np.arange(class_count)):
            return context.add_axes_op("Squeeze", x, [len(shape) - 1])
    return None


def _emit_one_hot_indices(
    one_hot: ir.Node, class_count: int, context: RewriteContext
) -> ir.Value | None:
    """Return the indices of a 0/1 `one_hot` on the last axis, with negative ones wrapped."""
    x, depth, values = get_inputs(one_hot)
    is_last_axis = get_attribute(one_hot, "axis", -1) in (-1, get_rank(x))
    if not is_last_axis or get_scalar(depth) != class_count:
        return None
    off_on_values = get_constant(values)
    if x.dtype not in _INDEX_DTYPES or off_on_values is None or list(off_on_values.flat) != [0, 1]:
        return None
    assert x.dtype is not None
    dtype = x.dtype.numpy()
    is_negative = context.add_op("Less", x, np.array(0, dtype))
    wrapped = context.add_op("Add", x, np.array(class_count, dtype))
    return context.add_op("Where", is_negative, wrapped, x)


@register_rule("tabulate", Phase.FOLD, "Gather", exactness=Exactness.ROUNDING)
def fold_elementwise_into_table(node: ir.Node, context: RewriteContext) -> None:
    """Fold the elementwise operators after a Gather into its constant table.

    f(Gather(table, i)) -> Gather(f(table), i)
    """
    data, indices = get_inputs(node)
    if not is_constant(data) or get_attribute(node, "axis", 0) != 0:
        return
    table = get_constant(data)
    folded_nodes = _find_foldable_consumers(node.outputs[0], row_rank=(get_rank(data) or 1) - 1)
    if table is None or not folded_nodes or table.size > _MAX_TABLE_ELEMENT_COUNT:
        return
    if not get_single_consumer(data):
        raise MatchFailure(f"its table '{data.name}' has other consumers")
    tables = {node.outputs[0]: table}
    for folded_node in folded_nodes:
        operands = [_get_table_operand(value, tables, table.ndim) for value in folded_node.inputs]
        arrays = evaluate_node(folded_node, operands, context.model)
        if arrays is None:
            return
        tables[folded_node.outputs[0]] = arrays[0]
    context.is_exact = all(map(is_evaluation_exact, folded_nodes))
    output = folded_nodes[-1].outputs[0]
    folded_table = context.add_constant(tables[output], data.name or "")
    rows = context.clone_op(node, folded_table, indices)
    context.replace_value(output, rows, "its elementwise consumers depend only on the gathered row")


def _get_table_operand(
    value: ir.Value | None, tables: dict[ir.Value, np.ndarray], table_rank: int
) -> np.ndarray | None:
    if value in tables:
        return tables[value]
    array = get_constant(value)
    return None if array is None else array.reshape(array.shape[-table_rank:])


def _find_foldable_consumers(rows: ir.Value, row_rank: int) -> list[ir.Node]:
    """Return the largest elementwise subgraph that has `rows` as its only input and one output.

    Its constants may vary only along the last `row_rank` axes. The order is topological.
    """
    nodes: list[ir.Node] = []
    values = [rows]
    foldable_count = 0
    rows_shape = get_dims(rows)

    def depends_only_on_row(value: ir.Value) -> bool:
        if not is_constant(value):
            return value in values
        shape = get_dims(value) or ()
        return set(shape[: max(0, len(shape) - row_rank)]) <= {1}

    def has_external_use(value: ir.Value) -> bool:
        return value.is_graph_output() or not set(value.consumers()) <= set(nodes)

    for value in values:  # Breadth-first: `values` grows during the loop.
        for node in value.consumers()[:_MAX_FOLDED_NODES]:
            if node in nodes or len(nodes) == _MAX_FOLDED_NODES:
                continue
            if get_op_name(node) not in ELEMENTWISE_OPS or node.graph is not rows.graph:
                continue
            output = node.outputs[0]
            if not rows_shape or get_dims(output) != rows_shape or output.dtype != rows.dtype:
                continue
            if not all(map(depends_only_on_row, get_inputs(node))):
                continue
            nodes.append(node)
            if not any(map(has_external_use, values)):
                foldable_count = len(nodes)
            values.append(output)
    return nodes[:foldable_count]
