"""Inline an If of which only one branch can run successfully."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import onnx_ir as ir

from onnxsmith.graph import shape_inference
from onnxsmith.graph.constants import get_int_list, get_scalar, is_constant
from onnxsmith.graph.graph_utils import (
    get_attribute,
    get_input,
    get_inputs,
    get_op_name,
    get_subgraph_nodes,
    get_subgraphs,
    has_uses,
)
from onnxsmith.graph.op_types import BROADCASTING_OPS
from onnxsmith.graph.symbolic_dims import (
    DIMS,
    Dim,
    get_dims,
    get_rank,
    get_symbolic_values,
    multiply_dims,
)
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import Exactness, MatchFailure, Phase, register_rule

_BRANCH_NAMES = ("else_branch", "then_branch")
_REQUIRED_INPUT_RANKS = {"GRU": 3, "Gemm": 2, "LSTM": 3, "RNN": 3}
_MAX_LOOKAHEAD_NODES = 100


class _NodeOrder(NamedTuple):
    nodes: list[ir.Node]
    indices: dict[ir.Node, int]


@register_rule("constant_if", Phase.CANONICALIZE, "If", exactness=Exactness.EXACT, is_pruning=True)
def inline_constant_if(node: ir.Node, context: RewriteContext) -> None:
    """Replace an If whose condition is constant with the selected branch."""
    if branch_name := _find_constant_branch(node):
        reason = f"its condition always selects {branch_name}"
        _inline_branch(node, branch_name, context, reason, check_condition=False)


@register_rule(
    "doomed_branch", Phase.CANONICALIZE, "If", exactness=Exactness.EXACT, is_pruning=True
)
def eliminate_failing_branch(node: ir.Node, context: RewriteContext) -> None:
    """Replace an If with one branch, where the other always leads to a shape error.

    PyTorch exports squeeze(axis) as an If on the size of that axis, whose branches differ in rank.
    A fixed input shape may also invalidate a branch, and the runtime then fails to load the model.
    """
    bodies = [get_attribute(node, name) for name in _BRANCH_NAMES]
    failing_nodes = [next(filter(_has_shape_error, body), None) for body in bodies]
    else_ranks, then_ranks = ([get_rank(value) for value in body.outputs] for body in bodies)
    if else_ranks != then_ranks and not any(failing_nodes):
        failing_nodes = [_find_downstream_error(node, name, context) for name in _BRANCH_NAMES]
    for index, failing_node in enumerate(failing_nodes):
        if failing_node and not failing_nodes[1 - index]:
            reason = (
                f"its {_BRANCH_NAMES[index]} gives '{failing_node.name}' an invalid input shape"
            )
            is_data_dependent = _is_condition_data_dependent(node)
            _inline_branch(
                node, _BRANCH_NAMES[1 - index], context, reason, check_condition=is_data_dependent
            )


def _find_constant_branch(node: ir.Node) -> str | None:
    """Return the name of the branch that the If `node` selects for every input."""
    values = get_symbolic_values(node.inputs[0])
    condition = values[0] if values and values in ((0,), (1,)) else get_scalar(node.inputs[0])
    if condition is None:
        return None
    return "then_branch" if condition else "else_branch"


def _is_condition_data_dependent(node: ir.Node) -> bool:
    """Return whether the condition depends on the values of an input, not only on its shape."""
    pending = get_inputs(node)
    visited: set[ir.Value] = set()
    while pending:
        value = pending.pop()
        if value in visited or is_constant(value):
            continue
        visited.add(value)
        producer = value.producer()
        if producer is None or get_subgraphs(producer):
            return True
        if get_op_name(producer) not in ("Shape", "Size"):
            pending += get_inputs(producer)
    return False


def _inline_branch(
    node: ir.Node, branch_name: str, context: RewriteContext, reason: str, *, check_condition: bool
) -> None:
    """Replace the If `node` with a branch.

    With `check_condition`, an input that selects the removed branch still fails at run time.
    """
    checked_output = None
    if check_condition:
        tensor_outputs = (value for value in node.outputs if isinstance(value.type, ir.TensorType))
        checked_output = next(filter(has_uses, tensor_outputs), None)
        if checked_output is None:
            raise MatchFailure("it has no used tensor output to carry a check of its condition")
    branch_outputs = context.inline_subgraph(get_attribute(node, branch_name))
    for output, replacement in zip(node.outputs, branch_outputs, strict=True):
        replacement.shape = None
        if output is checked_output:
            replacement = _emit_condition_check(replacement, node, branch_name, context)
        context.replace_value(output, replacement, reason)


def _emit_condition_check(
    value: ir.Value, node: ir.Node, branch_name: str, context: RewriteContext
) -> ir.Value:
    """Pass `value` through a Gather that is out of bounds unless `node` selects `branch_name`."""
    selects_removed_branch = get_inputs(node)[0]
    if branch_name == "then_branch":
        selects_removed_branch = context.add_op("Not", selects_removed_branch)
    index = context.add_reshape(context.add_cast(selects_removed_branch, ir.DataType.INT64))
    return context.add_op("Gather", context.add_axes_op("Unsqueeze", value, [0]), index)


def _find_downstream_error(
    if_node: ir.Node, branch_name: str, context: RewriteContext
) -> ir.Node | None:
    """Return a later node that has a shape error if `if_node` selects `branch_name`."""
    following_nodes = _get_following_nodes(if_node, context)
    nested_nodes = [inner for node in following_nodes for inner in get_subgraph_nodes(node)]
    with _preserve_metadata([if_node, *following_nodes, *nested_nodes]):
        _assume_branch(if_node, branch_name)
        for node in following_nodes:
            for _, body in get_subgraphs(node):
                shape_inference.infer_graph(body, context.model.opset_imports)
            shape_inference.infer_node(node, context.model.opset_imports)
            if _has_shape_error(node):
                return node
            if get_op_name(node) == "If" and (constant_branch := _find_constant_branch(node)):
                _assume_branch(node, constant_branch)
    return None


@contextmanager
def _preserve_metadata(nodes: list[ir.Node]) -> Iterator[None]:
    """Restore the metadata of `nodes` and their outputs, which holds inferred shapes, on exit."""
    stores = [node.meta for node in nodes]
    stores += [value.meta for node in nodes for value in node.outputs]
    snapshots = [dict(store) for store in stores]
    try:
        yield
    finally:
        for store, snapshot in zip(stores, snapshots, strict=True):
            store.clear()
            store.update(snapshot)


def _get_following_nodes(start_node: ir.Node, context: RewriteContext) -> list[ir.Node]:
    """Return the next nodes in graph order. The order is cached to keep the pass linear."""
    cache_key = "node_order", context.graph
    order: _NodeOrder | None = context.pass_cache.get(cache_key)
    if order is None or start_node not in order.indices:
        nodes = list(context.graph)
        order = _NodeOrder(nodes, {node: index for index, node in enumerate(nodes)})
        context.pass_cache[cache_key] = order
    start_index = order.indices[start_node]
    following_nodes = order.nodes[start_index + 1 : start_index + _MAX_LOOKAHEAD_NODES]
    return [node for node in following_nodes if node.graph is not None]


def _assume_branch(node: ir.Node, branch_name: str) -> None:
    """Give the outputs of the If `node` the shapes that they have in `branch_name`."""
    body = get_attribute(node, branch_name)
    for output, branch_output in zip(node.outputs, body.outputs, strict=True):
        DIMS.set(output, get_dims(branch_output))


def _has_shape_error(node: ir.Node) -> bool:
    """Return whether the input shapes of `node` are invalid for every value of the dynamic axes."""
    op_name = get_op_name(node)
    input_shapes = [get_dims(value) for value in get_inputs(node)]
    if not input_shapes or (shape := input_shapes[0]) is None:
        return False
    rank = len(shape)
    if rank != _REQUIRED_INPUT_RANKS.get(op_name, rank):
        return True
    if op_name == "Transpose":
        return len(get_attribute(node, "perm", shape)) != rank
    if op_name == "Squeeze":
        axes = get_int_list(node, "axes", 1) or ()
        return any(not -rank <= axis < rank or _are_unequal([shape[axis], 1]) for axis in axes)
    if op_name == "Reshape" and (target := get_symbolic_values(get_input(node, 1))):
        static_sizes = [size for size in target if isinstance(size, int) and size > 0]
        is_static = len(static_sizes) == len(target)
        return is_static and _are_unequal([multiply_dims(shape), multiply_dims(static_sizes)])

    second_shape = input_shapes[1] if len(input_shapes) > 1 else None
    if not second_shape:
        return False
    if op_name in ("Conv", "ConvTranspose"):
        if op_name == "Conv":
            channel_count = multiply_dims([second_shape[1], get_attribute(node, "group", 1)])
        else:
            channel_count = second_shape[0]
        return rank != len(second_shape) or _are_unequal([shape[1], channel_count])
    if op_name == "MatMul" and shape:
        return _are_unequal([shape[-1], second_shape[max(len(second_shape) - 2, 0)]])
    if op_name == "Gemm" and len(second_shape) == 2:
        left_axis = 0 if get_attribute(node, "transA", 0) else 1
        right_axis = 1 if get_attribute(node, "transB", 0) else 0
        return _are_unequal([shape[left_axis], second_shape[right_axis]])
    if op_name in BROADCASTING_OPS and "axis" not in node.attributes:
        size_pairs = zip(reversed(shape), reversed(second_shape), strict=False)
        return any(1 not in pair and _are_unequal(pair) for pair in size_pairs)
    return False


def _are_unequal(sizes: Iterable[Dim]) -> bool:
    """Return whether two of `sizes` are static and differ."""
    return len({size for size in sizes if isinstance(size, int)}) > 1
