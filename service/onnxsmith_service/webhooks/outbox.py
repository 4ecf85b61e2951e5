"""The transactional outbox. Deliveries commit with their job's final status, so none is lost."""

import json

import sqlalchemy as sa

from onnxsmith_service.schemas.fields import generate_id
from onnxsmith_service.schemas.job import Job, Kind
from onnxsmith_service.schemas.webhook import DeliveryStatus
from onnxsmith_service.storage.tables import deliveries, get_utc_now, webhooks


def enqueue_deliveries(connection: sa.Connection, job_row: sa.RowMapping) -> None:
    """Insert a delivery for each webhook that subscribes to the finished job's event."""
    if job_row["kind"] == Kind.INSPECTION:
        return
    event_type = f"job.{job_row['status']}"
    applies_to_job = webhooks.c.job_id.is_(None) | (webhooks.c.job_id == job_row["id"])
    query = webhooks.select().where(webhooks.c.project == job_row["project"], applies_to_job)
    # The shared lock prevents a webhook's deletion before its delivery is inserted.
    for webhook in connection.execute(query.with_for_update(read=True)).all():
        if event_type not in webhook.events:
            continue
        job_fields = Job.model_validate(job_row).model_dump(mode="json")
        payload = {"type": event_type, "timestamp": job_fields["finished_at"], "data": job_fields}
        insert = deliveries.insert().values(
            project=job_row["project"],
            id=generate_id("msg"),
            webhook_id=webhook.id,
            url=webhook.url,
            job_id=job_row["id"],
            type=event_type,
            status=DeliveryStatus.PENDING,
            next_attempt_at=get_utc_now(),
            payload=json.dumps(payload),
        )
        connection.execute(insert)


def delete_completed_deliveries(connection: sa.Connection, project: str, job_id: str) -> None:
    """Delete a deleted job's completed deliveries, and its own webhook once none is pending."""
    is_completed = deliveries.c.status != DeliveryStatus.PENDING
    connection.execute(deliveries.delete().where(deliveries.c.job_id == job_id, is_completed))
    has_deliveries = sa.exists().where(deliveries.c.webhook_id == webhooks.c.id)
    belongs_to_job = (webhooks.c.project == project) & (webhooks.c.job_id == job_id)
    connection.execute(webhooks.delete().where(belongs_to_job, sa.not_(has_deliveries)))
