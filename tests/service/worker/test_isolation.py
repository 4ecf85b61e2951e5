"""A job process has resource limits and no credentials, and its failure affects no other job."""

import signal
import sys

import numpy as np
import pytest

from service.harness import encode_npz, has_exited, make_allocating_model

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these limits")


@pytest.mark.local
def test_segmentation_fault_fails_only_its_job(server):
    job_id = server.start_endless_job()
    server.wait_for_job_process().send_signal(signal.SIGSEGV)
    job = server.wait_for_job(job_id)
    assert job["status"] == "failed"
    assert job["attempt"] == 1
    assert job["error"]["code"] == "crashed"
    assert "Segmentation fault" in job["error"]["message"]
    assert server.list_scratch_files() == []
    assert server.run_job()["status"] == "succeeded"


def test_job_is_retried_once_when_its_process_is_killed(server):
    job_id = server.start_endless_job()
    for attempt in (1, 2):
        server.wait_for_attempt(job_id, attempt)
        server.wait_for_job_process().kill()
    job = server.wait_for_job(job_id)
    assert job["error"]["code"] == "out_of_memory"
    assert job["attempt"] == 2
    assert server.list_scratch_files() == []


@pytest.mark.local
def test_allocation_over_memory_limit_fails_only_its_job(server):
    job = server.run_job(make_allocating_model(), encode_npz(size=np.array([1_000_000_000])))
    assert job["status"] == "failed"
    assert job["error"]["code"] == "out_of_memory"
    assert "3,000 MB" in job["error"]["message"]
    assert "ONNXSMITH_JOB_MEMORY_MB" in job["error"]["hint"]
    assert server.run_job()["status"] == "succeeded"


@pytest.mark.local
def test_job_process_is_killed_at_timeout(start_server):
    server = start_server(ONNXSMITH_JOB_TIMEOUT_S=2)
    job_id = server.start_endless_job()
    job_process = server.wait_for_job_process()
    assert server.wait_for_job(job_id)["error"]["code"] == "timed_out"
    assert has_exited(job_process)


def test_job_process_inherits_no_credentials_or_connections(server):
    server.start_endless_job()
    job_process = server.wait_for_job_process()
    fork_server = job_process.parent()
    assert "EXAMPLE_SECRET" in fork_server.parent().environ()
    prefixes = ("EXAMPLE_", "AWS_", "ONNXSMITH_")
    inherited_names = {name for name in job_process.environ() if name.startswith(prefixes)}
    assert inherited_names == {"ONNXSMITH_MAX_UNPACKED_FILES"}
    assert not job_process.net_connections("tcp")
    assert not [file for file in job_process.open_files() if "onnxsmith.db" in file.path]
