"""Queries, traversal and dead code elimination for nodes and graphs."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import onnx_ir as ir

from onnxsmith.graph.metadata import ORIGINS
from onnxsmith.graph.use_lists import detach_node, get_uses, iter_consumers, set_input

FLOAT = ir.TensorType(ir.DataType.FLOAT)
RANDOM_OPS = frozenset(
    "Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split()
)
_GRAPH = ir.AttributeType.GRAPH
_GRAPHS = ir.AttributeType.GRAPHS
# Floats cannot be cache keys, since 0.0 equals -0.0.
_CACHEABLE_ATTRIBUTE_TYPES = frozenset(
    {ir.AttributeType.INT, ir.AttributeType.INTS, ir.AttributeType.STRING}
)
_MAX_NAME_PREFIX_LENGTH = 120


def get_op_name(node: ir.Node | None) -> str:
    """Return `op_type` for the standard domain, otherwise `domain.op_type`, and "" for None."""
    if node is None:
        return ""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def get_opset(model: ir.Model) -> int:
    """Return the opset of the standard domain, or 0 if `model` does not import it."""
    return model.opset_imports.get("", 0)


def get_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Return the value of an attribute, as a list if it is repeated."""
    attribute = node.attributes.data.get(name)
    if attribute is None:
        return default
    return list(attribute.value) if isinstance(attribute.value, tuple) else attribute.value


def get_input(node: ir.Node, index: int) -> ir.Value | None:
    """Return the input at `index`, or None if it is omitted."""
    return node.inputs[index] if index < len(node.inputs) else None


def get_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs that are not omitted."""
    return [value for value in node.inputs if value is not None]


def get_outputs(node: ir.Node) -> list[ir.Value]:
    """Return the outputs that are not omitted."""
    return [value for value in node.outputs if value.name]


def get_producer(value: ir.Value | None, *op_names: str) -> ir.Node | None:
    """Return the producer of `value` if its operator is one of `op_names`."""
    node = value.producer() if value is not None else None
    return node if node is not None and get_op_name(node) in op_names else None


def has_uses(value: ir.Value) -> bool:
    """Return whether `value` has a consumer or is a graph output."""
    return value.is_graph_output() or bool(get_uses(value))


def get_single_consumer(value: ir.Value, *op_names: str) -> ir.Node | None:
    """Return the only consumer of `value`.

    Returns None if `value` is a graph output, if the consumer is in another graph, or if
    `op_names` is not empty and lacks the consumer's operator.
    """
    uses = get_uses(value)
    if not uses or value.is_graph_output():
        return None
    consumer, _ = next(iter(uses))
    if consumer.graph is not value.graph:
        return None
    if len(uses) > 1 and any(node is not consumer for node in iter_consumers(value)):
        return None
    return consumer if not op_names or get_op_name(consumer) in op_names else None


def get_subgraphs(node: ir.Node) -> list[tuple[str, ir.Graph]]:
    """Return the direct subgraphs of `node`, each with its attribute name."""
    subgraphs = []
    for attribute in node.attributes.data.values():
        attribute_type = attribute.type
        if attribute_type is _GRAPH:
            subgraphs.append((attribute.name, attribute.value))
        elif attribute_type is _GRAPHS:
            for index, graph in enumerate(attribute.value):
                subgraphs.append((f"{attribute.name}[{index}]", graph))
    return subgraphs


def is_pure(node: ir.Node) -> bool:
    """Return whether `node` is known to produce the same outputs for the same inputs."""
    if node.domain or node.op_type in RANDOM_OPS or node.op_type == "Dropout":
        return False
    return not get_subgraphs(node)


def serialize_attributes(node: ir.Node) -> tuple[bytes, ...]:
    """Serialize the attributes except subgraphs, in name order, for use as a comparison key."""
    attributes = node.attributes.data
    if not attributes:
        return ()
    serialized = []
    for name, attribute in sorted(attributes.items()):
        if attribute.type in _CACHEABLE_ATTRIBUTE_TYPES:
            serialized.append(_serialize_attribute_cached(name, attribute.type, attribute.value))
        elif attribute.type not in (_GRAPH, _GRAPHS):
            serialized.append(_serialize_attribute(name, attribute.type, attribute.value))
    return tuple(serialized)


def _serialize_attribute(name: str, attribute_type: ir.AttributeType, value: Any) -> bytes:
    return ir.serde.serialize_attribute(ir.Attr(name, attribute_type, value)).SerializeToString()


_serialize_attribute_cached = lru_cache(maxsize=1024)(_serialize_attribute)


def iter_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Yield each node of `graph`, followed by the nodes of its subgraphs."""
    for node in graph:
        yield node
        for _, subgraph in get_subgraphs(node):
            yield from iter_nodes(subgraph)


def get_subgraph_nodes(node: ir.Node) -> list[ir.Node]:
    """Return the nodes in the subgraphs of `node`, at any depth."""
    return [nested for _, subgraph in get_subgraphs(node) for nested in iter_nodes(subgraph)]


def get_all_graphs(graph: ir.Graph) -> list[ir.Graph]:
    """Return `graph` and its subgraphs at any depth, each after its parent."""
    subgraphs = (subgraph for node in iter_nodes(graph) for _, subgraph in get_subgraphs(node))
    return [graph, *subgraphs]


def iter_values(graph: ir.Graph) -> Iterator[ir.Value]:
    """Yield the inputs, initializers and node outputs of `graph`, then those of its subgraphs."""
    for scope in get_all_graphs(graph):
        yield from dict.fromkeys([*scope.inputs, *scope.initializers.values()])
        for node in scope:
            yield from get_outputs(node)


def sort_topologically(graph: ir.Graph) -> None:
    """Sort `graph` unless it is already sorted, which is much faster to check."""
    if not _is_sorted(graph, {None}):
        graph.sort()


def _is_sorted(graph: ir.Graph, visited: set[ir.Node | None]) -> bool:
    for node in graph:
        for value in node.inputs:
            if value is not None and value.producer() not in visited:
                return False
        for _, subgraph in get_subgraphs(node):
            if not _is_sorted(subgraph, visited):
                return False
        visited.add(node)
    return True


def get_origins(node: ir.Node) -> tuple[str, ...]:
    """Return the names of the original model's nodes that `node` computes."""
    return ORIGINS.get(node, (node.name or "",))


def eliminate_dead_code(graph: ir.Graph) -> None:
    """Remove the nodes and constants that no output depends on, without logging a change."""
    for scope in reversed(get_all_graphs(graph)):
        for node in reversed(scope):
            if not any(map(has_uses, node.outputs)):
                erase_node(node)
    for scope in get_all_graphs(graph):
        remove_unused_constants(scope)


def remove_unused_constants(graph: ir.Graph) -> None:
    for name, value in list(graph.initializers.items()):
        if not has_uses(value) and not value.is_graph_input():
            del graph.initializers[name]


def erase_node(node: ir.Node) -> list[ir.Value]:
    """Remove `node` from its graph, and return the values that it and its subgraphs consumed."""
    consumed_values = []
    for erased_node in (node, *get_subgraph_nodes(node)):
        consumed_values += get_inputs(erased_node)
        for index in range(len(erased_node.inputs)):
            set_input(erased_node, index, None)
    detach_node(node)
    return consumed_values


class NameGenerator:
    """Generates node and value names that are unique in a model."""

    def __init__(self, used_names: set[str | None]) -> None:
        self._used_names = used_names
        self._last_suffixes: dict[str, int] = {}

    @classmethod
    def from_model(cls, model: ir.Model) -> NameGenerator:
        used_names: set[str | None] = set()
        for graph in get_all_graphs(model.graph):
            used_names.update(graph.initializers, [value.name for value in graph.inputs])
            for node in graph:
                used_names.update([node.name], [value.name for value in node.outputs])
        return cls(used_names)

    def create_name(self, prefix: str) -> str:
        """Reserve and return `prefix`, with a numeric suffix if it is already in use."""
        prefix = prefix[-_MAX_NAME_PREFIX_LENGTH:]
        name = prefix
        while name in self._used_names:
            suffix = self._last_suffixes.get(prefix, 0) + 1
            self._last_suffixes[prefix] = suffix
            name = f"{prefix}_{suffix}"
        self._used_names.add(name)
        return name
