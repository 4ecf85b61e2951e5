"""Routes for webhooks and their deliveries."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool

from onnxsmith_service.api import request_body
from onnxsmith_service.api.context import CurrentProject, PathId
from onnxsmith_service.api.openapi_bodies import describe_request_body
from onnxsmith_service.schemas.paging import Page, Paging
from onnxsmith_service.schemas.webhook import (
    Delivery,
    DeliveryQuery,
    Webhook,
    WebhookRequest,
    WebhookWithSecret,
)

router = APIRouter(tags=["webhooks"])


@router.post(
    "/webhooks",
    operation_id="add_webhook",
    status_code=201,
    openapi_extra=describe_request_body(WebhookRequest),
)
async def add_webhook(
    request: Request, response: Response, project: CurrentProject
) -> WebhookWithSecret:
    """Register a URL that receives a POST, signed per Standard Webhooks, when a job finishes."""
    webhook_request = await request_body.read_json(request, WebhookRequest)
    webhook = await run_in_threadpool(project.webhooks.add_webhook, webhook_request)
    response.headers["Location"] = f"/v1/webhooks/{webhook.id}"
    return webhook


@router.get("/webhooks", operation_id="list_webhooks")
def list_webhooks(project: CurrentProject, paging: Annotated[Paging, Query()]) -> Page[Webhook]:
    """List webhooks, newest first, except those that were submitted with a job."""
    return project.webhooks.list_webhooks(paging)


@router.get("/webhooks/{id}", operation_id="get_webhook")
def get_webhook(webhook_id: PathId, project: CurrentProject) -> WebhookWithSecret:
    return project.webhooks.get_webhook(webhook_id)


@router.delete("/webhooks/{id}", operation_id="delete_webhook", status_code=204)
def delete_webhook(webhook_id: PathId, project: CurrentProject) -> None:
    """Delete the webhook and all of its deliveries, including pending ones."""
    project.webhooks.delete_webhook(webhook_id)


@router.get("/webhooks/{id}/deliveries", operation_id="list_webhook_deliveries")
def list_webhook_deliveries(
    webhook_id: PathId, project: CurrentProject, paging: Annotated[Paging, Query()]
) -> Page[Delivery]:
    """List the webhook's deliveries, newest first."""
    # An unknown id must result in 404, not in an empty page.
    webhook = project.webhooks.get_webhook(webhook_id)
    return project.webhooks.list_deliveries(DeliveryQuery(webhook_id=webhook.id, **dict(paging)))


@router.get("/deliveries", operation_id="list_deliveries")
def list_deliveries(
    project: CurrentProject, query: Annotated[DeliveryQuery, Query()]
) -> Page[Delivery]:
    """List the deliveries of all webhooks, newest first, each with its attempts."""
    return project.webhooks.list_deliveries(query)


@router.post("/deliveries/{id}/redeliver", operation_id="redeliver", status_code=202)
def schedule_redelivery(delivery_id: PathId, project: CurrentProject) -> Delivery:
    """Send the delivery again now, and restart its 24 hours of retries."""
    return project.webhooks.schedule_redelivery(delivery_id)
