"""Typed access to the API's resources: paths, single items, paginated lists and events."""

import re
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

from httpx_sse import EventSource
from pydantic import BaseModel

from onnxsmith.common.errors import InputError
from onnxsmith_service.client.transport import Transport
from onnxsmith_service.common.errors import ServiceErrorCode, create_not_found_error
from onnxsmith_service.schemas.fields import ID_PATTERN
from onnxsmith_service.schemas.job import Job
from onnxsmith_service.schemas.paging import Page


class Resource(StrEnum):
    """A resource type. The value is the path of its collection."""

    JOB = "/v1/jobs"
    WEBHOOK = "/v1/webhooks"
    DELIVERY = "/v1/deliveries"

    def build_path(self, resource_id: str, *subpath: str) -> str:
        """Return the path of one item. A malformed id could address another endpoint."""
        if not re.fullmatch(ID_PATTERN, resource_id):
            raise InputError(*create_not_found_error(self.name.lower(), resource_id).args)
        return "/".join([self, resource_id, *subpath])


def request_item[Item: BaseModel](
    transport: Transport, schema: type[Item], method: str, path: str, **request_options: Any
) -> Item:
    """Send an idempotent request, and parse the response body as `schema`."""
    return schema.model_validate_json(transport.send_with_retries(method, path, **request_options))


def iter_items[Item: BaseModel](
    transport: Transport, page_schema: type[Page[Item]], path: str, query: BaseModel
) -> Iterator[Item]:
    """Yield the items that match `query`, requesting each page when it is needed."""
    parameters = query.model_dump(mode="json", exclude_defaults=True)
    while True:
        page = request_item(transport, page_schema, "GET", path, params=parameters)
        yield from page.items
        if page.next_cursor is None:
            return
        parameters["cursor"] = page.next_cursor


def delete_item(transport: Transport, path: str) -> None:
    """Delete the item at `path`. Raises `not_found` if it did not exist before the call."""
    transport.send_with_retries("GET", path)
    try:
        transport.send_with_retries("DELETE", path)
    except InputError as error:
        # `not_found` here means that an attempt whose response was lost deleted the item.
        if error.code != ServiceErrorCode.NOT_FOUND:
            raise


def iter_job_events(transport: Transport, job_id: str) -> Iterator[Job]:
    """Yield the job from each server-sent event, until the connection closes."""
    with transport.open_stream("GET", Resource.JOB.build_path(job_id, "events")) as response:
        for event in EventSource(response).iter_sse():
            if event.data:
                yield Job.model_validate_json(event.data)
