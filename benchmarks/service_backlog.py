"""Measure the latency of job queries, with many stored jobs and all workers busy."""

import random
from itertools import batched
from statistics import median, quantiles
from typing import Any

import sqlalchemy as sa
from service_common import create_argument_parser, harness, measure_duration_s, start_backend

from onnxsmith_service.storage import database
from onnxsmith_service.storage.tables import job_labels, jobs

_WORKER_COUNT = 2
_INSERT_BATCH_SIZE = 5000
_REQUESTS_PER_QUERY = 100
_URL_TEMPLATES = {
    "one job": "/v1/jobs/job_{index:016x}",
    "list": "/v1/jobs",
    "list, deep page": "/v1/jobs?cursor={index}",
    "list by status": "/v1/jobs?status=cancelled",
    "list by status, no match": "/v1/jobs?status=failed",
    "list by name": "/v1/jobs?name=model-7",
    "list by a common label": "/v1/jobs?label=branch=main",
    "list by a rare label": "/v1/jobs?label=commit={index:040x}",
    "list by both labels": "/v1/jobs?label=branch=main&label=commit={index:040x}",
    "text search, one match": "/v1/jobs?q=job_{index:016x}",
    "text search, part of a label": "/v1/jobs?q={index:06x}",
    "text search, many matches": "/v1/jobs?q=model-7",
    "text search, all match": "/v1/jobs?q=tiny",
    "text search, no match": "/v1/jobs?q=resnet",
    "text search, two letters, no match": "/v1/jobs?q=zq",
    "dashboard": "/",
    "metrics": "/metrics",
}


def insert_job_copies(database_url: str, copy_count: int) -> None:
    """Insert copies of the only job in the database, with distinct ids, names and labels."""
    engine = database.create_engine(database_url)
    with engine.begin() as connection:
        source_row = connection.execute(jobs.select()).mappings().one()
        template = {column.key: source_row[column] for column in jobs.c if not column.primary_key}
        insert_jobs = jobs.insert().returning(jobs.c.sequence_id, jobs.c.labels)
        for indices in batched(range(copy_count), _INSERT_BATCH_SIZE, strict=False):
            job_rows = [_create_job_row(template, index) for index in indices]
            label_rows = [
                {"job_sequence_id": sequence_id, "label": f"{name}={value}"}
                for sequence_id, labels in connection.execute(insert_jobs, job_rows)
                for name, value in labels.items()
            ]
            connection.execute(job_labels.insert(), label_rows)
    if engine.dialect.name == "postgresql":
        # In production, autovacuum would have run by the time there are this many jobs.
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.execute(sa.text("VACUUM ANALYZE"))


def _create_job_row(template: dict[str, Any], index: int) -> dict[str, Any]:
    job_id = f"job_{index:016x}"
    name = f"model-{index % 50}"
    branch = "main" if index % 2 else f"change-{index % 1000}"
    labels = {"branch": branch, "commit": f"{index:040x}"}
    search_terms = [job_id, name, template["model_name"]]
    search_terms += [f"{label}={value}" for label, value in labels.items()]
    return template | {
        "id": job_id,
        "name": name,
        "labels": labels,
        "search_text": "\n".join(search_terms),
        "cache_key": job_id,
        "status": "succeeded" if index % 20 else "cancelled",
    }


def _send_request(server: Any, url: str) -> None:
    server.http.get(url).raise_for_status()


def main() -> None:
    parser = create_argument_parser(__doc__)
    parser.add_argument("--jobs", type=int, default=100_000)
    arguments = parser.parse_args()
    job_indices = random.Random(0).choices(range(1, arguments.jobs), k=_REQUESTS_PER_QUERY)
    with (
        start_backend(arguments.backend) as backend,
        harness.Server(backend, workers=_WORKER_COUNT) as server,
    ):
        server.run_job()
        insert_job_copies(backend.database_url, arguments.jobs)
        for _ in range(_WORKER_COUNT):
            server.start_endless_job()
        for query_name, url_template in _URL_TEMPLATES.items():
            urls = [url_template.format(index=index) for index in job_indices]
            latencies_ms = [1000 * measure_duration_s(_send_request, server, url) for url in urls]
            median_ms = median(latencies_ms)
            p95_ms = quantiles(latencies_ms, n=20)[-1]
            print(f"{query_name}: median {median_ms:.1f} ms, 95th percentile {p95_ms:.1f} ms")


if __name__ == "__main__":
    main()
