"""Handling of protobuf strings that are not UTF-8, which C++ exporters write on some systems.

ONNX Runtime runs such a model, but Python's protobuf cannot serialize one that it builds.
"""

from functools import cache
from typing import Any

import onnx
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError


def is_utf8(message: Any) -> bool:
    """Return whether every string in the ONNX protobuf `message` is valid UTF-8."""
    try:
        _create_proto3_class(message.DESCRIPTOR.full_name).FromString(message.SerializeToString())
    except DecodeError:
        return False
    return True


def escape_invalid_bytes(message: Any) -> None:
    """Replace each invalid byte by a backslash escape, so that distinct names remain distinct."""
    for field, value in message.ListFields():
        items = value if field.is_repeated else [value]
        if field.type == field.TYPE_MESSAGE:
            for nested_message in items:
                escape_invalid_bytes(nested_message)
        elif field.type == field.TYPE_STRING:
            strings = [_decode_string(item) for item in items]
            if field.is_repeated:
                value[:] = strings
            else:
                setattr(message, field.name, strings[0])


def _decode_string(value: str | bytes) -> str:
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


@cache
def _create_proto3_class(message_name: str) -> Any:
    """Return an ONNX message class as proto3, whose parser validates UTF-8 faster than Python."""
    schema = onnx.ModelProto.DESCRIPTOR.file.serialized_pb
    file_descriptor = descriptor_pb2.FileDescriptorProto.FromString(schema)
    file_descriptor.syntax = "proto3"
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file_descriptor)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(message_name))
