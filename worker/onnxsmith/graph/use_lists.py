"""Constant-time access to the use lists and node lists of onnx-ir.

In onnx-ir 1.2, `Value.uses` copies all uses, `Node.replace_input_with` copies all inputs and
`Graph.remove` copies all graph outputs. Each makes a pass over a wide model quadratic. This is the
only module that accesses private members of onnx-ir, and its tests compare each function with the
public equivalent.
"""

from collections.abc import Collection, Iterator

import onnx_ir as ir

# With fewer inputs, the copy that the public API makes is negligible.
_MIN_INPUTS_FOR_IN_PLACE_UPDATE = 64


def get_uses(value: ir.Value) -> Collection[tuple[ir.Node, int]]:
    """Return a live view of the (consumer, input index) pairs. Copy it before editing the graph."""
    return value._uses.keys()


def iter_consumers(value: ir.Value) -> Iterator[ir.Node]:
    """Yield each consumer of `value`, once per use."""
    return (node for node, _ in get_uses(value))


def set_input(node: ir.Node, index: int, value: ir.Value | None) -> None:
    """Replace the input of `node` at `index`, as `Node.replace_input_with` does."""
    inputs = node.inputs
    if len(inputs) < _MIN_INPUTS_FOR_IN_PLACE_UPDATE or node.device_configurations:
        node.replace_input_with(index, value)
        return
    if not isinstance(inputs, list):
        inputs = node._inputs = list(inputs)  # type: ignore[assignment]
    if (old_value := inputs[index]) is not None:
        old_value._remove_usage(node, index)
    if value is not None:
        value._add_usage(node, index)
    inputs[index] = value


def replace_all_uses_with(old: ir.Value, new: ir.Value, *, include_outputs: bool = True) -> None:
    """Make every consumer of `old` use `new`.

    With `include_outputs`, `new` also replaces `old` among the outputs of its graph.
    """
    graph = old.graph
    if include_outputs and graph is not None and old is not new:
        while old.is_graph_output():
            graph.outputs[graph.outputs.index(old)] = new
    for node, index in list(get_uses(old)):
        set_input(node, index, new)


def detach_node(node: ir.Node) -> None:
    """Remove `node` from its graph, if it has one. It remains a consumer of its inputs."""
    if node.graph is not None:
        node.graph._nodes.remove(node)
        node.graph = None
