"""Reading and writing the protobuf wire format of a model without holding its weights in memory.

Protobuf parses a whole message at once, which copies every weight at least twice. The main graph's
weights are at a known field path, `graph.initializer.raw_data`, so they are skipped and streamed.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError

_GRAPH_FIELD = onnx.ModelProto.GRAPH_FIELD_NUMBER
_INITIALIZER_FIELD = onnx.GraphProto.INITIALIZER_FIELD_NUMBER
_RAW_DATA_FIELD = onnx.TensorProto.RAW_DATA_FIELD_NUMBER

# A tag is `field_number * 8 + wire_type`.
_WIRE_TYPE_COUNT = 8
_VARINT = 0
_FIXED_64 = 1
_LENGTH_DELIMITED = 2
_FIXED_32 = 5
_FIXED_SIZES = {_FIXED_64: 8, _FIXED_32: 4}

_MAX_VARINT_BYTES = 10
_VARINT_PAYLOAD_BITS = 7
_VARINT_PAYLOAD_MASK = 0x7F
_VARINT_CONTINUATION_BIT = 0x80


class ByteRange(NamedTuple):
    offset: int
    length: int


class StrippedModel(NamedTuple):
    """A model without the raw data of the main graph's large initializers."""

    proto: onnx.ModelProto
    # The location in the file of each omitted `raw_data`, by initializer index.
    data_ranges: dict[int, ByteRange]


class StreamedTensor(NamedTuple):
    """An initializer whose raw data is written by a callback."""

    proto: onnx.TensorProto
    data_bytes: int
    write_data: Callable[[BinaryIO], None]


class _Field(NamedTuple):
    field_number: int
    # The whole field, including its tag.
    extent: ByteRange
    # None unless the field is length-delimited.
    payload: ByteRange | None


class TruncatedError(DecodeError):
    """The graph extends past the end of the file."""


def read_stripped_model(file: BinaryIO, min_stripped_bytes: int) -> StrippedModel:
    """Parse a model, omitting each initializer's raw data of `min_stripped_bytes` or more.

    Raises `TruncatedError` if the file ends inside the graph, and otherwise `DecodeError` if it is
    not a valid message.
    """
    data_ranges: dict[int, ByteRange] = {}
    initializer_index = -1

    def strip_raw_data(raw_data: ByteRange) -> bytes | None:
        if raw_data.length < min_stripped_bytes:
            return _read_range(file, raw_data)
        data_ranges[initializer_index] = raw_data
        return None

    def strip_initializer(initializer: ByteRange) -> bytes:
        nonlocal initializer_index
        initializer_index += 1
        if initializer.length < min_stripped_bytes:
            return _read_range(file, initializer)
        return _transform_message(file, initializer, _RAW_DATA_FIELD, strip_raw_data)

    def strip_graph(graph: ByteRange) -> bytes:
        return _transform_message(file, graph, _INITIALIZER_FIELD, strip_initializer)

    file_range = ByteRange(0, file.seek(0, os.SEEK_END))
    serialized = _transform_message(file, file_range, _GRAPH_FIELD, strip_graph)
    return StrippedModel(onnx.ModelProto.FromString(serialized), data_ranges)


def write_model(
    file: BinaryIO, model: onnx.ModelProto, streamed_tensors: Sequence[StreamedTensor]
) -> None:
    """Write `model`, with `streamed_tensors` appended to the main graph's initializers."""
    # Everything that precedes the raw data of each tensor.
    prefixes = []
    for tensor in streamed_tensors:
        fields = tensor.proto.SerializeToString()
        fields += _encode_header(_RAW_DATA_FIELD, tensor.data_bytes)
        header = _encode_header(_INITIALIZER_FIELD, len(fields) + tensor.data_bytes)
        prefixes.append(header + fields)
    graph = model.graph.SerializeToString()
    data_bytes = sum(tensor.data_bytes for tensor in streamed_tensors)
    graph_bytes = len(graph) + sum(map(len, prefixes)) + data_bytes
    model_without_graph = onnx.ModelProto()
    model_without_graph.CopyFrom(model)
    model_without_graph.ClearField("graph")
    file.write(model_without_graph.SerializeToString())
    file.write(_encode_header(_GRAPH_FIELD, graph_bytes))
    file.write(graph)
    for prefix, tensor in zip(prefixes, streamed_tensors, strict=True):
        file.write(prefix)
        tensor.write_data(file)


def _read_range(file: BinaryIO, byte_range: ByteRange) -> bytes:
    file.seek(byte_range.offset)
    return file.read(byte_range.length)


def _transform_message(
    file: BinaryIO,
    message: ByteRange,
    field_number: int,
    transform_payload: Callable[[ByteRange], bytes | None],
) -> bytes:
    """Copy `message`, replacing each payload of `field_number`. None omits the field."""
    chunks = []
    for field in _iter_fields(file, message):
        if field.field_number != field_number or field.payload is None:
            chunks.append(_read_range(file, field.extent))
        elif (payload := transform_payload(field.payload)) is not None:
            chunks += [_encode_header(field_number, len(payload)), payload]
    return b"".join(chunks)


def _iter_fields(file: BinaryIO, message: ByteRange) -> Iterator[_Field]:
    position = message.offset
    message_end = message.offset + message.length
    while position < message_end:
        file.seek(position)
        field_number, wire_type = divmod(_read_varint(file), _WIRE_TYPE_COUNT)
        if field_number == 0 or wire_type not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_SIZES):
            raise DecodeError(f"invalid tag at offset {position}")
        # For a varint field, this consumes the value itself.
        length = _FIXED_SIZES.get(wire_type) or _read_varint(file)
        payload = ByteRange(file.tell(), 0 if wire_type == _VARINT else length)
        field_end = payload.offset + payload.length
        if field_end > message_end:
            # A model starts with `ir_version`, so a graph tag at offset 0 is a coincidence.
            is_main_graph = field_number == _GRAPH_FIELD and message.offset == 0 and position > 0
            error_class = TruncatedError if is_main_graph else DecodeError
            raise error_class(f"field {field_number} at offset {position} exceeds its message")
        extent = ByteRange(position, field_end - position)
        yield _Field(field_number, extent, payload if wire_type == _LENGTH_DELIMITED else None)
        position = field_end


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for index in range(_MAX_VARINT_BYTES):
        data = file.read(1)
        if not data:
            break
        value |= (data[0] & _VARINT_PAYLOAD_MASK) << (index * _VARINT_PAYLOAD_BITS)
        if data[0] < _VARINT_CONTINUATION_BIT:
            return value
    raise DecodeError("unterminated varint")


def _encode_header(field_number: int, length: int) -> bytes:
    """Encode the tag and length of a length-delimited field whose tag fits in one byte."""
    encoded = [field_number * _WIRE_TYPE_COUNT + _LENGTH_DELIMITED]
    while length > _VARINT_PAYLOAD_MASK:
        encoded.append(length & _VARINT_PAYLOAD_MASK | _VARINT_CONTINUATION_BIT)
        length >>= _VARINT_PAYLOAD_BITS
    return bytes([*encoded, length])
