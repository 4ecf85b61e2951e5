"""The log of applied rewrites, with the nodes before and after each, and of declined matches."""

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.schemas.report import Change, Declined, NodeSketch


def summarize_node(node: ir.Node) -> NodeSketch:
    """Return a snapshot of `node` for the report, which later changes to it do not affect."""
    return NodeSketch(
        name=node.name or "",
        op_type=graph_utils.get_op_name(node),
        inputs=[value.name or "" for value in graph_utils.get_inputs(node)],
        outputs=[value.name or "" for value in graph_utils.get_outputs(node)],
    )


@dataclass
class ChangeLog:
    changes: list[Change] = field(default_factory=list)
    # The message of each `MatchFailure`, by rule id and node name.
    declined: dict[tuple[str, str], str] = field(default_factory=dict)
    # The minimum opset of each rewrite that was declined because the model's opset is lower.
    requested_opsets: set[int] = field(default_factory=set)

    def copy(self) -> ChangeLog:
        return ChangeLog(list(self.changes), dict(self.declined), set(self.requested_opsets))

    def list_applied_rules(self) -> list[str]:
        """Return the ids of the rules that made a change, in order of first use."""
        return list(dict.fromkeys(change.rule for change in self.changes))

    def list_declined_matches(self, model: ir.Model) -> list[Declined]:
        """Return the declined matches whose node is still in `model`."""
        node_names = {node.name for node in graph_utils.iter_nodes(model.graph)}
        return [
            Declined(rule=rule_id, node=node_name, reason=reason)
            for (rule_id, node_name), reason in self.declined.items()
            if node_name in node_names
        ]
