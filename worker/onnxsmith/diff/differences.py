"""Grouping of the nodes that differ between two models into local changes."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from itertools import chain, islice
from typing import NamedTuple

import onnx_ir as ir
from scipy.cluster.hierarchy import DisjointSet

from onnxsmith.diff.fingerprints import compute_coarse_key, is_weight_conversion
from onnxsmith.diff.node_matching import NodeMatching, get_source_values
from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import is_constant
from onnxsmith.graph.use_lists import iter_consumers
from onnxsmith.passes.change_log import summarize_node
from onnxsmith.schemas.report import Change

_MAX_TITLE_OP_TYPES = 4
_MAX_LOCAL_CONSUMERS = 3
_MAX_INSPECTED_USES = 4 * _MAX_LOCAL_CONSUMERS


class _Difference(StrEnum):
    """How two paired nodes differ. The values appear in `Change.rule`."""

    OPERATOR = "operator"
    WEIGHTS = "weights"
    CONSTANTS = "constants"
    ATTRIBUTES = "attributes"
    INPUTS = "inputs"


class _ChangedNodes(NamedTuple):
    before: list[ir.Node]
    after: list[ir.Node]


def compute_changes(matching: NodeMatching) -> list[Change]:
    """Return one change per connected group of added, removed and modified nodes."""
    paired = {*matching.pairs, *matching.pairs.values()}
    differences = {}
    for first_node, second_node in matching.pairs.items():
        if difference := _find_difference(first_node, second_node, matching, paired):
            differences[first_node] = difference
    modified = {*differences, *(matching.pairs[node] for node in differences)}
    unchanged = paired - modified
    node_sets = _group_changed_nodes(matching, paired, modified)
    groups: dict[ir.Node, _ChangedNodes] = {}
    for node in matching.first_nodes:
        if node not in unchanged:
            groups.setdefault(node_sets[node], _ChangedNodes([], [])).before.append(node)
    for node in matching.second_nodes:
        if node not in unchanged:
            groups.setdefault(node_sets[node], _ChangedNodes([], [])).after.append(node)
    return [_create_change(nodes, differences) for nodes in groups.values()]


def _find_difference(
    first_node: ir.Node, second_node: ir.Node, matching: NodeMatching, paired: set[ir.Node]
) -> _Difference | None:
    first_fingerprint = matching.fingerprints[first_node]
    second_fingerprint = matching.fingerprints[second_node]
    if first_fingerprint.op_name != second_fingerprint.op_name:
        return _Difference.OPERATOR
    if first_fingerprint.input_digests != second_fingerprint.input_digests:
        if not any(first_fingerprint.input_digests):
            return _Difference.INPUTS
        is_layer = compute_coarse_key(first_node).weight_count > 0
        return _Difference.WEIGHTS if is_layer else _Difference.CONSTANTS
    if first_fingerprint.attributes != second_fingerprint.attributes:
        return _Difference.ATTRIBUTES
    for first_value, second_value in _zip_source_values(first_node, second_node):
        if _has_different_source(first_value, second_value, matching, paired):
            return _Difference.INPUTS
    return None


def _zip_source_values(
    first_node: ir.Node, second_node: ir.Node
) -> Iterator[tuple[ir.Value | None, ir.Value | None]]:
    return zip(get_source_values(first_node), get_source_values(second_node), strict=False)


def _has_different_source(
    first_value: ir.Value | None,
    second_value: ir.Value | None,
    matching: NodeMatching,
    paired: set[ir.Node],
) -> bool:
    if first_value is None or second_value is None:
        return first_value is not second_value
    first_producer = first_value.producer()
    second_producer = second_value.producer()
    if any(node is not None and node not in paired for node in (first_producer, second_producer)):
        return False  # the unpaired producer is reported as its own change
    if first_producer is None and second_producer is None:
        first_id = _get_graph_input_id(first_value, matching.first)
        return first_id != _get_graph_input_id(second_value, matching.second)
    if first_producer is None or matching.pairs[first_producer] is not second_producer:
        return True
    return first_value.index() != second_value.index()


def _get_graph_input_id(value: ir.Value, model: ir.Model) -> str | int | None:
    """Return the name of a model input, the index of a subgraph input, and otherwise None."""
    if value.graph is None or not value.is_graph_input():
        return None
    return value.name if value.graph is model.graph else value.graph.inputs.index(value)


def _group_changed_nodes(
    matching: NodeMatching, paired: set[ir.Node], modified: set[ir.Node]
) -> DisjointSet[ir.Node]:
    """Merge the unpaired and modified nodes that belong to one change."""
    node_sets = DisjointSet(chain(matching.first_nodes, matching.second_nodes))
    for node in chain(matching.first_nodes, matching.second_nodes):
        for producer in _iter_producers_in_same_change(node, paired, modified):
            if _has_few_consumers(producer):
                node_sets.merge(node, producer)
    for first_node, second_node in matching.pairs.items():
        if first_node in modified:
            node_sets.merge(first_node, second_node)
            for producer in _iter_folded_producers(first_node, second_node):
                if producer not in paired and _has_few_consumers(producer):
                    node_sets.merge(first_node, producer)
    # Removed and added nodes that feed the same consumer replace each other.
    for first_value, second_value in _iter_corresponding_values(matching):
        first_producer = None if first_value is None else first_value.producer()
        second_producer = None if second_value is None else second_value.producer()
        if first_producer is None or second_producer is None:
            continue
        producers = (first_producer, second_producer)
        if all(node not in paired and _has_few_consumers(node) for node in producers):
            node_sets.merge(first_producer, second_producer)
    return node_sets


def _iter_producers_in_same_change(
    node: ir.Node, paired: set[ir.Node], modified: set[ir.Node]
) -> Iterator[ir.Node]:
    if node in modified:
        for producer in _get_producers(node):
            if producer not in paired and is_weight_conversion(producer):
                yield producer
    elif node not in paired:
        producers = _get_producers(node)
        activation_producers = {item for item in producers if not is_weight_conversion(item)}
        # A modified layer absorbs its consumers, but a join must not merge several layers.
        is_join = len(activation_producers) != 1
        for producer in producers:
            if producer not in paired or (producer in modified and not is_join):
                yield producer


def _get_producers(node: ir.Node) -> list[ir.Node]:
    return [producer for value in graph_utils.get_inputs(node) if (producer := value.producer())]


def _iter_folded_producers(first_node: ir.Node, second_node: ir.Node) -> Iterator[ir.Node]:
    """Yield the producers of inputs that are computed for one node and constant for the other."""
    for first_value, second_value in zip(first_node.inputs, second_node.inputs, strict=False):
        for value, counterpart in ((first_value, second_value), (second_value, first_value)):
            if value is not None and is_constant(counterpart) and (producer := value.producer()):
                yield producer


def _has_few_consumers(node: ir.Node) -> bool:
    """Return False for a widely used node, such as a mask, which would merge all changes."""
    consumers = (consumer for value in node.outputs for consumer in iter_consumers(value))
    return len(set(islice(consumers, _MAX_INSPECTED_USES))) <= _MAX_LOCAL_CONSUMERS


def _iter_corresponding_values(
    matching: NodeMatching,
) -> Iterator[tuple[ir.Value | None, ir.Value | None]]:
    """Yield the values that are the same graph output, or the same source of paired nodes."""
    yield from zip(matching.first.graph.outputs, matching.second.graph.outputs, strict=True)
    for first_node, second_node in matching.pairs.items():
        yield from _zip_source_values(first_node, second_node)


def _create_change(nodes: _ChangedNodes, differences: Mapping[ir.Node, _Difference]) -> Change:
    op_types_before = _format_op_types(nodes.before)
    op_types_after = _format_op_types(nodes.after)
    node_differences = {differences[node] for node in nodes.before if node in differences}
    if not nodes.after:
        title = f"{op_types_before} removed"
        reason = "only the first model has these nodes"
    elif not nodes.before:
        title = f"{op_types_after} added"
        reason = "only the second model has these nodes"
    elif op_types_before == op_types_after and node_differences:
        description = " and ".join(sorted(node_differences))
        title = f"{op_types_before} with other {description}"
        reason = f"the {description} differ"
    else:
        title = f"{op_types_before} → {op_types_after}"
        reason = "the second model replaces these nodes"
    return Change(
        rule=title,
        reason=reason,
        origins=[node.name or "" for node in nodes.before],
        before=list(map(summarize_node, nodes.before)),
        after=list(map(summarize_node, nodes.after)),
    )


def _format_op_types(nodes: list[ir.Node]) -> str:
    op_types = list(dict.fromkeys(node.op_type for node in nodes))
    if len(op_types) > _MAX_TITLE_OP_TYPES:
        op_types = [*op_types[:_MAX_TITLE_OP_TYPES], "…"]
    return " + ".join(op_types)
