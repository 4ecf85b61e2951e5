import os
from hashlib import sha256

from service.harness import (
    assert_is_optimized_tiny,
    assert_problem,
    get_accepted_job_id,
    make_tiny_model,
    make_tiny_sample,
)


def upload_model(server, content=None):
    files = {"model": ("tiny.onnx", content or make_tiny_model())}
    response = server.http.post("/v1/models", files=files)
    assert response.status_code == 201, response.text
    return response.json()


def test_job_references_uploads_by_id(server):
    model = upload_model(server)
    sample_files = {"samples": ("a.npz", make_tiny_sample(0))}
    dataset = server.http.post("/v1/datasets", files=sample_files).json()
    body = {"model_id": model["id"], "dataset_id": dataset["id"], "spec": {"target": "cpu"}}
    job_id = get_accepted_job_id(server.http.post("/v1/jobs", json=body))
    assert server.wait_for_job(job_id)["spec"] == {"target": "cpu"}
    assert_is_optimized_tiny(server.http.get(f"/v1/jobs/{job_id}/model").content)
    assert server.http.get(f"/v1/datasets/{dataset['id']}").json() == dataset
    assert server.http.get("/v1/models").json() == {"items": [model], "next_cursor": None}
    assert_problem(server.http.post("/v1/jobs", json={"model_id": dataset["id"]}), 404)


def test_upload_is_deduplicated_by_content(server):
    assert upload_model(server) == upload_model(server)
    assert len(server.list_blobs()) == 1
    assert upload_model(server, b"different")["id"] != upload_model(server)["id"]


def test_upload_is_stored_intact_when_it_spans_many_chunks(server):
    # The suffix resembles a multipart boundary.
    content = os.urandom(12_000_000) + b"\r\n--\r\n"
    (stored_file,) = upload_model(server, content)["files"]
    assert stored_file["size_bytes"] == len(content)
    assert stored_file["sha256"] == sha256(content).hexdigest()
    assert server.backend.read_blob(server.list_blobs()[0]) == content


def test_inline_upload_is_deleted_with_its_last_job(server):
    first_job = server.run_job()
    second_job = server.run_job()
    model_url = f"/v1/models/{first_job['model_id']}"
    server.http.delete(f"/v1/jobs/{first_job['id']}")
    assert server.http.get(model_url).json()["kept"] is False
    server.http.delete(f"/v1/jobs/{second_job['id']}")
    assert_problem(server.http.get(model_url), 404)
    assert server.list_blobs() == []


def test_persistent_upload_outlives_its_jobs(server):
    model_url = f"/v1/models/{upload_model(server)['id']}"
    job_id = server.run_job()["id"]
    assert job_id in assert_problem(server.http.delete(model_url), 409)["detail"]
    server.http.delete(f"/v1/jobs/{job_id}")
    assert len(server.list_blobs()) == 1
    assert server.http.delete(model_url).status_code == 204
    assert server.list_blobs() == []
