"""Reversible encoding of map types and sparse tensors, which onnx-ir cannot represent.

Each is serialized to base64 and stored in a string attribute or a metadata property.
"""

from base64 import b64decode, b64encode
from collections.abc import Iterator

import onnx
from google.protobuf.message import Message

from onnxsmith.model import protos

# The attribute name, node domain or metadata key that marks an encoded message.
_MARKER = "onnxsmith.hidden"


def encode_unsupported_types(model: onnx.ModelProto) -> bool:
    """Encode the map types and sparse tensors of `model` in place. Returns whether it had any."""
    has_encoded_types = False
    for attribute in _iter_node_attributes(model):
        is_sparse = attribute.HasField("sparse_tensor") or attribute.sparse_tensors
        if is_sparse or _contains_map(attribute.tp):
            attribute.CopyFrom(onnx.helper.make_attribute(_MARKER, _encode_message(attribute)))
            has_encoded_types = True
    for graph in protos.iter_graphs(model):
        while graph.sparse_initializer:
            tensor = graph.sparse_initializer.pop()
            placeholder = onnx.helper.make_node(
                "Sparse", [], [tensor.values.name], domain=_MARKER, t=_encode_message(tensor)
            )
            graph.node.insert(0, placeholder)
            has_encoded_types = True
        for value_info in (*graph.input, *graph.output, *graph.value_info):
            if _contains_map(value_info.type):
                value_info.metadata_props.add(key=_MARKER, value=_encode_message(value_info.type))
                value_info.ClearField("type")
                has_encoded_types = True
    return has_encoded_types


def decode_unsupported_types(model: onnx.ModelProto) -> None:
    """Invert `encode_unsupported_types` in place."""
    for attribute in _iter_node_attributes(model):
        if attribute.name == _MARKER:
            _decode_message(attribute.s, attribute)
    for graph in protos.iter_graphs(model):
        for index in reversed(range(len(graph.node))):
            if graph.node[index].domain == _MARKER:
                _decode_message(graph.node[index].attribute[0].s, graph.sparse_initializer.add())
                del graph.node[index]
        for value_info in (*graph.input, *graph.output, *graph.value_info):
            for index, entry in enumerate(value_info.metadata_props):
                if entry.key == _MARKER:
                    _decode_message(entry.value, value_info.type)
                    del value_info.metadata_props[index]
                    break


def _iter_node_attributes(model: onnx.ModelProto) -> Iterator[onnx.AttributeProto]:
    return (attribute for node in protos.iter_nodes(model) for attribute in node.attribute)


def _encode_message(message: Message) -> str:
    return b64encode(message.SerializeToString()).decode()


def _decode_message(encoded: str | bytes, destination: Message) -> None:
    destination.ParseFromString(b64decode(encoded))


def _contains_map(type_proto: onnx.TypeProto) -> bool:
    field = type_proto.WhichOneof("value")
    if field in ("sequence_type", "optional_type"):
        return _contains_map(getattr(type_proto, field).elem_type)
    return type_proto.HasField("map_type")
