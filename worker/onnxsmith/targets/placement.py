"""Node placement on a target: predicted by its support checks, or reported by its runtime."""

from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnxsmith.graph import graph_utils, shape_inference
from onnxsmith.runtimes.base import NodeAssignment
from onnxsmith.schemas.report import Fallback, Partition, Placement
from onnxsmith.targets.assignment import match_assignments
from onnxsmith.targets.base import FallbackReason, FallbackReasons, Target
from onnxsmith.targets.checks import check_io_conversion
from onnxsmith.targets.load_time_folding import is_folded, mark_folded_nodes

# The `metadata_props` key that records why legalization kept a node off the target.
KEPT_ON_CPU_KEY = "onnxsmith.kept_on_cpu"
_UNKNOWN_REASON = FallbackReason("the runtime assigned it to the CPU without giving a reason")
_INSERTED_BY_RUNTIME = FallbackReason(
    "the runtime inserted it while fusing, inlining or transposing other nodes"
)


class _NodePlacement(NamedTuple):
    name: str
    op_name: str
    # None if the node runs on the target.
    fallback_reason: FallbackReason | None


def mark_kept_on_cpu(node: ir.Node, reason: str) -> None:
    """Record in the saved model that legalization kept `node` off the target for `reason`."""
    node.metadata_props[KEPT_ON_CPU_KEY] = f"it was kept on the CPU because {reason}"


def predict_fallbacks(model: ir.Model, target: Target) -> FallbackReasons:
    """Return the nodes that are predicted to run on the CPU, excluding those folded at load."""
    folded_nodes = _prepare_model(model, [target])
    return _collect_fallbacks(model, target, folded_nodes)


def find_supported_nodes(model: ir.Model, target: Target) -> list[ir.Node]:
    """Return the nodes that `target` is predicted to execute in every inference."""
    fallback_reasons = predict_fallbacks(model, target)
    return [
        node
        for node in graph_utils.iter_nodes(model.graph)
        if node not in fallback_reasons and not is_folded(node.outputs[0])
    ]


def predict_placement(model: ir.Model, target: Target) -> Placement:
    return predict_placements(model, [target])[0]


def predict_placements(model: ir.Model, targets: Sequence[Target]) -> list[Placement]:
    """Predict the placement on each of `targets`, running shape inference only once."""
    folded_nodes = _prepare_model(model, targets)
    op_names = {node: graph_utils.get_op_name(node) for node in graph_utils.iter_nodes(model.graph)}
    placements = []
    for target in targets:
        fallback_reasons = _collect_fallbacks(model, target, folded_nodes)
        node_placements = [
            _NodePlacement(node.name or "", op_name, fallback_reasons.get(node))
            for node, op_name in op_names.items()
        ]
        placements.append(_build_placement(target, "predicted", node_placements))
    return placements


def observe_placement(
    model: ir.Model, target: Target, assignments: Sequence[NodeAssignment]
) -> Placement:
    """Return the placement that the runtime reported in `assignments`.

    Nodes that the runtime eliminated are omitted. The support checks only supply the reasons.
    """
    fallback_reasons = predict_fallbacks(model, target)
    match = match_assignments(model, assignments, fallback_reasons)
    node_placements = []
    for node in graph_utils.iter_nodes(model.graph):
        if node not in match.is_on_cpu:
            continue
        reason = None
        if match.is_on_cpu[node]:
            reason = fallback_reasons.get(node) or check_io_conversion(node) or _UNKNOWN_REASON
        op_name = graph_utils.get_op_name(node)
        node_placements.append(_NodePlacement(node.name or "", op_name, reason))
    for assignment in match.unmatched_cpu_nodes:
        name = assignment.name or assignment.op_type
        node_placements.append(_NodePlacement(name, assignment.op_type, _INSERTED_BY_RUNTIME))
    return _build_placement(target, "runtime", node_placements)


def _prepare_model(model: ir.Model, targets: Sequence[Target]) -> set[ir.Node]:
    """Infer shapes for the support checks, and return the nodes that are folded at load time."""
    # The checks of the CPU execution provider use no shapes, so inference would only cost time.
    if all(target.uses_cpu_provider for target in targets):
        return set()
    shape_inference.infer_model(model)
    return mark_folded_nodes(model)


def _collect_fallbacks(
    model: ir.Model, target: Target, folded_nodes: set[ir.Node]
) -> FallbackReasons:
    fallback_reasons = {}
    for node, fallback_reason in target.find_unsupported_nodes(model).items():
        if node in folded_nodes:
            continue
        recorded_reason = node.metadata_props.get(KEPT_ON_CPU_KEY)
        fallback_reasons[node] = (
            FallbackReason(recorded_reason) if recorded_reason else fallback_reason
        )
    return fallback_reasons


def _build_placement(
    target: Target,
    source: Literal["runtime", "predicted"],
    node_placements: Sequence[_NodePlacement],
) -> Placement:
    partitions = [
        Partition(on_target=is_on_target, nodes=[node.name for node in nodes])
        for is_on_target, nodes in groupby(
            node_placements, lambda node: node.fallback_reason is None
        )
    ]
    fallbacks = [
        Fallback(
            node=name,
            op_type=op_name,
            reason=fallback_reason.reason,
            remedy=fallback_reason.remedy,
            is_conversion=fallback_reason.is_conversion,
        )
        for name, op_name, fallback_reason in node_placements
        if fallback_reason
    ]
    return Placement(target=target.name, source=source, partitions=partitions, fallbacks=fallbacks)
