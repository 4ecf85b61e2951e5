"""Create the initial tables."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "uploads",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("folder", sa.Text, nullable=False),
        sa.Column("files", sa.JSON, nullable=False),
        sa.Column("kept", sa.Boolean, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Index("uploads_by_id", "project", "id", unique=True),
        sa.Index("uploads_by_kind", "project", "kind", "number"),
    )
    op.create_table(
        "jobs",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("queue", sa.Text, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("search", sa.Text, nullable=False),
        sa.Column("model_name", sa.Text, nullable=False),
        sa.Column("model_id", sa.Text, nullable=False),
        sa.Column("candidate_name", sa.Text),
        sa.Column("candidate_id", sa.Text),
        sa.Column("dataset_id", sa.Text),
        sa.Column("spec", sa.JSON, nullable=False),
        sa.Column("baseline", sa.JSON),
        sa.Column("recipe", sa.Text, nullable=False),
        sa.Column("fingerprint", sa.Text),
        sa.Column("reused_from", sa.Text),
        sa.Column("idempotency_key", sa.Text),
        sa.Column("request_digest", sa.Text),
        sa.Column("webhook_id", sa.Text),
        sa.Column("progress", sa.JSON, nullable=False),
        sa.Column("error", sa.JSON),
        sa.Column("summary", sa.JSON),
        sa.Column("folder", sa.Text),
        sa.Column("files", sa.JSON, nullable=False),
        sa.Column("worker_id", sa.Text),
        sa.Column("attempt", sa.Integer, nullable=False),
        sa.Column("workers_lost", sa.Integer, nullable=False),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("started_at", sa.DateTime),
        sa.Column("finished_at", sa.DateTime),
        sa.Column("log", sa.JSON, nullable=False),
        sa.Index("jobs_by_candidate", "project", "candidate_id"),
        sa.Index("jobs_by_dataset", "project", "dataset_id"),
        sa.Index("jobs_by_end", "finished_at"),
        sa.Index("jobs_by_folder", "folder"),
        sa.Index("jobs_by_idempotency_key", "project", "idempotency_key", unique=True),
        sa.Index("jobs_by_model", "project", "model_id", "number"),
        sa.Index("jobs_by_name", "project", "name", "number"),
        sa.Index("jobs_by_project", "project", "number", "kind", "search"),
        sa.Index("jobs_by_recipe", "project", "recipe", "fingerprint", "status", "number"),
        sa.Index("jobs_by_status", "status", "project", "number"),
    )
    op.create_table(
        "job_labels",
        sa.Column("label", sa.Text, primary_key=True),
        sa.Column(
            "number", sa.Integer, sa.ForeignKey("jobs.number", ondelete="CASCADE"), primary_key=True
        ),
        sa.Index("job_labels_by_job", "number"),
    )
    op.create_table(
        "webhooks",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column("url", sa.Text, nullable=False),
        sa.Column("secret", sa.Text, nullable=False),
        sa.Column("events", sa.JSON, nullable=False),
        sa.Column("job_id", sa.Text),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Index("webhooks_by_job", "project", "job_id"),
    )
    op.create_table(
        "deliveries",
        sa.Column("number", sa.Integer, primary_key=True),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("id", sa.Text, nullable=False, unique=True),
        sa.Column(
            "webhook_id", sa.Text, sa.ForeignKey("webhooks.id", ondelete="CASCADE"), nullable=False
        ),
        sa.Column("url", sa.Text, nullable=False),
        sa.Column("job_id", sa.Text, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("attempts", sa.JSON, nullable=False),
        sa.Column("failures", sa.Integer, nullable=False),
        sa.Column("next_attempt_at", sa.DateTime),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("payload", sa.Text, nullable=False),
        sa.Index("deliveries_by_job", "job_id"),
        sa.Index("deliveries_by_project", "project", "number"),
        sa.Index("deliveries_by_status", "status", "next_attempt_at"),
        sa.Index("deliveries_by_webhook", "webhook_id", "number"),
    )
    op.create_table(
        "folders",
        sa.Column("name", sa.Text, primary_key=True),
        sa.Column("writer", sa.Text),
        sa.Column("used", sa.Boolean, nullable=False),
        sa.Index("folders_by_use", "used"),
    )
    op.create_table(
        "processes",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("machine", sa.JSON),
        sa.Column("started_at", sa.DateTime, nullable=False),
        sa.Column("alive_until", sa.DateTime, nullable=False),
    )
    op.create_table(
        "api_keys",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("project", sa.Text, nullable=False),
        sa.Column("name", sa.Text),
        sa.Column("sha256", sa.Text, nullable=False, unique=True),
        sa.Column("created_at", sa.DateTime, nullable=False),
        sa.Column("revoked_at", sa.DateTime),
    )
