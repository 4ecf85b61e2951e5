"""Prometheus metrics.

Request latency is per process. All other metrics come from the database, so every API process
reports the same values.
"""

import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from statistics import fmean

import sqlalchemy as sa
from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onnxsmith_service.api.context import CurrentService
from onnxsmith_service.schemas.job import Kind, Status
from onnxsmith_service.schemas.webhook import DeliveryStatus
from onnxsmith_service.storage import processes
from onnxsmith_service.storage.tables import deliveries, get_utc_now, jobs

router = APIRouter(tags=["system"])

_RECENT_JOB_COUNT = 100
_IS_NOT_INSPECTION = jobs.c.kind != Kind.INSPECTION
_REQUEST_LATENCY = Histogram(
    "onnxsmith_http_request_seconds",
    "Time until this process started its response, by OpenAPI operation id",
    ["call", "status"],
    buckets=(0.005, 0.02, 0.05, 0.2, 1, 5, 30, 300),
)


def create_latency_middleware(app: ASGIApp) -> ASGIApp:
    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        start_time_s = time.perf_counter()

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                latency_s = time.perf_counter() - start_time_s
                histogram = _REQUEST_LATENCY.labels(_get_call_label(scope), message["status"])
                histogram.observe(latency_s)
            await send(message)

        await app(scope, receive, send_and_record)

    return handle_request


def _get_call_label(scope: Scope) -> str:
    """Return the route's operation id or, for a dashboard page, its name."""
    route = scope.get("route")
    return getattr(route, "operation_id", None) or getattr(route, "name", None) or "other"


class _DatabaseCollector(Collector):
    def __init__(self, connection: sa.Connection) -> None:
        self._connection = connection

    def collect(self) -> Iterator[Metric]:
        job_counts = self._count_by_status(jobs, Status)
        yield _create_gauge("onnxsmith_jobs", "Stored jobs", "status", job_counts)
        delivery_counts = self._count_by_status(deliveries, DeliveryStatus)
        yield _create_gauge("onnxsmith_deliveries", "Stored deliveries", "status", delivery_counts)
        yield _create_gauge("onnxsmith_workers", "Active workers", "state", self._count_workers())
        yield GaugeMetricFamily(
            "onnxsmith_oldest_queued_seconds",
            "Age of the oldest queued job",
            self._get_oldest_queued_age_s(),
        )
        yield _create_gauge(
            "onnxsmith_recent_job_seconds",
            f"Mean duration over the last {_RECENT_JOB_COUNT} jobs",
            "phase",
            self._compute_phase_durations_s(),
        )

    def _count_by_status(self, table: sa.Table, statuses: Iterable[str]) -> dict[str, int]:
        query = sa.select(table.c.status, sa.func.count()).group_by(table.c.status)
        counts = dict(self._connection.execute(query).all())
        return {status: counts.get(status, 0) for status in statuses}

    def _count_workers(self) -> dict[str, int]:
        live_ids = {worker["id"] for worker in processes.list_live_workers(self._connection)}
        query = sa.select(jobs.c.worker_id).where(
            _IS_NOT_INSPECTION, jobs.c.status == Status.RUNNING
        )
        busy_ids = live_ids.intersection(self._connection.scalars(query))
        return {"busy": len(busy_ids), "idle": len(live_ids - busy_ids)}

    def _get_oldest_queued_age_s(self) -> float:
        query = sa.select(jobs.c.created_at).where(jobs.c.status == Status.QUEUED)
        oldest_created_at = min(self._connection.scalars(query), default=get_utc_now())
        age: timedelta = get_utc_now() - oldest_created_at
        return age.total_seconds()

    def _compute_phase_durations_s(self) -> dict[str, float]:
        query = (
            sa.select(jobs.c.created_at, jobs.c.started_at, jobs.c.finished_at)
            .where(
                _IS_NOT_INSPECTION, jobs.c.finished_at.is_not(None), jobs.c.worker_id.is_not(None)
            )
            .order_by(jobs.c.finished_at.desc())
            .limit(_RECENT_JOB_COUNT)
        )
        rows = self._connection.execute(query).all()
        return {
            "queued": _compute_mean_s([row.started_at - row.created_at for row in rows]),
            "running": _compute_mean_s([row.finished_at - row.started_at for row in rows]),
        }


def _compute_mean_s(durations: list[timedelta]) -> float:
    return fmean(duration.total_seconds() for duration in durations) if durations else 0.0


def _create_gauge(
    name: str, description: str, label_name: str, values_by_label: Mapping[str, float]
) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=[label_name])
    for label_value, value in values_by_label.items():
        gauge.add_metric([label_value], value)
    return gauge


@router.get("/metrics", operation_id="get_metrics", response_class=PlainTextResponse)
def get_metrics(service: CurrentService) -> Response:
    """Return the totals over all projects, in Prometheus's text format."""
    with service.store.database.connect() as connection:
        content = generate_latest(_DatabaseCollector(connection)) + generate_latest(REGISTRY)
    return Response(content, media_type=CONTENT_TYPE_LATEST)
