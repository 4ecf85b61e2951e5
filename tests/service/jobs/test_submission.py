"""Concurrent submissions, idempotency keys and result reuse."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from service.harness import (
    INVALID_MODEL,
    assert_is_optimized_tiny,
    assert_problem,
    make_scaled_model,
    make_tiny_sample,
)


def test_concurrent_submissions_share_one_upload_and_run_once_each(server):
    with ThreadPoolExecutor(6) as executor:
        jobs = list(executor.map(lambda _: server.run_job(), range(6)))
    assert {(job["status"], job["attempt"]) for job in jobs} == {("succeeded", 1)}
    assert len(server.list_blobs()) == 1 + sum(len(job["files"]) for job in jobs)


def test_idempotency_key_creates_one_job(server):
    headers = {"idempotency-key": "run 7"}
    with ThreadPoolExecutor(4) as executor:
        (job_id,) = set(executor.map(lambda _: server.submit_job(headers=headers), range(4)))
    job = server.wait_for_job(job_id)
    assert server.submit_job(headers=headers) == job_id
    problem = assert_problem(server.post_job(make_scaled_model(2), headers=headers), 422)
    assert problem["code"] == "idempotency_key_reused"
    assert server.list_items("/v1/jobs") == [job]
    assert len(server.list_blobs()) == 1 + len(job["files"])


def test_identical_job_reuses_result_and_outlives_original(server, receiver):
    original_job = server.run_job()
    job = server.post_job(reuse=True, labels="commit=2", webhook_url=receiver.url).json()
    assert job["status"] == "succeeded"
    assert job["reused_from"] == original_job["id"]
    assert job["attempt"] == 0
    assert job["files"] == original_job["files"]
    assert job["labels"] == {"commit": "2"}
    secret = server.http.get(f"/v1/webhooks/{job['webhook_id']}").json()["secret"]
    assert receiver.wait_for_messages(secret)[0]["data"] == job
    server.http.delete(f"/v1/jobs/{original_job['id']}")
    assert_is_optimized_tiny(server.http.get(f"/v1/jobs/{job['id']}/model").content)


@pytest.mark.local
def test_result_is_not_reused_when_input_differs_or_job_failed(server):
    server.run_job()
    server.run_job(INVALID_MODEL)
    for overrides in (
        {"reuse": False},
        {"model": make_scaled_model(2)},
        {"model": INVALID_MODEL},
        {"samples": make_tiny_sample(0)},
        {"spec": "{measure_latency: false, target: cpu}"},
    ):
        options = {"reuse": True} | overrides
        assert server.post_job(**options).json()["reused_from"] is None


@pytest.mark.local
def test_result_is_not_reused_when_machine_fingerprint_differs(server):
    server.run_job()
    server.backend.execute_sql("UPDATE jobs SET fingerprint = 'another processor'")
    assert server.post_job(reuse=True).json()["reused_from"] is None
