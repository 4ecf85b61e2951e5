"""If-conversion, for targets that do not support an If or miscompute the nodes inside it."""

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import is_constant
from onnxsmith.graph.linear import FLOAT_DTYPES
from onnxsmith.graph.symbolic_dims import get_rank
from onnxsmith.passes.rewrite_context import RewriteContext
from onnxsmith.passes.rule import MatchFailure, Phase, register_rule
from onnxsmith.targets.node_queries import have_static_shapes

_INDEXING_OP_PREFIXES = ("Gather", "Scatter")


@register_rule("if_as_where", Phase.FUSE, "If")
def convert_if_to_where(node: ir.Node, context: RewriteContext) -> None:
    """Compute both branches of an If and select the result with Where, as an NPU does anyway."""
    branch_nodes = graph_utils.get_subgraph_nodes(node)
    values = list(node.outputs)
    for branch_node in branch_nodes:
        values += graph_utils.get_outputs(branch_node)
    if not have_static_shapes(values):
        return
    if any(output.dtype not in FLOAT_DTYPES for output in node.outputs):
        raise MatchFailure("its outputs are not all floats")
    for branch_node in branch_nodes:
        if not _is_safe_to_speculate(branch_node):
            raise MatchFailure(f"'{branch_node.name}' may be valid only when its branch is taken")

    issue = context.target.find_known_issue(node)
    reason = issue or "the target supports few If nodes, and computes both branches anyway"
    condition = graph_utils.get_inputs(node)[0]
    if get_rank(condition) != 0:
        condition = context.add_reshape(condition)
    then_outputs = context.inline_subgraph(graph_utils.get_attribute(node, "then_branch"))
    else_outputs = context.inline_subgraph(graph_utils.get_attribute(node, "else_branch"))
    for output, then_output, else_output in zip(
        node.outputs, then_outputs, else_outputs, strict=True
    ):
        result = context.add_op("Where", condition, then_output, else_output)
        context.replace_value(output, result, reason)


def _is_safe_to_speculate(node: ir.Node) -> bool:
    """Return whether `node` can run unconditionally, without failing or having side effects."""
    if not graph_utils.is_pure(node):
        return False
    divides_integers = node.op_type in ("Div", "Mod") and node.outputs[0].dtype not in FLOAT_DTYPES
    can_fail = divides_integers or node.op_type.startswith(_INDEXING_OP_PREFIXES)
    return not can_fail or is_constant(node.inputs[1])
