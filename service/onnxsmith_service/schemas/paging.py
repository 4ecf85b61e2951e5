"""Cursor-based pagination."""

from pydantic import BaseModel, Field

from onnxsmith_service.schemas.fields import RequestModel


class Paging(RequestModel):
    limit: int = Field(50, ge=1, le=500)
    cursor: int | None = Field(
        None, ge=1, lt=2**31, description="The previous page's `next_cursor`"
    )


class Page[Item](BaseModel):
    items: list[Item]
    next_cursor: int | None
