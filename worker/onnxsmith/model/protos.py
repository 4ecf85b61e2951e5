"""Traversal of a model in its protobuf form."""

from collections.abc import Iterable, Iterator

import onnx

type Body = onnx.GraphProto | onnx.FunctionProto


def get_subgraphs(attributes: Iterable[onnx.AttributeProto]) -> list[onnx.GraphProto]:
    return [
        graph
        for attribute in attributes
        for graph in _get_attribute_values(attribute, "g", attribute.graphs)
    ]


def iter_bodies(model: onnx.ModelProto) -> Iterator[Body]:
    """Yield the main graph, the functions and all their subgraphs."""
    stack: list[Body] = [*model.functions, model.graph]
    while stack:
        body = stack.pop()
        yield body
        stack += get_subgraphs(
            attribute
            for attribute in _get_attributes(body)
            if attribute.HasField("g") or attribute.graphs
        )


def iter_graphs(model: onnx.ModelProto) -> Iterator[onnx.GraphProto]:
    return (body for body in iter_bodies(model) if isinstance(body, onnx.GraphProto))


def iter_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for body in iter_bodies(model) for node in body.node)


def iter_weights(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the initializers, and the tensors of Constant nodes, which become initializers."""
    for graph in iter_graphs(model):
        yield from graph.initializer
        for node in graph.node:
            if node.op_type == "Constant" and not node.domain:
                yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))


def iter_sparse_tensors(model: onnx.ModelProto) -> Iterator[onnx.SparseTensorProto]:
    for body in iter_bodies(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.sparse_initializer
        for attribute in _get_attributes(body):
            yield from _get_attribute_values(attribute, "sparse_tensor", attribute.sparse_tensors)


def iter_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor: initializers, attribute values and the parts of sparse tensors."""
    for body in iter_bodies(model):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
        for attribute in _get_attributes(body):
            yield from _get_attribute_values(attribute, "t", attribute.tensors)
    for sparse_tensor in iter_sparse_tensors(model):
        yield sparse_tensor.values
        yield sparse_tensor.indices


def _get_attributes(body: Body) -> list[onnx.AttributeProto]:
    """Return the attributes of the nodes of `body`, and a function's default attributes."""
    defaults = body.attribute_proto if isinstance(body, onnx.FunctionProto) else ()
    return [*(attribute for node in body.node for attribute in node.attribute), *defaults]


def _get_attribute_values[T](
    attribute: onnx.AttributeProto, singular_field: str, repeated_values: Iterable[T]
) -> list[T]:
    """Return the values of both fields: a file may set either, whatever type it declares."""
    if attribute.HasField(singular_field):
        return [getattr(attribute, singular_field), *repeated_values]
    return list(repeated_values)
