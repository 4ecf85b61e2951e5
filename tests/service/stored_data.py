"""Archives a data directory of this release, which all later releases must be able to open.

Run once per release, in tests/: python -m service.stored_data
"""

import sqlite3
import tarfile
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

from service.harness import (
    API_KEY_PATTERN,
    FAILING_GATE_SPEC,
    INVALID_MODEL,
    Server,
    create_bearer_headers,
    make_tiny_sample,
    wait_until,
)
from service.receiver import Receiver

ARCHIVE_DIRECTORY = Path(__file__).with_name("stored")
# The keys are the job names in existing archives. "waiting" is archived while it is queued.
EXPECTED_STATUSES = {
    "done": "succeeded",
    "bad": "failed",
    "gated": "failed",
    "stopped": "cancelled",
    "waiting": "succeeded",
}
_SERVER_VARIABLES = {"ONNXSMITH_REQUIRE_KEY": "true", "ONNXSMITH_WEBHOOK_ALLOW": "127.0.0.1/32"}


def _run_jobs(server, receiver):
    server.http.post("/v1/webhooks", json={"url": receiver.url}).raise_for_status()
    server.http.post("/v1/datasets", files={"samples": ("a.npz", make_tiny_sample(0))})
    server.submit_job(samples=make_tiny_sample(0), spec="{}", job_name="done", labels="branch=main")
    server.submit_job(INVALID_MODEL, job_name="bad")
    server.run_job(spec=FAILING_GATE_SPEC, job_name="gated")


def _queue_jobs(server):
    cancelled_job_id = server.submit_job(job_name="stopped")
    server.http.post(f"/v1/jobs/{cancelled_job_id}/cancel")
    server.submit_job(job_name="waiting")
    finished_count = len(EXPECTED_STATUSES) - 1
    wait_until(
        lambda: len(server.list_items("/v1/deliveries", status="delivered")) == finished_count
    )


def populate_directory(directory):
    with closing(Receiver()) as receiver:
        with Server(directory, **_SERVER_VARIABLES) as server:
            api_key = server.wait_for_log(API_KEY_PATTERN)[0]
            server.http.headers.update(create_bearer_headers(api_key))
            _run_jobs(server, receiver)
        with Server(directory, workers=0, **_SERVER_VARIABLES) as server:
            server.http.headers.update(create_bearer_headers(api_key))
            _queue_jobs(server)
    (directory / "key").write_text(api_key)
    database_path = directory / "data/onnxsmith.db"
    with closing(sqlite3.connect(database_path, isolation_level=None)) as connection:
        # These rows contain the host name.
        connection.executescript("DELETE FROM processes; VACUUM")


def write_archive(directory, archive_path):
    with tarfile.open(archive_path, "w:gz") as archive:
        for name in ("key", "data/onnxsmith.db", "data/blobs"):
            archive.add(directory / name, name, filter=_remove_owner)


def _remove_owner(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    ARCHIVE_DIRECTORY.mkdir(exist_ok=True)
    with TemporaryDirectory() as directory_name:
        populate_directory(Path(directory_name))
        write_archive(Path(directory_name), ARCHIVE_DIRECTORY / f"{version('onnxsmith')}.tar.gz")
