"""Structural proof that two models compute an output identically from its upstream tensors."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnxsmith.diff.node_matching import get_source_values
from onnxsmith.graph import graph_utils
from onnxsmith.graph.constants import get_constant


def pair_boundary(
    first_output: ir.Value, second_output: ir.Value, boundary_names: Collection[str]
) -> list[tuple[str, ir.Value]] | None:
    """Pair each of the first model's tensors in `boundary_names` with its value in the second.

    Returns None unless the nodes between those tensors and the two outputs are identical.
    """
    boundary_pairs = []
    stack = [(first_output, second_output)]
    visited = set()
    while stack:
        value_pair = stack.pop()
        if value_pair in visited:
            continue
        visited.add(value_pair)
        first_value, second_value = value_pair
        first_node = first_value.producer()
        second_node = second_value.producer()
        if first_node and first_value.name in boundary_names:
            boundary_pairs.append((first_value.name or "", second_value))
        elif first_node and second_node:
            if _create_key(first_node, first_value) != _create_key(second_node, second_value):
                return None
            first_sources = get_source_values(first_node)
            second_sources = get_source_values(second_node)
            for first_source, second_source in zip(first_sources, second_sources, strict=True):
                if first_source is not None and second_source is not None:
                    stack.append((first_source, second_source))
        elif first_node or second_node or not _is_same_leaf(first_value, second_value):
            return None
    return boundary_pairs


def _create_key(node: ir.Node, output: ir.Value) -> object:
    """Return a key that is equal for values which are the same function of their sources."""
    is_omitted = [value is None for value in get_source_values(node)]
    attributes = graph_utils.serialize_attributes(node)
    return graph_utils.get_op_name(node), attributes, output.index(), is_omitted


def _is_same_leaf(first_value: ir.Value, second_value: ir.Value) -> bool:
    """Compare two values without producers: constants by content, and graph inputs by name."""
    first_array = get_constant(first_value)
    second_array = get_constant(second_value)
    if first_array is None or second_array is None:
        return first_array is second_array and first_value.name == second_value.name
    return first_array.dtype == second_array.dtype and np.array_equal(first_array, second_array)
