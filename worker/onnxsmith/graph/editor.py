"""Insertion of new nodes into a graph, and replacement of the values that they recompute."""

import onnx_ir as ir

from onnxsmith.graph.builder import GraphBuilder
from onnxsmith.graph.use_lists import detach_node, get_uses, replace_all_uses_with, set_input


class GraphEditor(GraphBuilder):
    """A `GraphBuilder` that also connects its pending nodes to the existing graph."""

    def insert_before(self, node: ir.Node) -> list[ir.Node]:
        """Insert the pending nodes and constants before `node`, and return the nodes."""
        assert node.graph is not None
        new_nodes = self.nodes
        self.insert_nodes(node.graph, node)
        return new_nodes

    def insert_after(self, value: ir.Value) -> list[ir.Node]:
        """Insert the pending nodes and constants where `value` is defined, and return the nodes.

        They then precede every consumer of `value`.
        """
        graph = value.graph
        assert graph is not None
        producer = value.producer()
        new_nodes = self.nodes
        if producer is None:
            self.insert_nodes(graph, graph[0] if len(graph) else None)
            return new_nodes
        self.insert_nodes(graph)
        if new_nodes:
            for node in new_nodes:
                detach_node(node)
            graph.insert_after(producer, new_nodes)
        return new_nodes

    def replace_uses(self, old: ir.Value, new: ir.Value, *, include_outputs: bool = True) -> None:
        """Make the consumers of `old` use `new`, except pending nodes, which may compute `new`.

        With `include_outputs`, `new` also replaces `old` among the outputs of its graph.
        """
        pending_uses = [(node, index) for node, index in get_uses(old) if node.graph is None]
        replace_all_uses_with(old, new, include_outputs=include_outputs)
        for node, index in pending_uses:
            set_input(node, index, old)

    def transfer_name(self, old: ir.Value, new: ir.Value, *, prefix: str | None = None) -> None:
        """Give `new` the name of `old`, and `old` a unique name from `prefix` or `NAME/inner`."""
        name = old.name
        old.name = self.name_generator.create_name(prefix or f"{name}/inner")
        new.name = name

    def substitute_value(self, old: ir.Value, new: ir.Value) -> None:
        """Give `new` the consumers, name and value info of `old`. Pending nodes keep `old`."""
        self.replace_uses(old, new)
        self.transfer_name(old, new)
        copy_value_info(old, new)


def keep_denotation(value: ir.Value, new_type: ir.TypeProtocol) -> ir.TypeProtocol:
    """Return `new_type` with the type denotation of `value`, such as "IMAGE", if it has one."""
    if value.type and value.type.denotation and isinstance(new_type, ir.TensorType):
        return ir.TensorType(new_type.dtype, denotation=value.type.denotation)
    return new_type


def copy_value_info(
    source: ir.Value, destination: ir.Value, *, value_type: ir.TypeProtocol | None = None
) -> None:
    """Copy the type, shape, doc string and `metadata_props`. `value_type` overrides the type."""
    destination.type = keep_denotation(source, value_type) if value_type else source.type
    destination.shape = source.shape
    destination.doc_string = source.doc_string
    destination.metadata_props.update(source.metadata_props)


def replace_graph_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    """Replace each occurrence of `old` among the outputs of `graph`, but not its consumers."""
    for index, output in enumerate(list(graph.outputs)):
        if output is old:
            graph.outputs[index] = new
