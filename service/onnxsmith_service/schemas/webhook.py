"""Webhooks and their deliveries."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Literal, get_args

from pydantic import BaseModel, Field

from onnxsmith_service.schemas.fields import Id, RequestModel
from onnxsmith_service.schemas.paging import Paging

Event = Literal["job.succeeded", "job.failed", "job.cancelled"]
Url = Annotated[str, Field(max_length=2000, pattern=r"^[^\x00-\x20\x7f]+$")]
# 24 to 64 bytes in base64, as Standard Webhooks asks.
Secret = Annotated[
    str,
    Field(pattern=r"^whsec_([A-Za-z0-9+/]{4}){8,21}([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"),
]


class WebhookRequest(RequestModel):
    url: Url
    events: list[Event] = Field(list(get_args(Event)), min_length=1, max_length=3)
    secret: Secret | None = Field(None, description="By default a new one")


class Webhook(BaseModel):
    id: str
    url: str
    events: list[Event]
    job_id: str | None = Field(description="Set if it was named on a job, and is for that alone")
    created_at: datetime


class WebhookWithSecret(Webhook):
    secret: str


class DeliveryStatus(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class DeliveryAttempt(BaseModel):
    at: datetime
    status_code: int | None
    error: str | None
    seconds: float


class Delivery(BaseModel):
    id: str = Field(description="Also its webhook-id header, which is the same in every attempt")
    webhook_id: str
    url: str
    job_id: str
    type: Event
    status: DeliveryStatus
    attempts: list[DeliveryAttempt]
    next_attempt_at: datetime | None
    created_at: datetime


class DeliveryQuery(Paging):
    webhook_id: Id | None = None
    job_id: Id | None = None
    status: DeliveryStatus | None = None
