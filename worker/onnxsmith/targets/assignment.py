"""Matching the nodes that a runtime reports, after its own optimizations, to the model's nodes."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxsmith.graph import graph_utils, shape_inference
from onnxsmith.runtimes.base import NodeAssignment
from onnxsmith.targets.base import FallbackReasons

# ONNX Runtime appends such a suffix when it copies or fuses a node, or changes its layout.
_SUFFIXED_NAME = re.compile(r"(?P<prefix>.*)(_token_\d+|/[^/]*)", re.DOTALL)
# It names the nodes that it inserts after their operator, which may collide with a model's node.
_INSERTED_NODE_NAME = re.compile(r"(DequantizeLinear|Gather|QuantizeLinear|Transpose)_token_\d+")


class AssignmentMatch(NamedTuple):
    # For each node that the runtime did not eliminate, whether any part of it runs on the CPU.
    is_on_cpu: dict[ir.Node, bool]
    # The runtime's CPU nodes that correspond to no node of the model.
    unmatched_cpu_nodes: list[NodeAssignment]


def match_assignments(
    model: ir.Model, assignments: Sequence[NodeAssignment], fallback_reasons: FallbackReasons
) -> AssignmentMatch:
    """Match `assignments` to nodes by name, and the remainder by the predicted fallbacks."""
    nodes_by_name = {node.name: node for node in graph_utils.iter_nodes(model.graph)}
    is_on_cpu: dict[ir.Node, bool] = {}
    inserted_nodes = []
    for assignment in assignments:
        if node := _find_node_by_name(assignment, nodes_by_name):
            is_on_cpu[node] = is_on_cpu.get(node, False) or assignment.is_on_cpu
        elif assignment.is_on_cpu:
            inserted_nodes.append(assignment)

    # An operator without a kernel is inlined as its function body, whose nodes have no names.
    inlined_nodes = [
        node
        for node in fallback_reasons
        if node not in is_on_cpu and _has_function_body(node, model)
    ]
    if inlined_nodes and any(not assignment.name for assignment in inserted_nodes):
        is_on_cpu |= dict.fromkeys(inlined_nodes, True)
        inserted_nodes = [assignment for assignment in inserted_nodes if assignment.name]

    sources_by_op_type = _group_insertion_sources(fallback_reasons, is_on_cpu)
    # One source can explain several nodes: a Transpose may be pushed into each of several
    # consumers, and several may be pushed through one Shape.
    repeatable_op_types = {"Transpose"} & sources_by_op_type.keys()
    for fallback_reason in fallback_reasons.values():
        repeatable_op_types.update(fallback_reason.inserted_op_types)

    unmatched_cpu_nodes = []
    for assignment in inserted_nodes:
        if sources := sources_by_op_type.get(assignment.op_type):
            is_on_cpu[sources.pop(0)] = True
        elif assignment.op_type not in repeatable_op_types:
            unmatched_cpu_nodes.append(assignment)
    return AssignmentMatch(is_on_cpu, unmatched_cpu_nodes)


def _group_insertion_sources(
    fallback_reasons: FallbackReasons, is_on_cpu: Mapping[ir.Node, bool]
) -> dict[str, list[ir.Node]]:
    """Return, by operator type, the nodes that can make the runtime insert such a CPU node."""
    sources_by_op_type = defaultdict(list)
    for node, fallback_reason in fallback_reasons.items():
        for op_type in fallback_reason.inserted_op_types:
            sources_by_op_type[op_type].append(node)
        # A moved node is recreated under a new name. When a graph input's QuantizeLinear is
        # moved, a copy on the target keeps the old name.
        if node not in is_on_cpu or (fallback_reason.is_conversion and not is_on_cpu[node]):
            sources_by_op_type[node.op_type].append(node)
    return sources_by_op_type


def _find_node_by_name(
    assignment: NodeAssignment, nodes_by_name: Mapping[str | None, ir.Node]
) -> ir.Node | None:
    name = assignment.name
    while name not in nodes_by_name and (match := _SUFFIXED_NAME.fullmatch(name)):
        name = match["prefix"]
    node = nodes_by_name.get(name)
    if node is None:
        return None
    if name != assignment.name and _INSERTED_NODE_NAME.fullmatch(assignment.name):
        return None
    is_same_op = node.op_type.removeprefix("Fused") == assignment.op_type.removeprefix("Fused")
    return node if is_same_op or "Fusion" in assignment.name else None


def _has_function_body(node: ir.Node, model: ir.Model) -> bool:
    opset = graph_utils.get_opset(model)
    schema: Any = shape_inference.get_schema(node.op_type, node.domain, opset)
    return bool(schema and (schema.has_function or schema.has_context_dependent_function))
