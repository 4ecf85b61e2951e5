"""Detection of graphs that the QNN execution provider partitions with a cycle.

The provider partitions by explicit inputs only. If the body of an If, Loop or Scan on the CPU uses
a value of the partition that consumes its result, the runtime rejects the partitioning, and the
whole model falls back.
"""

from collections.abc import Container, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxsmith.graph import graph_utils
from onnxsmith.targets.load_time_folding import is_folded
from onnxsmith.targets.node_queries import get_explicit_and_implicit_inputs
from onnxsmith.targets.qnn_known_issues import QNN_LAYOUT_SENSITIVE_OPS


class _ImplicitDependency(NamedTuple):
    """A dependency on an NPU partition through an implicit input of `control_flow_node`."""

    partition_index: int
    control_flow_node: ir.Node


def find_cyclic_dependency(graph: ir.Graph, cpu_nodes: Container[ir.Node]) -> ir.Node | None:
    """Return a control-flow node among `cpu_nodes` whose implicit inputs create such a cycle."""
    partition_indices: dict[ir.Node, int] = {}
    # For each node, its transitive implicit dependency with the highest partition index.
    latest_dependencies: dict[ir.Node, _ImplicitDependency] = {}
    for node in graph:
        if is_folded(node.outputs[0]):
            continue
        is_on_cpu = node in cpu_nodes
        partition_index = 0
        dependencies = []
        for producer in node.predecessors():
            if producer not in partition_indices:
                continue
            min_partition_index = partition_indices[producer]
            if is_on_cpu and producer not in cpu_nodes:
                min_partition_index += 1
            partition_index = max(partition_index, min_partition_index)
            if producer in latest_dependencies:
                dependencies.append(latest_dependencies[producer])
        partition_indices[node] = partition_index
        if is_on_cpu and graph_utils.get_subgraphs(node):
            dependencies += _iter_implicit_dependencies(
                node, cpu_nodes, partition_indices, latest_dependencies
            )
        if not dependencies:
            continue
        latest_dependency = max(dependencies, key=lambda dependency: dependency.partition_index)
        latest_dependencies[node] = latest_dependency
        if not is_on_cpu and partition_index <= latest_dependency.partition_index:
            return latest_dependency.control_flow_node
    return None


def _iter_implicit_dependencies(
    node: ir.Node,
    cpu_nodes: Container[ir.Node],
    partition_indices: Mapping[ir.Node, int],
    latest_dependencies: Mapping[ir.Node, _ImplicitDependency],
) -> Iterator[_ImplicitDependency]:
    for value in get_explicit_and_implicit_inputs(node):
        producer = value.producer()
        if producer is None or producer not in partition_indices or value in node.inputs:
            continue
        if producer in latest_dependencies:
            yield latest_dependencies[producer]
        # A node that consumes only graph inputs is placed before any subgraph is visited.
        if producer.predecessors() or graph_utils.get_op_name(producer) in QNN_LAYOUT_SENSITIVE_OPS:
            partition_index = partition_indices[producer]
            if producer in cpu_nodes:
                partition_index -= 1
            yield _ImplicitDependency(partition_index, node)
