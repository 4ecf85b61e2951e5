"""A streaming multipart parser, so that no uploaded file is held in memory or written twice."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from onnxsmith_service.common.errors import RequestError, ServiceErrorCode


@dataclass(frozen=True)
class FormPart:
    name: str
    file_name: str | None
    chunks: AsyncIterator[bytes]


@dataclass(frozen=True)
class _PartStart:
    content_disposition: bytes


class _PartEnd:
    pass


type _ParserEvent = _PartStart | bytes | _PartEnd


def _create_multipart_error(message: str) -> RequestError:
    hint = "Let the HTTP client build the body and its Content-Type, as 'curl -F' does."
    return RequestError(400, ServiceErrorCode.BAD_MULTIPART, message, hint)


async def iter_parts(content_type: str, body: AsyncIterator[bytes]) -> AsyncIterator[FormPart]:
    """Yield each part of `body`. Advancing skips the unread chunks of the previous part."""
    _, content_type_options = parse_options_header(content_type)
    boundary = content_type_options.get(b"boundary")
    if not boundary:
        raise _create_multipart_error("The multipart body has no boundary in its Content-Type.")
    events = _iter_parser_events(boundary, body)

    async def iter_chunks() -> AsyncIterator[bytes]:
        while isinstance(chunk := await anext(events), bytes):
            yield chunk

    async for event in events:
        if isinstance(event, _PartStart):
            _, raw_options = parse_options_header(event.content_disposition)
            options = {key: value.decode(errors="replace") for key, value in raw_options.items()}
            yield FormPart(options.get(b"name", ""), options.get(b"filename"), iter_chunks())


async def _iter_parser_events(
    boundary: bytes, body: AsyncIterator[bytes]
) -> AsyncIterator[_ParserEvent]:
    """Yield, for each part, a `_PartStart`, its chunks and a `_PartEnd`."""
    pending_events: list[_ParserEvent] = []
    headers: dict[bytes, bytes] = {}
    header_name = bytearray()
    header_value = bytearray()
    is_complete = False

    def on_header_end() -> None:
        headers[bytes(header_name).lower()] = bytes(header_value)
        header_name.clear()
        header_value.clear()

    def on_headers_finished() -> None:
        pending_events.append(_PartStart(headers.get(b"content-disposition", b"")))
        headers.clear()

    def on_part_data(data: bytes, start: int, end: int) -> None:
        pending_events.append(bytes(data[start:end]))

    def on_end() -> None:
        nonlocal is_complete
        is_complete = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: header_name.extend(data[start:end]),
                "on_header_value": lambda data, start, end: header_value.extend(data[start:end]),
                "on_header_end": on_header_end,
                "on_headers_finished": on_headers_finished,
                "on_part_data": on_part_data,
                "on_part_end": lambda: pending_events.append(_PartEnd()),
                "on_end": on_end,
            },
        )
        async for chunk in body:
            parser.write(chunk)
            for event in pending_events:
                yield event
            pending_events.clear()
    except FormParserError:
        raise _create_multipart_error("The multipart body cannot be parsed.") from None
    if not is_complete:
        raise _create_multipart_error("The multipart body ends before its closing boundary.")
